// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// tc ingress: a packet from a pod or from the network, before the host's stack sees it.
//
// Requests are translated here. So are replies, unless their request crossed the stack: netfilter must see
// both directions of a connection with the same addresses.
#pragma once

#include "cleartext.h"
#include "connection.h"
#include "dns_proxy.h"
#include "forward.h"
#include "fragments.h"
#include "last_hop.h"
#include "origin.h"
#include "peers.h"
#include "probe.h"
#include "snat.h"

enum ingress_hook {
    FROM_POD,
    FROM_TUNNEL,
    // With `packet.from_tunnel` if the hook has taken it out of the tunnel itself.
    FROM_UPLINK,
};

INLINE bool is_from_uplink(const struct packet *p, enum ingress_hook hook) {
    return hook == FROM_UPLINK && !p->from_tunnel;
}

INLINE bool masquerades(const struct packet *p, const struct node *node, const struct range *range) {
    if (range && range->source_nat != SOURCE_NAT_IF_ENABLED)
        return range->source_nat == SOURCE_NAT_ALWAYS;
    return p->ipv6 ? node->masquerade[1] : node->masquerade[0];
}

// Decides whether a new connection goes through the host's stack, and which SNAT it needs there. Returns
// whether it needs a conntrack entry.
INLINE bool plan_forwarding(struct __sk_buff *skb, struct packet *p, const struct node *node,
                            enum ingress_hook hook) {
    struct ct_entry *ct = &p->ct;
    const struct address *destination = &ct->translated.destination;
    const bool service = ct->flags & CT_SERVICE;

    if (is_local_pod(node, destination)) {
        // Outside clients that address a pod directly must pass the host's firewall.
        const bool needs_stack = !service || (node->has_narrow_route && !p->came_by_dsr);
        if (is_from_uplink(p, hook) && needs_stack && !is_peers_pod(&p->sender))
            ct->flags |= CT_VIA_STACK;
        return true;
    }
    if (hook != FROM_POD && !service) {
        ct->flags |= CT_VIA_STACK;
        if (node->paths_vary && is_own_gateway(node, destination))
            ct->ext_flags |= CT_EXT_PATH_ONLY;
        return ct->ext_flags & CT_EXT_PATH_ONLY || is_for_isolated_host();
    }

    if (hook == FROM_POD && is_peers_pod(destination))
        return true;

    const struct range *range = find_range(destination);
    const enum range_kind kind = range ? range->kind : RANGE_OUTSIDE;
    if (is_from_uplink(p, hook) && kind == RANGE_PEER_PODS && kind_of(&p->sender) == RANGE_OUTSIDE) {
        if (p->wants_dsr) {
            ct->translated.source = dsr_address(node, destination);
            // A stateful firewall on the native path would drop a connection without replies.
            ct->ext_flags |= CT_EXT_DSR | CT_EXT_TUNNELLED;
            return true;
        }
        if (may_snat_in_programs(p, node) && claim_gateway_port(skb)) {
            ct->mark = MARK_SNAT_TO_GATEWAY;
            return true;
        }
    }

    ct->flags |= CT_VIA_STACK;
    if (kind == RANGE_HOST || kind == RANGE_LOCAL_PODS)
        return true;
    // SNAT, so that a remote backend's replies return through this node.
    if (hook != FROM_POD)
        ct->mark = kind == RANGE_PEER_PODS ? MARK_SNAT_TO_GATEWAY : MARK_MASQUERADE;
    else if (masquerades(p, node, range))
        ct->mark = MARK_MASQUERADE;
    return true;
}

// Whether this client port already reaches the same host socket through a Service. If so, replies to `p`
// would match that connection's entry.
INLINE bool reply_tuple_is_taken(const struct packet *p, __u32 now) {
    if (p->tuple.protocol != IPPROTO_UDP && !is_syn(p))
        return false;
    const struct tuple reply_key = reversed(&p->tuple);
    const struct ct_entry *existing = ct_lookup(&reply_key);
    return existing && existing->flags & CT_REPLY && existing->flags & CT_NAT && !ct_expired(existing, now);
}

