// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Tells a node's own sockets from what it only carries. Policy trusts the first, and both may have one
// address.
//
// On the node itself the socket tells. To its peers the TTL does, as in RFC 5082: between gateway IP and pod,
// a node sends its own packets with the highest TTL, and lowers that of all others.
#pragma once

#include "rewrite.h"

#define OWN_TTL           255
#define HIGHEST_OTHER_TTL 128
// A lower one was chosen on purpose, as by traceroute.
#define LOWEST_USUAL_TTL 32

// A forwarded packet remembers where it came in, but IPv6 forgets that when it cuts one into fragments.
INLINE bool is_from_host(struct __sk_buff *skb, const struct packet *p) {
    return !skb->ingress_ifindex && (p->ip.piece == WHOLE || skb->sk);
}

// A macvlan or ipvlan device sends through the uplink from another namespace, where it can forge anything but
// its socket. So this asks the host who would get the reply. Global, to keep the tuple off its caller's
// stack.
__noinline int has_host_socket(struct __sk_buff *skb) {
    const struct packet *p = find_packet();
    if (!p)
        return false;
    const struct tuple *t = &p->tuple;
    struct bpf_sock_tuple reply = {};
    if (p->ipv6) {
        __builtin_memcpy(reply.ipv6.saddr, &t->destination, sizeof t->destination);
        __builtin_memcpy(reply.ipv6.daddr, &t->source, sizeof t->source);
        reply.ipv6.sport = t->destination_port;
        reply.ipv6.dport = t->source_port;
    } else {
        reply.ipv4.saddr = t->destination.words[3];
        reply.ipv4.daddr = t->source.words[3];
        reply.ipv4.sport = t->destination_port;
        reply.ipv4.dport = t->source_port;
    }
    const __u32 size = p->ipv6 ? sizeof reply.ipv6 : sizeof reply.ipv4;
    struct bpf_sock *owner = t->protocol == IPPROTO_TCP
                                 ? bpf_skc_lookup_tcp(skb, &reply, size, BPF_F_CURRENT_NETNS, 0)
                                 : bpf_sk_lookup_udp(skb, &reply, size, BPF_F_CURRENT_NETNS, 0);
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
    return p->ip.ttl > HIGHEST_OTHER_TTL && find_gateway(&p->sender);
}

// For a packet that a peer's pod will see coming from this node's gateway IP. Returns 0 on success.
INLINE long declare_origin(struct __sk_buff *skb, struct packet *p) {
    if (!(p->flow.flags & FLOW_FROM_HOST))
        return p->ip.ttl > HIGHEST_OTHER_TTL && set_ttl(skb, p, HIGHEST_OTHER_TTL);
    // Only a packet that can begin a flow is judged by its origin.
    const bool begins = !(p->flow.flags & FLOW_REPLY) && (is_syn(p) || !is_connection(p->tuple.protocol));
    return begins && p->ip.ttl >= LOWEST_USUAL_TTL && set_ttl(skb, p, OWN_TTL);
}
