// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Socket-level load balancing: translates TCP once, at connect(), so that its packets need no NAT.
//
// This is only an optimisation. The tc hooks translate or reject whatever it skips. It skips all UDP, so that
// a connected socket can move to another backend.
#pragma once

#include "service.h"

#define ALLOW 1

INLINE struct backend socket_peer(const struct bpf_sock_addr *ctx, bool ipv6) {
    struct backend peer = {.port = ctx->user_port};
    if (!ipv6) {
        peer.address = mapped(ctx->user_ip4);
        return peer;
    }
    // The verifier allows only plain one-word loads from the context.
    const volatile __u32 *words = ctx->user_ip6;
    peer.address = (struct address){{words[0], words[1], words[2], words[3]}};
    return peer;
}

INLINE void set_socket_peer(struct bpf_sock_addr *ctx, bool ipv6, const struct backend *peer) {
    // Clang 16 would reuse a field's address from an earlier read, and the verifier rejects a modified
    // context pointer.
    barrier_var(ctx);
    ctx->user_port = peer->port;
    if (!ipv6) {
        ctx->user_ip4 = peer->address.words[3];
        return;
    }
    volatile __u32 *words = ctx->user_ip6;
#pragma unroll
    for (int i = 0; i < 4; i++)
        words[i] = peer->address.words[i];
}

// Before Linux 6.6 this hook overwrites the address that an in-kernel client has saved, so a mount would
// reconnect to its first backend for ever. Only the port identifies such a socket.
INLINE bool is_kernel_client_port(__be16 port) {
    switch (bpf_ntohs(port)) {
    case 139:  // SMB over NetBIOS
    case 445:  // SMB
    case 2049: // NFS
    case 3300: // Ceph's monitors
    case 4420: // NVMe over TCP
    case 6789: // Ceph's monitors, first protocol
        return true;
    }
    return false;
}

INLINE bool is_in_a_pod_cidr(const struct address *address) {
    const enum range_kind kind = kind_of(address);
    return kind == RANGE_LOCAL_PODS || kind == RANGE_PEER_PODS;
}

INLINE int translate_connect(struct bpf_sock_addr *ctx, bool ipv6) {
    const struct node *node = find_node();
    // A bound port may already be in use towards the same backend, and only the tc hooks can change it.
    if (ctx->protocol != IPPROTO_TCP || !node || ctx->sk->src_port)
        return ALLOW;
    const __u64 netns = bpf_get_netns_cookie(ctx);
    const bool host = netns == node->host_netns;
    if (!host && !bpf_map_lookup_elem(&pod_namespaces, &netns))
        return ALLOW;

    struct socket_nat nat = {.frontend = socket_peer(ctx, ipv6)};
    const bool loopback = is_loopback(&nat.frontend.address);
    struct service service;
    if ((loopback && !host) || !find_service(&service, &nat.frontend.address, nat.frontend.port, IPPROTO_TCP,
                                             SCOPE_INSIDE, loopback))
        return ALLOW;
    if (!loopback && is_kernel_client_port(nat.frontend.port))
        return ALLOW;
    // Source ranges and affinity need the client's address, which the socket does not have yet.
    if (service.flags & (FRONTEND_RESTRICTED | FRONTEND_HELD_BY_HOST) || (service.affinity_seconds && !host))
        return ALLOW;

    const struct address host_client = {};
    if (!pick_backend(&service, &host_client, 0, &nat.backend))
        return ALLOW;
    struct socket_nat *record = bpf_sk_storage_get(&socket_nat, ctx->sk, NULL, BPF_SK_STORAGE_GET_F_CREATE);
    if (record)
        *record = nat;
    // A pod may have a second device, as from Multus, on which it would look for any address but a pod's. The
    // tc hooks translate to such a backend.
    if (host || is_in_a_pod_cidr(&nat.backend.address))
        set_socket_peer(ctx, ipv6, &nat.backend);
    return ALLOW;
}

INLINE int translate_getpeername(struct bpf_sock_addr *ctx, bool ipv6) {
    const struct socket_nat *nat = bpf_sk_storage_get(&socket_nat, ctx->sk, NULL, 0);
    const struct backend peer = socket_peer(ctx, ipv6);
    // The socket may have been connected elsewhere since.
    if (nat && peer.port == nat->backend.port && same_address(&peer.address, &nat->backend.address))
        set_socket_peer(ctx, ipv6, &nat->frontend);
    return ALLOW;
}
