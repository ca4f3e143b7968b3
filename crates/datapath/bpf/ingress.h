// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// A packet arrives at the node, from a pod or from the network, and the host's stack has not seen it yet.
//
// Requests are rewritten here. So are replies, unless their request crossed the stack: netfilter must see
// both directions of a connection with the same addresses.
#pragma once

#include "cleartext.h"
#include "connection.h"
#include "forward.h"
#include "origin.h"
#include "probe.h"

enum ingress_hook {
    FROM_POD,
    FROM_TUNNEL,
    FROM_UPLINK,
};

INLINE bool masquerades(const struct packet *p, const struct node *node, const struct range *range) {
    if (range && range->source_nat != SOURCE_NAT_IF_ENABLED)
        return range->source_nat == SOURCE_NAT_ALWAYS;
    return p->ipv6 ? node->masquerade[1] : node->masquerade[0];
}

// Decides whether a new flow needs the stack, and what it asks of netfilter there.
// Returns whether the flow is worth an entry.
INLINE bool plan_forwarding(struct packet *p, const struct node *node, enum ingress_hook hook) {
    struct ct_entry *ct = &p->ct;
    const struct address *destination = &ct->translated.destination;
    const bool service = ct->flags & CT_SERVICE;

    if (find_pod(destination)) {
        // The host's firewall has its say on strangers that address a pod directly.
        if (hook == FROM_UPLINK && !service && kind_of(&p->sender) != RANGE_PEER_PODS)
            ct->flags |= CT_VIA_STACK;
        return true;
    }
    if (hook != FROM_POD && !service) {
        ct->flags |= CT_VIA_STACK;
        if (node->paths_vary && is_own_gateway(node, destination))
            ct->ext_flags |= CT_EXT_PATH_ONLY;
        return ct->ext_flags & CT_EXT_PATH_ONLY;
    }

    const struct range *range = find_range(destination);
    const enum range_kind kind = range ? range->kind : RANGE_OUTSIDE;
    if (hook == FROM_POD && kind == RANGE_PEER_PODS)
        return true;

    ct->flags |= CT_VIA_STACK;
    if (kind == RANGE_HOST || kind == RANGE_LOCAL_PODS)
        return true;
    // The replies of a backend elsewhere must come back through this node.
    if (hook != FROM_POD)
        ct->mark = kind == RANGE_PEER_PODS ? MARK_SNAT_TO_GATEWAY : MARK_MASQUERADE;
    else if (masquerades(p, node, range))
        ct->mark = MARK_MASQUERADE;
    return true;
}

// Whether the same client port already reaches the same socket of the host through a Service. The replies
// to `p` would be taken for that flow's.
INLINE bool reply_tuple_is_taken(const struct packet *p, __u32 now) {
    if (p->tuple.protocol != IPPROTO_UDP && !is_syn(p))
        return false;
    const struct tuple reply_key = reversed(&p->tuple);
    const struct ct_entry *existing = ct_lookup(&reply_key);
    return existing && existing->flags & CT_REPLY && existing->flags & CT_NAT && !ct_expired(existing, now);
}

// The other order: a client's direct connection to the host has no entry, so only its socket shows that the
// translated tuple is taken. Global, like `has_host_socket`.
__noinline int backend_has_connection(struct __sk_buff *skb) {
    const struct packet *p = find_packet();
    if (!p)
        return false;
    struct bpf_sock_tuple key;
    const __u32 size = socket_key(&p->ct.translated, p->ipv6, &key);
    struct bpf_sock *socket = bpf_skc_lookup_tcp(skb, &key, size, BPF_F_CURRENT_NETNS, 0);
    if (!socket)
        return false;
    const bool is_connected = socket->state != BPF_TCP_LISTEN && socket->state != BPF_TCP_TIME_WAIT;
    bpf_sk_release(socket);
    return is_connected;
}

// Whether the sender's socket or node has chosen the backend already, which saves three lookups.
INLINE bool is_load_balanced_already(struct __sk_buff *skb, const struct packet *p, enum ingress_hook hook) {
    if (hook == FROM_POD)
        return socket_lb_frontend(skb, p);
    return hook == FROM_TUNNEL || find_pod(&p->tuple.destination);
}

