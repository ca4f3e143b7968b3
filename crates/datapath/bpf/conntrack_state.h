// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Tracks a connection's handshake and close, which decide its timeout and its pool.
#pragma once

#include "conntrack.h"
#include "events.h"

// In seconds.
#define REFRESH_INTERVAL 2
// A SYN-ACK may carry data, with TCP Fast Open.
#define MAX_SYN_ACK_DATA 0x10000

// Checks the ACK number, which a spoofed client cannot know. Otherwise it could hold an entry for days.
INLINE bool completes_handshake(struct __sk_buff *skb, const struct packet *p,
                                const struct ct_entry *reverse) {
    if (p->tcp_flags & (TCP_SYN | TCP_RST))
        return false;
    if (p->ct.flags & CT_REPLY || p->ct.ext_flags & CT_EXT_DSR)
        return true;
    return p->tuple.protocol == IPPROTO_TCP && reverse->syn_ack_sequence &&
           load_tcp_word(skb, p, TCP_ACK_OFFSET) - reverse->syn_ack_sequence <= MAX_SYN_ACK_DATA;
}

INLINE __u32 next_timeout(const struct packet *p, const struct ct_entry *ct, const struct ct_entry *reverse,
                          __u32 now) {
    // One quick exchange, as in DNS, keeps the short timeout.
    if (!is_connection_oriented(p->tuple.protocol))
        return now - ct->last_seen < REFRESH_INTERVAL ? ct->timeout : CT_TIMEOUT_DATAGRAM;
    if (p->tcp_flags & TCP_RST || ct->state == CT_STATE_CLOSED)
        return CT_TIMEOUT_CLOSED;
    if (!(ct->ext_flags & CT_EXT_ESTABLISHED))
        return ct->timeout;
    const bool half_closed = ct->state == CT_STATE_HALF_CLOSED || reverse->state == CT_STATE_HALF_CLOSED;
    return half_closed ? CT_TIMEOUT_HALF_CLOSED : CT_TIMEOUT_ESTABLISHED;
}

// Moves a connection to the pool that suits its timeout, if the client's quota allows. Invalidates both entry
// pointers.
INLINE void change_pool(const struct packet *p, struct ct_entry *ct, const struct tuple *reverse_key,
                        struct ct_entry *reverse) {
    const enum pool from = ct->pool;
    enum pool to = ct->timeout > CT_TIMEOUT_DATAGRAM ? POOL_CONNECTIONS : POOL_SHORT_LIVED;
    if (to == from || !has_quota(ct))
        return;
    const __u16 account = ct->account ?: account_of(client_of(p));
    if (!within_quota(account, to, ct->timeout < CT_TIMEOUT_DATAGRAM ? SHARE_SHORT_LIVED : SHARE_CLIENT)) {
        if (from != POOL_CONNECTIONS)
            return;
        to = POOL_OVERFLOW;
    }
    ct->account = reverse->account = account;
    ct->pool = reverse->pool = to;
    charge(account, from, -1);
    charge(account, to, 1);
    if (from == POOL_OVERFLOW || to == POOL_OVERFLOW) {
        ct_store(reverse_key, reverse, BPF_ANY);
        ct_store(&p->tuple, ct, BPF_ANY);
    }
}

// The stack has no room for it.
SCRATCH(evicted_scratch, struct ct_entry);

// The overflow map may have evicted one direction alone.
INLINE struct ct_entry *ct_ensure_reverse(const struct packet *p, const struct ct_entry *ct,
                                          const struct tuple *reverse_key) {
    struct ct_entry *reverse = ct_lookup(reverse_key);
    struct ct_entry *evicted = reverse ? NULL : lookup_singleton(&evicted_scratch);
    if (!evicted)
        return reverse;
    fill_reverse_entry(evicted, &p->tuple, ct);
    ct_store(reverse_key, evicted, BPF_NOEXIST);
    return ct_lookup(reverse_key);
}

INLINE void report_end(struct __sk_buff *skb, const struct ct_entry *ct) {
    if (ct->timeout != CT_TIMEOUT_CLOSED && !(ct->ext_flags & CT_EXT_PATH_ONLY))
        report(skb, EVENT_END, DROP_NONE);
}

__noinline int ct_update(struct __sk_buff *skb, __u32 now) {
    const struct packet *p = find_packet();
    struct ct_entry *ct = p ? ct_lookup(&p->tuple) : NULL;
    if (!ct)
        return 0;
    const bool fin = p->tcp_flags & TCP_FIN;
    if (p->tcp_flags & TCP_RST || (ct->state == CT_STATE_CLOSED && !fin)) {
        report_end(skb, ct);
        // Without NAT or policy, late packets need no entry.
        if (!(ct->flags & (CT_NAT | CT_ISOLATED)) && (!uses_stack(ct) || ct->ext_flags & CT_EXT_PATH_ONLY)) {
            ct_delete_both(p);
            return 0;
        }
    }

    const struct tuple reverse_key = reversed(&ct->translated);
    struct ct_entry *reverse = ct_ensure_reverse(p, ct, &reverse_key);
    if (!reverse)
        return 0;
    if (p->tcp_flags & TCP_SYN && ct->flags & CT_REPLY)
        ct->syn_ack_sequence = load_tcp_word(skb, p, TCP_SEQUENCE_OFFSET);
    if (ct->timeout > CT_TIMEOUT_DATAGRAM || completes_handshake(skb, p, reverse))
        ct->ext_flags |= CT_EXT_ESTABLISHED;
    if (p->from_tunnel)
        ct->ext_flags |= CT_EXT_TUNNELLED;
    if (fin && (reverse->state >= CT_STATE_HALF_CLOSED || ct->ext_flags & CT_EXT_DSR)) {
        report_end(skb, ct);
        ct->state = reverse->state = CT_STATE_CLOSED;
    } else if (fin) {
        ct->state = CT_STATE_HALF_CLOSED;
    }
    ct->timeout = reverse->timeout = next_timeout(p, ct, reverse, now);
    ct->last_seen = reverse->last_seen = now;
    reverse->ext_flags |= ct->ext_flags;
    change_pool(p, ct, &reverse_key, reverse);
    return 0;
}

// Refreshes both entries of the packet's connection. Most packets write nothing.
INLINE void ct_refresh(struct __sk_buff *skb, const struct packet *p, __u32 now) {
    const struct ct_entry *ct = &p->ct;
    if (is_icmp_error(p) || p->ip.fragment == LATER_FRAGMENT)
        return;
    const bool changes_state =
        is_connection_oriented(p->tuple.protocol) &&
        (p->tcp_flags & (TCP_SYN | TCP_FIN | TCP_RST) || ct->timeout <= CT_TIMEOUT_NEW);
    const bool changes_path = p->from_tunnel && !(ct->ext_flags & CT_EXT_TUNNELLED);
    if (changes_state || changes_path || now - ct->last_seen >= REFRESH_INTERVAL)
        ct_update(skb, now);
}
