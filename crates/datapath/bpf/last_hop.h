// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Sends a Service's replies back the way that their requests came, on a host with policy routing.
//
// Such a host does that with rules that go by the address which the client dialled. Neither netfilter nor the
// FIB ever sees that address, since the programs translate first. So they keep the return path themselves.
#pragma once

#include "forward.h"

INLINE struct tuple last_hop_key(const struct address *service, const struct address *client) {
    return (struct tuple){.source = *service, .destination = *client};
}

// Whether the host would route a new connection's replies out of another device than it came in on. The
// functions here are global, to keep their keys off the caller's stack.
__noinline int replies_would_stray(struct __sk_buff *skb) {
    const struct packet *p = find_packet();
    if (!p || kind_of(&p->sender) == RANGE_PEER_PODS)
        return false;
    const struct tuple reply = reversed(&p->ct.translated);
    struct next_hop hop;
    return fib_lookup(skb, NULL, &reply, &hop) && hop.ifindex != skb->ifindex;
}

// For each request, so that the entry follows a gateway that changes its MAC address.
__noinline int remember_last_hop(struct __sk_buff *skb) {
    const struct packet *p = find_packet();
    if (!p)
        return 0;
    struct last_hop hop = {.ifindex = skb->ifindex};
    if (p->ip.offset && (bpf_skb_load_bytes(skb, ETH_ALEN, hop.macs, ETH_ALEN) ||
                         bpf_skb_load_bytes(skb, 0, hop.macs + ETH_ALEN, ETH_ALEN)))
        return 0;
    const struct tuple key = last_hop_key(&p->tuple.destination, &p->tuple.source);
    struct last_hop *known = bpf_map_lookup_elem(&last_hops, &key);
    if (known)
        *known = hop;
    else
        bpf_map_update_elem(&last_hops, &key, &hop, BPF_ANY);
    return 0;
}

// For a reply that has been translated. PASS leaves it to the usual route.
__noinline int return_by_last_hop(struct __sk_buff *skb) {
    const struct packet *p = find_packet();
    if (!p)
        return PASS;
    const struct tuple key = last_hop_key(&p->ct.translated.source, &p->ct.translated.destination);
    const struct last_hop *hop = bpf_map_lookup_elem(&last_hops, &key);
    if (!hop || hop->ifindex == skb->ifindex)
        return PASS;
    struct ethhdr frame = {.h_proto = skb->protocol};
    __builtin_memcpy(&frame, hop->macs, sizeof hop->macs);
    if (ensure_link_header(skb, p) || bpf_skb_store_bytes(skb, 0, &frame, sizeof frame, 0))
        return drop(skb, DROP_REWRITE_FAILED);
    set_mark(skb, MARK_SEEN);
    return bpf_redirect(hop->ifindex, 0);
}
