// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Source address verification for pods.
#pragma once

#include "clock.h"

// A cached result: the device owned this address during `tick`.
struct verified_source {
    __u64 tick;
    struct address address;
    struct pod pod;
};

PER_CPU(verified_sources, struct verified_source, CACHE_SLOTS);

// The pod behind the device, if `address` is its own.
INLINE const struct pod *find_sender(__u32 ifindex, const struct address *address) {
    const __u32 slot = ifindex % CACHE_SLOTS;
    const __u64 tick = bpf_jiffies64();
    struct verified_source *cached = bpf_map_lookup_elem(&verified_sources, &slot);
    if (likely(cached && cached->tick == tick && cached->pod.ifindex == ifindex &&
               same_address(&cached->address, address)))
        return &cached->pod;
    const struct pod *pod = find_pod(address);
    if (!pod || pod->ifindex != ifindex)
        return NULL;
    if (cached)
        *cached = (struct verified_source){.tick = tick, .address = *address, .pod = *pod};
    return pod;
}
