// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Per-packet Service load balancing: picks the backend and sets up DNAT.
#pragma once

#include "conntrack.h"
#include "service.h"
#include "sockets.h"

INLINE bool find_service_for(struct service *service, const struct packet *p, enum scope scope) {
    return find_service(service, &p->tuple.destination, p->tuple.destination_port, p->tuple.protocol, scope,
                        false);
}

// UDP has no close, so a flow must be checked again: its backend may be gone, or its destination may have
// become a Service.
INLINE bool backend_is_still_valid(const struct packet *p, enum scope scope) {
    const struct ct_entry *ct = &p->ct;
    if (p->tuple.protocol != IPPROTO_UDP || ct->flags & CT_REPLY || !can_create_ct(p))
        return true;
    struct service service;
    if (!find_service_for(&service, p, scope))
        return !(ct->flags & CT_SERVICE);
    struct backend backend = {.address = ct->translated.destination, .port = ct->translated.destination_port};
    return ct->flags & CT_SERVICE && source_range_allows(&service, &p->tuple.source) &&
           has_backend(&service, &backend);
}

// Global, to keep the key off the caller's stack.
__noinline int host_serves_destination(struct __sk_buff *skb) {
    const struct packet *p = find_packet();
    return p && find_binding(skb, &p->tuple, p->ipv6) == BOUND_TO_THE_ADDRESS;
}

// A TCP connection that is picked up midstream has its backend already.
INLINE bool can_pick_backend(const struct packet *p) {
    return p->tuple.protocol == IPPROTO_UDP || is_syn(p);
}

// Picks a backend if a new connection is addressed to a Service. `client` is the key for session affinity.
// With `may_resume`, the connection may have begun through another node.
INLINE enum drop_reason load_balance(struct __sk_buff *skb, struct packet *p, enum scope scope,
                                     const struct address *client, bool may_resume) {
    const bool starts = can_pick_backend(p);
    struct service service;
    if (!(starts || may_resume) || !find_service_for(&service, p, scope))
        return DROP_NONE;
    // Without DSR, a midstream packet would mean nothing to the backend. It may also be a reply to a host
    // socket whose port happens to be a NodePort.
    p->wants_dsr = service.flags & FRONTEND_DSR;
    if (!starts && (!p->wants_dsr || host_has_connection(skb)))
        return DROP_NONE;
    if (service.flags & FRONTEND_HELD_BY_HOST && host_serves_destination(skb))
        return DROP_NONE;
    p->ct.flags |= CT_SERVICE;
    if (!service.key.port)
        return DROP_UNDEFINED_PORT;
    if (!source_range_allows(&service, &p->tuple.source))
        return DROP_SOURCE_RANGE;

    // Picking again, where socket LB has left its pick to us, would favour the backends that are pods.
    const struct socket_nat *picked = scope == SCOPE_INSIDE ? find_socket_nat(skb) : NULL;
    const __u32 hash = hash_address(client, service.affinity_seconds ? 0 : p->tuple.source_port);
    struct backend backend;
    if (picked && is_destination(&picked->frontend, p))
        backend = picked->backend;
    else if (!pick_backend(&service, client, hash, &backend))
        return scope == SCOPE_OUTSIDE && service.flags & FRONTEND_SERVED_ELSEWHERE ? DROP_NO_LOCAL_BACKEND
                                                                                   : DROP_NO_BACKEND;
    p->ct.translated.destination = backend.address;
    p->ct.translated.destination_port = backend.port;
    p->ct.flags |= CT_NAT;
    return DROP_NONE;
}
