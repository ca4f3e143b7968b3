// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Sends events about the current packet to the agent, through a ring buffer. A full ring loses events, and
// never delays a packet.
#pragma once

#include "sockets.h"

#define DNS_PORT 53

// Set when the programs are loaded.
const volatile bool report_flows;
const volatile bool report_http;

struct event_record {
    struct event event;
    __u8 payload[EVENT_PAYLOAD_LIMIT];
};

SCRATCH(event_scratch, struct event_record);

INLINE void fill_event(struct __sk_buff *skb, const struct packet *p, struct event *event) {
    const struct ct_entry *ct = &p->ct;
    const bool reply = ct->flags & CT_REPLY;
    event->time = bpf_ktime_get_ns();
    event->tuple = p->tuple;
    event->ifindex = skb->ifindex;
    event->tcp_flags = p->tuple.protocol == IPPROTO_TCP ? p->tcp_flags : 0;
    event->icmp_type = p->icmp_type;
    event->icmp_code = p->icmp_code;
    event->flags = (reply ? EVENT_IS_REPLY : 0) | (p->from_host ? EVENT_IS_FROM_HOST : 0) |
                   (ct->ext_flags & CT_EXT_FROM_PEER_HOST ? EVENT_IS_FROM_PEER_HOST : 0);
    if (ct->flags & CT_NAT) {
        event->tuple.destination = ct->translated.destination;
        event->tuple.destination_port = ct->translated.destination_port;
    }
    if (is_icmp_error(p)) {
        event->tuple.source = p->sender;
        event->tuple.protocol = p->ipv6 ? IPPROTO_ICMPV6 : IPPROTO_ICMP;
        event->tuple.source_port = event->tuple.destination_port = 0;
    }

    if (ct->flags & CT_SERVICE) {
        event->frontend.address = reply ? ct->translated.source : p->tuple.destination;
        event->frontend.port = reply ? ct->translated.source_port : p->tuple.destination_port;
        return;
    }
    const struct backend *frontend = socket_lb_frontend(skb, p);
    if (frontend)
        event->frontend = *frontend;
}

__noinline int send_event(struct __sk_buff *skb, __u32 kind, __u32 reason, __u64 payload_size) {
    const struct packet *p = find_packet();
    struct event_record *record = lookup_singleton(&event_scratch);
    if (!p || !record)
        return 0;
    // Half of the ring is reserved for drops, so that busy traffic cannot hide them.
    if (!reason && bpf_ringbuf_query(&events, BPF_RB_AVAIL_DATA) > EVENT_RING_SIZE / 2) {
        count(&tallies, TALLY_LOST_EVENTS);
        return 0;
    }
    record->event = (struct event){.kind = kind, .reason = reason};
    fill_event(skb, p, &record->event);
    // Older verifiers track a size only if one comparison bounds it on both sides.
    __u64 size = sizeof record->event, last = payload_size - 1;
    barrier_var(last);
    if (last < EVENT_PAYLOAD_LIMIT && !bpf_skb_load_bytes(skb, p->data_offset, record->payload, last + 1))
        size += last + 1;
    // With no flags the kernel wakes the reader only if it has caught up, so a reader that waits before it
    // drains is woken once for each batch.
    if (bpf_ringbuf_output(&events, record, size, 0))
        count(&tallies, TALLY_LOST_EVENTS);
    return 0;
}

INLINE void report(struct __sk_buff *skb, enum event_kind kind, enum drop_reason reason) {
    if (report_flows)
        send_event(skb, kind, reason, 0);
}

// For a packet that was not parsed, and so can be counted but not reported.
INLINE int drop_unparsed(enum drop_reason reason) {
    count(&drops, reason);
    return TC_ACT_SHOT;
}

// Cold, so that the compiler moves every branch that leads to it out of the way. The loader knows no other
// section for functions.
SEC(".text") __noinline __attribute__((cold)) int drop(struct __sk_buff *skb, __u32 reason) {
    report(skb, EVENT_DROP, reason);
    return drop_unparsed(reason);
}

// A connection picked up midstream has no start, and `report_pod_packet` reports all ICMP.
INLINE void report_start(struct __sk_buff *skb, const struct packet *p) {
    if (is_connection_oriented(p->tuple.protocol) ? is_syn(p) : !is_icmp(p->ipv6, p->tuple.protocol))
        report(skb, EVENT_START, DROP_NONE);
}

INLINE bool is_dns(const struct packet *p) {
    const struct tuple *to = &p->ct.translated;
    const __be16 dns = bpf_htons(DNS_PORT);
    return p->ct.flags & CT_REPLY ? p->tuple.source_port == dns || to->source_port == dns
                                  : p->tuple.destination_port == dns || to->destination_port == dns;
}

#define WORD(text) ((__u32)text[0] << 24 | text[1] << 16 | text[2] << 8 | text[3])

INLINE bool starts_like_http(struct __sk_buff *skb, const struct packet *p) {
    __be32 start;
    if (p->tuple.protocol != IPPROTO_TCP || bpf_skb_load_bytes(skb, p->data_offset, &start, sizeof start))
        return false;
    const __u32 word = bpf_ntohl(start);
    if (p->ct.flags & CT_REPLY)
        return word == WORD("HTTP");
    return word == WORD("GET ") || word == WORD("POST") || word == WORD("PUT ") || word == WORD("HEAD") ||
           word == WORD("DELE") || word == WORD("PATC") || word == WORD("OPTI") || word == WORD("CONN") ||
           word == WORD("TRAC");
}

__noinline int inspect_pod_packet(struct __sk_buff *skb, __u32 delivered) {
    const struct packet *p = find_packet();
    // A proxied lookup is reported as its pod sees it.
    if (p && p->ct.ext_flags & CT_EXT_DNS_PROXY && p->from_dns_proxy != !!(p->ct.flags & CT_REPLY))
        return 0;
    // A packet between two pods of this node was reported as it left the first.
    if (!p || p->ip.fragment == LATER_FRAGMENT || (delivered && find_pod(&p->sender)))
        return 0;
    if (is_syn_ack(p) || is_icmp_error(p) || is_icmp(p->ipv6, p->tuple.protocol))
        return send_event(skb, EVENT_SIGNAL, DROP_NONE, 0);

    const __s32 size = p->ip.payload_offset + p->ip.payload_size - p->data_offset;
    if (!p->data_offset || size <= 0)
        return 0;
    // DNS is reported at the client's node only. The server's node would repeat it for the whole cluster.
    const bool reply = p->ct.flags & CT_REPLY;
    const bool wanted = is_dns(p) ? find_pod(reply ? &p->ct.translated.destination : &p->sender) != NULL
                                  : report_http && starts_like_http(skb, p);
    if (wanted)
        send_event(skb, EVENT_PAYLOAD, DROP_NONE, size < EVENT_PAYLOAD_LIMIT ? size : EVENT_PAYLOAD_LIMIT);
    return 0;
}

// Called for each packet that a pod sends, or that is `delivered` to one. This cheap filter skips most.
INLINE void report_pod_packet(struct __sk_buff *skb, const struct packet *p, bool delivered) {
    if (report_flows && (report_http || is_syn_ack(p) || !p->data_offset || is_dns(p)))
        inspect_pod_packet(skb, delivered);
}
