// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// A packet arrives at the node, from a pod or from the network, and the host's stack has not seen it yet.
//
// Requests are rewritten here. So are replies, unless their request crossed the stack: netfilter must see
// both directions of a connection with the same addresses.
#pragma once

#include "cleartext.h"
#include "follow.h"
#include "forward.h"
#include "origin.h"
#include "probe.h"

enum origin {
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
INLINE bool choose_path(struct packet *p, const struct node *node, enum origin origin) {
    struct flow *flow = &p->flow;
    const struct address *destination = &flow->rewritten.destination;
    const bool service = flow->flags & FLOW_SERVICE;

    if (find_pod(destination)) {
        // The host's firewall has its say on strangers that address a pod directly.
        if (origin == FROM_UPLINK && !service && kind_of(&p->sender) != RANGE_PEER_BLOCK)
            flow->flags |= FLOW_VIA_STACK;
        return true;
    }
    if (origin != FROM_POD && !service) {
        flow->flags |= FLOW_VIA_STACK;
        if (node->paths_vary && is_own_gateway(node, destination))
            flow->traits |= TRAIT_PATH_ONLY;
        return flow->traits & TRAIT_PATH_ONLY;
    }

    const struct range *range = find_range(destination);
    const enum range_kind kind = range ? range->kind : RANGE_OUTSIDE;
    if (origin == FROM_POD && kind == RANGE_PEER_BLOCK)
        return true;

    flow->flags |= FLOW_VIA_STACK;
    if (kind == RANGE_HOST || kind == RANGE_LOCAL_BLOCK)
        return true;
    // The replies of a backend elsewhere must come back through this node.
    if (origin != FROM_POD)
        flow->mark = kind == RANGE_PEER_BLOCK ? MARK_FROM_ROUTER : MARK_MASQUERADE;
    else if (masquerades(p, node, range))
        flow->mark = MARK_MASQUERADE;
    return true;
}

// Whether the same client port already reaches the same socket of the host through a Service. The replies
// to `p` would be taken for that flow's.
INLINE bool replies_are_claimed(const struct packet *p, __u32 now) {
    if (p->tuple.protocol != IPPROTO_UDP && !is_syn(p))
        return false;
    const struct tuple reply_key = reversed(&p->tuple);
    const struct flow *holder = lookup_flow(&reply_key);
    return holder && holder->flags & FLOW_REPLY && holder->flags & FLOW_REWRITES && !has_expired(holder, now);
}

// The other order: a client's direct connection to the host has no entry, so only its socket shows that the
// translated tuple is taken. Global, like `has_host_socket`.
__noinline int backend_has_connection(struct __sk_buff *skb) {
    const struct packet *p = find_packet();
    if (!p)
        return false;
    struct bpf_sock_tuple key;
    const __u32 size = socket_key(&p->flow.rewritten, p->ipv6, &key);
    struct bpf_sock *socket = bpf_skc_lookup_tcp(skb, &key, size, BPF_F_CURRENT_NETNS, 0);
    if (!socket)
        return false;
    const bool is_connected = socket->state != BPF_TCP_LISTEN && socket->state != BPF_TCP_TIME_WAIT;
    bpf_sk_release(socket);
    return is_connected;
}

// Whether the sender's socket or node has chosen the backend already, which saves three lookups.
INLINE bool is_past_its_service(struct __sk_buff *skb, const struct packet *p, enum origin origin) {
    if (origin == FROM_POD)
        return dialled_by_socket(skb, p);
    return origin == FROM_TUNNEL || find_pod(&p->tuple.destination);
}

INLINE enum drop_reason judge_arrival(struct __sk_buff *skb, struct packet *p, const struct node *node,
                                      enum origin origin) {
    struct flow *flow = &p->flow;
    const bool opens = can_open_flow(p);
    if (opens && !is_past_its_service(skb, p, origin)) {
        enum scope scope = origin == FROM_POD ? SCOPE_INSIDE : SCOPE_OUTSIDE;
        enum drop_reason reason = balance(p, scope, &p->tuple.source);
        if (reason)
            return reason;
        // A pod sent to itself would answer itself, past us. It sees the Service as its client instead.
        if (flow->flags & FLOW_SERVICE && same_address(&p->tuple.source, &flow->rewritten.destination))
            flow->rewritten.source = p->tuple.destination;
    }
    // The uplink would drop it too, but would leave behind a flow that is bound for the wrong way.
    if (encrypts && kind_of(&flow->rewritten.destination) == RANGE_KEYLESS)
        return DROP_NO_KEY;
    if (!choose_path(p, node, origin) && !replies_are_claimed(p, flow->seen_at))
        return DROP_NONE;
    const bool is_for_host_backend = flow->flags & FLOW_SERVICE && uses_stack(flow) && !flow->mark;
    if (origin == FROM_UPLINK && is_for_host_backend && p->tuple.protocol == IPPROTO_TCP &&
        backend_has_connection(skb))
        flow->rewritten.source_port = random_nat_port(node);
    if (origin != FROM_POD && is_from_peer_host(p))
        flow->traits |= TRAIT_FROM_PEER_HOST;
    return admit_flow(skb, p, opens);
}

INLINE bool is_for_tunnel_port(const struct tuple *t, const struct node *node) {
    return t->protocol == IPPROTO_UDP && node->tunnel_port && t->destination_port == node->tunnel_port;
}

// Masqueraded, such a packet would carry a node's address, and its payload could claim any source. Nodes
// have addresses that their peers never learn, so every destination but a pod is refused.
INLINE bool could_forge_tunnel(const struct packet *p, const struct node *node, const struct tuple *to) {
    // WireGuard cannot be forged, and a client may happen to send from its port.
    if (encrypts && p->flow.flags & FLOW_REPLY)
        return false;
    return is_for_tunnel_port(to, node) && !is_icmp_error(p) && !find_pod(&to->destination) &&
           kind_of(&to->destination) != RANGE_PEER_BLOCK;
}

// A peer chooses its path alone, so its packets may come in by another device than the one our route names.
// A strict reverse path filter would drop them there.
INLINE int pass_inwards(struct __sk_buff *skb, const struct packet *p, const struct node *node,
                        enum origin origin) {
    bool from_peer = origin == FROM_TUNNEL;
    if (origin == FROM_UPLINK && node->tunnel_port)
        from_peer =
            kind_of(&p->tuple.destination) == RANGE_LOCAL_BLOCK && kind_of(&p->sender) == RANGE_PEER_BLOCK;
    return from_peer ? inject_into_host(skb, p, node) : PASS;
}

INLINE int arrive(struct __sk_buff *skb, struct packet *p, const struct node *node, enum origin origin) {
    if (origin != FROM_POD && may_be_probe(p)) {
        const int verdict = take_probe(skb);
        if (verdict != PASS)
            return verdict;
    }
    const struct moment moment = this_moment();
    const __u32 now = moment.seconds;
    const struct flow *flow = &p->flow;
    enum drop_reason reason = DROP_NONE;
    p->from_tunnel = origin == FROM_TUNNEL;
    recall_ports(p);
    if (!follow_flow(skb, p, node, origin == FROM_POD ? SCOPE_INSIDE : SCOPE_OUTSIDE, now, &reason)) {
        p->flow = unchanged(p, node, now);
        reason = judge_arrival(skb, p, node, origin);
    }
    if (reason)
        return turn_away(skb, reason);
    if ((origin == FROM_POD || flow->flags & FLOW_SERVICE) && could_forge_tunnel(p, node, &flow->rewritten))
        return drop(skb, DROP_TUNNEL_PORT);

    struct next_hop *hop = uses_stack(flow) ? NULL : find_way(skb, p, &flow->rewritten, node, moment);
    if (origin == FROM_POD || (hop && hop->way == WAY_POD))
        report_passage(skb, p, origin != FROM_POD);
    const bool reply = flow->flags & FLOW_REPLY, rewrites = flow->flags & FLOW_REWRITES;
    if (!hop && reply && !(flow->flags & FLOW_FROM_STACK))
        return pass_inwards(skb, p, node, origin);
    if (rewrites && rewrite(skb, p, &flow->rewritten))
        return drop(skb, DROP_REWRITE_FAILED);
    if (hop)
        return take_shortcut(skb, p, hop);
    // With a Service's address as its source, the reply would fail this device's reverse path check.
    if (reply)
        return flow->flags & FLOW_SERVICE ? inject_into_host(skb, p, node)
                                          : pass_inwards(skb, p, node, origin);

    // Netfilter may yet redirect a packet that we left alone, and then its way out must track it anew.
    set_mark(skb, flow->mark | (rewrites || !uses_stack(flow) ? MARK_SEEN : 0));
    if (flow->mark == MARK_FROM_ROUTER) {
        note_traffic(find_range(&flow->rewritten.destination), now);
        if (declare_origin(skb, p))
            return drop(skb, DROP_REWRITE_FAILED);
    }
    return pass_inwards(skb, p, node, origin);
}
