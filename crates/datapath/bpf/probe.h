// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Answers peers' health probes, and records the replies to this node's.
//
// A probe is an echo request, a UDP datagram or a SYN from one gateway IP to another. The reply leaves by the
// device that the probe came in on, so it proves a round trip on one path. Like pod traffic, it does not
// depend on the agent or pass the host's firewall.
#pragma once

#include "reply.h"

INLINE bool agent_is_in_sync(void) {
    const __u32 *until = lookup_singleton(&in_sync_until);
    return until && now_seconds() < *until;
}

INLINE bool may_be_probe(const struct packet *p) {
    return (is_probe_port(p->tuple.source_port) || is_probe_port(p->tuple.destination_port)) &&
           !is_icmp_error(p);
}

// The token is a SYN's sequence number, or else the start of the payload.
INLINE bool record_probe_reply(struct __sk_buff *skb, const struct packet *p) {
    const bool tcp = p->tuple.protocol == IPPROTO_TCP;
    __u32 token;
    if ((tcp && !(p->tcp_flags & TCP_SYN)) ||
        bpf_skb_load_bytes(skb, p->ip.payload_offset + (tcp ? TCP_SEQUENCE_OFFSET : UDP_HEADER_SIZE), &token,
                           sizeof token))
        return false;
    __u32 *answered = bpf_map_lookup_elem(&probes, &token);
    if (answered)
        *answered = true;
    return answered;
}

// Returns PASS for a packet that merely uses a probe's port.
__noinline int handle_probe(struct __sk_buff *skb) {
    const struct packet *p = find_packet();
    const struct node *node = find_node();
    if (!p || !node || p->ip.fragment != NOT_FRAGMENTED)
        return PASS;
    // This also takes the replies to pings of a peer's node address, which its kernel sends.
    if (is_probe_port(p->tuple.destination_port) && record_probe_reply(skb, p))
        return TC_ACT_SHOT;
    if (!is_probe_port(p->tuple.source_port) || !is_own_gateway(node, &p->tuple.destination) ||
        !is_peer_gateway(&p->sender))
        return PASS;
    if (p->tuple.source_port == bpf_htons(SYNC_PROBE_PORT) && !agent_is_in_sync())
        return TC_ACT_SHOT;
    return turn_into_reply(skb, p) ? drop(skb, DROP_REWRITE_FAILED) : send_back(skb, p, 0);
}
