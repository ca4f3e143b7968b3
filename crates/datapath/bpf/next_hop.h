// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Resolves the next hop of a packet that can bypass the host's stack, and caches it for one tick.
#pragma once

#include "clock.h"
#include "packet.h"

enum hop_kind {
    // The packet cannot be redirected, or the stack must send an ICMP error for it.
    HOP_STACK,
    HOP_POD,
    HOP_TUNNEL,
    HOP_DEVICE,
};

struct next_hop {
    enum hop_kind kind;
    struct pod pod;
    __u32 ifindex;
    struct bpf_redir_neigh neighbour;
    // For HOP_TUNNEL, if that is VXLAN over IPv4. Else zero.
    __be32 vxlan_peer;
};

// The next hop between two addresses, valid during `tick`.
struct cached_hop {
    struct address source;
    struct address destination;
    __u64 tick;
    struct next_hop hop;
    // Whether it was resolved for a connection with CT_EXT_TUNNELLED.
    bool tunnelled;
};

PER_CPU(next_hop_cache, struct cached_hop, CACHE_SLOTS);

INLINE __u32 next_hop_slot(const struct tuple *t) {
    const __u32 source = bpf_ntohl(t->source.words[3]), destination = bpf_ntohl(t->destination.words[3]);
    return (source * GOLDEN_RATIO + destination) * GOLDEN_RATIO >> (32 - CACHE_SLOT_BITS);
}

// Uses the host's FIB, so that its policy rules and later changes apply. Without `p`, the result holds for
// all packets between the two addresses.
INLINE bool fib_lookup(struct __sk_buff *skb, const struct packet *p, const struct tuple *t,
                       struct next_hop *hop) {
    struct bpf_fib_lookup route = {
        .ifindex = skb->ifindex,
    };
    if (p) {
        // By itself, the kernel takes any GSO packet to fit the MTU.
        route.tot_len = skb->gso_size && p->data_offset ? frame_size(skb, p) - p->ip.offset : 0;
        route.l4_protocol = t->protocol;
        route.sport = t->source_port;
        route.dport = t->destination_port;
    }
    if (is_ipv6(&t->destination)) {
        route.family = AF_INET6;
        __builtin_memcpy(route.ipv6_src, &t->source, sizeof t->source);
        __builtin_memcpy(route.ipv6_dst, &t->destination, sizeof t->destination);
    } else {
        route.family = AF_INET;
        route.ipv4_src = t->source.words[3];
        route.ipv4_dst = t->destination.words[3];
    }
    long found = bpf_fib_lookup(skb, &route, sizeof route, 0);
    hop->ifindex = route.ifindex;
    hop->neighbour.nh_family = route.family;
    __builtin_memcpy(hop->neighbour.ipv6_nh, route.ipv6_dst, sizeof route.ipv6_dst);
    return found == BPF_FIB_LKUP_RET_SUCCESS || found == BPF_FIB_LKUP_RET_NO_NEIGH;
}

// A stateful firewall between the nodes must see all of a connection or none of it. So once either end has
// used the tunnel, the connection stays there while the tunnel works.
INLINE bool uses_tunnel(const struct ct_entry *ct, const struct range *range) {
    return range->path >= PATH_TUNNEL ||
           (range->path == PATH_NATIVE_OR_TUNNEL && ct->ext_flags & CT_EXT_TUNNELLED);
}

// Whether the stack must fragment a packet for the tunnel, or tell its sender the MTU.
INLINE bool needs_sizing(const struct packet *p, const struct range *range, bool too_big) {
    if (!(p->ct.ext_flags & CT_EXT_DSR))
        return too_big && p->ip.fragment == NOT_FRAGMENTED;
    // An outside client knows nothing of the tunnel, so the outer packet is fragmented where that can be
    // done.
    const bool outer_can_fragment = range->path == PATH_WIREGUARD || !is_ipv6(&range->owner);
    return !outer_can_fragment && (too_big || p->ip.fragment != NOT_FRAGMENTED);
}

