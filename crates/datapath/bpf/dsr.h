// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Direct server return: the backend sees the client's address, and its node replies to the client.
//
// The entry node translates a request as for source NAT, but to its *DSR address*, the first of its pod CIDR,
// which nothing else has. So the packet keeps its size, and takes any path that pods' packets take. Ahead of
// it goes a *notice* with the same addresses and ports, which holds the original ones. The backend's node
// puts those back, and serves the packet as if the client had sent it there.
//
// A notice has a TTL that no forwarded packet has. It is repeated with each SYN, and every few seconds of
// traffic.
#pragma once

#include "conntrack_state.h"
#include "reply.h"

// In seconds, from its last use. Shorter than any entry on the entry node, so it never meets a port's next
// user.
#define NOTICE_LIFETIME 5
// After a transport header of either protocol.
#define NOTICE_OFFSET sizeof(struct tcp_header)

INLINE struct address dsr_address(const struct node *node, const struct address *like) {
    struct address address = of_family(node->gateway_ip, like);
    address.words[3] &= ~bpf_htonl(1);
    return address;
}

// A pod CIDR has at least four addresses.
INLINE bool may_be_dsr_address(const struct address *address) {
    return !(address->words[3] & bpf_htonl(3));
}

// `p->ct` still has the time of the refresh before this packet's.
INLINE bool notice_is_due(const struct packet *p, bool is_new, __u32 now) {
    return !is_icmp_error(p) && p->ip.fragment != LATER_FRAGMENT &&
           (is_new || is_syn(p) || now - p->ct.last_seen >= REFRESH_INTERVAL);
}

// Turns the packet into its notice, with a copy queued behind that. Returns 0 on success.
__noinline int turn_into_notice(struct __sk_buff *skb) {
    struct packet *p = find_packet();
    struct draft *draft = p ? new_draft(&p->ct.translated) : NULL;
    if (!draft || requeue_for_second_pass(skb))
        return -1;
    __builtin_memcpy(draft->words + NOTICE_OFFSET / 4, &p->tuple, sizeof p->tuple);
    return write_draft(skb, p, draft, NOTICE_OFFSET + sizeof p->tuple, MAX_TTL);
}

// Gives a request that has `p->ct` the DSR address, or turns it into its notice. Returns 0 on success.
__noinline int translate_for_dsr(struct __sk_buff *skb, __u32 is_new, __u32 now) {
    struct packet *p = find_packet();
    if (!p)
        return -1;
    if (!is_second_pass(skb) && notice_is_due(p, is_new, now))
        return turn_into_notice(skb);
    return rewrite(skb) || encode_origin_in_ttl(skb, p);
}

// Follows `translate_for_dsr`.
__noinline int forward_by_dsr(struct __sk_buff *skb) {
    struct packet *p = find_packet();
    const struct node *node = find_node();
    if (!p || !node)
        return TC_ACT_SHOT;
    struct next_hop *hop = find_next_hop(skb, p, node);
    return hop ? redirect_to_next_hop(skb, p, hop) : route_by_stack(skb, p, node);
}

// Notices share the overflow map with conntrack entries, under keys that no packet has.
INLINE struct tuple notice_key(const struct packet *p) {
    struct tuple key = p->tuple;
    key.pad[0] = 1;
    return key;
}

INLINE bool is_from_dsr_address(const struct packet *p) {
    struct address gateway = p->sender;
    gateway.words[3] |= bpf_htonl(1);
    return is_peer_gateway(&gateway);
}

__noinline int store_notice(struct __sk_buff *skb, __u32 now) {
    struct packet *p = find_packet();
    if (!p)
        return 0;
    const struct tuple key = notice_key(p);
    p->ct = (struct ct_entry){.last_seen = now, .timeout = NOTICE_LIFETIME};
    if (!bpf_skb_load_bytes(skb, p->ip.payload_offset + NOTICE_OFFSET, &p->ct.translated, sizeof key))
        overflow_store(&key, &p->ct, BPF_ANY);
    return 0;
}

// Copies the original tuple to `p->ct.translated`. Returns whether a notice has told it.
__noinline int recall_notice(__u32 now) {
    struct packet *p = find_packet();
    if (!p)
        return false;
    const struct tuple key = notice_key(p);
    struct ct_entry *notice = overflow_lookup(&key);
    if (!notice || ct_expired(notice, now))
        return false;
    if (notice->last_seen != now)
        notice->last_seen = now;
    p->ct.translated = notice->translated;
    return true;
}

// Takes a notice, or gives a packet from a DSR address its original tuple. PASS lets the packet go on.
__noinline int receive_dsr(struct __sk_buff *skb, __u32 now) {
    struct packet *p = find_packet();
    if (!p || !is_from_dsr_address(p))
        return PASS;
    if (!find_pod(&p->tuple.destination))
        return drop(skb, DROP_NO_ROUTE);
    if (p->ip.ttl > MAX_FORWARDED_TTL) {
        store_notice(skb, now);
        return TC_ACT_SHOT;
    }
    // Otherwise policy would take the DSR address for the client.
    if (!recall_notice(now))
        return drop(skb, DROP_NO_CONNECTION);
    if (rewrite(skb))
        return drop(skb, DROP_REWRITE_FAILED);
    p->came_by_dsr = true;
    p->dsr_backend = (struct backend){.address = p->tuple.destination, .port = p->tuple.destination_port};
    p->tuple = p->ct.translated;
    p->sender = p->tuple.source;
    return PASS;
}
