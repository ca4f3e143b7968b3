// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Sends a flow of packets to a Service's backend.
#pragma once

#include "conntrack.h"
#include "service.h"

INLINE bool find_service_for(struct service *service, const struct packet *p, enum scope scope) {
    return find_service(service, &p->tuple.destination, p->tuple.destination_port, p->tuple.protocol, scope,
                        false);
}

// A UDP flow has no end by which to notice that its backend left, or that its address became a Service.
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

// Points a new flow at a backend if it is addressed to a Service. `client` is whom affinity remembers.
INLINE enum drop_reason load_balance(struct packet *p, enum scope scope, const struct address *client) {
    // The middle of an unknown connection would mean nothing to a backend picked afresh. It may also be
    // a reply to one of the host's own sockets, whose port happens to be a Service's.
    const bool starts = p->tuple.protocol == IPPROTO_UDP || is_syn(p);
    struct service service;
    if (!starts || !find_service_for(&service, p, scope))
        return DROP_NONE;
    p->ct.flags |= CT_SERVICE;
    if (!service.key.port)
        return DROP_UNDEFINED_PORT;
    if (!source_range_allows(&service, &p->tuple.source))
        return DROP_SOURCE_RANGE;

    struct backend backend;
    if (!pick_backend(&service, client, &backend))
        return scope == SCOPE_OUTSIDE && service.flags & FRONTEND_SERVED_ELSEWHERE ? DROP_NO_LOCAL_BACKEND
                                                                                   : DROP_NO_BACKEND;
    p->ct.translated.destination = backend.address;
    p->ct.translated.destination_port = backend.port;
    p->ct.flags |= CT_NAT;
    return DROP_NONE;
}
