// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The time, to the kernel's tick of 1 to 10 ms. The tick is one load, where the clock is several calls.
#pragma once

#include "maps.h"

#define CACHE_SLOT_BITS 8
#define CACHE_SLOTS     (1 << CACHE_SLOT_BITS)

struct coarse_time {
    // What a CPU remembers for one tick serves a busy pod, and need not be told of any change.
    __u64 tick;
    __u32 seconds;
};

SCRATCH(cached_time, struct coarse_time);

INLINE struct coarse_time coarse_now(void) {
    const __u64 tick = bpf_jiffies64();
    struct coarse_time *last = lookup_singleton(&cached_time);
    if (!last)
        return (struct coarse_time){};
    if (last->tick != tick)
        *last = (struct coarse_time){.tick = tick, .seconds = now_seconds()};
    return *last;
}
