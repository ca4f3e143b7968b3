// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// tc egress: a packet leaves the host's stack, for a pod, the tunnel or the network.
#pragma once

#include "connection.h"
#include "dns_proxy.h"
#include "forward.h"
#include "fragments.h"
#include "last_hop.h"
#include "origin.h"
#include "peers.h"
#include "probe.h"

#define LOOPBACK_IFINDEX 1

enum egress_hook {
    TO_POD,
    TO_TUNNEL,
    // An uplink or `lo`. The stack routes the host's own Service traffic to these.
    TO_UPLINK,
};

// The stack chose the source address for the route to the Service. Replace it with one that the backend's
// replies can reach.
INLINE void choose_snat_source(const struct node *node, struct tuple *t) {
    switch (kind_of(&t->destination)) {
    case RANGE_LOCAL_PODS:
    case RANGE_PEER_PODS:
    case RANGE_KEYLESS:
        t->source = of_family(node->gateway_ip, &t->destination);
        break;
    case RANGE_PEER: {
        const struct address underlay = of_family(node->underlay, &t->destination);
        if (kind_of(&underlay) == RANGE_HOST)
            t->source = underlay;
        break;
    }
    case RANGE_HOST:
        t->source = t->destination;
        return;
    case RANGE_OUTSIDE:
    case RANGE_SERVICES:
        break;
    }
    // The kernel's SNAT may already use this port towards the same backend. Lower ports are kept, since NFS
    // servers require a privileged one.
    if (bpf_ntohs(t->source_port) >= FIRST_KERNEL_NAT_PORT)
        t->source_port = random_nat_port(node);
}

// Whether `handle_ingress` would mishandle the replies to `p` without a conntrack entry.
INLINE bool replies_need_ct(const struct packet *p, const struct node *node, enum egress_hook hook) {
    // It would redirect them straight to the pod, bypassing the netfilter that saw the request.
    if (hook == TO_POD || is_local_pod(node, &p->tuple.source))
        return true;
    // It would mistake them for requests to a Service.
    struct service service;
    return hook == TO_UPLINK && p->tuple.protocol == IPPROTO_UDP &&
           find_service(&service, &p->tuple.source, p->tuple.source_port, IPPROTO_UDP, SCOPE_OUTSIDE, false);
}

INLINE bool is_probe_to_peer(const struct packet *p) {
    return may_be_probe(p) && is_peer_gateway(&p->tuple.destination);
}

// Between the gateway IP and a peer's pod, an entry keeps a connection on one path. It also reserves a port
// that the programs' NAT might take, on a host whose `ip_local_port_range` reaches that low.
INLINE bool gateway_needs_ct(const struct packet *p, const struct node *node) {
    const bool takes_nat_port = may_start_connection(p) && is_nat_port(p->tuple.source_port);
    return (node->paths_vary || takes_nat_port) && is_own_gateway(node, &p->tuple.source) &&
           !is_probe_to_peer(p) && is_peers_pod(&p->tuple.destination);
}

INLINE bool host_policy_needs_ct(const struct __sk_buff *skb, const struct packet *p) {
    return skb->ifindex != LOOPBACK_IFINDEX && is_from_isolated_host() && !is_probe_to_peer(p);
}

// Checks that a Service packet that seems to come from a host socket really does, and clears its host flags
// if not. Returns whether this node should translate it.
INLINE bool verify_sender(struct __sk_buff *skb, struct packet *p, const struct node *node) {
    // SCTP's sockets cannot be looked up.
    const bool is_sctp = p->tuple.protocol == IPPROTO_SCTP;
    if (!is_sctp && has_host_socket(skb))
        return true;
    const bool has_own_address = kind_of(&p->sender) == RANGE_HOST || is_own_gateway(node, &p->sender);
    if (!is_sctp || !has_own_address) {
        p->from_host = false;
        p->ct.flags &= ~CT_FROM_HOST;
    }
    return has_own_address;
}

INLINE enum drop_reason evaluate_egress(struct __sk_buff *skb, struct packet *p, const struct node *node,
                                        enum egress_hook hook) {
    struct ct_entry *ct = &p->ct;
    ct->flags |= CT_FROM_STACK;
    const bool can_create = can_create_ct(p);
    if (can_create && hook == TO_UPLINK && !has_seen_mark(skb)) {
        const struct address host = {};
        const enum drop_reason reason = load_balance(skb, p, SCOPE_INSIDE, &host, false);
        const bool may_be_foreign =
            ct->flags & CT_SERVICE && p->from_host && skb->ifindex != LOOPBACK_IFINDEX;
        if (may_be_foreign && !verify_sender(skb, p, node)) {
            *ct = ct_default_entry(p, node, ct->last_seen);
            return DROP_NONE;
        }
        if (unlikely(reason))
            return reason;
    }
    if (ct->flags & CT_SERVICE) {
        choose_snat_source(node, &ct->translated);
    } else if (hook != TO_POD && host_policy_needs_ct(skb, p)) {
        ct->ext_flags |= p->from_host ? 0 : CT_EXT_PATH_ONLY;
    } else if (!replies_need_ct(p, node, hook)) {
        // Only this node knows which Service address the socket connected to.
        if (report_flows && is_syn(p) && socket_lb_frontend(skb, p))
            report_start(skb, p);
        if (!gateway_needs_ct(p, node))
            return DROP_NONE;
        ct->ext_flags |= CT_EXT_PATH_ONLY;
    }
    return admit_connection(skb, p, can_create);
}

