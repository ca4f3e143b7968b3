// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The entry points, named for where they attach. Each makes the checks that are particular to its device, and
// then calls ingress.h or egress.h.
//
// Ingress and egress are tc's directions, as the host sees them: what a pod sends is ingress on its veth.
// Only policy.h uses the words from the pod's side.
//
// A `__noinline` function that is not static is a global function. The verifier checks it once, apart from
// its callers, which keeps the programs within the limits of older kernels.

#include "antispoof.h"
#include "bandwidth.h"
#include "bfd.h"
#include "egress.h"
#include "health_check.h"
#include "ingress.h"
#include "l2_responder.h"
#include "socket_lb.h"
#include "tunnel_source.h"

#define ICMPV6_PACKET_TOO_BIG 2

char LICENSE[] SEC("license") = "Dual BSD/GPL";

// MLD reports and router solicitations, which every new link produces. They are not counted as drops.
INLINE bool is_link_local_multicast(const struct packet *p) {
    return p->ipv6 && bpf_ntohl(p->tuple.destination.words[0]) >> 16 == 0xff02;
}

// Ingress of a pod's veth, on the host's side.
SEC("classifier") int from_pod(struct __sk_buff *skb) {
    const int verdict = l2_respond(skb, ON_POD_LINK);
    if (unlikely(verdict != PASS))
        return verdict;
    const struct node *node = find_node();
    struct packet *p = parse_packet(skb, ETH_HLEN);
    if (unlikely(!node || !p))
        return drop(skb, DROP_MALFORMED);
    if (unlikely(is_link_local_multicast(p)))
        return TC_ACT_SHOT;
    const struct pod *sender = find_sender(skb->ifindex, &p->sender);
    if (!sender || !same_address(&p->sender, &p->tuple.source))
        return drop(skb, DROP_SPOOFED_SOURCE);
    if (unlikely(skb->mark == MARK_FROM_DNS_PROXY)) {
        p->from_dns_proxy = true;
        skb->mark = 0;
    }
    if (sender->egress_limit && exceeds_egress_limit(skb, sender->egress_limit))
        return drop(skb, DROP_BANDWIDTH);
    return handle_ingress(skb, p, node, FROM_POD);
}

// Ingress of `lace_dns`.
SEC("classifier") int from_dns_proxy(struct __sk_buff *skb) {
    struct packet *p = parse_packet(skb, ETH_HLEN);
    return p ? receive_from_dns_proxy(skb, p) : TC_ACT_SHOT;
}

// Ingress of the VXLAN device.
SEC("classifier") int from_tunnel(struct __sk_buff *skb) {
    const struct node *node = find_node();
    struct packet *p = parse_packet(skb, ETH_HLEN);
    if (unlikely(!node || !p))
        return drop(skb, DROP_MALFORMED);
    const enum drop_reason reason = admit_from_device(skb);
    return reason ? drop(skb, reason) : handle_ingress(skb, p, node, FROM_TUNNEL);
}

// Ingress of the WireGuard device, which has already checked the source against the peer's allowed IPs.
SEC("classifier") int from_wireguard(struct __sk_buff *skb) {
    const struct node *node = find_node();
    struct packet *p = parse_packet(skb, 0);
    if (unlikely(!node || !p))
        return drop(skb, DROP_MALFORMED);
    // The agent updates the allowed IPs slightly later than `ranges`.
    if (kind_of(&p->sender) != RANGE_PEER_PODS)
        return drop(skb, DROP_FOREIGN_TUNNEL);
    return handle_ingress(skb, p, node, FROM_TUNNEL);
}

// A peer sends "packet too big" when a datagram to its address does not fit the backend pod. The kernel would
// apply that MTU to tunnel packets for the same address, and over IPv6 drop the larger ones.
INLINE bool would_lower_tunnel_mtu(struct __sk_buff *skb, const struct packet *p, const struct node *node) {
    __u8 type;
    if (!p->ipv6 || !is_icmp_error(p) || !node->tunnel_port ||
        bpf_skb_load_bytes(skb, p->ip.payload_offset, &type, sizeof type) || type != ICMPV6_PACKET_TOO_BIG)
        return false;
    const struct range *peer = find_range(&p->sender);
    return peer && peer->kind == RANGE_PEER && same_address(&peer->owner, &p->tuple.source);
}

