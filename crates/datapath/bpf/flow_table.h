// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// All access to the connection table: `flows`, and behind it `spilled_flows`. A key is in one of them at
// most.
//
// Hooks are replaced one at a time, and a connection passes several. So when `flows` itself is replaced, the
// programs built with HANDOVER stand between the old ones and the new. They treat both versions as one.
#pragma once

#include "maps.h"

#define EEXIST 17

INLINE struct flow *lookup_current(const struct tuple *key) {
    return bpf_map_lookup_elem(&flows, key) ?: bpf_map_lookup_elem(&spilled_flows, key);
}

INLINE long store_in(void *table, void *other, const struct tuple *key, const struct flow *flow, __u64 when) {
    const bool is_in_other = bpf_map_lookup_elem(other, key);
    if (is_in_other && when == BPF_NOEXIST)
        return -EEXIST;
    const long error = bpf_map_update_elem(table, key, flow, when);
    if (!error && is_in_other)
        bpf_map_delete_elem(other, key);
    return error;
}

// A flow also spills if the kernel has no memory for it.
INLINE bool store_current(const struct tuple *key, const struct flow *flow, __u64 when) {
    if (flow->pool != POOL_SPILLED) {
        // Older kernels do not extend the sign of this helper's result.
        const int error = store_in(&flows, &spilled_flows, key, flow, when);
        if (!error || error == -EEXIST)
            return !error;
    }
    return !store_in(&spilled_flows, &flows, key, flow, when);
}

INLINE bool delete_current(const struct tuple *key) {
    return !bpf_map_delete_elem(&flows, key) || !bpf_map_delete_elem(&spilled_flows, key);
}

#ifndef HANDOVER

INLINE struct flow *lookup_flow(const struct tuple *key) {
    return lookup_current(key);
}

static __noinline bool store_flow(const struct tuple *key, const struct flow *flow, __u64 when) {
    return store_current(key, flow, when);
}

// Returns whether there was such an entry.
INLINE bool delete_flow(const struct tuple *key) {
    return delete_current(key);
}

#else

// The agent binds this to the table that is being replaced, whose entries may be shorter or longer than ours.
MAP(earlier_flows, LRU_HASH, struct tuple, __u32, 0);
const volatile __u32 earlier_flow_size;

struct padded_flow {
    struct flow flow;
    __u8 zeroes[LARGEST_FLOW - sizeof(struct flow)];
};
SCRATCH(flow_in_transit, struct padded_flow);

static __noinline struct flow *lookup_flow(const struct tuple *key) {
    struct flow *flow = lookup_current(key);
    if (flow)
        return flow;
    const __u32 *earlier = bpf_map_lookup_elem(&earlier_flows, key);
    __u32 *words = only_entry(&flow_in_transit);
    if (!earlier || !words)
        return NULL;
    UNROLLED for (__u32 i = 0; i < sizeof *flow / sizeof *words; i++) {
        words[i] = i * sizeof *words < earlier_flow_size ? earlier[i] : 0;
    }
    bpf_map_update_elem(&flows, key, words, BPF_NOEXIST);
    return bpf_map_lookup_elem(&flows, key);
}

static __noinline bool store_flow(const struct tuple *key, const struct flow *flow, __u64 when) {
    if (when == BPF_NOEXIST && bpf_map_lookup_elem(&earlier_flows, key))
        return false;
    struct padded_flow *padded = only_entry(&flow_in_transit);
    if (!padded)
        return false;
    padded->flow = *flow;
    if (!store_current(key, &padded->flow, when))
        return false;
    bpf_map_update_elem(&earlier_flows, key, padded, BPF_ANY);
    return true;
}

INLINE bool delete_flow(const struct tuple *key) {
    bpf_map_delete_elem(&earlier_flows, key);
    return delete_current(key);
}

#endif
