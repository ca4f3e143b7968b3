// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Lookups in the policy maps. The agent has resolved precedence, so the first entry that is found decides.
#pragma once

#include "packet.h"

#define KEY_BITS(key) (8 * (sizeof(key) - sizeof(key).prefix_length))

// A connection as policy sees it: from its client to the backend, after DNAT.
struct request {
    const struct address *client;
    const struct address *server;
    __be16 port;
    __u8 protocol;
};

// A reply has the type after its request's, but for IPv4's echo.
INLINE __u8 icmp_request_type(const struct packet *p) {
    const bool reply = p->ct.flags & CT_REPLY;
    if (is_icmp_error(p) || (reply && !p->ipv6 && p->icmp_type == ICMP_ECHO_REPLY))
        return p->ipv6 ? ICMPV6_ECHO_REQUEST : ICMP_ECHO_REQUEST;
    return p->icmp_type - reply;
}

INLINE struct request request_of(const struct packet *p, bool is_tracked) {
    const struct tuple *from = &p->tuple, *to = &p->ct.translated;
    const __u8 icmp = p->ipv6 ? IPPROTO_ICMPV6 : IPPROTO_ICMP;
    // An ICMP error that matches no connection is evaluated as plain ICMP, whatever it quotes.
    if (is_icmp_error(p) && !is_tracked)
        return (struct request){&p->sender, &to->destination, bpf_htons(p->icmp_type), icmp};
    struct request request = {&from->source, &to->destination, to->destination_port, from->protocol};
    if (p->ct.flags & CT_REPLY)
        request = (struct request){&to->destination, &from->source, from->source_port, from->protocol};
    if (request.protocol == icmp)
        request.port = bpf_htons(icmp_request_type(p));
    return request;
}

// The same connection, with client and server swapped.
INLINE struct request reversed_request(const struct packet *p, const struct request *request) {
    const __be16 port = p->ct.flags & CT_REPLY ? p->ct.translated.destination_port : p->tuple.source_port;
    return (struct request){request->server, request->client, port, request->protocol};
}

INLINE const volatile struct policy_state *find_policy_state(void) {
    return lookup_singleton(&policy_state);
}

INLINE struct policy_address_key key_for(__u8 bank, const struct address *address) {
    struct policy_address_key key = {.bank = bank, .ipv6 = is_ipv6(address), .address = *address};
    key.prefix_length = KEY_BITS(key);
    return key;
}

INLINE const struct subject *find_subject(__u8 bank, const struct address *address) {
    struct policy_address_key key = key_for(bank, address);
    if (bpf_ntohl(address->words[0]) >> 22 == 0xfe80 >> 6)
        key.address = (struct address){{bpf_htonl(0xfe800000)}};
    return bpf_map_lookup_elem(&policy_subjects, &key);
}

INLINE __u32 find_identity(__u8 bank, const struct address *peer, enum role role) {
    struct policy_address_key key = key_for(bank, peer);
    key.role = role;
    const __u32 *identity = bpf_map_lookup_elem(&policy_identities, &key);
    if (!identity && role != ROLE_ANY) {
        key.role = ROLE_ANY;
        identity = bpf_map_lookup_elem(&policy_identities, &key);
    }
    return identity ? *identity : ANY_IDENTITY;
}

// NULL denies.
INLINE const struct verdict *find_verdict(__u8 bank, __u32 rule_set, __u32 identity,
                                          const struct request *request) {
    struct policy_key key = {
        .prefix_length = KEY_BITS(key),
        .bank = bank,
        .rule_set = rule_set,
        .identity = identity,
        .protocol = request->protocol,
        .port = request->port,
    };
    const struct verdict *verdict = bpf_map_lookup_elem(&policy_verdicts, &key);
    if (verdict || identity == ANY_IDENTITY)
        return verdict;
    key.identity = ANY_IDENTITY;
    return bpf_map_lookup_elem(&policy_verdicts, &key);
}
