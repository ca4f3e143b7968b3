// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Only a datagram's first fragment has the ports that NAT and policy go by. Later fragments borrow them, and
// one that overtakes the first is held until that has passed.
#pragma once

#include "forward.h"

// From the IP header on: enough for jumbo frames.
#define MAX_HELD_SIZE 9216
// The largest datagram, in fragments of IPv6's smallest MTU.
#define MAX_HELD_PER_DATAGRAM 54
#define HELD_SLOTS            256
// The kernel's own `ipfrag_time`, in seconds.
#define HOLD_TIME 30

struct held_fragment {
    struct tuple datagram;
    __u32 held_at;
    __u32 size;
    __u8 bytes[MAX_HELD_SIZE];
};

// A datagram's fragments lie in consecutive slots, and overwrite whatever is there. So nothing has to expire.
UNPINNED(held_fragments, HASH, __u32, struct held_fragment, HELD_SLOTS, BPF_F_NO_PREALLOC);
SCRATCH(fragment_scratch, struct held_fragment);

// A datagram's addresses, with its IP identification in place of the ports.
INLINE struct tuple datagram_of(const struct packet *p) {
    struct tuple datagram = p->tuple;
    datagram.source_port = p->ip.fragment_id >> 16;
    datagram.destination_port = p->ip.fragment_id;
    datagram.protocol = p->ip.fragment_protocol;
    return datagram;
}

// Gives later fragments the ports of the first, so that all match one conntrack entry. Call it only after the
// source is verified.
INLINE void track_fragment(struct packet *p) {
    if (likely(p->ip.fragment == NOT_FRAGMENTED) || is_icmp_error(p))
        return;
    const struct tuple datagram = datagram_of(p);
    if (p->ip.fragment == FIRST_FRAGMENT) {
        struct fragment_ports ports = {
            p->tuple.source_port, p->tuple.destination_port, p->tuple.protocol, {}};
        bpf_map_update_elem(&fragments, &datagram, &ports, BPF_ANY);
        return;
    }
    const struct fragment_ports *ports = bpf_map_lookup_elem(&fragments, &datagram);
    if (!ports) {
        p->ports_unknown = true;
        return;
    }
    p->tuple.source_port = ports->source_port;
    p->tuple.destination_port = ports->destination_port;
    p->tuple.protocol = ports->protocol;
}

INLINE __u32 held_slot(const struct tuple *datagram, __u32 position) {
    const __u32 hash = (datagram->source.words[3] * GOLDEN_RATIO + both_ports(datagram)) * GOLDEN_RATIO;
    return ((hash >> 16) + position) % HELD_SLOTS;
}

// Whether the datagram in `fragment_scratch` has a fragment held at this position.
__noinline int is_held(__u32 position) {
    const struct held_fragment *own = lookup_singleton(&fragment_scratch);
    if (!own)
        return false;
    const __u32 slot = held_slot(&own->datagram, position);
    const struct held_fragment *held = bpf_map_lookup_elem(&held_fragments, &slot);
    return held && same_tuple(&held->datagram, &own->datagram) &&
           held->datagram.protocol == own->datagram.protocol &&
           held->datagram.pad[0] == own->datagram.pad[0] && (__s32)(own->held_at - held->held_at) < HOLD_TIME;
}

// Overwrites the packet with a held fragment, and requeues that.
__noinline int release_held(struct __sk_buff *skb, __u32 position) {
    const struct packet *p = find_packet();
    const struct held_fragment *own = lookup_singleton(&fragment_scratch);
    if (!p || !own)
        return 0;
    const __u32 slot = held_slot(&own->datagram, position);
    const struct held_fragment *held = bpf_map_lookup_elem(&held_fragments, &slot);
    __u64 last = held ? held->size - 1 : MAX_HELD_SIZE;
    barrier_var(last);
    if (held && last < MAX_HELD_SIZE && !bpf_skb_change_tail(skb, p->ip.offset + last + 1, 0) &&
        !bpf_skb_store_bytes(skb, p->ip.offset, held->bytes, last + 1, BPF_F_RECOMPUTE_CSUM))
        requeue(skb);
    bpf_map_delete_elem(&held_fragments, &slot);
    return 0;
}

INLINE bool hold(struct __sk_buff *skb, const struct packet *p, struct held_fragment *own, __u32 position) {
    own->size = skb->len - p->ip.offset;
    __u64 last = own->size - 1;
    barrier_var(last);
    const __u32 slot = held_slot(&own->datagram, position);
    return position < MAX_HELD_PER_DATAGRAM && last < MAX_HELD_SIZE &&
           !bpf_skb_load_bytes(skb, p->ip.offset, own->bytes, last + 1) &&
           !bpf_map_update_elem(&held_fragments, &slot, own, BPF_ANY);
}

// Follows `track_fragment` at an ingress hook. Returns whether it has taken the packet: to hold it, or to
// requeue it ahead of the fragments that were held for it.
__noinline int reorder_fragment(struct __sk_buff *skb, __u32 hook, __u32 now) {
    const struct packet *p = find_packet();
    struct held_fragment *own = lookup_singleton(&fragment_scratch);
    if (!p || !own || is_icmp_error(p) || !has_ports(p->ip.fragment_protocol))
        return false;
    if (p->ip.fragment == LATER_FRAGMENT && !p->ports_unknown)
        return false;
    own->datagram = datagram_of(p);
    // A fragment from the network must not come back as a pod's.
    own->datagram.pad[0] = hook;
    own->held_at = now;

    __u32 held = 0;
    while (held < MAX_HELD_PER_DATAGRAM && is_held(held))
        held++;
    if (p->ip.fragment == LATER_FRAGMENT)
        return hold(skb, p, own, held);
    if (!held || requeue(skb))
        return false;
    // Otherwise the verifier would walk the next loop once for each count.
    own->size = held;
    for (__u32 position = 0; position < MAX_HELD_PER_DATAGRAM; position++)
        if (position < *(volatile __u32 *)&own->size)
            release_held(skb, position);
    return true;
}
