// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Connection tracking. Load balancing and policy run on a connection's first packet, and later packets only
// look up the result. Here "connection" includes UDP and ICMP flows, as in netfilter.
#pragma once

#include "conntrack_maps.h"
#include "conntrack_quota.h"
#include "origin.h"

// In seconds. The established timeout is netfilter's, and the half-closed one is kube-proxy's.
#define CT_TIMEOUT_NEW         30
#define CT_TIMEOUT_ESTABLISHED (5 * 24 * 3600)
#define CT_TIMEOUT_HALF_CLOSED 3600
#define CT_TIMEOUT_CLOSED      10

#define FIRST_NAT_PORT 1024
#define PORT_ATTEMPTS  16

INLINE bool ct_expired(const struct ct_entry *ct, __u32 now) {
    // Signed, because another CPU may have read the clock later and written first.
    return (__s32)(now - ct->last_seen) > (__s32)ct->timeout;
}

// With DSR this node cannot tell a spoofed handshake from a real one. So the entry stays in the overflow map,
// and if it is evicted, Maglev finds the backend again.
INLINE bool has_quota(const struct ct_entry *ct) {
    return !(ct->ext_flags & CT_EXT_DSR);
}

// The entry for the opposite direction of `ct`, whose own key is `key`.
INLINE void fill_reverse_entry(struct ct_entry *reverse, const struct tuple *key, const struct ct_entry *ct) {
    *reverse = *ct;
    reverse->translated = reversed(key);
    reverse->flags ^= CT_REPLY;
    reverse->state = CT_STATE_OPEN;
}

// Whether `ct` is the other direction of the entry at `key`.
INLINE bool is_reverse_of(const struct ct_entry *ct, const struct tuple *key) {
    const struct tuple *t = &ct->translated;
    return same_address(&t->source, &key->destination) && same_address(&t->destination, &key->source) &&
           t->source_port == key->destination_port && t->destination_port == key->source_port;
}

// The live entry that `p` belongs to, as a pointer into the map.
INLINE struct ct_entry *ct_find_valid(const struct packet *p, const struct node *node, __u32 now) {
    struct ct_entry *ct = p->ports_unknown ? NULL : ct_lookup(&p->tuple);
    if (!ct || ct_expired(ct, now))
        return NULL;
    // A SYN starts over unless it is a plain retransmission. It may reuse the tuple of a closed connection,
    // or retry one whose backend is gone.
    const bool reply = ct->flags & CT_REPLY;
    if (is_syn(p) && (reply || ct->state != CT_STATE_OPEN || ct->generation != node->generation ||
                      ct->ext_flags & CT_EXT_MIDSTREAM))
        return NULL;
    return reply || origin_matches(p, ct) ? ct : NULL;
}

// A new entry with no NAT.
INLINE struct ct_entry ct_default_entry(const struct packet *p, const struct node *node, __u32 now) {
    return (struct ct_entry){
        .translated = p->tuple,
        .last_seen = now,
        .timeout = CT_TIMEOUT_NEW,
        .generation = node->generation,
        .flags = p->from_host ? CT_FROM_HOST : 0,
        .ext_flags = p->from_tunnel ? CT_EXT_TUNNELLED : 0,
    };
}

// Whether `p` may create an entry. An unknown connection is picked up midstream, but not by a SYN-ACK, FIN or
// RST.
INLINE bool can_create_ct(const struct packet *p) {
    return !p->ports_unknown && !is_icmp_error(p) && p->ip.fragment != LATER_FRAGMENT &&
           (is_syn(p) || !(p->tcp_flags & (TCP_SYN | TCP_FIN | TCP_RST)));
}

// Never the tunnel's port: a peer's replies to it would be mistaken for tunnel packets.
INLINE __be16 nat_port(const struct node *node, __u32 number) {
    const __be16 port = bpf_htons(FIRST_NAT_PORT + number % (FIRST_KERNEL_NAT_PORT - FIRST_NAT_PORT));
    return port == node->tunnel_port ? port ^ bpf_htons(1) : port;
}

INLINE __be16 random_nat_port(const struct node *node) {
    return nat_port(node, bpf_get_prandom_u32());
}

INLINE bool is_nat_port(__be16 port) {
    return bpf_ntohs(port) >= FIRST_NAT_PORT && bpf_ntohs(port) < FIRST_KERNEL_NAT_PORT;
}

// Inserts the reply entry. Fails if another live connection has that tuple.
__noinline int ct_try_insert_reply(void) {
    const struct packet *p = find_packet();
    if (!p)
        return false;
    struct ct_entry reply;
    fill_reverse_entry(&reply, &p->tuple, &p->ct);
    const struct tuple key = reversed(&p->ct.translated);
    if (ct_store(&key, &reply, BPF_NOEXIST))
        return true;
    const struct ct_entry *existing = ct_lookup(&key);
    if (existing) {
        if (!ct_expired(existing, reply.last_seen) && !is_reverse_of(existing, &p->tuple))
            return false;
        charge(existing->account, existing->pool, -1);
    }
    ct_store(&key, &reply, BPF_ANY);
    return true;
}

// Picks another source port if the reply tuple is taken, as when one client port reaches one backend through
// two Services.
INLINE bool ct_insert_reply(struct packet *p, const struct node *node) {
    UNROLLED for (int attempt = 0; attempt < PORT_ATTEMPTS; attempt++) {
        if (ct_try_insert_reply())
            return true;
        if (!has_ports(p->tuple.protocol))
            return false;
        p->ct.translated.source_port = random_nat_port(node);
        p->ct.flags |= CT_NAT;
    }
    return ct_try_insert_reply();
}

// Creates both entries for the current packet. Returns a `drop_reason`.
__noinline int ct_create(void) {
    struct packet *p = find_packet();
    const struct node *node = find_node();
    if (!p || !node)
        return DROP_MALFORMED;
    struct ct_entry *ct = &p->ct;
    ct->account = account_of(&p->tuple.source);
    if (has_quota(ct) && is_syn(p) && !within_quota(ct->account, POOL_CONNECTIONS, SHARE_CLIENT))
        return DROP_CONNECTION_LIMIT;
    if (has_quota(ct) && within_quota(ct->account, POOL_SHORT_LIVED, SHARE_SHORT_LIVED))
        ct->pool = POOL_SHORT_LIVED;
    if (!ct_insert_reply(p, node))
        return DROP_NO_FREE_PORT;
    ct_store(&p->tuple, ct, BPF_ANY);
    charge(ct->account, ct->pool, 1);
    return DROP_NONE;
}

// The current packet's.
__noinline int ct_delete_both(void) {
    const struct packet *p = find_packet();
    if (!p)
        return 0;
    const struct tuple reverse_key = reversed(&p->ct.translated);
    const bool had_reverse = ct_delete(&reverse_key);
    if (ct_delete(&p->tuple) && had_reverse)
        charge(p->ct.account, p->ct.pool, -1);
    return 0;
}