// If it does, what the other end sends to that port would pass for replies, and reach the client.
__noinline int node_receives_on_source_port(struct __sk_buff *skb) {
    const struct packet *p = find_packet();
    const struct node *node = find_node();
    if (!p || !node)
        return false;
    struct tuple reply = reversed(&p->ct.translated);
    reply.destination = of_family(node->underlay, &reply.source);
    struct service service;
    return find_binding(skb, &reply, p->ipv6) != NOT_BOUND ||
           find_service(&service, &reply.destination, reply.destination_port, reply.protocol, SCOPE_OUTSIDE,
                        false);
}

// Masquerade keeps a free port below the kernel's own range. Only a pod gets that, and towards a Service's
// backend only a privileged port: the others there are for `choose_snat_source`.
INLINE bool must_move_source_port(struct __sk_buff *skb, const struct packet *p, enum ingress_hook hook) {
    const __u16 port = bpf_ntohs(p->tuple.source_port);
    if (!has_ports(p->tuple.protocol) || port >= FIRST_KERNEL_NAT_PORT)
        return false;
    return hook != FROM_POD || (p->ct.flags & CT_SERVICE && port >= FIRST_NAT_PORT) ||
           node_receives_on_source_port(skb);
}

// Whether socket LB or the sending node has already picked the backend. That saves three lookups.
INLINE bool is_load_balanced_already(struct __sk_buff *skb, const struct packet *p, const struct node *node,
                                     enum ingress_hook hook) {
    if (hook == FROM_POD)
        return socket_lb_frontend(skb, p);
    return !is_from_uplink(p, hook) || is_local_pod(node, &p->tuple.destination);
}

// Whether a router may have moved the packet's connection here from another node.
INLINE bool may_have_moved(const struct packet *p, const struct node *node, enum ingress_hook hook) {
    return is_from_uplink(p, hook) && node->serves_dsr && p->tuple.protocol == IPPROTO_TCP &&
           p->data_offset && !(p->tcp_flags & TCP_SYN);
}

// The host would forward such a packet back to the router that sent it.
__noinline int is_for_a_pools_address(void) {
    const struct packet *p = find_packet();
    if (!p)
        return false;
    const struct frontend_key key = {.address = p->tuple.destination};
    const struct frontend *frontend = lookup_in(&frontends, SLOT_CURRENT, &key);
    return frontend && frontend->flags & FRONTEND_OUTSIDE_ONLY;
}

INLINE bool is_stray(const struct packet *p, const struct node *node) {
    const struct address *to = &p->tuple.destination;
    return !(p->ct.flags & CT_SERVICE) && !is_own_address(node, to) && !is_local_pod(node, to) &&
           is_for_a_pools_address();
}

