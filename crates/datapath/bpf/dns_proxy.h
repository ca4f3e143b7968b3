// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Puts the DNS proxy on a pod's wire, for the connections with CT_EXT_DNS_PROXY.
//
// The proxy has a network namespace of its own, behind `lace_dns`. There it answers as the address that the
// pod dialled, and asks with the pod's own address and port. So both legs share one conntrack entry, the
// resolver sees the pod, and the host's firewall sees nothing new.
#pragma once

#include "conntrack.h"
#include "fragments.h"
#include "policy_maps.h"

// For a request as the pod sent it, or a reply as the pod would get it.
__noinline int send_to_dns_proxy(struct __sk_buff *skb) {
    const struct packet *p = find_packet();
    const volatile struct policy_state *state = find_policy_state();
    const __u32 ifindex = state ? state->dns_ifindex : 0;
    if (!p || !ifindex)
        return drop(skb, DROP_NO_DNS_PROXY);
    return set_gateway_mac(skb, p) ? drop(skb, DROP_REWRITE_FAILED) : bpf_redirect(ifindex, 0);
}

INLINE const struct ct_entry *find_proxied_request(const struct tuple *key) {
    const struct ct_entry *ct = ct_lookup(key);
    return ct && !(ct->flags & CT_REPLY) && ct->ext_flags & CT_EXT_DNS_PROXY ? ct : NULL;
}

// A request goes on as if the pod had sent it. A reply goes into the pod.
INLINE int receive_from_dns_proxy(struct __sk_buff *skb, struct packet *p) {
    p->from_dns_proxy = true;
    track_fragment(p);
    const struct pod *pod = find_pod(&p->tuple.source);
    if (pod && find_proxied_request(&p->tuple)) {
        skb->mark = MARK_FROM_DNS_PROXY;
        return set_gateway_mac(skb, p) ? drop(skb, DROP_REWRITE_FAILED)
                                       : bpf_redirect(pod->ifindex, BPF_F_INGRESS);
    }

    const struct tuple key = reversed(&p->tuple);
    const struct ct_entry *request = find_proxied_request(&key);
    pod = find_pod(&key.source);
    if (!request || !pod)
        return TC_ACT_SHOT;
    fill_reverse_entry(&p->ct, &key, request);
    p->tuple = reversed(&request->translated);
    report_pod_packet(skb, p, false);
    return set_pod_mac(skb, p, pod) ? drop(skb, DROP_REWRITE_FAILED) : bpf_redirect_peer(pod->ifindex, 0);
}
