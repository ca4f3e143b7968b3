// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Answers ARP and NDP for the LoadBalancer addresses that this node announces. They are not assigned to any
// device, so they reach no host socket. On a pod's veth it answers for the gateway: the pod has a permanent
// neighbour entry for that, but a virtual machine behind the pod has to ask.
//
// Other nodes ask too, with a tag, to learn whether the address has a holder. See the model's
// announce/election.rs.
#pragma once

#include "reply.h"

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
    // The host asks for an address that it announces itself.
    ON_UPLINK_EGRESS,
    ON_POD_LINK,
};

struct trailer {
    __be32 magic;
    struct tag tag;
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
    struct trailer trailer;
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
    struct trailer trailer;
};

INLINE const struct announcement *find_announcement(const struct __sk_buff *skb,
                                                    const struct address *address) {
    const struct announcement_key key = {.address = *address, .ifindex = skb->ifindex};
    return bpf_map_lookup_elem(&announcements, &key);
}

// A macvlan device's frames leave by the same hook, with another address.
INLINE bool is_from_mac(struct __sk_buff *skb, const struct mac *mac) {
    __u16 source[3];
    const __u16 *own = (const __u16 *)mac;
    return !bpf_skb_load_bytes(skb, ETH_ALEN, source, sizeof source) && source[0] == own[0] &&
           source[1] == own[1] && source[2] == own[2];
}

INLINE bool is_tagged(const struct trailer *trailer) {
    return trailer->magic == bpf_htonl(TAG_MAGIC);
}

// Returns whether this node answers the request for `address`. If so, sets the MAC address to answer with,
// and puts its own tag in the trailer.
INLINE bool answers(struct __sk_buff *skb, enum link link, const struct address *address, struct mac *own,
                    struct trailer *trailer) {
    if (link == ON_POD_LINK) {
        const struct address gateways[2] = {mapped(bpf_htonl(POD_GATEWAY_IPV4)),
                                            {{bpf_htonl(LINK_LOCAL_IPV6), 0, 0, bpf_htonl(1)}}};
        __builtin_memset(own->bytes, GATEWAY_MAC_BYTE, ETH_ALEN);
        return same_address(address, &gateways[0]) || same_address(address, &gateways[1]);
    }
    const struct announcement *announced = find_announcement(skb, address);
    if (!announced)
        return false;
    *own = announced->mac;
    if (link == ON_UPLINK_EGRESS)
        return !is_tagged(trailer) && is_from_mac(skb, own);
    if (!is_tagged(trailer))
        return true;
    // Silence lets a fitter node take over, while clients are still answered.
    if (is_second_pass(skb) || (trailer->tag.fitness & ~TAG_CLAIMS) > announced->tag.fitness)
        return false;
    // The agent hears every probe.
    requeue_for_second_pass(skb);
    trailer->tag = announced->tag;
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
    if (link == ON_UPLINK_EGRESS)
        return bpf_redirect(skb->ifindex, BPF_F_INGRESS);
    set_mark(skb, MARK_SEEN);
    return bpf_redirect(skb->ifindex, 0);
}

// This and the next are global, to keep the messages off the caller's stack.
__noinline int reply_to_arp(struct __sk_buff *skb, __u32 link) {
    struct arp arp __attribute__((aligned(4)));
    const __u32 plain_size = offsetof(struct arp, trailer);
    // A request for the sender's own address is another node's gratuitous ARP.
    if (bpf_skb_load_bytes(skb, ETH_HLEN, &arp, plain_size) || arp.operation != bpf_htons(ARP_REQUEST) ||
        arp.protocol != bpf_htons(ETH_P_IP) || arp.hardware_size != ETH_ALEN || arp.sender == arp.target)
        return PASS;
    // Zeroed if there is none.
    struct trailer trailer;
    bpf_skb_load_bytes(skb, ETH_HLEN + plain_size, &trailer, sizeof trailer);
    const struct address target = mapped(arp.target);
    struct mac own;
    if (!answers(skb, link, &target, &own, &trailer))
        return PASS;

    arp.operation = bpf_htons(ARP_REPLY);
    arp.target = arp.sender;
    arp.sender = target.words[3];
    __builtin_memcpy(arp.target_mac, arp.sender_mac, ETH_ALEN);
    __builtin_memcpy(arp.sender_mac, own.bytes, ETH_ALEN);
    arp.trailer = trailer;
    return send_reply(skb, link, &own, &arp, is_tagged(&trailer) ? sizeof arp : plain_size);
}

__noinline int reply_to_ndp(struct __sk_buff *skb, __u32 link) {
    struct ndp ndp = {};
    if (bpf_skb_load_bytes(skb, ETH_HLEN, &ndp, offsetof(struct ndp, option)) ||
        ndp.ip.nexthdr != IPPROTO_ICMPV6 || ndp.type != NEIGHBOUR_SOLICITATION ||
        ndp.ip.hop_limit != NDP_HOP_LIMIT || !is_ipv6(&ndp.target))
        return PASS;
    const __u32 plain_size = offsetof(struct ndp, trailer);
    bpf_skb_load_bytes(skb, ETH_HLEN + plain_size, &ndp.trailer, sizeof ndp.trailer);
    // Duplicate address detection has no source address to reply to.
    struct mac own;
    if (!ndp.ip.saddr.in6_u.u6_addr32[0] || !answers(skb, link, &ndp.target, &own, &ndp.trailer))
        return PASS;

    const __u32 size = (is_tagged(&ndp.trailer) ? sizeof ndp : plain_size) - sizeof ndp.ip;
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
    return send_reply(skb, link, &own, &ndp, sizeof ndp.ip + size);
}

// For the current packet, at an uplink's egress.
__noinline int answer_own_icmp(struct __sk_buff *skb) {
    const struct packet *p = find_packet();
    if (!p || p->ip.fragment != NOT_FRAGMENTED)
        return PASS;
    if (p->icmp_type == NEIGHBOUR_SOLICITATION)
        return reply_to_ndp(skb, ON_UPLINK_EGRESS);
    return is_echo_request(p) && find_announcement(skb, &p->tuple.destination)
               ? answer_echo(skb, BPF_F_INGRESS)
               : PASS;
}

INLINE int l2_respond(struct __sk_buff *skb, enum link link) {
    if (skb->vlan_present || skb->pkt_type > PACKET_MULTICAST)
        return PASS;
    if (unlikely(skb->protocol == bpf_htons(ETH_P_ARP)))
        return reply_to_arp(skb, link);
    // A solicitation is small, with whatever options.
    return skb->protocol == bpf_htons(ETH_P_IPV6) && skb->len <= 128 ? reply_to_ndp(skb, link) : PASS;
}
