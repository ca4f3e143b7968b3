// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The connection table. A flow is judged at its first packet; later ones only look the outcome up.
#pragma once

#include "flow_table.h"
#include "origin.h"
#include "quota.h"

// In seconds. The long ones are netfilter's, and kube-proxy's for a half-closed connection.
#define LIFETIME_NEW         30
#define LIFETIME_CONNECTED   (5 * 24 * 3600)
#define LIFETIME_HALF_CLOSED 3600
#define LIFETIME_CLOSED      10

#define FIRST_NAT_PORT 1024
#define PORT_ATTEMPTS  16

INLINE bool has_expired(const struct flow *flow, __u32 now) {
    // Signed, because another CPU may have read the clock later and written first.
    return (__s32)(now - flow->seen_at) > (__s32)flow->lifetime;
}

INLINE bool uses_stack(const struct flow *flow) {
    return flow->flags & (FLOW_VIA_STACK | FLOW_FROM_STACK);
}

// The entry for the other direction of `flow`, whose own key is `key`.
INLINE struct flow twin_of(const struct tuple *key, const struct flow *flow) {
    struct flow twin = *flow;
    twin.rewritten = reversed(key);
    twin.flags ^= FLOW_REPLY;
    twin.state = FLOW_OPEN;
    return twin;
}

// The table's copy of the flow that `p` belongs to.
INLINE struct flow *find_flow(const struct packet *p, const struct node *node, __u32 now) {
    struct flow *flow = p->ports_unknown ? NULL : lookup_flow(&p->tuple);
    if (!flow || has_expired(flow, now))
        return NULL;
    // A SYN is never a reply. It may reuse the tuple of a finished connection, or retry one whose backend
    // is gone.
    const bool reply = flow->flags & FLOW_REPLY;
    if (is_syn(p) && (reply || flow->state != FLOW_OPEN || flow->generation != node->generation ||
                      flow->traits & TRAIT_MIDSTREAM))
        return NULL;
    return reply || keeps_origin(p, flow) ? flow : NULL;
}

// What a packet does when nothing is known or done about it.
INLINE struct flow unchanged(const struct packet *p, const struct node *node, __u32 now) {
    return (struct flow){
        .rewritten = p->tuple,
        .seen_at = now,
        .lifetime = LIFETIME_NEW,
        .generation = node->generation,
        .flags = p->from_host ? FLOW_FROM_HOST : 0,
        .traits = p->from_tunnel ? TRAIT_TUNNELLED : 0,
    };
}

// Whether `p` can stand for a whole flow. An unknown connection is picked up midway, but not as it ends.
INLINE bool can_open_flow(const struct packet *p) {
    return !p->ports_unknown && !is_icmp_error(p) && p->ip.piece != LATER_FRAGMENT &&
           (is_syn(p) || !(p->tcp_flags & (TCP_SYN | TCP_FIN | TCP_RST)));
}

// Never the tunnel's: a peer's replies to that port would be taken for tunnelled packets.
INLINE __be16 random_nat_port(const struct node *node) {
    const __be16 port =
        bpf_htons(FIRST_NAT_PORT + bpf_get_prandom_u32() % (FIRST_KERNEL_NAT_PORT - FIRST_NAT_PORT));
    return port == node->tunnel_port ? port ^ bpf_htons(1) : port;
}

// Fails if the replies would look like another flow's. Global, so that the verifier checks one attempt for
// all.
__noinline int try_reply_key(void) {
    const struct packet *p = find_packet();
    if (!p)
        return false;
    const struct flow reply = twin_of(&p->tuple, &p->flow);
    const struct tuple key = reversed(&p->flow.rewritten);
    if (store_flow(&key, &reply, BPF_NOEXIST))
        return true;
    const struct flow *holder = lookup_flow(&key);
    if (holder) {
        if (!has_expired(holder, reply.seen_at) && !same_tuple(&holder->rewritten, &reply.rewritten))
            return false;
        charge(holder->account, holder->pool, -1);
    }
    store_flow(&key, &reply, BPF_ANY);
    return true;
}

// If the key is taken, as when one client port reaches one backend through two Services, the flow gets
// another source port.
INLINE bool claim_reply_key(struct packet *p, const struct node *node) {
    UNROLLED for (int attempt = 0; attempt < PORT_ATTEMPTS; attempt++) {
        if (try_reply_key())
            return true;
        if (!has_ports(p->tuple.protocol))
            return false;
        p->flow.rewritten.source_port = random_nat_port(node);
        p->flow.flags |= FLOW_REWRITES;
    }
    return try_reply_key();
}

// Records both directions of the packet in hand. Global, so that the verifier checks it once. Returns a
// `drop_reason`.
__noinline int open_flow(void) {
    struct packet *p = find_packet();
    const struct node *node = find_node();
    if (!p || !node)
        return DROP_MALFORMED;
    struct flow *flow = &p->flow;
    flow->account = account_of(&p->tuple.source);
    if (is_syn(p) && !has_room(flow->account, POOL_CONNECTIONS, SHARE_OF_A_CLIENT))
        return DROP_CONNECTION_LIMIT;
    if (has_room(flow->account, POOL_SHORT_LIVED, SHARE_OF_ONE_EXCHANGE))
        flow->pool = POOL_SHORT_LIVED;
    if (!claim_reply_key(p, node))
        return DROP_NO_FREE_PORT;
    store_flow(&p->tuple, flow, BPF_ANY);
    charge(flow->account, flow->pool, 1);
    return DROP_NONE;
}

INLINE void forget_flow(const struct packet *p) {
    const struct tuple twin_key = reversed(&p->flow.rewritten);
    const bool had_twin = delete_flow(&twin_key);
    if (delete_flow(&p->tuple) && had_twin)
        charge(p->flow.account, p->flow.pool, -1);
}
