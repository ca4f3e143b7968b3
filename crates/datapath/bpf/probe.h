// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Answers peers' health probes, and records the replies to this node's.
//
// A probe is an echo request, a UDP datagram or a SYN from one gateway IP to another. The reply leaves by the
// device that the probe came in on, so it proves a round trip on one path. Like pod traffic, it does not
// depend on the agent or pass the host's firewall.
#pragma once

#include "forward.h"

INLINE bool is_probe_port(__be16 port) {
    return port == bpf_htons(PROBE_PORT) || port == bpf_htons(TUNNEL_PROBE_PORT);
}

INLINE bool may_be_probe(const struct packet *p) {
    return (is_probe_port(p->tuple.source_port) || is_probe_port(p->tuple.destination_port)) &&
           !is_icmp_error(p);
}

// Replaces four bytes of the transport header, whose checksum lies at `checksum`.
INLINE long replace_word(struct __sk_buff *skb, __u32 offset, __u32 checksum, __be32 old, __be32 new) {
    return bpf_skb_store_bytes(skb, offset, &new, sizeof new, 0) ||
           bpf_l4_csum_replace(skb, checksum, old, new, sizeof new);
}

INLINE long turn_into_reply(struct __sk_buff *skb, const struct packet *p) {
    const __u32 header = p->ip.payload_offset;
    const struct tuple back = reversed(&p->tuple);
    // Swapping addresses or ports changes no checksum.
    if (store_addresses(skb, p->ipv6, p->ip.offset, &back, 0, 0))
        return -1;
    if (!has_ports(back.protocol)) {
        const __u8 type = p->ipv6 ? ICMPV6_ECHO_REPLY : ICMP_ECHO_REPLY;
        return bpf_skb_store_bytes(skb, header, &type, 1, 0) ||
               bpf_l4_csum_replace(skb, header + ICMP_CHECKSUM_OFFSET, bpf_htons(p->icmp_type << 8),
                                   bpf_htons(type << 8), 2);
    }
    if (bpf_skb_store_bytes(skb, header, &back.source_port, 4, 0))
        return -1;
    if (back.protocol != IPPROTO_TCP)
        return 0;
    // Reply with a SYN-ACK, since a reset could also come from a firewall.
    const __u32 checksum = header + TCP_CHECKSUM_OFFSET;
    __be32 words[4];
    return bpf_skb_load_bytes(skb, header, words, sizeof words) ||
           replace_word(skb, header + TCP_ACK_OFFSET, checksum, words[2],
                        bpf_htonl(bpf_ntohl(words[1]) + 1)) ||
           replace_word(skb, header + TCP_FLAGS_OFFSET, checksum, words[3],
                        words[3] | bpf_htonl(TCP_ACK << 16));
}

INLINE long swap_link_addresses(struct __sk_buff *skb) {
    __u8 addresses[2 * ETH_ALEN];
    return bpf_skb_load_bytes(skb, 0, addresses + ETH_ALEN, ETH_ALEN) ||
           bpf_skb_load_bytes(skb, ETH_ALEN, addresses, ETH_ALEN) ||
           bpf_skb_store_bytes(skb, 0, addresses, sizeof addresses, 0);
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
        !find_gateway(&p->sender))
        return PASS;
    if (turn_into_reply(skb, p) || (p->ip.offset && swap_link_addresses(skb)))
        return drop(skb, DROP_REWRITE_FAILED);
    set_mark(skb, MARK_SEEN);
    return bpf_redirect(skb->ifindex, 0);
}
