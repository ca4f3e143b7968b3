// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Source address verification for packets that have come out of VXLAN.
#pragma once

#include "forward.h"
#include "peers.h"

// The outer source may be any address of the peer, but that peer must own the current packet's source.
// Returns a `drop_reason`.
INLINE int check_tunnel_source(const struct packet *p, const struct address *outer) {
    const struct range *inner = find_peer_range(&p->sender);
    if (!inner)
        return DROP_FOREIGN_TUNNEL;
    // A peer that encrypts has no VXLAN device, so it does not stop its pods from forging VXLAN packets.
    if (inner->source_nat == SOURCE_NAT_ALWAYS || inner->path == PATH_WIREGUARD)
        return DROP_CLEARTEXT;
    if (!outer || same_address(&inner->owner, outer))
        return DROP_NONE;
    const struct range *peer = find_range(outer);
    const bool is_same_peer = peer && peer->kind == RANGE_PEER && same_address(&peer->owner, &inner->owner);
    return is_same_peer ? DROP_NONE : DROP_FOREIGN_TUNNEL;
}

// This and the next are global, to keep the addresses off the hooks' stacks. Both return a `drop_reason`.
__noinline int admit_from_device(struct __sk_buff *skb) {
    const struct packet *p = find_packet();
    struct address outer;
    if (!p)
        return DROP_MALFORMED;
    // Only a fragment that `reorder_fragment` has requeued has no outer header, and it was checked before.
    if (get_tunnel_peer(skb, &outer))
        return p->ip.fragment == NOT_FRAGMENTED ? DROP_MALFORMED : check_tunnel_source(p, NULL);
    const enum drop_reason reason = check_tunnel_source(p, &outer);
    if (!reason && !encrypts && !is_ipv6(&outer))
        accept_peer(outer.words[3]);
    return reason;
}

// Parses the inner packet.
__noinline int admit_decapsulated(struct __sk_buff *skb, __u32 peer) {
    struct packet *p = parse_packet(skb, ETH_HLEN);
    if (!p)
        return DROP_MALFORMED;
    p->from_tunnel = true;
    const struct address outer = mapped(peer);
    return check_tunnel_source(p, &outer);
}
