// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Finds the peer that a pod's address belongs to. A lookup in `ranges` walks a trie, so a hit is cached.
#pragma once

#include "clock.h"

// A cached result: the address lay in this range during `tick`.
struct cached_range {
    __u64 tick;
    struct address address;
    struct range range;
};

PER_CPU(cached_ranges, struct cached_range, CACHE_SLOTS);

// NULL unless the address is a peer's own, or in a peer's pod CIDR. The next call may overwrite the result.
INLINE const struct range *find_peer_range(const struct address *address) {
    const __u32 slot = bpf_ntohl(address->words[3]) * GOLDEN_RATIO >> (32 - CACHE_SLOT_BITS);
    const __u64 tick = bpf_jiffies64();
    struct cached_range *cached = bpf_map_lookup_elem(&cached_ranges, &slot);
    if (!cached)
        return NULL;
    if (unlikely(cached->tick != tick || !same_address(&cached->address, address))) {
        const struct range *range = find_range(address);
        if (!range || (range->kind != RANGE_PEER_PODS && range->kind != RANGE_PEER))
            return NULL;
        cached->tick = tick;
        cached->address = *address;
        cached->range = *range;
    }
    return &cached->range;
}

INLINE bool is_peers_pod(const struct address *address) {
    const struct range *range = find_peer_range(address);
    return range && range->kind == RANGE_PEER_PODS;
}
