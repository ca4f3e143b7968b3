// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Follows a flow through its handshake and its end, which decide how long its entries last, and in which
// pool.
#pragma once

#include "flow.h"
#include "report.h"

// In seconds.
#define REFRESH_INTERVAL 2
// A SYN-ACK may carry data, with TCP Fast Open.
#define LARGEST_FIRST_ACK 0x10000

INLINE __u32 tcp_number(struct __sk_buff *skb, const struct packet *p, __u32 offset) {
    __be32 number = 0;
    bpf_skb_load_bytes(skb, p->ip.payload_offset + offset, &number, sizeof number);
    return bpf_ntohl(number);
}

// A client that forges its address cannot know what to acknowledge, so it cannot hold an entry for days.
INLINE bool completes_handshake(struct __sk_buff *skb, const struct packet *p, const struct flow *twin) {
    if (p->tcp_flags & (TCP_SYN | TCP_RST))
        return false;
    if (p->flow.flags & FLOW_REPLY)
        return true;
    return p->tuple.protocol == IPPROTO_TCP && twin->first_sequence &&
           tcp_number(skb, p, TCP_ACK_OFFSET) - twin->first_sequence <= LARGEST_FIRST_ACK;
}

INLINE __u32 lifetime_of(const struct packet *p, const struct flow *flow, const struct flow *twin,
                         __u32 now) {
    // One quick exchange, as in DNS, does not earn a long life.
    if (!is_connection(p->tuple.protocol))
        return now - flow->seen_at < REFRESH_INTERVAL ? flow->lifetime : LIFETIME_DATAGRAMS;
    if (p->tcp_flags & TCP_RST || flow->state == FLOW_CLOSED)
        return LIFETIME_CLOSED;
    if (!(flow->traits & TRAIT_ESTABLISHED))
        return flow->lifetime;
    const bool half_closed = flow->state == FLOW_HALF_CLOSED || twin->state == FLOW_HALF_CLOSED;
    return half_closed ? LIFETIME_HALF_CLOSED : LIFETIME_CONNECTED;
}

// Moves a flow to the pool for its lifetime, if its client has room there. Both pointers are stale
// afterwards.
INLINE void change_pool(const struct packet *p, struct flow *flow, const struct tuple *twin_key,
                        struct flow *twin) {
    const enum pool from = flow->pool;
    enum pool to = flow->lifetime > LIFETIME_DATAGRAMS ? POOL_CONNECTIONS : POOL_SHORT_LIVED;
    if (to == from)
        return;
    const __u16 account = flow->account ?: account_of(client_of(p));
    if (!has_room(account, to,
                  flow->lifetime < LIFETIME_DATAGRAMS ? SHARE_OF_ONE_EXCHANGE : SHARE_OF_A_CLIENT)) {
        if (from != POOL_CONNECTIONS)
            return;
        to = POOL_SPILLED;
    }
    flow->account = twin->account = account;
    flow->pool = twin->pool = to;
    charge(account, from, -1);
    charge(account, to, 1);
    if (from == POOL_SPILLED || to == POOL_SPILLED) {
        store_flow(twin_key, twin, BPF_ANY);
        store_flow(&p->tuple, flow, BPF_ANY);
    }
}

// A spilled entry may have been evicted alone.
INLINE struct flow *ensure_twin(const struct packet *p, const struct flow *flow,
                                const struct tuple *twin_key) {
    struct flow *twin = lookup_flow(twin_key);
    if (twin)
        return twin;
    const struct flow evicted = twin_of(&p->tuple, flow);
    store_flow(twin_key, &evicted, BPF_NOEXIST);
    return lookup_flow(twin_key);
}

INLINE void report_end(struct __sk_buff *skb, const struct flow *flow) {
    if (flow->lifetime != LIFETIME_CLOSED && !(flow->traits & TRAIT_PATH_ONLY))
        report(skb, EVENT_END, DROP_NONE);
}

// Global, so that the verifier checks it once.
__noinline int update_flow(struct __sk_buff *skb, __u32 now) {
    const struct packet *p = find_packet();
    struct flow *flow = p ? lookup_flow(&p->tuple) : NULL;
    if (!flow)
        return 0;
    const bool fin = p->tcp_flags & TCP_FIN;
    if (p->tcp_flags & TCP_RST || (flow->state == FLOW_CLOSED && !fin)) {
        report_end(skb, flow);
        // A plain flow needs no entry for its stragglers.
        if (!(flow->flags & (FLOW_REWRITES | FLOW_GUARDED)) &&
            (!uses_stack(flow) || flow->traits & TRAIT_PATH_ONLY)) {
            forget_flow(p);
            return 0;
        }
    }

    const struct tuple twin_key = reversed(&flow->rewritten);
    struct flow *twin = ensure_twin(p, flow, &twin_key);
    if (!twin)
        return 0;
    if (p->tcp_flags & TCP_SYN && flow->flags & FLOW_REPLY)
        flow->first_sequence = tcp_number(skb, p, TCP_SEQUENCE_OFFSET);
    if (flow->lifetime > LIFETIME_DATAGRAMS || completes_handshake(skb, p, twin))
        flow->traits |= TRAIT_ESTABLISHED;
    if (p->from_tunnel)
        flow->traits |= TRAIT_TUNNELLED;
    if (fin && twin->state >= FLOW_HALF_CLOSED) {
        report_end(skb, flow);
        flow->state = twin->state = FLOW_CLOSED;
    } else if (fin) {
        flow->state = FLOW_HALF_CLOSED;
    }
    flow->lifetime = twin->lifetime = lifetime_of(p, flow, twin, now);
    flow->seen_at = twin->seen_at = now;
    twin->traits |= flow->traits;
    change_pool(p, flow, &twin_key, twin);
    return 0;
}

// Lets `p` age both directions of its flow. Most packets write nothing.
INLINE void note_packet(struct __sk_buff *skb, const struct packet *p, __u32 now) {
    const struct flow *flow = &p->flow;
    if (is_icmp_error(p) || p->ip.piece == LATER_FRAGMENT)
        return;
    const bool changes_state =
        is_connection(p->tuple.protocol) &&
        (p->tcp_flags & (TCP_SYN | TCP_FIN | TCP_RST) || flow->lifetime <= LIFETIME_NEW);
    const bool changes_path = p->from_tunnel && !(flow->traits & TRAIT_TUNNELLED);
    if (changes_state || changes_path || now - flow->seen_at >= REFRESH_INTERVAL)
        update_flow(skb, now);
}