// For the packets that end at this hook.
INLINE int take_at_uplink(struct __sk_buff *skb, const struct packet *p, const struct node *node) {
    if (would_lower_tunnel_mtu(skb, p, node))
        return drop(skb, DROP_TUNNEL_MTU);
    return may_be_bfd(p) ? answer_bfd(skb) : may_be_health_check(p) ? answer_health_check(skb) : PASS;
}

INLINE int uplink_ingress(struct __sk_buff *skb, __u32 link_header, bool is_bridge) {
    if (encrypts && drop_ingress_cleartext(skb, link_header) != PASS)
        return TC_ACT_SHOT;
    const struct node *node = find_node();
    struct packet *p = parse_packet(skb, link_header);
    if (!node || skb->pkt_type == PACKET_OTHERHOST)
        return PASS;
    if (!p)
        return is_ip(skb) && host_is_isolated() ? drop(skb, DROP_MALFORMED) : PASS;
    // The kernel takes UDP for the host's address from a broadcast frame too.
    if (skb->pkt_type != PACKET_HOST && !is_for_isolated_host())
        return PASS;
    const bool may_decapsulate =
        !encrypts && link_header && !is_bridge && is_for_tunnel_port(&p->tuple, node);
    const __be32 peer = may_decapsulate ? decapsulate(skb) : 0;
    if (peer) {
        const enum drop_reason reason = admit_decapsulated(skb, peer);
        if (reason)
            return drop(skb, reason);
    } else {
        // A first fragment goes on, since later ones may be waiting for it.
        if (is_for_tunnel_port(&p->tuple, node) && p->ip.fragment == NOT_FRAGMENTED &&
            kind_of(&p->sender) == RANGE_PEER)
            return PASS;
        const int verdict = take_at_uplink(skb, p, node);
        if (unlikely(verdict != PASS))
            return verdict;
        p->from_bridge = is_bridge;
    }
    return handle_ingress(skb, p, node, FROM_UPLINK);
}

INLINE int ethernet_ingress(struct __sk_buff *skb, bool is_bridge) {
    // The kernel would remove a priority tag right after this hook, and deliver on the same device.
    if (skb->vlan_present && !is_on_a_vlan(skb))
        bpf_skb_vlan_pop(skb);
    const int verdict = l2_respond(skb, ON_UPLINK);
    return verdict == PASS ? uplink_ingress(skb, ETH_HLEN, is_bridge) : verdict;
}

// Ingress of each device by which clients may reach the node.
SEC("classifier") int from_uplink(struct __sk_buff *skb) {
    return ethernet_ingress(skb, false);
}

SEC("classifier") int from_bridge(struct __sk_buff *skb) {
    return ethernet_ingress(skb, true);
}

// The same for devices without a link header, such as WireGuard and TUN.
SEC("classifier") int from_ip_uplink(struct __sk_buff *skb) {
    return uplink_ingress(skb, 0, false);
}

INLINE int egress_unless_seen(struct __sk_buff *skb, __u32 link_header) {
    const struct node *node = find_node();
    if (!node)
        return PASS;
    if (is_seen(skb, node)) {
        if (link_header)
            watch_for_tunnel_hop(skb);
        return PASS;
    }
    if (link_header && skb->protocol == bpf_htons(ETH_P_ARP))
        return reply_to_arp(skb, ON_UPLINK_EGRESS);
    struct packet *p = parse_packet(skb, link_header);
    if (!p || is_loopback(&p->tuple.destination))
        return PASS;
    const int verdict = link_header && p->icmp_type ? answer_own_icmp(skb) : PASS;
    if (unlikely(verdict != PASS))
        return verdict;
    return handle_egress(skb, p, node, TO_UPLINK);
}

// The cleartext check comes last, so that it sees the translated destination.
INLINE int uplink_egress(struct __sk_buff *skb, __u32 link_header) {
    const int verdict = egress_unless_seen(skb, link_header);
    return encrypts && verdict == PASS ? drop_egress_cleartext(skb, link_header) : verdict;
}

// Netfilter's DNAT can redirect a packet to another pod than the one that policy was evaluated for.
INLINE bool destination_was_admitted(const struct packet *p) {
    const struct tuple reply_key = reversed(&p->tuple);
    return p->ip.fragment == LATER_FRAGMENT || ct_lookup(&reply_key);
}

