// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Admits a flow, and lets its packets follow it. After each change to Services or policy, one asks again.
#pragma once

#include "balance.h"
#include "lifetime.h"
#include "policy.h"

// Copies the packet's flow to `p->flow` and ages it. Fails if the packet must be judged afresh.
// Sets `denial` for a connection that policy has come to forbid.
INLINE bool follow_flow(struct __sk_buff *skb, struct packet *p, const struct node *node, enum scope scope,
                        __u32 now, enum drop_reason *denial) {
    struct flow *flow = find_flow(p, node, now);
    if (!flow)
        return false;
    p->flow = *flow;

    const __u32 generation = node->generation;
    if (flow->generation != generation) {
        if (!keeps_its_backend(p, scope)) {
            delete_flow(&p->tuple);
            return false;
        }
        *denial = apply_policy(skb, p, true);
        // The entry stays, so that the connection goes on if the change is undone.
        if (*denial && is_connection(p->tuple.protocol))
            return true;
        if (*denial) {
            forget_flow(p);
            return false;
        }
        flow->flags = p->flow.flags;
        if (can_open_flow(p))
            flow->generation = generation;
        if (flow->state == FLOW_OPEN)
            flow->state = FLOW_REVIEWED;
    }
    note_packet(skb, p, now);
    return true;
}

// The last step for a new flow that is worth an entry. A packet that `opens` none is judged all the same.
INLINE enum drop_reason admit_flow(struct __sk_buff *skb, struct packet *p, bool opens) {
    if (opens && is_connection(p->tuple.protocol) && !is_syn(p))
        p->flow.traits |= TRAIT_MIDSTREAM;
    enum drop_reason reason = apply_policy(skb, p, false);
    if (reason || !opens)
        return reason;
    reason = open_flow();
    if (!reason && !(p->flow.traits & TRAIT_PATH_ONLY))
        report_start(skb, p);
    return reason;
}
