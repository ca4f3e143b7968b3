// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Decides when vxlan.h may bypass the VXLAN device: only to repeat what that has just done, so that the host
// keeps its say.
//
// A packet that has left through the device, the host's routes and its firewall shows the *hop* to its peer.
// One that has come in that way makes its peer *accepted*. Both last for LEASE_TICKS, and then the next
// packet takes the device again.
#pragma once

#include "clock.h"
#include "packet.h"

#define ECN_BITS 0x03

// 32 to 320 ms.
#define LEASE_TICKS 32

struct tunnel_hop {
    __u64 seen_at;
    __u32 ifindex;
    __be32 source;
    __u8 macs[2 * ETH_ALEN];
    // Of the inner frames that have passed without being fragmented.
    __u32 longest;
};

// By the peer's address.
UNPINNED(tunnel_hops, LRU_HASH, __be32, struct tunnel_hop, 2048, 0);

struct tunnel_sender {
    // The peer of the packet that is on its way through the device, if its hop is wanted.
    __be32 awaited_peer;
    __u32 awaited_size;
    __u16 next_id;
};

SCRATCH(tunnel_sender, struct tunnel_sender);

struct accepted_peer {
    __u64 seen_at;
    __u32 ifindex;
    __be32 source;
    __be32 destination;
};

// For each CPU, since the order of packets is kept for each.
PER_CPU(accepted_peers, struct accepted_peer, CACHE_SLOTS);

// Newer kernels give the device the last port of its range too.
bool device_uses_last_port;

INLINE bool is_leased(__u64 seen_at) {
    return bpf_jiffies64() - seen_at < LEASE_TICKS;
}

INLINE const struct tunnel_hop *find_tunnel_hop(__be32 peer) {
    const struct tunnel_hop *hop = bpf_map_lookup_elem(&tunnel_hops, &peer);
    return hop && is_leased(hop->seen_at) ? hop : NULL;
}

// The one that the device picks, so that a flow keeps its path through the network.
INLINE __be16 tunnel_source_port(__u32 hash) {
    const __u64 ports = LAST_TUNNEL_SOURCE_PORT - FIRST_TUNNEL_SOURCE_PORT + device_uses_last_port;
    return bpf_htons(FIRST_TUNNEL_SOURCE_PORT + ((hash ^ hash << 16) * ports >> 32));
}

// For a packet that is about to take the device.
INLINE void await_tunnel_hop(const struct __sk_buff *skb, const struct packet *p, __be32 peer) {
    struct tunnel_sender *sender = lookup_singleton(&tunnel_sender);
    const struct tunnel_hop *hop = find_tunnel_hop(peer);
    if (!sender)
        return;
    // Of another protocol's GSO packet, the segments' size is not known.
    sender->awaited_size = skb->gso_size && !p->data_offset ? 0 : frame_size(skb, p);
    sender->awaited_peer = !hop || sender->awaited_size > hop->longest ? peer : 0;
}

// A packet that the host has encrypted, fragmented, translated, marked or classified shows no hop.
__noinline int learn_tunnel_hop(struct __sk_buff *skb, __u32 peer, __u32 size) {
    const struct node *node = find_node();
    const struct packet *p = find_packet();
    if (!node || !p || node->has_multipath || skb->mark != MARK_SEEN || !skb->hash)
        return 0;
    const bool is_awaited = !p->ipv6 && p->tuple.destination.words[3] == peer && size < skb->len &&
                            is_for_tunnel_port(&p->tuple, node) && !is_icmp_error(p);
    struct tunnel_hop hop = {bpf_jiffies64(), skb->ifindex, p->tuple.source.words[3], .longest = size};
    __u8 tos;
    if (!is_awaited || p->ip.fragment != NOT_FRAGMENTED ||
        bpf_skb_load_bytes(skb, 0, hop.macs, sizeof hop.macs) ||
        bpf_skb_load_bytes(skb, ETH_HLEN + offsetof(struct iphdr, tos), &tos, 1) || tos & ~ECN_BITS)
        return 0;
    if (p->tuple.source_port != tunnel_source_port(skb->hash)) {
        device_uses_last_port = !device_uses_last_port;
        return 0;
    }
    bpf_map_update_elem(&tunnel_hops, &peer, &hop, BPF_ANY);
    return 0;
}

// For each packet with MARK_SEEN at an uplink's egress.
INLINE void watch_for_tunnel_hop(struct __sk_buff *skb) {
    struct tunnel_sender *sender = lookup_singleton(&tunnel_sender);
    const __be32 peer = sender ? sender->awaited_peer : 0;
    if (!peer)
        return;
    sender->awaited_peer = 0;
    if (parse_packet(skb, ETH_HLEN))
        learn_tunnel_hop(skb, peer, sender->awaited_size);
}

INLINE struct accepted_peer *accepted_peer_slot(__be32 peer) {
    const __u32 slot = bpf_ntohl(peer) % CACHE_SLOTS;
    return bpf_map_lookup_elem(&accepted_peers, &slot);
}

// For a packet that has come out of the device. More are accepted only where ours leave for that peer in the
// clear, so that neither a reverse path filter nor IPsec is bypassed.
INLINE void accept_peer(__be32 peer) {
    struct accepted_peer *accepted = accepted_peer_slot(peer);
    const struct tunnel_hop *hop = find_tunnel_hop(peer);
    if (accepted && hop)
        *accepted = (struct accepted_peer){bpf_jiffies64(), hop->ifindex, peer, hop->source};
}
