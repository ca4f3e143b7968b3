// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The kernel's headers, and addresses and tuples as values.
#pragma once

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <linux/in.h>
#include <linux/in6.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/pkt_cls.h>
#include <stdbool.h>
#include <stddef.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#include "layout.h"

#define INLINE static __always_inline

// Keeps the code for a known connection's packets together, which costs fewer cache misses.
#define likely(condition)   __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)

// For loops with an early exit. Whether older verifiers accept one depends on the compiler's layout.
#define UNROLLED _Pragma("unroll")

#define AF_INET  2
#define AF_INET6 10

// The multiplier of Fibonacci hashing.
#define GOLDEN_RATIO 0x9e3779b9u

// Leaves the packet to the next program on the device, and then to the kernel.
#define PASS TC_ACT_UNSPEC

// From clang 20 on, `__sync_fetch_and_add` becomes an instruction that needs Linux 5.12, and 5.18 on arm64.
#define atomic_add(counter, delta) (void)__atomic_fetch_add(counter, delta, __ATOMIC_RELAXED)

INLINE struct address mapped(__be32 ipv4) {
    return (struct address){{0, 0, bpf_htonl(0xffff), ipv4}};
}

INLINE bool is_ipv6(const struct address *a) {
    return a->words[0] | a->words[1] | (a->words[2] ^ bpf_htonl(0xffff));
}

INLINE bool same_address(const struct address *a, const struct address *b) {
    return !((a->words[0] ^ b->words[0]) | (a->words[1] ^ b->words[1]) | (a->words[2] ^ b->words[2]) |
             (a->words[3] ^ b->words[3]));
}

INLINE struct address unspecified_like(const struct address *a) {
    return is_ipv6(a) ? (struct address){} : mapped(0);
}

INLINE bool is_loopback(const struct address *a) {
    const struct address ipv6_loopback = {{0, 0, 0, bpf_htonl(1)}};
    return is_ipv6(a) ? same_address(a, &ipv6_loopback) : bpf_ntohl(a->words[3]) >> 24 == 127;
}

// Picks the member of an IPv4 and IPv6 pair that has the family of `like`.
INLINE struct address of_family(const struct address pair[2], const struct address *like) {
    return is_ipv6(like) ? pair[1] : pair[0];
}

INLINE struct tuple reversed(const struct tuple *t) {
    return (struct tuple){
        .source = t->destination,
        .destination = t->source,
        .source_port = t->destination_port,
        .destination_port = t->source_port,
        .protocol = t->protocol,
    };
}

INLINE bool same_tuple(const struct tuple *a, const struct tuple *b) {
    return same_address(&a->source, &b->source) && same_address(&a->destination, &b->destination) &&
           a->source_port == b->source_port && a->destination_port == b->destination_port;
}

// The finalizer of MurmurHash3.
INLINE __u32 mix(__u32 hash) {
    hash = (hash ^ hash >> 16) * 0x85ebca6bu;
    hash = (hash ^ hash >> 13) * 0xc2b2ae35u;
    return hash ^ hash >> 16;
}

// Maglev relies on this being the same on every node and in every release.
INLINE __u32 hash_address(const struct address *a, __u32 seed) {
    return mix(mix(mix(mix(seed ^ a->words[0]) ^ a->words[1]) ^ a->words[2]) ^ a->words[3]);
}

INLINE bool has_ports(__u8 protocol) {
    return protocol == IPPROTO_TCP || protocol == IPPROTO_UDP || protocol == IPPROTO_SCTP;
}

INLINE bool is_connection_oriented(__u8 protocol) {
    return protocol == IPPROTO_TCP || protocol == IPPROTO_SCTP;
}

INLINE bool is_probe_port(__be16 port) {
    return (__u16)(bpf_ntohs(port) - PROBE_PORT) <= SYNC_PROBE_PORT - PROBE_PORT;
}

INLINE bool is_for_tunnel_port(const struct tuple *t, const struct node *node) {
    return t->protocol == IPPROTO_UDP && node->tunnel_port && t->destination_port == node->tunnel_port;
}

INLINE __u32 now_seconds(void) {
    return bpf_ktime_get_ns() / 1000000000;
}
