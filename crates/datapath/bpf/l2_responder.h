// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Answers ARP and NDP for the LoadBalancer addresses that this node announces. They are not assigned to any
// device, so they reach no host socket.
#pragma once

#include "forward.h"

#define ARP_REQUEST 1
#define ARP_REPLY   2

#define NEIGHBOUR_SOLICITATION  135
#define NEIGHBOUR_ADVERTISEMENT 136
#define SOLICITED_AND_OVERRIDE  0x60000000
#define TARGET_MAC_OPTION       2
// Proves that no router forwarded the packet.
#define NDP_HOP_LIMIT 255

struct arp {
    __be16 hardware;
    __be16 protocol;
    __u8 hardware_size;
    __u8 protocol_size;
    __be16 operation;
    __u8 sender_mac[ETH_ALEN];
    __be32 sender;
    __u8 target_mac[ETH_ALEN];
    __be32 target;
} __attribute__((packed));

struct ndp {
    struct ipv6hdr ip;
    __u8 type;
    __u8 code;
    __sum16 checksum;
    __be32 flags;
    struct address target;
    // A solicitation may end here.
    __u8 option;
    __u8 option_size;
    __u8 mac[ETH_ALEN];
};

INLINE const struct mac *find_announcement(const struct __sk_buff *skb, const struct address *address) {
    struct announcement_key key = {.address = *address, .ifindex = skb->ifindex};
    return bpf_map_lookup_elem(&announcements, &key);
}

// Turns the request into `reply`, and sends it back.
INLINE int send_reply(struct __sk_buff *skb, const struct mac *own, const void *reply, __u32 size) {
    __u8 addresses[2 * ETH_ALEN];
    __builtin_memcpy(addresses + ETH_ALEN, own->bytes, ETH_ALEN);
    if (bpf_skb_load_bytes(skb, ETH_ALEN, addresses, ETH_ALEN) ||
        bpf_skb_change_tail(skb, ETH_HLEN + size, 0) ||
        bpf_skb_store_bytes(skb, 0, addresses, sizeof addresses, 0) ||
        bpf_skb_store_bytes(skb, ETH_HLEN, reply, size, BPF_F_RECOMPUTE_CSUM))
        return drop_unparsed(DROP_REWRITE_FAILED);
    set_mark(skb, MARK_SEEN);
    return bpf_redirect(skb->ifindex, 0);
}

INLINE int reply_to_arp(struct __sk_buff *skb) {
    struct arp arp __attribute__((aligned(4)));
    // A request for the sender's own address is another node's gratuitous ARP.
    if (bpf_skb_load_bytes(skb, ETH_HLEN, &arp, sizeof arp) || arp.operation != bpf_htons(ARP_REQUEST) ||
        arp.protocol != bpf_htons(ETH_P_IP) || arp.hardware_size != ETH_ALEN || arp.sender == arp.target)
        return PASS;
    const struct address target = mapped(arp.target);
    const struct mac *own = find_announcement(skb, &target);
    if (!own)
        return PASS;

    arp.operation = bpf_htons(ARP_REPLY);
    arp.target = arp.sender;
    arp.sender = target.words[3];
    __builtin_memcpy(arp.target_mac, arp.sender_mac, ETH_ALEN);
    __builtin_memcpy(arp.sender_mac, own->bytes, ETH_ALEN);
    return send_reply(skb, own, &arp, sizeof arp);
}

INLINE int reply_to_ndp(struct __sk_buff *skb) {
    struct ndp ndp = {};
    if (bpf_skb_load_bytes(skb, ETH_HLEN, &ndp, offsetof(struct ndp, option)) ||
        ndp.ip.nexthdr != IPPROTO_ICMPV6 || ndp.type != NEIGHBOUR_SOLICITATION ||
        ndp.ip.hop_limit != NDP_HOP_LIMIT || !is_ipv6(&ndp.target))
        return PASS;
    // Duplicate address detection has no source address to reply to.
    const struct mac *own = find_announcement(skb, &ndp.target);
    if (!own || !ndp.ip.saddr.in6_u.u6_addr32[0])
        return PASS;

    const __u32 size = sizeof ndp - sizeof ndp.ip;
    ndp.ip.payload_len = bpf_htons(size);
    ndp.ip.daddr = ndp.ip.saddr;
    __builtin_memcpy(&ndp.ip.saddr, &ndp.target, sizeof ndp.target);
    ndp.type = NEIGHBOUR_ADVERTISEMENT;
    ndp.checksum = 0;
    ndp.flags = bpf_htonl(SOLICITED_AND_OVERRIDE);
    ndp.option = TARGET_MAC_OPTION;
    ndp.option_size = 1;
    __builtin_memcpy(ndp.mac, own->bytes, ETH_ALEN);

    // The addresses lie just before the message; the rest of the pseudo-header is the seed.
    __u32 sum = bpf_csum_diff(NULL, 0, (__be32 *)&ndp.ip.addrs, sizeof ndp.ip.addrs + size,
                              bpf_htons(size + IPPROTO_ICMPV6));
    sum = (sum & 0xffff) + (sum >> 16);
    ndp.checksum = ~(sum + (sum >> 16));
    return send_reply(skb, own, &ndp, sizeof ndp);
}

INLINE int l2_respond(struct __sk_buff *skb) {
    if (skb->vlan_present || skb->pkt_type > PACKET_MULTICAST)
        return PASS;
    if (skb->protocol == bpf_htons(ETH_P_ARP))
        return reply_to_arp(skb);
    // A solicitation is small, with whatever options.
    return skb->protocol == bpf_htons(ETH_P_IPV6) && skb->len <= 128 ? reply_to_ndp(skb) : PASS;
}
