// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// NetworkPolicy: whether the pods of this node may take part in a flow. An entry can only allow.
#pragma once

#include "report.h"

#define KEY_BITS(key) (8 * (sizeof(key) - sizeof(key).prefix_length))

// Who opened a flow, and what it reaches behind any Service.
struct request {
    const struct address *client;
    const struct address *server;
    __be16 port;
    __u8 protocol;
};

INLINE struct request request_of(const struct packet *p, bool is_known) {
    const struct tuple *from = &p->tuple, *to = &p->flow.rewritten;
    if (p->flow.flags & FLOW_REPLY)
        return (struct request){&to->destination, &from->source, from->source_port, from->protocol};
    // An error about no flow is only ICMP, whatever it quotes.
    if (is_icmp_error(p) && !is_known)
        return (struct request){&p->sender, &to->destination, 0, IPPROTO_ICMP};
    return (struct request){&from->source, &to->destination, to->destination_port, from->protocol};
}

// The same flow, if its server were the client.
INLINE struct request turned_around(const struct packet *p, const struct request *request) {
    const __be16 port =
        p->flow.flags & FLOW_REPLY ? p->flow.rewritten.destination_port : p->tuple.source_port;
    return (struct request){request->server, request->client, port, request->protocol};
}

INLINE struct policy_address_key key_for(__u8 bank, const struct address *address) {
    struct policy_address_key key = {.bank = bank, .ipv6 = is_ipv6(address), .address = *address};
    key.prefix_length = KEY_BITS(key);
    return key;
}

INLINE bool is_granted_to(struct grant_key *grant, const struct address *peer) {
    const struct policy_address_key key = key_for(grant->bank, peer);
    const __u32 *identity = bpf_map_lookup_elem(&policy_identities, &key);
    if (!identity)
        return false;
    grant->identity = *identity;
    return bpf_map_lookup_elem(&policy_grants, grant);
}

// Another node's sockets come from its gateway IP, and also match the rules for its own addresses.
INLINE bool is_granted_to_node(struct grant_key *grant, const struct address *peer) {
    const struct gateway *gateway = find_gateway(peer);
    const struct address none = {};
    if (!gateway)
        return false;
    UNROLLED for (int i = 0; i < MAX_NODE_ADDRESSES; i++) {
        if (same_address(&gateway->node_addresses[i], &none))
            return false;
        if (is_granted_to(grant, &gateway->node_addresses[i]))
            return true;
    }
    return false;
}

// Judges one end of the flow, if that is a pod of this node.
INLINE bool end_allows(struct packet *p, __u8 bank, const struct request *request, bool egress) {
    const struct address *end = egress ? request->client : request->server;
    if (!find_pod(end))
        return true;
    const struct policy_address_key key = key_for(bank, end);
    const struct subject *subject = bpf_map_lookup_elem(&policy_subjects, &key);
    if (!subject)
        return false;
    if (subject->ingress || subject->egress)
        p->flow.flags |= FLOW_GUARDED;
    // A fragment that overtook its first is of no use to the receiver unless that is let through.
    if (!egress && (p->flow.flags & FLOW_FROM_HOST || (p->ports_unknown && !is_icmp_error(p))))
        return true;
    struct grant_key grant = {
        .prefix_length = KEY_BITS(grant),
        .bank = bank,
        .rule_set = egress ? subject->egress : subject->ingress,
        .identity = ANY_IDENTITY,
        .protocol = request->protocol,
        .port = request->port,
    };
    const struct address *peer = egress ? request->server : request->client;
    return !grant.rule_set || bpf_map_lookup_elem(&policy_grants, &grant) || is_granted_to(&grant, peer) ||
           (!egress && p->flow.traits & TRAIT_FROM_PEER_HOST && is_granted_to_node(&grant, peer));
}

// Global, so that the verifier checks it once. Returns a `drop_reason`.
__noinline int judge_one_way(__u32 bank, __u32 is_known, __u32 backwards) {
    struct packet *p = find_packet();
    if (!p)
        return DROP_MALFORMED;
    struct request request = request_of(p, is_known);
    if (backwards)
        request = turned_around(p, &request);
    // A pod cannot be kept from itself, through a Service or otherwise.
    if (same_address(request.client, request.server))
        return DROP_NONE;
    if (!end_allows(p, bank, &request, true))
        return DROP_POLICY_EGRESS;
    return end_allows(p, bank, &request, false) ? DROP_NONE : DROP_POLICY_INGRESS;
}

INLINE enum drop_reason judge_by_bank(const struct packet *p, __u32 bank, bool is_known) {
    const enum drop_reason reason = judge_one_way(bank, is_known, false);
    return reason || !(p->flow.traits & TRAIT_MIDSTREAM) ? reason : judge_one_way(bank, is_known, true);
}

// Judges `p->flow`, which `is_known` if it came from the table.
INLINE enum drop_reason apply_policy(struct __sk_buff *skb, struct packet *p, bool is_known) {
    const volatile struct policy_state *state = only_entry(&policy_state);
    if (!state || state->nobody_is_isolated)
        return DROP_NONE;
    // The agent rewrites a bank as soon as it has switched away from it.
    const __u8 switches = state->switches;
    enum drop_reason reason = judge_by_bank(p, switches & 1, is_known);
    if (state->switches != switches)
        reason = judge_by_bank(p, state->switches & 1, is_known);
    if (!reason || !state->audit)
        return reason;

    if (!(p->flow.flags & FLOW_AUDITED)) {
        p->flow.flags |= FLOW_AUDITED;
        count(&tallies, TALLY_AUDITED);
        report(skb, EVENT_AUDIT, reason);
    }
    return DROP_NONE;
}
