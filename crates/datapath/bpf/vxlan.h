// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Pushes and pops VXLAN's headers without the VXLAN device, for TCP and UDP over an IPv4 underlay.
//
// The device gets what has no lease, and what the kernel cannot handle here. That needs no other probe:
// `bpf_skb_adjust_room` refuses flags that it does not know before it changes anything.
#pragma once

#include "events.h"
#include "rewrite.h"
#include "tunnel_lease.h"

#define TUNNEL_VNI      1
#define TUNNEL_TTL      64
#define VXLAN_HAS_VNI   0x08000000
#define ECN_CAPABLE     0x02
#define ECN_CONGESTED   0x03
#define MAX_IPV4_LENGTH 0xffff

// Flags of `bpf_skb_adjust_room` that older headers lack. The first two came with Linux 5.13 and 6.3.
#define ENCAP_L2_ETH  (1ull << 6)
#define DECAP_L3_IPV6 (1ull << 8)
#define DECAP_L4_UDP  (1ull << 10)

// What lies between a tunnel packet's outer Ethernet header and its inner IP header.
struct vxlan_headers {
    struct iphdr ip;
    __be16 source_port;
    __be16 destination_port;
    __be16 length;
    __be16 checksum;
    __be32 flags;
    __be32 vni;
    struct ethhdr inner;
} __attribute__((packed, aligned(2)));

INLINE __u8 ecn_of(const void *ip_header, bool ipv6) {
    return ((const __u8 *)ip_header)[1] >> (ipv6 ? 4 : 0) & ECN_BITS;
}

INLINE bool can_encapsulate(const struct __sk_buff *skb, const struct packet *p) {
    const bool is_plain = p->data_offset && p->ip.offset == ETH_HLEN && p->ip.fragment == NOT_FRAGMENTED;
    const bool can_segment = p->tuple.protocol == IPPROTO_TCP &&
                             skb->len - ETH_HLEN <= MAX_IPV4_LENGTH - sizeof(struct vxlan_headers);
    // Another program's mark may choose the outer packet's route.
    return is_plain && (!skb->gso_size || can_segment) && !(skb->mark & ~MARK_BITS);
}

// The first of `count` consecutive ones, as GRO expects at the peer.
INLINE __be16 take_ip_ids(struct tunnel_sender *sender, __u32 count) {
    const __u16 first = sender->next_id ?: bpf_get_prandom_u32();
    sender->next_id = first + (count ?: 1);
    return bpf_htons(first);
}

// Sends the current packet to `peer`. PASS leaves it unchanged, for the device.
__noinline int encapsulate(struct __sk_buff *skb, __u32 peer) {
    const struct node *node = find_node();
    const struct packet *p = find_packet();
    struct tunnel_sender *sender = lookup_singleton(&tunnel_sender);
    const struct tunnel_hop *hop = find_tunnel_hop(peer);
    const __u8 *start = direct_access(skb, ETH_HLEN, 2);
    if (!node || !p || !sender || !hop || !start || !can_encapsulate(skb, p) ||
        frame_size(skb, p) > hop->longest)
        return PASS;
    sender->awaited_peer = 0;

    const __u8 ecn = ecn_of(start, p->ipv6);
    const __u16 length = skb->len - ETH_HLEN + sizeof(struct vxlan_headers);
    // The UDP checksum stays zero: the kernel could not be asked to compute one for each segment.
    struct vxlan_headers headers __attribute__((aligned(8))) = {
        .ip = {.version = 4, .ihl = sizeof headers.ip / 4, .ttl = TUNNEL_TTL, .protocol = IPPROTO_UDP},
        .destination_port = node->tunnel_port,
        .length = bpf_htons(length - sizeof headers.ip),
        .flags = bpf_htonl(VXLAN_HAS_VNI),
        .vni = bpf_htonl(TUNNEL_VNI << 8),
    };
    headers.ip.tos = ecn == ECN_CONGESTED ? ECN_CAPABLE : ecn;
    headers.ip.tot_len = bpf_htons(length);
    headers.ip.id = take_ip_ids(sender, skb->gso_segs);
    headers.ip.saddr = hop->source;
    headers.ip.daddr = peer;
    headers.ip.check = ~fold(sum_words(&headers, sizeof headers.ip / 4));
    headers.source_port = tunnel_source_port(bpf_get_hash_recalc(skb));
    address_to_gateway(&headers.inner, skb->protocol);

    const __u64 flags = BPF_F_ADJ_ROOM_FIXED_GSO | BPF_F_ADJ_ROOM_ENCAP_L3_IPV4 |
                        BPF_F_ADJ_ROOM_ENCAP_L4_UDP | ENCAP_L2_ETH | BPF_F_ADJ_ROOM_ENCAP_L2(ETH_HLEN);
    if (bpf_skb_adjust_room(skb, sizeof headers, BPF_ADJ_ROOM_MAC, flags))
        return PASS;
    struct ethhdr *frame = bpf_skb_store_bytes(skb, ETH_HLEN, &headers, sizeof headers, BPF_F_RECOMPUTE_CSUM)
                               ? NULL
                               : direct_access(skb, 0, sizeof *frame);
    if (!frame)
        return drop_unparsed(DROP_REWRITE_FAILED);
    __builtin_memcpy(frame, hop->macs, sizeof hop->macs);
    frame->h_proto = bpf_htons(ETH_P_IP);
    skb->mark = MARK_SEEN;
    return bpf_redirect(hop->ifindex, 0);
}

