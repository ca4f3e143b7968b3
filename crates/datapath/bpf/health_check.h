// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Answers load balancers' HTTP health checks while no agent listens, with the response that it last gave.
//
// It keeps no state. A SYN cookie tells the segments of these connections from those of the agent's.
#pragma once

#include "reply.h"
#include "sockets.h"

#define WINDOW 8192

INLINE bool may_be_health_check(const struct packet *p) {
    return p->tuple.protocol == IPPROTO_TCP &&
           bpf_map_lookup_elem(&health_checks, &p->tuple.destination_port);
}

INLINE __u32 syn_cookie(const struct packet *p, const struct node *node) {
    return mix(hash_address(&p->tuple.source, node->secret ^ both_ports(&p->tuple)) + node->secret);
}

// Returns PASS for a segment that is not ours to answer.
__noinline int answer_health_check(struct __sk_buff *skb) {
    struct packet *p = find_packet();
    const struct node *node = find_node();
    if (!p || !node || !p->data_offset || kind_of(&p->tuple.destination) != RANGE_HOST)
        return PASS;
    const struct health_response *response = bpf_map_lookup_elem(&health_checks, &p->tuple.destination_port);
    const __u32 cookie = syn_cookie(p, node), ack = load_tcp_word(skb, p, TCP_ACK_OFFSET);
    // Our SYN and our FIN count as a byte each.
    const bool is_ours = is_syn(p) ? find_binding(skb, &p->tuple, p->ipv6) == NOT_BOUND
                                   : ack - cookie - 1 <= sizeof *response + 1;
    const struct tuple back = reversed(&p->tuple);
    struct draft *draft = new_draft(&back);
    if (!response || !is_ours || !draft)
        return PASS;

    const __u32 data_size = p->ip.payload_offset + p->ip.payload_size - p->data_offset;
    const bool has_nothing_yet = ack == cookie + 1, closes = p->tcp_flags & TCP_FIN;
    const __u32 received = is_syn(p) ? 1 : data_size + closes;
    if (!received || p->tcp_flags & TCP_RST)
        return TC_ACT_SHOT;
    draft->tcp.sequence = bpf_htonl(is_syn(p) ? cookie : ack);
    draft->tcp.ack = bpf_htonl(load_tcp_word(skb, p, TCP_SEQUENCE_OFFSET) + received);
    draft->tcp.flags = TCP_ACK | (is_syn(p) ? TCP_SYN : has_nothing_yet ? TCP_FIN | TCP_PSH : 0);
    draft->tcp.window = bpf_htons(WINDOW);
    long error;
    if (!is_syn(p) && has_nothing_yet && data_size) {
        *(struct health_response *)(&draft->tcp + 1) = *response;
        error = write_draft(skb, p, draft, sizeof draft->tcp + sizeof *response, DEFAULT_TTL);
    } else {
        error = write_draft(skb, p, draft, sizeof draft->tcp, DEFAULT_TTL);
    }
    return error ? drop(skb, DROP_REWRITE_FAILED) : send_back(skb, p, 0);
}
