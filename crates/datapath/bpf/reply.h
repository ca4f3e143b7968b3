// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Makes replies out of the packets that they answer, and sends them back.
#pragma once

#include "forward.h"

#define DEFAULT_TTL 64
#define MAX_TTL     255

struct tcp_header {
    __be32 ports;
    __be32 sequence;
    __be32 ack;
    __u8 data_offset;
    __u8 flags;
    __be16 window;
    __be32 checksum_and_urgent;
};

struct udp_header {
    __be32 ports;
    __be16 length;
    __be16 checksum;
};

// A packet in the making. `write_draft` fills in the ports, UDP's length and the checksum.
struct draft {
    struct tuple tuple;
    union {
        struct tcp_header tcp;
        struct udp_header udp;
        __u32 words[(sizeof(struct tcp_header) + HEALTH_RESPONSE_SIZE) / 4];
    };
};

SCRATCH(draft_scratch, struct draft);

INLINE struct draft *new_draft(const struct tuple *tuple) {
    struct draft *draft = lookup_singleton(&draft_scratch);
    if (draft) {
        draft->tuple = *tuple;
        draft->tcp = (struct tcp_header){.data_offset = sizeof draft->tcp / 4 << 4};
    }
    return draft;
}

INLINE long write_ip_header(struct __sk_buff *skb, const struct packet *p, const struct tuple *t, __u32 size,
                            __u8 ttl) {
    if (p->ipv6) {
        struct ipv6hdr ip = {
            .version = 6, .payload_len = bpf_htons(size), .nexthdr = t->protocol, .hop_limit = ttl};
        return bpf_skb_store_bytes(skb, p->ip.offset, &ip, offsetof(struct ipv6hdr, saddr), 0) ||
               store_addresses(skb, true, p->ip.offset, t, 0, 0);
    }
    struct iphdr ip = {
        .version = 4,
        .ihl = sizeof ip / 4,
        .tot_len = bpf_htons(sizeof ip + size),
        .frag_off = bpf_htons(DONT_FRAGMENT),
        .ttl = ttl,
        .protocol = t->protocol,
    };
    ip.saddr = t->source.words[3];
    ip.daddr = t->destination.words[3];
    const __u32 sum = bpf_csum_diff(NULL, 0, (__be32 *)&ip, sizeof ip, 0);
    return bpf_skb_store_bytes(skb, p->ip.offset, &ip, sizeof ip, 0) ||
           bpf_l3_csum_replace(skb, p->ip.offset + offsetof(struct iphdr, check), 0, sum, 0);
}

// Replaces the packet, from its IP header on, with `size` bytes of the draft. The protocol must stay the
// same, since a device may still be told to finish the checksum where the old packet had it.
INLINE long write_draft(struct __sk_buff *skb, struct packet *p, struct draft *draft, __u32 size, __u8 ttl) {
    const struct tuple *t = &draft->tuple;
    const bool udp = t->protocol == IPPROTO_UDP;
    draft->udp.ports = both_ports(t);
    if (udp)
        draft->udp.length = bpf_htons(size);
    const __u32 header = p->ip.offset + (p->ipv6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr));
    if (bpf_skb_change_tail(skb, header + size, 0) || write_ip_header(skb, p, t, size, ttl) ||
        bpf_skb_store_bytes(skb, header, draft->words, size, 0))
        return -1;
    p->ip.ttl = ttl;
    p->ip.fragment = NOT_FRAGMENTED;

    const __u32 checksum = header + (udp ? UDP_CHECKSUM_OFFSET : TCP_CHECKSUM_OFFSET);
    const __u32 pseudo_header =
        bpf_csum_diff(NULL, 0, (__be32 *)t, 2 * sizeof(struct address), bpf_htons(size + t->protocol));
    return bpf_l4_csum_replace(skb, checksum, 0, pseudo_header, BPF_F_PSEUDO_HDR) ||
           bpf_l4_csum_replace(skb, checksum, 0, bpf_csum_diff(NULL, 0, draft->words, size, 0),
                               udp ? BPF_F_MARK_MANGLED_0 | BPF_F_MARK_ENFORCE : 0);
}

// Replaces four bytes of the transport header, whose checksum lies at `checksum`.
INLINE long replace_word(struct __sk_buff *skb, __u32 offset, __u32 checksum, __be32 old, __be32 new) {
    return bpf_skb_store_bytes(skb, offset, &new, sizeof new, 0) ||
           bpf_l4_csum_replace(skb, checksum, old, new, sizeof new);
}

// For an echo request, a datagram or a SYN.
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

// To the neighbour that the packet came from. `direction` is BPF_F_INGRESS if it was on its way out.
INLINE int send_back(struct __sk_buff *skb, const struct packet *p, __u64 direction) {
    if (p->ip.offset && swap_link_addresses(skb))
        return drop(skb, DROP_REWRITE_FAILED);
    set_mark(skb, direction == BPF_F_INGRESS ? 0 : MARK_SEEN);
    return bpf_redirect(skb->ifindex, direction);
}

__noinline int answer_echo(struct __sk_buff *skb, __u64 direction) {
    struct packet *p = find_packet();
    if (!p || turn_into_reply(skb, p) || set_ttl(skb, p, DEFAULT_TTL))
        return drop(skb, DROP_REWRITE_FAILED);
    return send_back(skb, p, direction);
}
