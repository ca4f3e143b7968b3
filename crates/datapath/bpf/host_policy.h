// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Tells whether a connection is the host's own, and which end of it the host is. The host's connections are
// tracked only while a policy selects the node.
#pragma once

#include "policy_maps.h"
#include "sockets.h"

// Which end of a connection is evaluated, and how.
enum question {
    // The client's egress policy, and else the server's ingress policy.
    ASK_EGRESS = 0x01,
    // With client and server swapped.
    ASK_BACKWARDS = 0x02,
    // That end is the host, and else perhaps a pod.
    ASK_HOST = 0x04,
    // The packet has a conntrack entry.
    ASK_TRACKED = 0x08,
    ASK_AUDIT = 0x10,
};

INLINE bool host_is_isolated(void) {
    const volatile struct policy_state *state = find_policy_state();
    return state && state->host_is_isolated;
}

INLINE bool is_host_address(__u8 bank, const struct address *address) {
    const struct subject *subject = find_subject(bank, address);
    return subject && subject->is_host;
}

// Global, to keep the key off the caller's stack.
__noinline int has_host_address(__u32 as_source) {
    const struct packet *p = find_packet();
    const volatile struct policy_state *state = find_policy_state();
    return p && state &&
           is_host_address(state->switches & 1, as_source ? &p->tuple.source : &p->tuple.destination);
}

INLINE bool is_for_isolated_host(void) {
    return host_is_isolated() && has_host_address(false);
}

// What the host forwards under its own address counts too, since the replies come to that.
INLINE bool is_from_isolated_host(void) {
    return host_is_isolated() && has_host_address(true);
}

// For a connection that began untracked, the host's sockets tell who opened it. One without a socket is a
// masqueraded pod's, or will be reset. Returns the `question`, or 0.
__noinline int ask_by_socket(struct __sk_buff *skb, __u32 host_seems_client) {
    const struct packet *p = find_packet();
    if (!p)
        return 0;
    const bool is_inbound = !!host_seems_client == !!(p->ct.flags & CT_REPLY);
    struct tuple inbound = is_inbound ? p->tuple : reversed(&p->tuple);
    if (find_binding(skb, &inbound, p->ipv6) == NOT_BOUND)
        return 0;
    inbound.source_port = 0;
    const bool listens = find_binding(skb, &inbound, p->ipv6) != NOT_BOUND;
    return ASK_HOST | (listens ? 0 : ASK_EGRESS) | (listens == !!host_seems_client ? ASK_BACKWARDS : 0);
}

// Returns the `question` for the end that the host seems to be, or 0 if it is neither or both.
__noinline int ask_by_address(__u32 bank, __u32 is_tracked) {
    const struct packet *p = find_packet();
    // The kernel checks an error against its sockets. The tunnel's path MTU depends on untracked ones.
    if (!p || (is_icmp_error(p) && !is_tracked))
        return 0;
    const struct request request = request_of(p, is_tracked);
    const bool is_client =
        p->ct.flags & CT_FROM_HOST && (p->ct.flags & CT_SERVICE || is_host_address(bank, request.client));
    return is_client == is_host_address(bank, request.server) ? 0 : ASK_HOST | (is_client ? ASK_EGRESS : 0);
}

INLINE __u32 question_for_host(struct __sk_buff *skb, const struct packet *p, __u32 bank, bool is_tracked) {
    const __u32 question = ask_by_address(bank, is_tracked);
    const bool saw_start = is_tracked ? !(p->ct.ext_flags & CT_EXT_MIDSTREAM) : is_syn(p);
    if (!question || saw_start || p->tuple.protocol != IPPROTO_TCP || p->ports_unknown ||
        p->ct.flags & CT_NAT)
        return question;
    return ask_by_socket(skb, question & ASK_EGRESS);
}
