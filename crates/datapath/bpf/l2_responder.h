// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Answers ARP and NDP for the LoadBalancer addresses that this node announces. They are not assigned to any
// device, so they reach no host socket. On a pod's veth it answers for the gateway: the pod has a permanent
// neighbour entry for that, but a virtual machine behind the pod has to ask.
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

// 169.254.1.1, and fe80::1.
#define POD_GATEWAY_IPV4 0xa9fe0101
#define LINK_LOCAL_IPV6  0xfe800000

enum link {
    ON_UPLINK,
    ON_POD_LINK,
};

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

// Returns whether this node answers for `address` on the link, and sets the MAC address to answer with.
INLINE bool find_own_mac(const struct __sk_buff *skb, enum link link, const struct address *address,
                         struct mac *own) {
    if (link == ON_POD_LINK) {
        const struct address gateways[2] = {mapped(bpf_htonl(POD_GATEWAY_IPV4)),
                                            {{bpf_htonl(LINK_LOCAL_IPV6), 0, 0, bpf_htonl(1)}}};
        __builtin_memset(own->bytes, GATEWAY_MAC_BYTE, ETH_ALEN);
        return same_address(address, &gateways[0]) || same_address(address, &gateways[1]);
    }
    struct announcement_key key = {.address = *address, .ifindex = skb->ifindex};
    const struct mac *announced = bpf_map_lookup_elem(&announcements, &key);
    if (!announced)
        return false;
    *own = *announced;
    return true;
}

// Turns the request into `reply`, and sends it back.
INLINE int send_reply(struct __sk_buff *skb, enum link link, const struct mac *own, const void *reply,
                      __u32 size) {
    __u8 addresses[2 * ETH_ALEN];
    __builtin_memcpy(addresses + ETH_ALEN, own->bytes, ETH_ALEN);
    if (bpf_skb_load_bytes(skb, ETH_ALEN, addresses, ETH_ALEN) ||
        bpf_skb_change_tail(skb, ETH_HLEN + size, 0) ||
        bpf_skb_store_bytes(skb, 0, addresses, sizeof addresses, 0) ||
        bpf_skb_store_bytes(skb, ETH_HLEN, reply, size, BPF_F_RECOMPUTE_CSUM))
        return drop_unparsed(DROP_REWRITE_FAILED);
    if (link == ON_POD_LINK)
        return bpf_redirect_peer(skb->ifindex, 0);
    set_mark(skb, MARK_SEEN);
    return bpf_redirect(skb->ifindex, 0);
}

// This and the next are global, to keep the messages off the caller's stack.
__noinline int reply_to_arp(struct __sk_buff *skb, __u32 link) {
    struct arp arp __attribute__((aligned(4)));
    // A request for the sender's own address is another node's gratuitous ARP.
    if (bpf_skb_load_bytes(skb, ETH_HLEN, &arp, sizeof arp) || arp.operation != bpf_htons(ARP_REQUEST) ||
        arp.protocol != bpf_htons(ETH_P_IP) || arp.hardware_size != ETH_ALEN || arp.sender == arp.target)
        return PASS;
    const struct address target = mapped(arp.target);
    struct mac own;
    if (!find_own_mac(skb, link, &target, &own))
        return PASS;

    arp.operation = bpf_htons(ARP_REPLY);
    arp.target = arp.sender;
    arp.sender = target.words[3];
    __builtin_memcpy(arp.target_mac, arp.sender_mac, ETH_ALEN);
    __builtin_memcpy(arp.sender_mac, own.bytes, ETH_ALEN);
    return send_reply(skb, link, &own, &arp, sizeof arp);
}

__noinline int reply_to_ndp(struct __sk_buff *skb, __u32 link) {
    struct ndp ndp = {};
    if (bpf_skb_load_bytes(skb, ETH_HLEN, &ndp, offsetof(struct ndp, option)) ||
        ndp.ip.nexthdr != IPPROTO_ICMPV6 || ndp.type != NEIGHBOUR_SOLICITATION ||
        ndp.ip.hop_limit != NDP_HOP_LIMIT || !is_ipv6(&ndp.target))
        return PASS;
    // Duplicate address detection has no source address to reply to.
    struct mac own;
    if (!ndp.ip.saddr.in6_u.u6_addr32[0] || !find_own_mac(skb, link, &ndp.target, &own))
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
    __builtin_memcpy(ndp.mac, own.bytes, ETH_ALEN);

    // The addresses lie just before the message; the rest of the pseudo-header is the seed.
    __u32 sum = bpf_csum_diff(NULL, 0, (__be32 *)&ndp.ip.addrs, sizeof ndp.ip.addrs + size,
                              bpf_htons(size + IPPROTO_ICMPV6));
    sum = (sum & 0xffff) + (sum >> 16);
    ndp.checksum = ~(sum + (sum >> 16));
    return send_reply(skb, link, &own, &ndp, sizeof ndp);
}

INLINE int l2_respond(struct __sk_buff *skb, enum link link) {
    if (skb->vlan_present || skb->pkt_type > PACKET_MULTICAST)
        return PASS;
    if (skb->protocol == bpf_htons(ETH_P_ARP))
        return reply_to_arp(skb, link);
    // A solicitation is small, with whatever options.
    return skb->protocol == bpf_htons(ETH_P_IPV6) && skb->len <= 128 ? reply_to_ndp(skb, link) : PASS;
}
