// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Admits a flow, and lets its packets follow it. After each change to Services or policy, one asks again.
#pragma once

#include "conntrack_state.h"
#include "load_balance.h"
#include "policy.h"

// Copies the packet's flow to `p->flow` and ages it. Fails if the packet must be judged afresh.
// Sets `denial` for a connection that policy has come to forbid.
INLINE bool match_connection(struct __sk_buff *skb, struct packet *p, const struct node *node,
                             enum scope scope, __u32 now, enum drop_reason *denial) {
    struct ct_entry *ct = ct_find_valid(p, node, now);
    if (!ct)
        return false;
    p->ct = *ct;

    const __u32 generation = node->generation;
    if (ct->generation != generation) {
        if (!backend_is_still_valid(p, scope)) {
            ct_delete(&p->tuple);
            return false;
        }
        *denial = evaluate_policy(skb, p, true);
        // The entry stays, so that the connection goes on if the change is undone.
        if (*denial && is_connection_oriented(p->tuple.protocol))
            return true;
        if (*denial) {
            ct_delete_both(p);
            return false;
        }
        ct->flags = p->ct.flags;
        if (can_create_ct(p))
            ct->generation = generation;
        if (ct->state == CT_STATE_OPEN)
            ct->state = CT_STATE_REVALIDATED;
    }
    ct_refresh(skb, p, now);
    return true;
}

// The last step for a new flow that is worth an entry. A packet that `opens` none is judged all the same.
INLINE enum drop_reason admit_connection(struct __sk_buff *skb, struct packet *p, bool can_create) {
    if (can_create && is_connection_oriented(p->tuple.protocol) && !is_syn(p))
        p->ct.ext_flags |= CT_EXT_MIDSTREAM;
    enum drop_reason reason = evaluate_policy(skb, p, false);
    if (reason || !can_create)
        return reason;
    reason = ct_create();
    if (!reason && !(p->ct.ext_flags & CT_EXT_PATH_ONLY))
        report_start(skb, p);
    return reason;
}
