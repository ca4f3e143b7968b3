// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// All access to the conntrack maps: `conntrack`, and behind it `conntrack_overflow`. A key is in at most one.
//
// Hooks are replaced one at a time, and a connection passes several. So when an upgrade replaces the
// `conntrack` map, programs built with HANDOVER run between the old and the new ones, and use both maps as
// one.
#pragma once

#include "maps.h"

#define EEXIST 17

// As it is on most nodes, which spares each miss a second lookup.
INLINE bool overflow_is_empty(void) {
    const __u32 now = TALLY_OVERFLOW_WRITES, then = TALLY_OVERFLOW_WRITES_WHEN_EMPTY;
    const __u64 *writes = bpf_map_lookup_elem(&tallies, &now);
    const __u64 *when_empty = bpf_map_lookup_elem(&tallies, &then);
    return writes && when_empty && *writes == *when_empty;
}

INLINE struct ct_entry *overflow_lookup(const struct tuple *key) {
    if (likely(overflow_is_empty()))
        return NULL;
    return lookup_in(&conntrack_overflow, SLOT_CURRENT, key)
               ?: lookup_in(&conntrack_overflow, SLOT_FORMER, key);
}

INLINE bool overflow_store(const struct tuple *key, const struct ct_entry *ct, __u64 update_flags) {
    if (update_current(&conntrack_overflow, key, ct, update_flags))
        return false;
    // Afterwards, so that the agent either sees the entry or has read an older count.
    count(&tallies, TALLY_OVERFLOW_WRITES);
    return true;
}

INLINE bool overflow_delete(const struct tuple *key) {
    const bool had_former = delete_in(&conntrack_overflow, SLOT_FORMER, key);
    return delete_in(&conntrack_overflow, SLOT_CURRENT, key) || had_former;
}

INLINE struct ct_entry *ct_lookup_current(const struct tuple *key) {
    return bpf_map_lookup_elem(&conntrack, key) ?: overflow_lookup(key);
}

// An entry also overflows if the kernel cannot allocate memory for it.
INLINE bool ct_store_current(const struct tuple *key, const struct ct_entry *ct, __u64 update_flags) {
    const bool had_overflowed = overflow_lookup(key);
    if (had_overflowed && update_flags == BPF_NOEXIST)
        return false;
    if (ct->pool != POOL_OVERFLOW) {
        // Older kernels do not extend the sign of this helper's result.
        const int error = bpf_map_update_elem(&conntrack, key, ct, update_flags);
        if (!error && had_overflowed)
            overflow_delete(key);
        if (!error || error == -EEXIST)
            return !error;
    }
    if ((update_flags == BPF_NOEXIST && bpf_map_lookup_elem(&conntrack, key)) ||
        !overflow_store(key, ct, update_flags))
        return false;
    if (update_flags != BPF_NOEXIST)
        bpf_map_delete_elem(&conntrack, key);
    return true;
}

INLINE bool ct_delete_current(const struct tuple *key) {
    return !bpf_map_delete_elem(&conntrack, key) || overflow_delete(key);
}

#ifndef HANDOVER

INLINE struct ct_entry *ct_lookup(const struct tuple *key) {
    return ct_lookup_current(key);
}

static __noinline bool ct_store(const struct tuple *key, const struct ct_entry *ct, __u64 update_flags) {
    return ct_store_current(key, ct, update_flags);
}

// Returns whether there was such an entry.
INLINE bool ct_delete(const struct tuple *key) {
    return ct_delete_current(key);
}

#else

// The agent binds this to the map that is being replaced, whose entries may be shorter or longer than ours.
MAP(old_conntrack, LRU_HASH, struct tuple, __u32, 0);
const volatile __u32 old_ct_entry_size;

struct padded_ct_entry {
    struct ct_entry ct;
    __u8 zeroes[MAX_CT_ENTRY_SIZE - sizeof(struct ct_entry)];
};
SCRATCH(ct_scratch, struct padded_ct_entry);

static __noinline struct ct_entry *ct_lookup(const struct tuple *key) {
    struct ct_entry *ct = ct_lookup_current(key);
    if (ct)
        return ct;
    const __u32 *old_entry = bpf_map_lookup_elem(&old_conntrack, key);
    __u32 *words = lookup_singleton(&ct_scratch);
    if (!old_entry || !words)
        return NULL;
    UNROLLED for (__u32 i = 0; i < sizeof *ct / sizeof *words; i++) {
        words[i] = i * sizeof *words < old_ct_entry_size ? old_entry[i] : 0;
    }
    bpf_map_update_elem(&conntrack, key, words, BPF_NOEXIST);
    return bpf_map_lookup_elem(&conntrack, key);
}

static __noinline bool ct_store(const struct tuple *key, const struct ct_entry *ct, __u64 update_flags) {
    if (update_flags == BPF_NOEXIST && bpf_map_lookup_elem(&old_conntrack, key))
        return false;
    struct padded_ct_entry *padded = lookup_singleton(&ct_scratch);
    if (!padded)
        return false;
    padded->ct = *ct;
    if (!ct_store_current(key, &padded->ct, update_flags))
        return false;
    bpf_map_update_elem(&old_conntrack, key, padded, BPF_ANY);
    return true;
}

INLINE bool ct_delete(const struct tuple *key) {
    bpf_map_delete_elem(&old_conntrack, key);
    return ct_delete_current(key);
}

#endif
