// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Policy enforcement for local pods and the host. Here "peer", "ingress" and "egress" have NetworkPolicy's
// meaning.
#pragma once

#include "events.h"
#include "host_policy.h"

// Whether the client, a pod, has looked the server up by one of `names`. An open connection outlives the TTL.
__noinline int is_granted(__u32 question, __u64 names) {
    const struct packet *p = find_packet();
    if (!p)
        return false;
    const struct request request = request_of(p, question & ASK_TRACKED);
    const bool backwards = question & ASK_BACKWARDS;
    const struct pod *pod = find_pod(backwards ? request.server : request.client);
    if (!pod)
        return false;
    const struct dns_key key = {KEY_BITS(key), pod->ifindex, *(backwards ? request.client : request.server),
                                names};
    const __u32 *until = bpf_map_lookup_elem(&dns_grants, &key);
    return until && (question & ASK_TRACKED || now_seconds() <= *until);
}

// Sends the connection through the DNS proxy, and tells that which names to let pass. Zero lets all.
__noinline int use_dns_proxy(__u64 names) {
    struct packet *p = find_packet();
    if (!p)
        return 0;
    p->ct.ext_flags |= CT_EXT_DNS_PROXY;
    if (p->ct.flags & CT_REPLY)
        return 0;
    struct tuple key = p->tuple;
    key.source_port = 0;
    const __u64 *held = bpf_map_lookup_elem(&dns_filters, &key);
    if (!held || *held != names)
        bpf_map_update_elem(&dns_filters, &key, &names, BPF_ANY);
    return 0;
}

INLINE enum role role_of_client(const struct packet *p, const struct address *client) {
    const struct node *node = find_node();
    if (p->ct.ext_flags & CT_EXT_FROM_PEER_HOST)
        return ROLE_HOST_SOCKET;
    return is_peer_gateway(client) || (node && is_own_gateway(node, client)) ? ROLE_FORWARDED : ROLE_ANY;
}

INLINE bool obeys(const struct verdict *verdict, __u32 question, bool audits) {
    if (verdict->action == ACTION_ALLOW_BY_NAME)
        return is_granted(question, verdict->names);
    if (verdict->action != ACTION_PROXY)
        return verdict->action == ACTION_ALLOW;
    // Only the client of a connection can be sent through the proxy, and only a pod.
    if (question & (ASK_BACKWARDS | ASK_HOST))
        return false;
    use_dns_proxy(audits ? 0 : verdict->names);
    return true;
}

// Evaluates the policies of one end, if that is on this node. Returns a `drop_reason`.
__noinline int evaluate_end(__u32 bank, __u32 question) {
    struct packet *p = find_packet();
    if (!p)
        return DROP_MALFORMED;
    struct request request = request_of(p, question & ASK_TRACKED);
    if (question & ASK_BACKWARDS)
        request = reversed_request(p, &request);
    const bool egress = question & ASK_EGRESS;
    const struct address *own = egress ? request.client : request.server;
    const struct address *peer = egress ? request.server : request.client;
    // A pod may always reach itself, also through a Service.
    if (same_address(own, peer) || !(question & ASK_HOST || find_pod(own)))
        return DROP_NONE;

    // A pod without an entry is cut off.
    const struct subject *subject = find_subject(bank, own);
    const struct verdict *verdict = NULL;
    bool audits = question & ASK_AUDIT;
    if (subject) {
        if (subject->ingress || subject->egress)
            p->ct.flags |= CT_ISOLATED;
        const __u32 rule_set = egress ? subject->egress : subject->ingress;
        // Host sockets are exempt from a pod's ingress policy. A fragment that overtook the first one also
        // passes, since it is useless unless the first is allowed.
        const bool is_exempt =
            (p->ct.flags & CT_FROM_HOST && !(question & ASK_HOST)) || (p->ports_unknown && !is_icmp_error(p));
        if (!rule_set || (!egress && is_exempt))
            return DROP_NONE;
        const __u32 identity = find_identity(bank, peer, egress ? ROLE_ANY : role_of_client(p, peer));
        verdict = find_verdict(bank, rule_set, identity, &request);
        audits |= subject->is_audited && !(verdict && verdict->is_firm);
    }
    if (verdict && obeys(verdict, question, audits))
        return DROP_NONE;
    const enum drop_reason reason = egress ? DROP_POLICY_EGRESS : DROP_POLICY_INGRESS;
    if (audits && !p->audited)
        p->audited = reason;
    return audits ? DROP_NONE : reason;
}

// Returns a `drop_reason`.
__noinline int evaluate_in_bank(struct __sk_buff *skb, __u32 bank, __u32 how) {
    struct packet *p = find_packet();
    if (!p)
        return DROP_MALFORMED;
    p->audited = DROP_NONE;
    p->ct.ext_flags &= ~CT_EXT_DNS_PROXY;
    int reason = evaluate_end(bank, how | ASK_EGRESS) ?: evaluate_end(bank, how);
    if (!reason && p->ct.ext_flags & CT_EXT_MIDSTREAM)
        reason =
            evaluate_end(bank, how | ASK_BACKWARDS | ASK_EGRESS) ?: evaluate_end(bank, how | ASK_BACKWARDS);
    if (reason || !host_is_isolated())
        return reason;
    const __u32 question = question_for_host(skb, p, bank, how & ASK_TRACKED);
    return question ? evaluate_end(bank, how | question) : DROP_NONE;
}

// Evaluates policy for `p->ct`. `is_tracked` says whether that came from the conntrack table.
INLINE enum drop_reason evaluate_policy(struct __sk_buff *skb, struct packet *p, bool is_tracked) {
    const volatile struct policy_state *state = find_policy_state();
    if (!state || state->nobody_is_isolated) {
        p->ct.ext_flags &= ~CT_EXT_DNS_PROXY;
        return DROP_NONE;
    }
    // The agent rewrites a bank right after switching away from it, so retry if it switched meanwhile.
    const __u8 switches = state->switches;
    const __u32 how = (is_tracked ? ASK_TRACKED : 0) | (state->audit ? ASK_AUDIT : 0);
    enum drop_reason reason = evaluate_in_bank(skb, switches & 1, how);
    if (state->switches != switches)
        reason = evaluate_in_bank(skb, state->switches & 1, how);

    if (!reason && p->audited && !(p->ct.flags & CT_AUDITED)) {
        p->ct.flags |= CT_AUDITED;
        count(&tallies, TALLY_AUDITED);
        report(skb, EVENT_AUDIT, p->audited);
    }
    return reason;
}
