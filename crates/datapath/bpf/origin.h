// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Tells a node's own sockets from what it only carries. Policy trusts the first, and both may have one
// address.
//
// On the node itself the socket tells. To its peers the TTL does, as in RFC 5082: between gateway IP and pod,
// a node sends its own packets with the highest TTL, and lowers that of all others.
#pragma once

#include "rewrite.h"

#define HOST_TTL          255
#define MAX_FORWARDED_TTL 128
// A lower one was chosen on purpose, as by traceroute.
#define MIN_USUAL_TTL 32

// A forwarded packet remembers where it came in, but IPv6 forgets that when it cuts one into fragments.
INLINE bool is_from_host(struct __sk_buff *skb, const struct packet *p) {
    return !skb->ingress_ifindex && (p->ip.fragment == NOT_FRAGMENTED || skb->sk);
}

// Writes the key by which the kernel finds the socket that would get a packet with this tuple. Returns its
// size.
INLINE __u32 socket_key(const struct tuple *t, bool ipv6, struct bpf_sock_tuple *key) {
    __builtin_memcpy(&key->ipv6, t, sizeof key->ipv6);
    if (ipv6)
        return sizeof key->ipv6;
    key->ipv4.saddr = t->source.words[3];
    key->ipv4.daddr = t->destination.words[3];
    key->ipv4.sport = t->source_port;
    key->ipv4.dport = t->destination_port;
    return sizeof key->ipv4;
}

// A macvlan or ipvlan device sends through the uplink from another namespace, where it can forge anything but
// its socket. So this asks the host who would get the reply. Global, to keep the tuples off its caller's
// stack.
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
    // Compared as numbers, or the compiler would take one pointer for the other, which the verifier does not.
    __u64 sender = (__u64)skb->sk;
    barrier_var(sender);
    const bool same = sender == (__u64)owner;
    bpf_sk_release(owner);
    return same;
}

INLINE bool is_from_peer_host(const struct packet *p) {
    return p->ip.ttl > MAX_FORWARDED_TTL && find_gateway(&p->sender);
}

// Only such a request can begin a flow, and so only it declares its origin to a peer.
INLINE bool may_start_connection(const struct packet *p) {
    return (is_syn(p) || !is_connection_oriented(p->tuple.protocol)) && !is_icmp_error(p);
}

// A node's own sockets have rights that others lack, so a forwarded request with the same tuple must not
// reuse their entry.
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
