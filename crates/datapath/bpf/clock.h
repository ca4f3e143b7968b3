// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// A coarse clock, read once for each jiffy (1 to 10 ms). Jiffies cost one load, and the real clock several
// calls.
#pragma once

#include "maps.h"

#define CACHE_SLOT_BITS 8
#define CACHE_SLOTS     (1 << CACHE_SLOT_BITS)

struct coarse_time {
    // Per-CPU caches are valid for one tick: long enough to help a busy pod, and too short to need
    // invalidation.
    __u64 tick;
    __u32 seconds;
};

SCRATCH(cached_time, struct coarse_time);

INLINE struct coarse_time coarse_now(void) {
    const __u64 tick = bpf_jiffies64();
    struct coarse_time *last = lookup_singleton(&cached_time);
    if (!last)
        return (struct coarse_time){};
    if (unlikely(last->tick != tick))
        *last = (struct coarse_time){.tick = tick, .seconds = now_seconds()};
    return *last;
}
