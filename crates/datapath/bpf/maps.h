// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The maps, and the lookups that every hook makes. The agent sets each capacity when it loads them.
#pragma once

#include "base.h"

#define MAP(name, kind, key_type, value_type, flags)                                                         \
    struct {                                                                                                 \
        __uint(type, BPF_MAP_TYPE_##kind);                                                                   \
        __type(key, key_type);                                                                               \
        __type(value, value_type);                                                                           \
        __uint(map_flags, flags);                                                                            \
    } name SEC(".maps")

// A hash table's index takes its memory at once, so a large one starts small. The agent puts a larger copy in
// the first of its slots, and the programs reach it only through those. See src/bpf/pinned.rs.
#define GROWING(name, kind, key_type, value_type, flags, slots)                                              \
    struct name##_shape {                                                                                    \
        __uint(type, BPF_MAP_TYPE_##kind);                                                                   \
        __uint(key_size, sizeof(key_type));                                                                  \
        __uint(value_size, sizeof(value_type));                                                              \
        __uint(max_entries, 1);                                                                              \
        __uint(map_flags, flags);                                                                            \
    } name##_at_load SEC(".maps");                                                                           \
    struct {                                                                                                 \
        __uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);                                                            \
        __type(key, __u32);                                                                                  \
        __uint(max_entries, slots);                                                                          \
        __array(values, struct name##_shape);                                                                \
    } name SEC(".maps")

// For state that an upgrade may lose.
#define UNPINNED(name, kind, key_type, value_type, entries, flags)                                           \
    struct {                                                                                                 \
        __uint(type, BPF_MAP_TYPE_##kind);                                                                   \
        __type(key, key_type);                                                                               \
        __type(value, value_type);                                                                           \
        __uint(max_entries, entries);                                                                        \
        __uint(map_flags, flags);                                                                            \
    } name SEC(".maps")

#define PER_CPU(name, value_type, entries) UNPINNED(name, PERCPU_ARRAY, __u32, value_type, entries, 0)

// Per-CPU scratch space. A hook runs to completion before the next one starts on that CPU.
#define SCRATCH(name, value_type) PER_CPU(name, value_type, 1)

// Set when the programs are loaded.
const volatile bool encrypts;

struct maglev_table {
    __u16 slots[MAGLEV_SIZE];
};

struct health_response {
    __u32 words[HEALTH_RESPONSE_SIZE / 4];
};

// Written by the agent.
MAP(this_node, ARRAY, __u32, struct node, 0);
MAP(pods, HASH, struct address, struct pod, BPF_F_NO_PREALLOC);
// The netns cookies of the pods that use socket LB.
MAP(pod_namespaces, HASH, __u64, __u8, BPF_F_NO_PREALLOC);
// What each CIDR is: this node, a peer, their pods, or outside. Like Cilium's ipcache, without identities.
MAP(ranges, LPM_TRIE, struct range_key, struct range, BPF_F_NO_PREALLOC);
// The peers' gateway IPs.
MAP(gateways, HASH, struct address, __u8, BPF_F_NO_PREALLOC);
GROWING(frontends, HASH, struct frontend_key, struct frontend, BPF_F_NO_PREALLOC, 1);
GROWING(backends, HASH, struct slot_key, struct backend, BPF_F_NO_PREALLOC, 1);
// The reverse index of `backends`. UDP and session affinity use it to check that a backend still exists.
GROWING(members, HASH, struct member_key, __u8, BPF_F_NO_PREALLOC, 1);
MAP(source_ranges, LPM_TRIE, struct source_range_key, __u8, BPF_F_NO_PREALLOC);
// Each has the slot in `backends` for every hash value. Frontends with the same backends share one.
MAP(maglev_tables, HASH, __u64, struct maglev_table, BPF_F_NO_PREALLOC);
MAP(announcements, HASH, struct announcement_key, struct announcement, BPF_F_NO_PREALLOC);
// By the router's address. The programs write `up_until`.
MAP(bfd_sessions, HASH, struct address, struct bfd_session, BPF_F_NO_PREALLOC);
// By port.
MAP(health_checks, HASH, __be16, struct health_response, BPF_F_NO_PREALLOC);
// In seconds. The agent moves it on for as long as it reaches the API server.
MAP(in_sync_until, ARRAY, __u32, __u32, 0);
MAP(policy_state, ARRAY, __u32, struct policy_state, 0);
MAP(policy_subjects, LPM_TRIE, struct policy_address_key, struct subject, BPF_F_NO_PREALLOC);
MAP(policy_identities, LPM_TRIE, struct policy_address_key, __u32, BPF_F_NO_PREALLOC);
MAP(policy_verdicts, LPM_TRIE, struct policy_key, struct verdict, BPF_F_NO_PREALLOC);
// The DNS proxy writes these two as well. Until when a pod may reach an address by name, in seconds.
MAP(dns_grants, LPM_TRIE, struct dns_key, __u32, BPF_F_NO_PREALLOC);
// The answers from which those follow. No program reads them.
MAP(dns_records, LPM_TRIE, struct dns_key, struct dns_record, BPF_F_NO_PREALLOC);
// Which Pod owned each address. Only the agent reads it, after a restart. A trie takes no memory while empty.
MAP(address_owners, LPM_TRIE, struct range_key, __u64, BPF_F_NO_PREALLOC);

// Written by the programs.
// When traffic last went natively to each peer, in seconds. The agent probes only busy paths at a high rate.
MAP(busy_peers, LRU_HASH, struct address, __u32, 0);
// The agent inserts each probe's token, and the probe's reply sets the value.
MAP(probes, LRU_HASH, __u32, __u32, 0);
// See conntrack_maps.h and conntrack_quota.h.
MAP(conntrack, HASH, struct tuple, struct ct_entry, BPF_F_NO_PREALLOC);
GROWING(conntrack_overflow, LRU_HASH, struct tuple, struct ct_entry, 0, 2);
MAP(accounts, ARRAY, __u32, struct account, 0);
GROWING(affinities, LRU_HASH, struct affinity_key, struct affinity, 0, 1);
// For the DNS proxy: the `verdict.names` of a pod's lookups. The key has no source port.
MAP(dns_filters, LRU_HASH, struct tuple, __u64, 0);
// See fragments.h.
MAP(fragments, LRU_HASH, struct tuple, struct fragment_ports, 0);
// Keyed by the addresses of a reply, without its ports.
MAP(last_hops, LRU_HASH, struct tuple, struct last_hop, 0);
MAP(socket_nat, SK_STORAGE, int, struct socket_nat, BPF_F_NO_PREALLOC);
MAP(drops, ARRAY, __u32, __u64, 0);
MAP(tallies, ARRAY, __u32, __u64, 0);
struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
} events SEC(".maps");

INLINE void *lookup_singleton(void *array) {
    __u32 only = 0;
    return bpf_map_lookup_elem(array, &only);
}

// These three are for a map that grows.
INLINE void *lookup_in(void *slots, __u32 slot, const void *key) {
    void *map = bpf_map_lookup_elem(slots, &slot);
    return map ? bpf_map_lookup_elem(map, key) : NULL;
}

INLINE long update_current(void *slots, const void *key, const void *value, __u64 flags) {
    void *map = lookup_singleton(slots);
    return map ? bpf_map_update_elem(map, key, value, flags) : -1;
}

// Returns whether there was such an entry.
INLINE bool delete_in(void *slots, __u32 slot, const void *key) {
    void *map = bpf_map_lookup_elem(slots, &slot);
    return map && !bpf_map_delete_elem(map, key);
}

INLINE const struct node *find_node(void) {
    return lookup_singleton(&this_node);
}

INLINE const struct pod *find_pod(const struct address *address) {
    return bpf_map_lookup_elem(&pods, address);
}

INLINE bool is_peer_gateway(const struct address *address) {
    return bpf_map_lookup_elem(&gateways, address);
}

INLINE bool is_own_gateway(const struct node *node, const struct address *address) {
    const struct address own = of_family(node->gateway_ip, address);
    return same_address(address, &own);
}

// Its gateway IP, or the address at which peers reach it.
INLINE bool is_own_address(const struct node *node, const struct address *address) {
    const struct address underlay = of_family(node->underlay, address);
    return same_address(address, &underlay) || is_own_gateway(node, address);
}

// Spares the host's own traffic the lookup.
INLINE bool is_local_pod(const struct node *node, const struct address *address) {
    return !is_own_address(node, address) && find_pod(address);
}

INLINE const struct range *find_range(const struct address *address) {
    struct range_key key = {.prefix_length = 128, .address = *address};
    return bpf_map_lookup_elem(&ranges, &key);
}

INLINE enum range_kind kind_of(const struct address *address) {
    const struct range *range = find_range(address);
    return range ? range->kind : RANGE_OUTSIDE;
}

INLINE void mark_peer_busy(const struct range *range, __u32 now) {
    if (!range || range->kind != RANGE_PEER_PODS || range->path >= PATH_TUNNEL)
        return;
    __u32 *used_at = bpf_map_lookup_elem(&busy_peers, &range->owner);
    if (!used_at)
        bpf_map_update_elem(&busy_peers, &range->owner, &now, BPF_ANY);
    else if (*used_at != now)
        *used_at = now;
}

INLINE void count(void *counters, __u32 index) {
    __u64 *counter = bpf_map_lookup_elem(counters, &index);
    if (counter)
        atomic_add(counter, 1);
}
