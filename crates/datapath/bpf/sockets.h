// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Looks up the host's own sockets, and what socket LB has recorded of a packet's.
#pragma once

#include "packet.h"

// Fills the key for a socket lookup of this tuple. Returns its size.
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

INLINE const struct socket_nat *find_socket_nat(struct __sk_buff *skb) {
    struct bpf_sock *socket = skb->sk;
    if (!socket || !(socket = bpf_sk_fullsock(socket)))
        return NULL;
    return bpf_sk_storage_get(&socket_nat, socket, NULL, 0);
}

INLINE bool is_destination(const struct backend *address, const struct packet *p) {
    return address->port == p->tuple.destination_port &&
           same_address(&address->address, &p->tuple.destination);
}

// The Service address that a local socket connected to, if socket LB translated it to this packet's
// destination.
INLINE const struct backend *socket_lb_frontend(struct __sk_buff *skb, const struct packet *p) {
    const struct socket_nat *nat = find_socket_nat(skb);
    return nat && is_destination(&nat->backend, p) ? &nat->frontend : NULL;
}

// Whether `t` leads to a TCP connection of the host's. Those have no conntrack entry.
INLINE bool is_host_connection(struct __sk_buff *skb, const struct tuple *t, bool ipv6) {
    struct bpf_sock_tuple key;
    const __u32 size = socket_key(t, ipv6, &key);
    struct bpf_sock *socket = bpf_skc_lookup_tcp(skb, &key, size, BPF_F_CURRENT_NETNS, 0);
    if (!socket)
        return false;
    const bool is_connected = socket->state != BPF_TCP_LISTEN && socket->state != BPF_TCP_TIME_WAIT;
    bpf_sk_release(socket);
    return is_connected;
}

// The same for the current packet, once translated.
__noinline int host_has_connection(struct __sk_buff *skb) {
    const struct packet *p = find_packet();
    return p && is_host_connection(skb, &p->ct.translated, p->ipv6);
}

enum binding {
    NOT_BOUND,
    BOUND_TO_ANY_ADDRESS,
    BOUND_TO_THE_ADDRESS,
};

// How the host socket that would receive `t` is bound.
INLINE enum binding find_binding(struct __sk_buff *skb, const struct tuple *t, bool ipv6) {
    if (t->protocol != IPPROTO_TCP && t->protocol != IPPROTO_UDP)
        return NOT_BOUND;
    struct bpf_sock_tuple key;
    const __u32 size = socket_key(t, ipv6, &key);
    struct bpf_sock *socket = t->protocol == IPPROTO_TCP
                                  ? bpf_sk_lookup_tcp(skb, &key, size, BPF_F_CURRENT_NETNS, 0)
                                  : bpf_sk_lookup_udp(skb, &key, size, BPF_F_CURRENT_NETNS, 0);
    if (!socket)
        return NOT_BOUND;
    // Read apart: the verifier allows only plain loads from a socket.
    const __u32 ipv4_address = *(volatile __u32 *)&socket->src_ip4;
    const __u32 ipv6_prefix = *(volatile __u32 *)&socket->src_ip6[0];
    bpf_sk_release(socket);
    return (ipv6 ? ipv6_prefix : ipv4_address) ? BOUND_TO_THE_ADDRESS : BOUND_TO_ANY_ADDRESS;
}
