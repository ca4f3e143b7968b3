// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Service lookup and backend selection, shared by the tc hooks and socket LB.
#pragma once

#include "maps.h"

// A frontend, as seen from one scope.
struct service {
    // Its scope selects the backends.
    struct frontend_key key;
    __u32 backend_count;
    __u32 affinity_seconds;
    __u32 flags;
    __u64 maglev_table;
};

INLINE bool load_service(struct service *service, enum scope scope) {
    const struct frontend *frontend = lookup_in(&frontends, SLOT_CURRENT, &service->key);
    if (!frontend || frontend->flags & (scope == SCOPE_INSIDE ? FRONTEND_OUTSIDE_ONLY : FRONTEND_INSIDE_ONLY))
        return false;
    bool outside = scope == SCOPE_OUTSIDE && frontend->flags & FRONTEND_SPLIT;
    service->key.scope = outside ? SCOPE_OUTSIDE : SCOPE_INSIDE;
    service->backend_count = frontend->backend_count[scope];
    service->affinity_seconds = frontend->affinity_seconds;
    service->flags = frontend->flags;
    service->maglev_table = scope == SCOPE_OUTSIDE ? frontend->maglev_table : 0;
    return true;
}

// Tries the exact address, then NodePorts and hostPorts, then a ClusterIP's undefined ports. `on_this_node`
// marks an address as the node's own although it is not in `ranges`.
INLINE bool find_service(struct service *service, const struct address *address, __be16 port, __u8 protocol,
                         enum scope scope, bool on_this_node) {
    const struct address any = unspecified_like(address);
    if (!has_ports(protocol) || same_address(address, &any))
        return false;
    // A hostPort on loopback is only for host sockets, not for packets with a forged loopback destination.
    if (is_loopback(address) && !on_this_node)
        return false;

    service->key = (struct frontend_key){.address = *address, .port = port, .protocol = protocol};
    if (load_service(service, scope))
        return true;
    service->key.address = any;
    if (load_service(service, scope) && (on_this_node || kind_of(address) == RANGE_HOST))
        return true;
    service->key = (struct frontend_key){.address = *address};
    return load_service(service, scope);
}

INLINE bool source_range_allows(const struct service *service, const struct address *client) {
    if (!(service->flags & FRONTEND_RESTRICTED))
        return true;
    struct source_range_key key = {.frontend = service->key, .client = *client};
    key.prefix_length = 8 * (sizeof key - sizeof key.prefix_length);
    key.frontend.scope = SCOPE_INSIDE;
    return bpf_map_lookup_elem(&source_ranges, &key);
}

// Valid only for frontends with UDP or session affinity.
INLINE bool has_backend(const struct service *service, const struct backend *backend) {
    struct member_key key = {.frontend = service->key, .backend = *backend};
    return lookup_in(&members, SLOT_CURRENT, &key);
}

INLINE __u32 pick_slot(const struct service *service, __u32 hash) {
    const struct maglev_table *table =
        service->maglev_table ? bpf_map_lookup_elem(&maglev_tables, &service->maglev_table) : NULL;
    __u64 position = hash % MAGLEV_SIZE;
    barrier_var(position);
    return table && position < MAGLEV_SIZE ? table->slots[position]
                                           : bpf_get_prandom_u32() % service->backend_count;
}

INLINE bool pick_afresh(const struct service *service, __u32 hash, struct backend *chosen) {
    if (!service->backend_count)
        return false;
    struct slot_key key = {.frontend = service->key, .slot = pick_slot(service, hash)};
    const struct backend *backend = lookup_in(&backends, SLOT_CURRENT, &key);
    if (!backend) {
        // The list shrank since its length was read. It shrinks from the end.
        key.slot = 0;
        backend = lookup_in(&backends, SLOT_CURRENT, &key);
    }
    if (!backend)
        return false;
    *chosen = *backend;
    return true;
}

// `hash` is for Maglev, and `client` for session affinity.
INLINE bool pick_backend(const struct service *service, const struct address *client, __u32 hash,
                         struct backend *chosen) {
    if (!service->affinity_seconds)
        return pick_afresh(service, hash, chosen);

    const __u32 now = now_seconds();
    struct affinity_key key = {.frontend = service->key, .client = *client};
    struct affinity *known = lookup_in(&affinities, SLOT_CURRENT, &key);
    if (known && now - known->used_at <= service->affinity_seconds && has_backend(service, &known->backend)) {
        known->used_at = now;
        *chosen = known->backend;
        return true;
    }
    if (!pick_afresh(service, hash, chosen))
        return false;
    struct affinity fresh = {.backend = *chosen, .used_at = now};
    update_current(&affinities, &key, &fresh, BPF_ANY);
    return true;
}