// Whether an earlier hook has fully handled the packet. SNAT creates a new tuple, which needs its own entry
// if paths can change, or if its replies must pass the host's policy.
INLINE bool is_seen(const struct __sk_buff *skb, const struct node *node) {
    return has_seen_mark(skb) && !(node->paths_vary && (skb->mark & MARK_BITS) == MARK_SNAT_TO_GATEWAY) &&
           !(skb->mark & MARK_MASQUERADE && host_is_isolated());
}

// Whether a packet that the stack routed natively belongs to a connection that must stay on the tunnel.
INLINE bool belongs_in_tunnel(struct __sk_buff *skb, const struct packet *p, const struct node *node,
                              const struct range *range) {
    const struct ct_entry *ct = &p->ct;
    if (range->path != PATH_NATIVE_OR_TUNNEL)
        return false;
    // Service packets were sized for the uplink's MTU, so the stack must fragment them again.
    return ct->ext_flags & CT_EXT_TUNNELLED && !exceeds_pod_mtu(skb, p, node) &&
           (p->ip.fragment == NOT_FRAGMENTED || !(ct->flags & CT_SERVICE));
}

// The last step for a packet from this node's gateway IP or from a local pod.
__noinline int egress_to_peer(struct __sk_buff *skb, __u32 hook, __u32 now) {
    struct packet *p = find_packet();
    const struct node *node = find_node();
    const struct range *range = p ? find_peer_range(&p->tuple.destination) : NULL;
    if (!node || !range || range->kind != RANGE_PEER_PODS)
        return PASS;
    const bool from_gateway = is_own_gateway(node, &p->tuple.source);
    const bool is_probe = from_gateway && may_be_probe(p) && !(p->ct.flags & CT_SERVICE);
    if (from_gateway && encode_origin_in_ttl(skb, p))
        return drop(skb, DROP_REWRITE_FAILED);
    if (hook != TO_UPLINK)
        return PASS;
    // Probes do not count as traffic, or they would keep their own rate high.
    if (!is_probe && node->paths_vary)
        mark_peer_busy(range, now);
    const bool tries_tunnel =
        is_probe && node->paths_vary && p->tuple.source_port == bpf_htons(TUNNEL_PROBE_PORT);
    if (!tries_tunnel && !belongs_in_tunnel(skb, p, node, range))
        return PASS;
    set_mark(skb, MARK_SEEN);
    return set_gateway_mac(skb, p) ? drop(skb, DROP_REWRITE_FAILED) : bpf_redirect(node->tunnel_ifindex, 0);
}

// The stack's ICMP error about a packet that it got from `route_by_stack`, such as an oversized one.
INLINE bool is_error_about_hidden_client(const struct packet *p) {
    return is_icmp_error(p) && hides_client(&p->ct);
}

// Updates `p->tuple` to the translated tuple.
INLINE int handle_egress(struct __sk_buff *skb, struct packet *p, const struct node *node,
                         enum egress_hook hook) {
    const __u32 now = coarse_now().seconds;
    const struct ct_entry *ct = &p->ct;
    enum drop_reason reason = DROP_NONE;
    p->from_host = is_from_host(skb, p);
    track_fragment(p);
    // A request that matches a connection which bypasses the stack cannot belong to it, or it would carry
    // MARK_SEEN. It only shares the tuple, so it is evaluated as new.
    if (!match_connection(skb, p, node, SCOPE_INSIDE, now, &reason) ||
        !(ct->flags & CT_REPLY || uses_stack(ct) || is_error_about_hidden_client(p))) {
        p->ct = ct_default_entry(p, node, now);
        reason = evaluate_egress(skb, p, node, hook);
    }
    if (unlikely(reason))
        return drop_or_reject(skb, reason) == PASS ? inject_into_host(skb, p, node) : TC_ACT_SHOT;
    if (hook == TO_POD)
        report_pod_packet(skb, p, true);
    // It was routed by the address that we had put in.
    if (unlikely(is_error_about_hidden_client(p)))
        return rewrite(skb) ? drop(skb, DROP_REWRITE_FAILED) : route_by_stack(skb, p, node);

    const bool reply = ct->flags & CT_REPLY;
    const bool rewrites = ct->flags & CT_NAT && (reply || ct->flags & CT_FROM_STACK);
    if (rewrites) {
        if (rewrite(skb))
            return drop(skb, DROP_REWRITE_FAILED);
        p->tuple = ct->translated;
    }
    if (hook == TO_POD && reply && ct->ext_flags & CT_EXT_DNS_PROXY)
        return send_to_dns_proxy(skb);
    if (hook != TO_POD && (is_own_gateway(node, &p->tuple.source) || is_local_pod(node, &p->sender))) {
        const int verdict = egress_to_peer(skb, hook, now);
        if (verdict != PASS)
            return verdict;
    }
    if (hook == TO_UPLINK && reply && ct->ext_flags & CT_EXT_LAST_HOP)
        return return_by_last_hop(skb);
    if (!rewrites || reply || !(ct->flags & CT_SERVICE))
        return PASS;

    // The kernel does no path MTU discovery for its own addresses, so it would never send this smaller.
    if (skb->ifindex == LOOPBACK_IFINDEX && !p->ipv6 && exceeds_pod_mtu(skb, p, node) &&
        allow_fragmentation(skb, p))
        return drop(skb, DROP_REWRITE_FAILED);
    // The packet has a new destination, so the stack must route it again.
    return route_by_stack(skb, p, node);
}
