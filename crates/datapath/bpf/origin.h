// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Tells a node's host sockets from traffic that it forwards. Policy trusts only the former, but both can have
// the same source address.
//
// Locally, the packet's socket shows which it is. Between nodes the TTL does, as in RFC 5082: from its
// gateway IP to a remote pod, a node sends host traffic with TTL 255 and caps all other traffic at 128.
#pragma once

#include "rewrite.h"
#include "sockets.h"

#define HOST_TTL          255
#define MAX_FORWARDED_TTL 128
// A lower TTL was set on purpose, as by traceroute, and is kept.
#define MIN_USUAL_TTL 32

// Forwarded packets have an ingress ifindex, except that IPv6 fragmentation clears it.
INLINE bool is_from_host(struct __sk_buff *skb, const struct packet *p) {
    return !skb->ingress_ifindex && (p->ip.fragment == NOT_FRAGMENTED || skb->sk);
}

// A macvlan or ipvlan device sends through the uplink from another namespace, where it can spoof everything
// but its socket. So this checks that the host socket which would get the reply is the sender. Global, to
// keep the tuples off the caller's stack.
__noinline int has_host_socket(struct __sk_buff *skb) {
    const struct packet *p = find_packet();
    if (!p)
        return false;
    const struct tuple reply = reversed(&p->tuple);
    struct bpf_sock_tuple key;
    const __u32 size = socket_key(&reply, p->ipv6, &key);
    struct bpf_sock *owner = reply.protocol == IPPROTO_TCP
                                 ? bpf_skc_lookup_tcp(skb, &key, size, BPF_F_CURRENT_NETNS, 0)
                                 : bpf_sk_lookup_udp(skb, &key, size, BPF_F_CURRENT_NETNS, 0);
    if (!owner)
        return false;
    // Compared as integers. Otherwise the compiler substitutes one pointer for the other, and the verifier
    // rejects that.
    __u64 sender = (__u64)skb->sk;
    barrier_var(sender);
    const bool same = sender == (__u64)owner;
    bpf_sk_release(owner);
    return same;
}

INLINE bool is_from_peer_host(const struct packet *p) {
    return p->ip.ttl > MAX_FORWARDED_TTL && is_peer_gateway(&p->sender);
}

// Only these requests can start a connection, so only they carry their origin in the TTL.
INLINE bool may_start_connection(const struct packet *p) {
    return (is_syn(p) || !is_connection_oriented(p->tuple.protocol)) && !is_icmp_error(p);
}

// Host sockets have policy rights that forwarded traffic lacks, so a forwarded request with the same tuple
// must not reuse their entry.
INLINE bool origin_matches(const struct packet *p, const struct ct_entry *ct) {
    if (ct->ext_flags & CT_EXT_FROM_PEER_HOST)
        return p->ip.ttl > MAX_FORWARDED_TTL || !may_start_connection(p);
    return p->from_host || !(ct->flags & CT_FROM_HOST);
}

// For a packet that a peer's pod will see coming from this node's gateway IP. Returns 0 on success.
INLINE long encode_origin_in_ttl(struct __sk_buff *skb, struct packet *p) {
    if (!(p->ct.flags & CT_FROM_HOST))
        return p->ip.ttl > MAX_FORWARDED_TTL && set_ttl(skb, p, MAX_FORWARDED_TTL);
    const bool begins = !(p->ct.flags & CT_REPLY) && may_start_connection(p);
    return begins && p->ip.ttl >= MIN_USUAL_TTL && set_ttl(skb, p, HOST_TTL);
}