#define INNER_OFFSET (ETH_HLEN + sizeof(struct vxlan_headers))

// What decides whether an inner packet needs the device.
struct inner_packet {
    __be16 ports[2];
    __u8 protocol;
    __u8 ecn;
};

INLINE bool read_inner_ipv4(struct __sk_buff *skb, struct inner_packet *inner) {
    const struct iphdr *ip = writable(skb, INNER_OFFSET, sizeof *ip + sizeof inner->ports);
    if (!ip || ip->ihl != sizeof *ip / 4 || ip->frag_off & ~bpf_htons(DONT_FRAGMENT))
        return false;
    const __be16 *ports = (const __be16 *)(ip + 1);
    *inner = (struct inner_packet){{ports[0], ports[1]}, ip->protocol, ecn_of(ip, false)};
    return true;
}

INLINE bool read_inner_ipv6(struct __sk_buff *skb, struct inner_packet *inner) {
    const struct ipv6hdr *ip = writable(skb, INNER_OFFSET, sizeof *ip + sizeof inner->ports);
    if (!ip)
        return false;
    const __be16 *ports = (const __be16 *)(ip + 1);
    *inner = (struct inner_packet){{ports[0], ports[1]}, ip->nexthdr, ecn_of(ip, true)};
    return true;
}

INLINE bool pop_vxlan_headers(struct __sk_buff *skb) {
    const struct vxlan_headers *outer = writable(skb, ETH_HLEN, sizeof *outer);
    if (!outer || outer->flags != bpf_htonl(VXLAN_HAS_VNI) || outer->vni != bpf_htonl(TUNNEL_VNI << 8))
        return false;
    const bool is_congested = (outer->ip.tos & ECN_BITS) == ECN_CONGESTED;
    const bool ipv6 = outer->inner.h_proto == bpf_htons(ETH_P_IPV6);
    struct inner_packet inner;
    if (ipv6 ? !read_inner_ipv6(skb, &inner)
             : outer->inner.h_proto != bpf_htons(ETH_P_IP) || !read_inner_ipv4(skb, &inner))
        return false;
    // Fragments are requeued on the device, and probes are answered through it.
    const bool is_plain = inner.protocol == IPPROTO_TCP || (inner.protocol == IPPROTO_UDP && !skb->gso_size);
    if (!is_plain || is_probe_port(inner.ports[0]) || is_probe_port(inner.ports[1]) ||
        (is_congested && !inner.ecn))
        return false;

    // Without DECAP_L4_UDP, a GSO packet would still be a tunnel's to any pod that forwards it.
    const __s32 change = -(__s32)sizeof *outer;
    const __u64 flags = BPF_F_ADJ_ROOM_FIXED_GSO | BPF_F_ADJ_ROOM_NO_CSUM_RESET | (ipv6 ? DECAP_L3_IPV6 : 0);
    if (bpf_skb_adjust_room(skb, change, BPF_ADJ_ROOM_MAC, flags | DECAP_L4_UDP) &&
        (skb->gso_size || bpf_skb_adjust_room(skb, change, BPF_ADJ_ROOM_MAC, flags)))
        return false;
    // The card may have verified only the outer checksum.
    bpf_csum_level(skb, BPF_CSUM_LEVEL_DEC);
    if (is_congested)
        bpf_skb_ecn_set_ce(skb);
    return true;
}

// For the current packet, which is for the tunnel's port. Returns its peer if only the inner packet is left.
// Zero leaves it unchanged, for the device.
__noinline __u32 decapsulate(struct __sk_buff *skb) {
    const struct packet *p = find_packet();
    if (!p || p->ipv6)
        return 0;
    const __be32 peer = p->tuple.source.words[3];
    struct accepted_peer *accepted = accepted_peer_slot(peer);
    if (!accepted || accepted->source != peer || !is_leased(accepted->seen_at))
        return 0;
    if (accepted->ifindex == skb->ifindex && accepted->destination == p->tuple.destination.words[3] &&
        p->ip.payload_offset == ETH_HLEN + sizeof(struct iphdr) && p->ip.fragment == NOT_FRAGMENTED &&
        !is_icmp_error(p) && pop_vxlan_headers(skb))
        return peer;
    // The device queues this packet, and the next must not overtake it.
    accepted->source = 0;
    return 0;
}
