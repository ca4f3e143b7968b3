// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Admits new connections and matches packets to known ones. After a change to Services or policy, a
// connection's next packet revalidates it.
#pragma once

#include "conntrack_state.h"
#include "dsr.h"
#include "load_balance.h"
#include "policy.h"

// Several ICMP types share an entry, and the DNS proxy needs its filter at hand.
INLINE bool is_evaluated_by_packet(const struct packet *p) {
    return p->ct.ext_flags & CT_EXT_DNS_PROXY || (is_icmp(p->ipv6, p->tuple.protocol) && can_create_ct(p));
}

// Whether the current packet may use `p->ct`, if it came by DSR or that entry can lose its other half.
__noinline int entry_is_usable(__u32 now) {
    const struct packet *p = find_packet();
    if (!p)
        return false;
    const struct ct_entry *ct = &p->ct;
    // This node was the entry node once, and must not forward the packet again.
    if (p->came_by_dsr)
        return !hides_client(ct) && !uses_stack(ct);
    // All of DSR's packets come here, so they are checked only now and then.
    if (ct->ext_flags & CT_EXT_DSR && now - ct->last_seen < REFRESH_INTERVAL)
        return true;
    // The reply entry reserves the port. If that alone was evicted, another connection may have the port now.
    const struct tuple key = reversed(&ct->translated);
    const struct ct_entry *reverse = ct_lookup(&key);
    return !reverse || is_reverse_of(reverse, &p->tuple);
}

// Copies the packet's entry to `p->ct` and refreshes it. Returns false if the packet must be evaluated as
// new. Sets `denial` if policy now forbids the connection.
INLINE bool match_connection(struct __sk_buff *skb, struct packet *p, const struct node *node,
                             enum scope scope, __u32 now, enum drop_reason *denial) {
    struct ct_entry *ct = ct_find_valid(p, node, now);
    if (!ct)
        return false;
    p->ct = *ct;
    if (unlikely(p->came_by_dsr || (ct->pool == POOL_OVERFLOW && hides_client(ct))) && !entry_is_usable(now))
        return false;

    const __u32 generation = node->generation;
    const bool is_stale = ct->generation != generation;
    if (unlikely(is_stale && !backend_is_still_valid(p, scope))) {
        ct_delete(&p->tuple);
        return false;
    }
    if (unlikely(is_stale || is_evaluated_by_packet(p))) {
        *denial = evaluate_policy(skb, p, true);
        // Keep the entry, so that the connection resumes if the policy change is reverted.
        if (*denial && is_connection_oriented(p->tuple.protocol))
            return true;
        if (*denial) {
            ct_delete_both();
            return false;
        }
        ct->flags = p->ct.flags;
        ct->ext_flags = p->ct.ext_flags;
        if (can_create_ct(p))
            ct->generation = generation;
        if (is_stale && ct->state == CT_STATE_OPEN)
            ct->state = CT_STATE_REVALIDATED;
    }
    ct_refresh(skb, p, ct, now);
    return true;
}

// Evaluates policy for a new connection and, if `can_create`, creates its entries.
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
