// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Forwarding: into a pod, into the tunnel, out of a device, or to the host's stack.
#pragma once

#include "events.h"
#include "next_hop.h"
#include "vxlan.h"

// In `tc_index`, which unlike the mark nobody else has set by then.
#define SECOND_PASS 0x1ace

// The part of `struct bpf_tunnel_key` that every supported kernel knows.
#define TUNNEL_KEY_SIZE (offsetof(struct bpf_tunnel_key, tunnel_label) + sizeof(__u32))

INLINE void set_mark(struct __sk_buff *skb, __u32 mark) {
    skb->mark = (skb->mark & ~MARK_BITS) | mark;
}

// Whether one of our hooks set MARK_SEEN. Any socket may have that bit in a mark of its own.
INLINE bool has_seen_mark(const struct __sk_buff *skb) {
    return skb->mark & MARK_SEEN && (skb->ingress_ifindex || !skb->sk || skb->mark == MARK_SEEN);
}

// If no node could serve the client, the packet is marked for netfilter to reject, so that the client fails
// fast. Otherwise it is dropped, so that a load balancer can send the retry to another node.
INLINE int drop_or_reject(struct __sk_buff *skb, enum drop_reason reason) {
    const int verdict = drop(skb, reason);
    if (reason != DROP_NO_BACKEND && reason != DROP_UNDEFINED_PORT && reason != DROP_NO_CONNECTION)
        return verdict;
    set_mark(skb, MARK_REJECT);
    return PASS;
}

// After this `p`'s offsets may be stale.
INLINE long ensure_link_header(struct __sk_buff *skb, const struct packet *p) {
    return !p->ip.offset && bpf_skb_change_head(skb, ETH_HLEN, 0);
}

// Addresses the frame to one of Bootlace's devices.
INLINE long set_gateway_mac(struct __sk_buff *skb, const struct packet *p) {
    struct ethhdr frame;
    address_to_gateway(&frame, skb->protocol);
    return ensure_link_header(skb, p) || bpf_skb_store_bytes(skb, 0, &frame, sizeof frame, 0);
}

INLINE long set_pod_mac(struct __sk_buff *skb, const struct packet *p, const struct pod *pod) {
    struct ethhdr *frame = ensure_link_header(skb, p) ? NULL : writable(skb, 0, sizeof *frame);
    if (!frame)
        return -1;
    __builtin_memcpy(frame->h_dest, pod->mac, ETH_ALEN);
    __builtin_memset(frame->h_source, GATEWAY_MAC_BYTE, ETH_ALEN);
    frame->h_proto = skb->protocol;
    return 0;
}

// Hands the packet to the stack as if it had arrived on `lace_host`, where any source is acceptable.
INLINE int inject_into_host(struct __sk_buff *skb, const struct packet *p, const struct node *node) {
    if (set_gateway_mac(skb, p))
        return drop(skb, DROP_REWRITE_FAILED);
    return bpf_redirect(node->host_ifindex, BPF_F_INGRESS);
}

// Likewise for a packet that is fully translated, and only needs routing.
INLINE int route_by_stack(struct __sk_buff *skb, const struct packet *p, const struct node *node) {
    set_mark(skb, MARK_SEEN);
    return inject_into_host(skb, p, node);
}

// Sends a copy of the packet to the back of its device's receive queue.
INLINE long requeue(struct __sk_buff *skb) {
    return bpf_clone_redirect(skb, skb->ifindex, BPF_F_INGRESS);
}

// Likewise, so that the packet itself can be turned into another. `is_second_pass` tells the copy.
INLINE long requeue_for_second_pass(struct __sk_buff *skb) {
    skb->tc_index = SECOND_PASS;
    const long error = requeue(skb);
    skb->tc_index = 0;
    return error;
}

// True only once.
INLINE bool is_second_pass(struct __sk_buff *skb) {
    if (skb->tc_index != SECOND_PASS)
        return false;
    skb->tc_index = 0;
    return true;
}

INLINE long set_tunnel_peer(struct __sk_buff *skb, const struct address *peer) {
    struct bpf_tunnel_key key = {.tunnel_id = TUNNEL_VNI, .tunnel_ttl = TUNNEL_TTL};
    if (!is_ipv6(peer)) {
        key.remote_ipv4 = bpf_ntohl(peer->words[3]);
        return bpf_skb_set_tunnel_key(skb, &key, TUNNEL_KEY_SIZE, 0);
    }
    __builtin_memcpy(key.remote_ipv6, peer, sizeof *peer);
    return bpf_skb_set_tunnel_key(skb, &key, TUNNEL_KEY_SIZE, BPF_F_TUNINFO_IPV6);
}

// The outer source of a packet that has left the tunnel.
INLINE long get_tunnel_peer(struct __sk_buff *skb, struct address *peer) {
    struct bpf_tunnel_key key = {};
    if (!bpf_skb_get_tunnel_key(skb, &key, TUNNEL_KEY_SIZE, 0)) {
        *peer = mapped(bpf_htonl(key.remote_ipv4));
        return 0;
    }
    long error = bpf_skb_get_tunnel_key(skb, &key, TUNNEL_KEY_SIZE, BPF_F_TUNINFO_IPV6);
    __builtin_memcpy(peer, key.remote_ipv6, sizeof *peer);
    return error;
}

// Only for ingress hooks: `bpf_redirect_peer` works from no other.
INLINE int redirect_to_next_hop(struct __sk_buff *skb, struct packet *p, struct next_hop *hop) {
    if (decrement_ttl(skb, p))
        return drop(skb, DROP_REWRITE_FAILED);
    if (hop->kind == HOP_POD && set_pod_mac(skb, p, &hop->pod))
        return drop(skb, DROP_REWRITE_FAILED);
    // This would bypass the qdisc of a shaped pod.
    if (hop->kind == HOP_POD && !hop->pod.is_shaped)
        return bpf_redirect_peer(hop->pod.ifindex, 0);
    set_mark(skb, MARK_SEEN);
    if (hop->kind == HOP_POD)
        return bpf_redirect(hop->pod.ifindex, 0);
    if (!p->ip.offset && set_gateway_mac(skb, p))
        return drop(skb, DROP_REWRITE_FAILED);
    if (hop->kind == HOP_TUNNEL) {
        const int verdict = !encrypts && hop->vxlan_peer ? encapsulate(skb, hop->vxlan_peer) : PASS;
        return verdict == PASS ? bpf_redirect(hop->ifindex, 0) : verdict;
    }
    // Unlike using the MAC address from the FIB lookup, this keeps the neighbour entry fresh.
    return bpf_redirect_neigh(hop->ifindex, &hop->neighbour, sizeof hop->neighbour, 0);
}