INLINE enum drop_reason evaluate_ingress(struct __sk_buff *skb, struct packet *p, const struct node *node,
                                         enum ingress_hook hook) {
    struct ct_entry *ct = &p->ct;
    const bool can_create = can_create_ct(p);
    if (can_create && !is_load_balanced_already(skb, p, hook)) {
        enum scope scope = hook == FROM_POD ? SCOPE_INSIDE : SCOPE_OUTSIDE;
        enum drop_reason reason = load_balance(p, scope, &p->tuple.source);
        if (reason)
            return reason;
        // A pod sent to itself would answer itself, past us. It sees the Service as its client instead.
        if (ct->flags & CT_SERVICE && same_address(&p->tuple.source, &ct->translated.destination))
            ct->translated.source = p->tuple.destination;
    }
    // The uplink would drop it too, but would leave behind a flow that is bound for the wrong way.
    if (encrypts && kind_of(&ct->translated.destination) == RANGE_KEYLESS)
        return DROP_NO_KEY;
    if (!plan_forwarding(p, node, hook) && !reply_tuple_is_taken(p, ct->last_seen))
        return DROP_NONE;
    const bool is_for_host_backend = ct->flags & CT_SERVICE && uses_stack(ct) && !ct->mark;
    if (hook == FROM_UPLINK && is_for_host_backend && p->tuple.protocol == IPPROTO_TCP &&
        backend_has_connection(skb))
        ct->translated.source_port = random_nat_port(node);
    if (hook != FROM_POD && is_from_peer_host(p))
        ct->ext_flags |= CT_EXT_FROM_PEER_HOST;
    return admit_connection(skb, p, can_create);
}

INLINE bool is_for_tunnel_port(const struct tuple *t, const struct node *node) {
    return t->protocol == IPPROTO_UDP && node->tunnel_port && t->destination_port == node->tunnel_port;
}

// Masqueraded, such a packet would carry a node's address, and its payload could claim any source. Nodes
// have addresses that their peers never learn, so every destination but a pod is refused.
INLINE bool could_forge_tunnel(const struct packet *p, const struct node *node, const struct tuple *to) {
    // WireGuard cannot be forged, and a client may happen to send from its port.
    if (encrypts && p->ct.flags & CT_REPLY)
        return false;
    return is_for_tunnel_port(to, node) && !is_icmp_error(p) && !find_pod(&to->destination) &&
           kind_of(&to->destination) != RANGE_PEER_PODS;
}

// A peer chooses its path alone, so its packets may come in by another device than the one our route names.
// A strict reverse path filter would drop them there.
INLINE int pass_to_stack(struct __sk_buff *skb, const struct packet *p, const struct node *node,
                         enum ingress_hook hook) {
    bool from_peer = hook == FROM_TUNNEL;
    if (hook == FROM_UPLINK && node->tunnel_port)
        from_peer =
            kind_of(&p->tuple.destination) == RANGE_LOCAL_PODS && kind_of(&p->sender) == RANGE_PEER_PODS;
    return from_peer ? inject_into_host(skb, p, node) : PASS;
}

INLINE int handle_ingress(struct __sk_buff *skb, struct packet *p, const struct node *node,
                          enum ingress_hook hook) {
    if (hook != FROM_POD && may_be_probe(p)) {
        const int verdict = handle_probe(skb);
        if (verdict != PASS)
            return verdict;
    }
    const struct coarse_time time = coarse_now();
    const __u32 now = time.seconds;
    const struct ct_entry *ct = &p->ct;
    enum drop_reason reason = DROP_NONE;
    p->from_tunnel = hook == FROM_TUNNEL;
    track_fragment(p);
    if (!match_connection(skb, p, node, hook == FROM_POD ? SCOPE_INSIDE : SCOPE_OUTSIDE, now, &reason)) {
        p->ct = ct_default_entry(p, node, now);
        reason = evaluate_ingress(skb, p, node, hook);
    }
    if (reason)
        return drop_or_reject(skb, reason);
    if ((hook == FROM_POD || ct->flags & CT_SERVICE) && could_forge_tunnel(p, node, &ct->translated))
        return drop(skb, DROP_TUNNEL_PORT);

    struct next_hop *hop = uses_stack(ct) ? NULL : find_next_hop(skb, p, &ct->translated, node, time);
    if (hook == FROM_POD || (hop && hop->kind == HOP_POD))
        report_pod_packet(skb, p, hook != FROM_POD);
    const bool reply = ct->flags & CT_REPLY, rewrites = ct->flags & CT_NAT;
    if (!hop && reply && !(ct->flags & CT_FROM_STACK))
        return pass_to_stack(skb, p, node, hook);
    if (rewrites && rewrite(skb, p, &ct->translated))
        return drop(skb, DROP_REWRITE_FAILED);
    if (hop)
        return redirect_to_next_hop(skb, p, hop);
    // With a Service's address as its source, the reply would fail this device's reverse path check.
    if (reply)
        return ct->flags & CT_SERVICE ? inject_into_host(skb, p, node) : pass_to_stack(skb, p, node, hook);

    // Netfilter may yet redirect a packet that we left alone, and then its way out must track it anew.
    set_mark(skb, ct->mark | (rewrites || !uses_stack(ct) ? MARK_SEEN : 0));
    if (ct->mark == MARK_SNAT_TO_GATEWAY) {
        mark_peer_busy(find_range(&ct->translated.destination), now);
        if (encode_origin_in_ttl(skb, p))
            return drop(skb, DROP_REWRITE_FAILED);
    }
    return pass_to_stack(skb, p, node, hook);
}