INLINE enum drop_reason evaluate_ingress(struct __sk_buff *skb, struct packet *p, const struct node *node,
                                         enum ingress_hook hook) {
    struct ct_entry *ct = &p->ct;
    bool can_create = can_create_ct(p);
    const bool may_resume = may_have_moved(p, node, hook);
    if (hook != FROM_POD && p->came_by_dsr) {
        ct->translated.destination = p->dsr_backend.address;
        ct->translated.destination_port = p->dsr_backend.port;
        ct->flags |= CT_SERVICE | CT_NAT;
    } else if (((can_create && can_pick_backend(p)) || may_resume) &&
               !is_load_balanced_already(skb, p, node, hook)) {
        enum scope scope = hook == FROM_POD ? SCOPE_INSIDE : SCOPE_OUTSIDE;
        enum drop_reason reason = load_balance(skb, p, scope, &p->tuple.source, may_resume);
        if (reason)
            return reason;
        can_create |= ct->flags & CT_SERVICE;
        // Hairpin: a pod would deliver replies to its own address locally, bypassing the hooks. So the
        // Service address becomes the source.
        if (hook == FROM_POD && ct->flags & CT_SERVICE &&
            same_address(&p->tuple.source, &ct->translated.destination))
            ct->translated.source = p->tuple.destination;
    }
    if (is_from_uplink(p, hook) && is_stray(p, node))
        return DROP_NO_CONNECTION;
    // The uplink's hook would also drop it, but only after creating an entry with the wrong path.
    if (encrypts && kind_of(&ct->translated.destination) == RANGE_KEYLESS)
        return DROP_NO_KEY;
    if (!plan_forwarding(skb, p, node, hook) && !reply_tuple_is_taken(p, ct->last_seen))
        return DROP_NONE;
    // The opposite of `reply_tuple_is_taken`.
    const bool is_for_host_backend = ct->flags & CT_SERVICE && uses_stack(ct) && !ct->mark;
    if (is_from_uplink(p, hook) && is_for_host_backend && p->tuple.protocol == IPPROTO_TCP &&
        host_has_connection(skb))
        ct->translated.source_port = random_nat_port(node);
    if (can_create && ct->mark == MARK_MASQUERADE && must_move_source_port(skb, p, hook)) {
        ct->translated.source_port = bpf_htons(FIRST_KERNEL_NAT_PORT | bpf_get_prandom_u32());
        ct->flags |= CT_NAT;
    }
    if (is_from_uplink(p, hook) && node->has_policy_routing && ct->flags & CT_SERVICE && !p->came_by_dsr &&
        !(ct->ext_flags & CT_EXT_DSR) && replies_would_stray(skb))
        ct->ext_flags |= CT_EXT_LAST_HOP;
    if (hook != FROM_POD && is_from_peer_host(p))
        ct->ext_flags |= CT_EXT_FROM_PEER_HOST;
    return admit_connection(skb, p, can_create);
}

// After masquerading, a packet to the tunnel's port would pass for the node's own, with any inner source.
// Nodes may have addresses that we do not know, so that port is allowed only towards pods.
INLINE bool could_forge_tunnel(const struct packet *p, const struct node *node, const struct tuple *to) {
    // WireGuard cannot be forged, and a client may happen to send from its port.
    if (encrypts && p->ct.flags & CT_REPLY)
        return false;
    return is_for_tunnel_port(to, node) && !is_icmp_error(p) && !find_pod(&to->destination) &&
           kind_of(&to->destination) != RANGE_PEER_PODS;
}

// Each node picks its path independently, so a peer's packets may arrive on another device than our route to
// it uses. rp_filter would drop them if it is strict, or if that device has no address, so they enter through
// `lace_host`.
INLINE int pass_to_stack(struct __sk_buff *skb, const struct packet *p, const struct node *node,
                         enum ingress_hook hook) {
    bool from_peer = p->from_tunnel;
    const struct address *to = &p->tuple.destination;
    if (is_from_uplink(p, hook) &&
        (is_own_gateway(node, to) || (node->tunnel_port && kind_of(to) == RANGE_LOCAL_PODS)))
        from_peer = is_peers_pod(&p->sender);
    return from_peer ? inject_into_host(skb, p, node) : PASS;
}

INLINE int refuse(struct __sk_buff *skb, const struct packet *p, const struct node *node,
                  enum drop_reason reason) {
    if (reason == DROP_NO_CONNECTION && is_echo_request(p) && p->ip.fragment == NOT_FRAGMENTED)
        return answer_echo(skb, 0);
    const int verdict = drop_or_reject(skb, reason);
    // With br_netfilter, the packet has passed PREROUTING without its mark.
    return verdict == PASS && p->from_bridge ? inject_into_host(skb, p, node) : verdict;
}