// Egress of a pod's veth, on the host's side. Packets sent by `bpf_redirect_peer` bypass it.
SEC("classifier") int to_pod(struct __sk_buff *skb) {
    const struct node *node = find_node();
    struct packet *p = parse_packet(skb, ETH_HLEN);
    // Policy cannot be evaluated on a packet that does not parse, and only host sockets are exempt from
    // policy.
    if (unlikely(!node || !p))
        return skb->sk && !skb->ingress_ifindex ? PASS : drop(skb, DROP_MALFORMED);
    if (is_link_local_multicast(p) || (has_seen_mark(skb) && destination_was_admitted(p)))
        return PASS;
    return handle_egress(skb, p, node, TO_POD);
}

// Egress of the uplinks and of `lo`.
SEC("classifier") int to_uplink(struct __sk_buff *skb) {
    return uplink_egress(skb, ETH_HLEN);
}

SEC("classifier") int to_ip_uplink(struct __sk_buff *skb) {
    return uplink_egress(skb, 0);
}

// Egress of the VXLAN device.
SEC("classifier") int to_tunnel(struct __sk_buff *skb) {
    const struct node *node = find_node();
    struct packet *p = parse_packet(skb, ETH_HLEN);
    if (unlikely(!node || !p))
        return drop(skb, DROP_MALFORMED);
    if (unlikely(is_link_local_multicast(p)))
        return TC_ACT_SHOT;
    if (!is_seen(skb, node)) {
        int verdict = handle_egress(skb, p, node, TO_TUNNEL);
        if (unlikely(verdict != PASS))
            return verdict;
    }
    const struct range *range = find_peer_range(&p->tuple.destination);
    if (!range || range->kind != RANGE_PEER_PODS)
        return drop(skb, DROP_NO_ROUTE);
    if (range->path == PATH_WIREGUARD)
        return drop(skb, DROP_CLEARTEXT);
    if (!encrypts && !is_ipv6(&range->owner)) {
        const int verdict = encapsulate(skb, range->owner.words[3]);
        if (unlikely(verdict != PASS))
            return verdict;
        await_tunnel_hop(skb, p, range->owner.words[3]);
    }
    // The outer packet inherits the mark, so a masquerade request for the inner packet must be cleared.
    set_mark(skb, MARK_SEEN);
    return set_gateway_mac(skb, p) || set_tunnel_peer(skb, &range->owner) ? drop(skb, DROP_REWRITE_FAILED)
                                                                          : PASS;
}

// Egress of the WireGuard device, which finds the peer by itself.
SEC("classifier") int to_wireguard(struct __sk_buff *skb) {
    const struct node *node = find_node();
    struct packet *p = parse_packet(skb, 0);
    if (unlikely(!node || !p))
        return drop(skb, DROP_MALFORMED);
    if (unlikely(is_link_local_multicast(p)))
        return TC_ACT_SHOT;
    const enum range_kind kind = kind_of(&p->tuple.destination);
    if (kind != RANGE_PEER_PODS)
        return drop(skb, kind == RANGE_KEYLESS ? DROP_NO_KEY : DROP_NO_ROUTE);
    return is_seen(skb, node) ? PASS : handle_egress(skb, p, node, TO_TUNNEL);
}

// With encryption on: every other device, in case a route or rule sends pod traffic through it.
SEC("classifier") int from_other(struct __sk_buff *skb) {
    return drop_ingress_cleartext(skb, ETH_HLEN);
}

SEC("classifier") int to_other(struct __sk_buff *skb) {
    return drop_egress_cleartext(skb, ETH_HLEN);
}

SEC("classifier") int from_ip_other(struct __sk_buff *skb) {
    return drop_ingress_cleartext(skb, 0);
}

SEC("classifier") int to_ip_other(struct __sk_buff *skb) {
    return drop_egress_cleartext(skb, 0);
}

// Socket LB, attached to the root cgroup.
SEC("cgroup/connect4") int connect4(struct bpf_sock_addr *ctx) {
    return translate_connect(ctx, false);
}

SEC("cgroup/connect6") int connect6(struct bpf_sock_addr *ctx) {
    return translate_connect(ctx, true);
}

SEC("cgroup/getpeername4") int getpeername4(struct bpf_sock_addr *ctx) {
    return translate_getpeername(ctx, false);
}

SEC("cgroup/getpeername6") int getpeername6(struct bpf_sock_addr *ctx) {
    return translate_getpeername(ctx, true);
}
