// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Answers routers' BFD (RFC 5880, 5881 and 5883), so that a session lives exactly as long as the datapath.
//
// It has no timer. Each control packet gets one reply, and the reply asks for intervals at which that is
// enough.
#pragma once

#include "reply.h"

#define BFD_PORT          3784
#define BFD_MULTIHOP_PORT 4784
#define BFD_SOURCE_PORT   49152

#define BFD_VERSION 1
// The router gives up after this many intervals, of at least so many microseconds.
#define BFD_MULTIPLIER   3
#define BFD_MIN_INTERVAL 200000

enum bfd_state {
    BFD_ADMIN_DOWN,
    BFD_DOWN,
    BFD_INIT,
    BFD_UP,
};

#define BFD_STATE_SHIFT 6
#define BFD_POLL        0x20
#define BFD_FINAL       0x10
// Tells the router that a failure is no restart of BGP, so that it keeps no stale routes (RFC 5882).
#define BFD_CONTROL_PLANE_INDEPENDENT 0x08
#define BFD_AUTHENTICATED             0x04

struct bfd_packet {
    __u8 version_and_diagnostic;
    __u8 state_and_flags;
    __u8 multiplier;
    __u8 length;
    __be32 my_discriminator;
    __be32 your_discriminator;
    __be32 desired_min_tx;
    __be32 required_min_rx;
    __be32 required_min_echo_rx;
};

INLINE bool may_be_bfd(const struct packet *p) {
    const __be16 port = p->tuple.destination_port;
    return p->tuple.protocol == IPPROTO_UDP &&
           (port == bpf_htons(BFD_PORT) || port == bpf_htons(BFD_MULTIHOP_PORT));
}

// The state that a peer of the router would reach.
INLINE enum bfd_state mirrored_state(const struct bfd_packet *heard, const struct bfd_session *session) {
    const enum bfd_state state = heard->state_and_flags >> BFD_STATE_SHIFT;
    if (state == BFD_DOWN)
        return BFD_INIT;
    return state != BFD_ADMIN_DOWN && heard->your_discriminator == session->discriminator ? BFD_UP : BFD_DOWN;
}

INLINE __u32 larger(__u32 a, __u32 b) {
    return a > b ? a : b;
}

// Returns PASS for a packet of no session.
__noinline int answer_bfd(struct __sk_buff *skb) {
    struct packet *p = find_packet();
    struct bfd_session *session = p ? bpf_map_lookup_elem(&bfd_sessions, &p->sender) : NULL;
    struct bfd_packet heard;
    if (!session || !p->data_offset || kind_of(&p->tuple.destination) != RANGE_HOST ||
        bpf_skb_load_bytes(skb, p->data_offset, &heard, sizeof heard))
        return PASS;
    const bool is_on_link = p->ip.ttl == MAX_TTL;
    if (heard.version_and_diagnostic >> 5 != BFD_VERSION || heard.state_and_flags & BFD_AUTHENTICATED ||
        !(is_on_link || session->is_multihop))
        return PASS;

    // We send whenever the router does, so it must send no faster than it wants to receive.
    const __u32 receive_interval = larger(BFD_MIN_INTERVAL, bpf_ntohl(heard.required_min_rx));
    const __u32 send_interval = larger(receive_interval, bpf_ntohl(heard.desired_min_tx));
    const enum bfd_state state = mirrored_state(&heard, session);
    const __u32 now = bpf_ktime_get_ns() / 1000000;
    session->up_until = state == BFD_UP ? now + send_interval / 1000 * BFD_MULTIPLIER : 0;

    struct draft *draft = new_draft(&p->tuple);
    if (!draft)
        return PASS;
    draft->tuple.source = p->tuple.destination;
    draft->tuple.destination = p->tuple.source;
    draft->tuple.source_port = bpf_htons(BFD_SOURCE_PORT);
    const __u8 final = heard.state_and_flags & BFD_POLL ? BFD_FINAL : 0;
    *(struct bfd_packet *)(&draft->udp + 1) = (struct bfd_packet){
        .version_and_diagnostic = BFD_VERSION << 5,
        .state_and_flags = state << BFD_STATE_SHIFT | final | BFD_CONTROL_PLANE_INDEPENDENT,
        .multiplier = BFD_MULTIPLIER,
        .length = sizeof heard,
        .my_discriminator = session->discriminator,
        .your_discriminator = heard.my_discriminator,
        .desired_min_tx = bpf_htonl(send_interval),
        .required_min_rx = bpf_htonl(receive_interval),
    };
    if (write_draft(skb, p, draft, sizeof draft->udp + sizeof heard, MAX_TTL))
        return drop(skb, DROP_REWRITE_FAILED);
    return send_back(skb, p, 0);
}