INLINE int handle_ingress(struct __sk_buff *skb, struct packet *p, const struct node *node,
                          enum ingress_hook hook) {
    if (unlikely(hook != FROM_POD && may_be_probe(p))) {
        const int verdict = handle_probe(skb);
        if (verdict != PASS)
            return verdict;
    }
    const __u32 now = coarse_now().seconds;
    if (hook == FROM_TUNNEL)
        p->from_tunnel = true;
    const struct ct_entry *ct = &p->ct;
    enum drop_reason reason = DROP_NONE;
    if (unlikely(p->ip.fragment != NOT_FRAGMENTED)) {
        track_fragment(p);
        if (reorder_fragment(skb, p->from_tunnel ? FROM_TUNNEL : hook, now))
            return TC_ACT_SHOT;
    }
    if (unlikely(hook != FROM_POD && may_be_dsr_address(&p->sender))) {
        const int verdict = receive_dsr(skb, now);
        if (verdict != PASS)
            return verdict;
    }
    const bool is_new =
        !match_connection(skb, p, node, hook == FROM_POD ? SCOPE_INSIDE : SCOPE_OUTSIDE, now, &reason);
    if (unlikely(is_new)) {
        p->ct = ct_default_entry(p, node, now);
        reason = evaluate_ingress(skb, p, node, hook);
    }
    if (unlikely(reason))
        return refuse(skb, p, node, reason);
    if (unlikely(is_from_uplink(p, hook) && ct->ext_flags & CT_EXT_DSR && !(ct->flags & CT_REPLY)))
        return translate_for_dsr(skb, is_new, now) ? drop(skb, DROP_REWRITE_FAILED) : forward_by_dsr(skb);
    if ((hook == FROM_POD || ct->flags & CT_SERVICE) && could_forge_tunnel(p, node, &ct->translated))
        return drop(skb, DROP_TUNNEL_PORT);

    struct next_hop *hop = uses_stack(ct) ? NULL : find_next_hop(skb, p, node);
    if (hook == FROM_POD || (hop && hop->kind == HOP_POD))
        report_pod_packet(skb, p, hook != FROM_POD);
    const bool reply = ct->flags & CT_REPLY, rewrites = ct->flags & CT_NAT;
    const bool uses_last_hop = ct->ext_flags & CT_EXT_LAST_HOP;
    const bool is_proxied = ct->ext_flags & CT_EXT_DNS_PROXY;
    if (unlikely(hook == FROM_POD && is_proxied && !reply && !p->from_dns_proxy))
        return send_to_dns_proxy(skb);
    if (unlikely(is_from_uplink(p, hook) && uses_last_hop && !reply && !p->came_by_dsr))
        remember_last_hop(skb);
    if (!hop && reply && !(ct->flags & CT_FROM_STACK) && !has_snat_in_programs(ct))
        return pass_to_stack(skb, p, node, hook);
    if (rewrites && rewrite_in_place(skb, p))
        return drop(skb, DROP_REWRITE_FAILED);
    if (hook != FROM_POD && ct->mark == MARK_SNAT_TO_GATEWAY && !reply && encode_origin_in_ttl(skb, p))
        return drop(skb, DROP_REWRITE_FAILED);
    if (unlikely(hook == FROM_POD && uses_last_hop && reply && hop)) {
        const int verdict = return_by_last_hop(skb);
        if (verdict != PASS)
            return verdict;
    }
    if (unlikely(hop && is_proxied && reply))
        return send_to_dns_proxy(skb);
    if (hop)
        return redirect_to_next_hop(skb, p, hop);
    if (unlikely(has_snat_in_programs(ct)))
        return route_by_stack(skb, p, node);
    // A reply whose source is a Service address would fail rp_filter on this device.
    if (reply)
        return ct->flags & CT_SERVICE ? inject_into_host(skb, p, node) : pass_to_stack(skb, p, node, hook);

    // Netfilter may still DNAT a packet that we did not translate, so the egress hook must track that one
    // again.
    set_mark(skb, ct->mark | (rewrites || !uses_stack(ct) ? MARK_SEEN : 0));
    // With br_netfilter, the packet has passed PREROUTING under its old addresses, and would not again.
    return rewrites && p->from_bridge ? inject_into_host(skb, p, node) : pass_to_stack(skb, p, node, hook);
}