// Returns whether the result can be cached for ordinary packets between these two addresses.
INLINE bool resolve_next_hop(struct __sk_buff *skb, const struct packet *p, const struct tuple *t,
                             const struct node *node, bool too_big, __u32 now, struct next_hop *hop) {
    // All fragments of a datagram must take the same path, or the stack would wait to reassemble them.
    const bool unfragmented = p->ip.fragment == NOT_FRAGMENTED;
    // A pod accepts packets over its MTU, which spares outside clients path MTU discovery. Its qdisc does
    // not.
    const struct pod *pod = find_pod(&t->destination);
    if (pod) {
        hop->pod = *pod;
        hop->kind = pod->is_shaped && (too_big || !unfragmented) ? HOP_STACK : HOP_POD;
        return true;
    }
    const struct range *range = find_range(&t->destination);
    mark_peer_busy(range, now);
    if (range && uses_tunnel(&p->ct, range)) {
        hop->ifindex = range->path == PATH_WIREGUARD ? node->wireguard_ifindex : node->tunnel_ifindex;
        hop->vxlan_peer = range->path == PATH_WIREGUARD || is_ipv6(&range->owner) ? 0 : range->owner.words[3];
        hop->kind = needs_sizing(p, range, too_big) ? HOP_STACK : HOP_TUNNEL;
        return true;
    }
    // The FIB lookup fails for a packet over the MTU, which could split a datagram's fragments over two
    // paths.
    const bool between_pods = range && range->kind == RANGE_PEER_PODS;
    hop->kind = unfragmented && fib_lookup(skb, between_pods ? NULL : p, t, hop) ? HOP_DEVICE : HOP_STACK;
    return between_pods;
}

INLINE bool exceeds_pod_mtu(const struct __sk_buff *skb, const struct packet *p, const struct node *node) {
    return skb->len - p->ip.offset > node->pod_mtu && !skb->gso_size;
}

// Fills a slot of the cache for the current packet. Global, to keep the FIB's key off the caller's stack.
__noinline int cache_next_hop(struct __sk_buff *skb, __u32 slot, __u32 is_ordinary) {
    const struct packet *p = find_packet();
    const struct node *node = find_node();
    struct cached_hop *cached = bpf_map_lookup_elem(&next_hop_cache, &slot);
    if (!p || !node || !cached)
        return 0;
    const struct tuple *t = &p->ct.translated;
    const struct coarse_time now = coarse_now();
    const bool cacheable =
        resolve_next_hop(skb, p, t, node, exceeds_pod_mtu(skb, p, node), now.seconds, &cached->hop);
    cached->tunnelled = p->ct.ext_flags & CT_EXT_TUNNELLED;
    cached->source = t->source;
    cached->destination = t->destination;
    cached->tick = cacheable && is_ordinary && cached->hop.kind != HOP_STACK ? now.tick : 0;
    return 0;
}

// For the tuple that the packet will leave with. NULL means the stack.
INLINE struct next_hop *find_next_hop(struct __sk_buff *skb, const struct packet *p,
                                      const struct node *node) {
    const struct tuple *t = &p->ct.translated;
    const __u32 slot = next_hop_slot(t);
    struct cached_hop *cached = bpf_map_lookup_elem(&next_hop_cache, &slot);
    if (!cached || p->ip.ttl <= 1)
        return NULL;
    const bool is_ordinary = !exceeds_pod_mtu(skb, p, node) && p->ip.fragment == NOT_FRAGMENTED;
    const bool tunnelled = p->ct.ext_flags & CT_EXT_TUNNELLED;
    if (unlikely(!is_ordinary || cached->tick != bpf_jiffies64() || cached->tunnelled != tunnelled ||
                 !same_address(&cached->destination, &t->destination) ||
                 !same_address(&cached->source, &t->source)))
        cache_next_hop(skb, slot, is_ordinary);
    return cached->hop.kind == HOP_STACK ? NULL : &cached->hop;
}
