// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// NetworkPolicy enforcement for local pods. Entries only allow, so a missing one denies. Here "peer",
// "ingress" and "egress" have NetworkPolicy's meaning.
#pragma once

#include "events.h"

#define KEY_BITS(key) (8 * (sizeof(key) - sizeof(key).prefix_length))

// A connection as policy sees it: from its client to the backend, after DNAT.
struct request {
    const struct address *client;
    const struct address *server;
    __be16 port;
    __u8 protocol;
};

INLINE struct request request_of(const struct packet *p, bool is_tracked) {
    const struct tuple *from = &p->tuple, *to = &p->ct.translated;
    if (p->ct.flags & CT_REPLY)
        return (struct request){&to->destination, &from->source, from->source_port, from->protocol};
    // An ICMP error that matches no connection is evaluated as plain ICMP, whatever it quotes.
    if (is_icmp_error(p) && !is_tracked)
        return (struct request){&p->sender, &to->destination, 0, IPPROTO_ICMP};
    return (struct request){&from->source, &to->destination, to->destination_port, from->protocol};
}

// The same connection, with client and server swapped.
INLINE struct request reversed_request(const struct packet *p, const struct request *request) {
    const __be16 port = p->ct.flags & CT_REPLY ? p->ct.translated.destination_port : p->tuple.source_port;
    return (struct request){request->server, request->client, port, request->protocol};
}

INLINE struct policy_address_key key_for(__u8 bank, const struct address *address) {
    struct policy_address_key key = {.bank = bank, .ipv6 = is_ipv6(address), .address = *address};
    key.prefix_length = KEY_BITS(key);
    return key;
}

INLINE bool allows_peer(struct policy_key *lookup, const struct address *peer) {
    const struct policy_address_key key = key_for(lookup->bank, peer);
    const __u32 *identity = bpf_map_lookup_elem(&policy_identities, &key);
    if (!identity)
        return false;
    lookup->identity = *identity;
    return bpf_map_lookup_elem(&policy_allowed, lookup);
}

// A remote node's host sockets use its gateway IP, and also match rules for its node addresses.
INLINE bool allows_peer_node(struct policy_key *lookup, const struct address *peer) {
    const struct gateway *gateway = find_gateway(peer);
    const struct address none = {};
    if (!gateway)
        return false;
    UNROLLED for (int i = 0; i < MAX_NODE_ADDRESSES; i++) {
        if (same_address(&gateway->node_addresses[i], &none))
            return false;
        if (allows_peer(lookup, &gateway->node_addresses[i]))
            return true;
    }
    return false;
}

// Evaluates the client's egress or the server's ingress policy, if that end is a local pod.
INLINE bool endpoint_allows(struct packet *p, __u8 bank, const struct request *request, bool egress) {
    const struct address *endpoint = egress ? request->client : request->server;
    if (!find_pod(endpoint))
        return true;
    const struct policy_address_key key = key_for(bank, endpoint);
    const struct subject *subject = bpf_map_lookup_elem(&policy_subjects, &key);
    if (!subject)
        return false;
    if (subject->ingress || subject->egress)
        p->ct.flags |= CT_ISOLATED;
    // Host sockets are exempt from ingress policy. A fragment that overtook the first one also passes, since
    // it is useless unless the first is allowed.
    if (!egress && (p->ct.flags & CT_FROM_HOST || (p->ports_unknown && !is_icmp_error(p))))
        return true;
    struct policy_key lookup = {
        .prefix_length = KEY_BITS(lookup),
        .bank = bank,
        .rule_set = egress ? subject->egress : subject->ingress,
        .identity = ANY_IDENTITY,
        .protocol = request->protocol,
        .port = request->port,
    };
    const struct address *peer = egress ? request->server : request->client;
    return !lookup.rule_set || bpf_map_lookup_elem(&policy_allowed, &lookup) || allows_peer(&lookup, peer) ||
           (!egress && p->ct.ext_flags & CT_EXT_FROM_PEER_HOST && allows_peer_node(&lookup, peer));
}

// Returns a `drop_reason`.
__noinline int evaluate_one_way(__u32 bank, __u32 is_tracked, __u32 backwards) {
    struct packet *p = find_packet();
    if (!p)
        return DROP_MALFORMED;
    struct request request = request_of(p, is_tracked);
    if (backwards)
        request = reversed_request(p, &request);
    // A pod may always reach itself, also through a Service.
    if (same_address(request.client, request.server))
        return DROP_NONE;
    if (!endpoint_allows(p, bank, &request, true))
        return DROP_POLICY_EGRESS;
    return endpoint_allows(p, bank, &request, false) ? DROP_NONE : DROP_POLICY_INGRESS;
}

INLINE enum drop_reason evaluate_in_bank(const struct packet *p, __u32 bank, bool is_tracked) {
    const enum drop_reason reason = evaluate_one_way(bank, is_tracked, false);
    return reason || !(p->ct.ext_flags & CT_EXT_MIDSTREAM) ? reason
                                                           : evaluate_one_way(bank, is_tracked, true);
}

// Evaluates policy for `p->ct`. `is_tracked` says whether that came from the conntrack table.
INLINE enum drop_reason evaluate_policy(struct __sk_buff *skb, struct packet *p, bool is_tracked) {
    const volatile struct policy_state *state = lookup_singleton(&policy_state);
    if (!state || state->nobody_is_isolated)
        return DROP_NONE;
    // The agent rewrites a bank right after switching away from it, so retry if it switched meanwhile.
    const __u8 switches = state->switches;
    enum drop_reason reason = evaluate_in_bank(p, switches & 1, is_tracked);
    if (state->switches != switches)
        reason = evaluate_in_bank(p, state->switches & 1, is_tracked);
    if (!reason || !state->audit)
        return reason;

    if (!(p->ct.flags & CT_AUDITED)) {
        p->ct.flags |= CT_AUDITED;
        count(&tallies, TALLY_AUDITED);
        report(skb, EVENT_AUDIT, reason);
    }
    return DROP_NONE;
}
