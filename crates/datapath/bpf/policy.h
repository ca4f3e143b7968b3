// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// NetworkPolicy: whether the pods of this node may take part in a flow. An entry can only allow.
#pragma once

#include "events.h"

#define KEY_BITS(key) (8 * (sizeof(key) - sizeof(key).prefix_length))

// Who opened a flow, and what it reaches behind any Service.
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
    // An error about no flow is only ICMP, whatever it quotes.
    if (is_icmp_error(p) && !is_tracked)
        return (struct request){&p->sender, &to->destination, 0, IPPROTO_ICMP};
    return (struct request){&from->source, &to->destination, to->destination_port, from->protocol};
}

// The same flow, if its server were the client.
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

// Another node's sockets come from its gateway IP, and also match the rules for its own addresses.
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

// Judges one end of the flow, if that is a pod of this node.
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
    // A fragment that overtook its first is of no use to the receiver unless that is let through.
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

// Global, so that the verifier checks it once. Returns a `drop_reason`.
__noinline int evaluate_one_way(__u32 bank, __u32 is_tracked, __u32 backwards) {
    struct packet *p = find_packet();
    if (!p)
        return DROP_MALFORMED;
    struct request request = request_of(p, is_tracked);
    if (backwards)
        request = reversed_request(p, &request);
    // A pod cannot be kept from itself, through a Service or otherwise.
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

// Judges `p->flow`, which `is_known` if it came from the table.
INLINE enum drop_reason evaluate_policy(struct __sk_buff *skb, struct packet *p, bool is_tracked) {
    const volatile struct policy_state *state = lookup_singleton(&policy_state);
    if (!state || state->nobody_is_isolated)
        return DROP_NONE;
    // The agent rewrites a bank as soon as it has switched away from it.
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
