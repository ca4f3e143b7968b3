// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// With encryption on, pod traffic between nodes must use the WireGuard device. This drops it on all other
// devices, in both directions, even if that device, its routes or the agent are gone.
#pragma once

#include "events.h"

#define VLAN_ID_BITS 0x0fff

struct address_pair {
    struct address source;
    struct address destination;
};

// Reads only the addresses, so that malformed later headers cannot evade the check.
INLINE bool read_addresses(struct __sk_buff *skb, __u32 link_header, struct address_pair *addresses) {
    if (skb->protocol == bpf_htons(ETH_P_IPV6))
        return !bpf_skb_load_bytes(skb, link_header + offsetof(struct ipv6hdr, saddr), addresses,
                                   sizeof *addresses);
    __be32 ipv4[2];
    if (skb->protocol != bpf_htons(ETH_P_IP) ||
        bpf_skb_load_bytes(skb, link_header + offsetof(struct iphdr, saddr), ipv4, sizeof ipv4))
        return false;
    *addresses = (struct address_pair){mapped(ipv4[0]), mapped(ipv4[1])};
    return true;
}

// The VLAN device's own hook checks such a packet. VLAN 0 is only a priority tag.
INLINE bool is_on_a_vlan(const struct __sk_buff *skb) {
    return skb->vlan_present && skb->vlan_tci & VLAN_ID_BITS;
}

// This and the next return a `drop_reason`.
__noinline int check_egress_cleartext(struct __sk_buff *skb, __u32 link_header) {
    struct address_pair addresses;
    if (is_on_a_vlan(skb) || !read_addresses(skb, link_header, &addresses))
        return DROP_NONE;
    switch (kind_of(&addresses.destination)) {
    case RANGE_PEER_PODS:
        return DROP_CLEARTEXT;
    case RANGE_KEYLESS:
        return DROP_NO_KEY;
    case RANGE_SERVICES:
        return DROP_NO_ROUTE;
    default:
        return DROP_NONE;
    }
}

__noinline int check_ingress_cleartext(struct __sk_buff *skb, __u32 link_header) {
    struct address_pair addresses;
    if (is_on_a_vlan(skb) || skb->pkt_type == PACKET_OTHERHOST)
        return DROP_NONE;
    // The kernel would strip nested VLAN 0 tags and accept the inner packet without running this hook again.
    if (skb->protocol == bpf_htons(ETH_P_8021Q) || skb->protocol == bpf_htons(ETH_P_8021AD))
        return DROP_CLEARTEXT;
    if (!read_addresses(skb, link_header, &addresses))
        return DROP_NONE;
    const enum range_kind kind = kind_of(&addresses.source);
    const bool claims_pod = kind == RANGE_PEER_PODS || kind == RANGE_LOCAL_PODS || kind == RANGE_KEYLESS;
    // A peer that does not know this node yet treats our pods as external, and masquerades in cleartext.
    return claims_pod || (kind == RANGE_PEER && kind_of(&addresses.destination) == RANGE_LOCAL_PODS)
               ? DROP_CLEARTEXT
               : DROP_NONE;
}

INLINE int pass_or_drop(struct __sk_buff *skb, __u32 link_header, enum drop_reason reason) {
    if (!reason)
        return PASS;
    return parse_packet(skb, link_header) ? drop(skb, reason) : drop_unparsed(reason);
}

INLINE int drop_ingress_cleartext(struct __sk_buff *skb, __u32 link_header) {
    return pass_or_drop(skb, link_header, check_ingress_cleartext(skb, link_header));
}

INLINE int drop_egress_cleartext(struct __sk_buff *skb, __u32 link_header) {
    return pass_or_drop(skb, link_header, check_egress_cleartext(skb, link_header));
}
