// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Per-client conntrack quotas, so that no client can exhaust the table for the others.
//
// The table never evicts. It has one pool for established connections and one for short-lived entries. In
// each, a client may hold a multiple of what is still free (a dynamic threshold, as in a switch's shared
// buffer). So a lone client can use most of a pool, and some is always left for the next.
//
// Over its quota, a client's SYNs are dropped and its other new entries go to a small LRU overflow map. The
// agent recounts the accounts at each garbage collection, which corrects races here.
#pragma once

#include "packet.h"

// In connections. Set when the programs are loaded.
const volatile __u32 short_lived_capacity;
const volatile __u32 connection_capacity;

// Local pods have their own accounts. Other clients are hashed over the rest.
#define POD_ACCOUNTS 4096

// The multiples. They give 1/2, 3/4 and 15/16 of an otherwise empty pool.
#define SHARE_SHORT_LIVED 1
#define SHARE_CLIENT      3
// A gateway IP stands for many clients, which their entry node has already limited.
#define SHARE_GATEWAY 15
// The part of a pool that outside clients cannot take, however many addresses they have or spoof.
#define RESERVE_DIVISOR 16

INLINE __u16 account_of(const struct address *client) {
    const __u32 last = bpf_ntohl(client->words[3]);
    if (find_pod(client))
        return 1 + (2 * last + is_ipv6(client)) % POD_ACCOUNTS;
    const __u32 hash = ((client->words[0] ^ client->words[1] ^ client->words[2]) + last) * GOLDEN_RATIO;
    return 1 + POD_ACCOUNTS + (hash >> 16) % (ACCOUNTS - 1 - POD_ACCOUNTS);
}

INLINE __s32 capacity_of(enum pool pool) {
    return pool == POOL_CONNECTIONS ? connection_capacity : short_lived_capacity;
}

INLINE __u32 *usage_of(__u32 number, enum pool pool) {
    struct account *account = bpf_map_lookup_elem(&accounts, &number);
    return !account ? NULL : pool == POOL_CONNECTIONS ? &account->connections : &account->short_lived;
}

// A connection counts once, although it has two entries.
INLINE void charge(__u32 account, __u32 pool, __s32 delta) {
    __u32 *own = usage_of(account, pool), *total = usage_of(0, pool);
    if (pool == POOL_OVERFLOW || !own || !total)
        return;
    atomic_add(own, delta);
    atomic_add(total, delta);
}

__noinline int within_share(__u32 account, __u32 pool, __u32 share) {
    const struct packet *p = find_packet();
    const struct node *node = find_node();
    const __u32 *own = usage_of(account, pool), *total = usage_of(0, pool);
    if (!p || !node || !own || !total)
        return false;
    const __s32 capacity = capacity_of(pool);
    __s64 free = capacity - (__s32)*total;
    const struct address *client = client_of(p);
    if (is_own_gateway(node, client) || is_peer_gateway(client))
        share = SHARE_GATEWAY;
    else if (kind_of(client) == RANGE_OUTSIDE)
        free -= (__u32)capacity / RESERVE_DIVISOR;
    return (__s32)*own < free * share;
}

// Whether the current packet's client may have one more connection in `pool`. Any may, until that is half
// full.
INLINE bool within_quota(__u32 account, enum pool pool, __u32 share) {
    const __u32 *total = usage_of(0, pool);
    return (total && 2 * (__s64)(__s32)*total < capacity_of(pool)) || within_share(account, pool, share);
}
