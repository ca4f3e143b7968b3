// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// NAT and TTL rewriting, with incremental checksum updates.
//
// Each function returns 0 on success.
#pragma once

#include "packet.h"
#include "sctp.h"

#define DONT_FRAGMENT 0x4000

#define TCP_CHECKSUM_OFFSET  16
#define UDP_CHECKSUM_OFFSET  6
#define ICMP_CHECKSUM_OFFSET 2

INLINE __u64 sum_words(const void *start, __u32 count) {
    __u64 sum = 0;
    UNROLLED for (__u32 i = 0; i < count; i++) {
        sum += ((const __u32 *)start)[i];
    }
    return sum;
}

// To a one's complement sum.
INLINE __u16 fold(__u64 sum) {
    UNROLLED for (int i = 0; i < 4; i++) {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    return sum;
}

// A tuple starts with its source and destination, side by side as in an IP header.
INLINE __u32 address_difference(const struct tuple *from, const struct tuple *to) {
    const __u32 words = 2 * sizeof(struct address) / 4;
    return fold(words * 0xffffffffull - sum_words(from, words) + sum_words(to, words));
}

// For a frame to one of Bootlace's devices.
INLINE void address_to_gateway(struct ethhdr *frame, __be16 protocol) {
    __builtin_memset(frame, GATEWAY_MAC_BYTE, 2 * ETH_ALEN);
    frame->h_source[0] = 0x02; // VXLAN drops a frame from its own MAC address as a loop.
    frame->h_proto = protocol;
}

INLINE __u32 both_ports(const struct tuple *t) {
    return *(const __u32 *)&t->source_port;
}

// With CHECKSUM_COMPLETE, skb->csum must stay right. In IPv4 the header checksum cancels the change. For
// IPv6, `flags` says whether to adjust it.
INLINE long store_addresses(struct __sk_buff *skb, bool ipv6, __u32 header, const struct tuple *to,
                            __u32 difference, __u64 flags) {
    if (ipv6)
        return bpf_skb_store_bytes(skb, header + offsetof(struct ipv6hdr, saddr), to,
                                   2 * sizeof(struct address), flags);
    __be32 pair[2] = {to->source.words[3], to->destination.words[3]};
    return bpf_skb_store_bytes(skb, header + offsetof(struct iphdr, saddr), pair, sizeof pair, 0) ||
           bpf_l3_csum_replace(skb, header + offsetof(struct iphdr, check), 0, difference, 0);
}

// The quoted transport checksum is left as it is: it may be cut off, and receivers ignore it (RFC 5508).
INLINE long rewrite_icmp_error(struct __sk_buff *skb, const struct packet *p, const struct tuple *to) {
    const __u32 checksum = p->ip.payload_offset + ICMP_CHECKSUM_OFFSET;
    const __u32 quoted_header = p->ip.payload_offset + ICMP_HEADER_SIZE;

    struct tuple scratch = reversed(to);
    __u32 difference = address_difference(&p->tuple, to);
    if (store_addresses(skb, p->ipv6, quoted_header, &scratch, difference, 0) ||
        (p->ipv6 && bpf_l4_csum_replace(skb, checksum, 0, difference, 0)) ||
        bpf_skb_store_bytes(skb, p->quoted_ports_offset, &scratch.source_port, 4, 0) ||
        bpf_l4_csum_replace(skb, checksum, both_ports(&p->tuple), both_ports(to), 4))
        return -1;

    // An error from an intermediate router keeps its source, unless it takes a path that carries no other.
    scratch = *to;
    if (!same_address(&p->sender, &p->tuple.source) && !hides_client(&p->ct))
        scratch.source = p->sender;
    const __u32 size = sizeof(struct address);
    difference = bpf_csum_diff((__be32 *)&p->sender, size, (__be32 *)&scratch, 2 * size, 0);
    difference = bpf_csum_diff((__be32 *)&p->tuple.destination, size, NULL, 0, difference);
    return store_addresses(skb, p->ipv6, p->ip.offset, &scratch, difference, BPF_F_RECOMPUTE_CSUM) ||
           (p->ipv6 && bpf_l4_csum_replace(skb, checksum, 0, difference, BPF_F_PSEUDO_HDR));
}

// For TCP and UDP. Only the kernel knows whether the checksum is complete, or is left to the card.
INLINE long update_transport_checksum(struct __sk_buff *skb, const struct packet *p, const struct tuple *to,
                                      __u32 difference) {
    const bool udp = to->protocol == IPPROTO_UDP;
    const __u32 checksum = p->ip.payload_offset + (udp ? UDP_CHECKSUM_OFFSET : TCP_CHECKSUM_OFFSET);
    const __u32 old_ports = both_ports(&p->tuple), new_ports = both_ports(to);
    const __u64 keep_zero = udp ? BPF_F_MARK_MANGLED_0 : 0;
    return bpf_l4_csum_replace(skb, checksum, 0, difference, keep_zero | BPF_F_PSEUDO_HDR) ||
           (old_ports != new_ports &&
            bpf_l4_csum_replace(skb, checksum, old_ports, new_ports, keep_zero | 4));
}

// Gives the current packet the tuple `ct.translated`.
__noinline int rewrite(struct __sk_buff *skb) {
    const struct packet *p = find_packet();
    if (!p)
        return -1;
    const struct tuple *to = &p->ct.translated;
    if (is_icmp_error(p))
        return rewrite_icmp_error(skb, p, to);

    const __u32 difference = address_difference(&p->tuple, to);
    if (store_addresses(skb, p->ipv6, p->ip.offset, to, difference, BPF_F_RECOMPUTE_CSUM))
        return -1;
    if (p->ip.fragment == LATER_FRAGMENT)
        return 0;

    const __u32 header = p->ip.payload_offset;
    if (to->protocol == IPPROTO_SCTP)
        return bpf_skb_store_bytes(skb, header, &to->source_port, 4, BPF_F_RECOMPUTE_CSUM) ||
               update_sctp_checksum(skb, &p->ip, both_ports(&p->tuple) ^ both_ports(to));
    return bpf_skb_store_bytes(skb, header, &to->source_port, 4, 0) ||
           update_transport_checksum(skb, p, to, difference);
}

// Only for ingress hooks. The kernel unshares each packet for a program that may write to it directly.
INLINE void *writable(struct __sk_buff *skb, __u32 offset, __u32 size) {
    void *direct = direct_access(skb, offset, size);
    return likely(direct)                          ? direct
           : bpf_skb_pull_data(skb, offset + size) ? NULL
                                                   : direct_access(skb, offset, size);
}

// Likewise only for ingress hooks. It saves IPv4's TCP and UDP three helper calls.
INLINE long rewrite_in_place(struct __sk_buff *skb, const struct packet *p) {
    const struct tuple *to = &p->ct.translated;
    const bool is_plain =
        !p->ipv6 && p->data_offset && p->ip.payload_offset == p->ip.offset + sizeof(struct iphdr);
    struct iphdr *header = is_plain ? direct_access(skb, p->ip.offset, sizeof *header + 4) : NULL;
    if (unlikely(!header))
        return rewrite(skb);
    const __u32 difference = fold(2 * 0xffffffffull - sum_words(&header->saddr, 2) + to->source.words[3] +
                                  to->destination.words[3]);
    header->saddr = to->source.words[3];
    header->daddr = to->destination.words[3];
    header->check = ~fold((__u16)~header->check + difference);
    *(__u32 *)(header + 1) = both_ports(to);
    return update_transport_checksum(skb, p, to, difference);
}

INLINE long set_ttl(struct __sk_buff *skb, struct packet *p, __u8 ttl) {
    const __u16 old = bpf_htons(p->ip.ttl << 8), new = bpf_htons(ttl << 8);
    p->ip.ttl = ttl;
    if (p->ipv6)
        return bpf_skb_store_bytes(skb, p->ip.offset + offsetof(struct ipv6hdr, hop_limit), &ttl, 1,
                                   BPF_F_RECOMPUTE_CSUM);
    return bpf_skb_store_bytes(skb, p->ip.offset + offsetof(struct iphdr, ttl), &ttl, 1, 0) ||
           bpf_l3_csum_replace(skb, p->ip.offset + offsetof(struct iphdr, check), old, new, 2);
}

// Clears IPv4's "don't fragment".
INLINE long allow_fragmentation(struct __sk_buff *skb, const struct packet *p) {
    const __u32 offset = p->ip.offset + offsetof(struct iphdr, frag_off);
    __be16 old;
    if (bpf_skb_load_bytes(skb, offset, &old, sizeof old))
        return -1;
    const __be16 new = old & ~bpf_htons(DONT_FRAGMENT);
    return bpf_skb_store_bytes(skb, offset, &new, sizeof new, 0) ||
           bpf_l3_csum_replace(skb, p->ip.offset + offsetof(struct iphdr, check), old, new, sizeof new);
}

// Every redirected packet passes here, so the IPv4 header is changed in place.
INLINE long decrement_ttl(struct __sk_buff *skb, struct packet *p) {
    const __u8 ttl = p->ip.ttl - 1;
    if (p->ipv6)
        return set_ttl(skb, p, ttl);
    struct iphdr *header = writable(skb, p->ip.offset, sizeof *header);
    if (!header)
        return -1;
    header->ttl = ttl;
    const __u32 sum = header->check + bpf_htons(0x100);
    header->check = sum + (sum >= 0xffff);
    return 0;
}
