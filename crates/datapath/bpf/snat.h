// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Source NAT in the programs, for an outside client's TCP connection to a Service's pod on another node.
//
// It is only a shortcut past the host's stack. The kernel does the same NAT, with the ports above ours,
// wherever the host has a say in forwarding or the port is taken.
#pragma once

#include "conntrack.h"

INLINE bool may_snat_in_programs(const struct packet *p, const struct node *node) {
    const bool host_has_a_say =
        !node->has_no_forward_rules || node->has_policy_routing || node->has_narrow_route;
    return !host_has_a_say && p->tuple.protocol == IPPROTO_TCP && is_syn(p);
}

// Gives the current packet's new entry the gateway IP and a port as its source. Returns whether that port is
// free. A client's port always gets the same one, so its closed connections do not use up the range.
__noinline int claim_gateway_port(struct __sk_buff *skb) {
    struct packet *p = find_packet();
    const struct node *node = find_node();
    if (!p || !node)
        return false;
    struct tuple reply = reversed(&p->ct.translated);
    reply.destination = of_family(node->gateway_ip, &reply.source);
    const __u16 offset = hash_address(&p->tuple.source, node->secret);
    reply.destination_port = nat_port(node, offset + bpf_ntohs(p->tuple.source_port));
    const struct ct_entry *holder = ct_lookup(&reply);
    if (holder && !ct_expired(holder, p->ct.last_seen) && !is_reverse_of(holder, &p->tuple))
        return false;
    if (is_host_connection(skb, &reply, p->ipv6))
        return false;
    p->ct.translated = reversed(&reply);
    return true;
}
