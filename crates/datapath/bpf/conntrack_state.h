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

// This and the next are global, so that the verifier walks these rare stores only once.
// The overflow map may have evicted one direction alone.
__noinline int ct_restore_reverse(void) {
    const struct packet *p = find_packet();
    if (!p)
        return 0;
    struct ct_entry reverse;
    fill_reverse_entry(&reverse, &p->tuple, &p->ct);
    const struct tuple key = reversed(&p->ct.translated);
    return ct_store(&key, &reverse, BPF_NOEXIST);
}

// Puts one of the current packet's entries in the map that its pool belongs in.
__noinline int ct_move(__u32 is_reverse) {
    const struct packet *p = find_packet();
    if (!p)
        return 0;
    const struct tuple key = is_reverse ? reversed(&p->ct.translated) : p->tuple;
    const struct ct_entry *ct = ct_lookup(&key);
    return ct && ct_store(&key, ct, BPF_ANY);
}

// Moves a connection to the pool that suits its timeout, if the client's quota allows. Invalidates both entry
// pointers.
INLINE void change_pool(const struct packet *p, struct ct_entry *ct, struct ct_entry *reverse) {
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
        ct_move(true);
        ct_move(false);
    }
}

INLINE void report_end(struct __sk_buff *skb, const struct ct_entry *ct) {
    if (ct->timeout != CT_TIMEOUT_CLOSED && !(ct->ext_flags & CT_EXT_PATH_ONLY))
        report(skb, EVENT_END, DROP_NONE);
}

INLINE bool needs_refresh(const struct packet *p, const struct ct_entry *ct, __u32 now) {
    const bool changes_path = p->from_tunnel && !(ct->ext_flags & CT_EXT_TUNNELLED);
    return changes_path || now - ct->last_seen >= REFRESH_INTERVAL;
}

static __noinline int ct_update(struct __sk_buff *skb, const struct packet *p, struct ct_entry *ct,
                                __u32 now) {
    const bool fin = p->tcp_flags & TCP_FIN;
    if (p->tcp_flags & TCP_RST || (ct->state == CT_STATE_CLOSED && !fin)) {
        report_end(skb, ct);
        // Without NAT or policy, late packets need no entry.
        if (!(ct->flags & (CT_NAT | CT_ISOLATED)) && (!uses_stack(ct) || ct->ext_flags & CT_EXT_PATH_ONLY)) {
            ct_delete_both();
            return 0;
        }
    }

    const bool answers_syn = p->tcp_flags & TCP_SYN && ct->flags & CT_REPLY;
    if (answers_syn)
        ct->syn_ack_sequence = load_tcp_word(skb, p, TCP_SEQUENCE_OFFSET);
    // A SYN-ACK and the last ACK change nothing in the other entry.
    const bool ends = p->tcp_flags & (TCP_FIN | TCP_RST);
    if ((answers_syn || ct->state == CT_STATE_CLOSED) && !ends && !needs_refresh(p, ct, now))
        return 0;

    const struct tuple reverse_key = reversed(&ct->translated);
    struct ct_entry *reverse = ct_lookup(&reverse_key);
    if (unlikely(!reverse)) {
        ct_restore_reverse();
        reverse = ct_lookup(&reverse_key);
    }
    if (!reverse)
        return 0;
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
    change_pool(p, ct, reverse);
    return 0;
}

// Refreshes both entries of the packet's connection. Most packets write nothing.
INLINE void ct_refresh(struct __sk_buff *skb, const struct packet *p, struct ct_entry *ct, __u32 now) {
    if (is_icmp_error(p) || p->ip.fragment == LATER_FRAGMENT)
        return;
    const bool changes_state =
        is_connection_oriented(p->tuple.protocol) &&
        (p->tcp_flags & (TCP_SYN | TCP_FIN | TCP_RST) || ct->timeout <= CT_TIMEOUT_NEW);
    if (changes_state || needs_refresh(p, ct, now))
        ct_update(skb, p, ct, now);
}
