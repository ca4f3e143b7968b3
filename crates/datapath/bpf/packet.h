// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Parses IPv4 and IPv6 packets into one struct.
#pragma once

#include "maps.h"

#define TCP_FIN 0x01
#define TCP_SYN 0x02
#define TCP_RST 0x04
#define TCP_PSH 0x08
#define TCP_ACK 0x10

#define TCP_SEQUENCE_OFFSET 4
#define TCP_ACK_OFFSET      8
#define TCP_FLAGS_OFFSET    12

#define ICMP_ECHO_REPLY     0
#define ICMP_ECHO_REQUEST   8
#define ICMPV6_ECHO_REQUEST 128
#define ICMPV6_ECHO_REPLY   129

#define MAX_EXTENSION_HEADERS 4
#define ICMP_HEADER_SIZE      8
#define UDP_HEADER_SIZE       8

enum fragment_kind {
    NOT_FRAGMENTED,
    FIRST_FRAGMENT,
    // Has no transport header. `track_fragment` takes the ports from the first fragment.
    LATER_FRAGMENT,
};

// One IP header and where its payload starts.
struct ip_header {
    __u32 fragment_id;
    __u16 offset;
    __u16 payload_offset;
    __u16 payload_size;
    __u8 fragment_protocol;
    __u8 fragment;
    __u8 ttl;
};

struct packet {
    // For an ICMP error: the quoted packet's tuple, reversed, which is the direction the error travels in.
    struct tuple tuple;
    // The source in the outermost header. Only an ICMP error's can differ from the tuple's.
    struct address sender;
    struct ip_header ip;
    // Where an ICMP error's quoted transport header starts; zero in any other packet.
    __u16 quoted_ports_offset;
    // Where the payload of TCP or UDP starts; zero in any other packet.
    __u16 data_offset;
    __u8 icmp_type;
    __u8 icmp_code;
    // SCTP's INIT counts as a SYN.
    __u8 tcp_flags;
    bool ipv6;
    // The tuple is incomplete, so the packet can match no conntrack entry.
    bool ports_unknown;
    // A host socket sent it. The source address cannot show that, since masqueraded packets have the same
    // one.
    bool from_host;
    // It came out of the tunnel.
    bool from_tunnel;
    // It came in on a bridge, so netfilter may have seen it already.
    bool from_bridge;
    // Its frontend has FRONTEND_DSR.
    bool wants_dsr;
    // A peer has forwarded it by DSR, and picked `dsr_backend`.
    bool came_by_dsr;
    // The DNS proxy has sent it, in the name of a pod or of its resolver.
    bool from_dns_proxy;
    // The `drop_reason` that audit mode has lifted, if any.
    __u8 audited;
    struct backend dsr_backend;
    // A copy of its conntrack entry, or the entry being built.
    struct ct_entry ct;
};

INLINE bool is_icmp_error(const struct packet *p) {
    return p->quoted_ports_offset;
}

INLINE bool is_syn(const struct packet *p) {
    return (p->tcp_flags & (TCP_SYN | TCP_ACK | TCP_RST | TCP_FIN)) == TCP_SYN;
}

INLINE bool is_syn_ack(const struct packet *p) {
    return (p->tcp_flags & (TCP_SYN | TCP_ACK)) == (TCP_SYN | TCP_ACK);
}

INLINE bool is_echo_request(const struct packet *p) {
    return p->icmp_type == (p->ipv6 ? ICMPV6_ECHO_REQUEST : ICMP_ECHO_REQUEST);
}

// That of the longest segment, for a GSO packet.
INLINE __u32 frame_size(const struct __sk_buff *skb, const struct packet *p) {
    return skb->gso_size && p->data_offset ? p->data_offset + skb->gso_size : skb->len;
}

INLINE bool uses_stack(const struct ct_entry *ct) {
    return ct->flags & (CT_VIA_STACK | CT_FROM_STACK);
}

// See snat.h.
INLINE bool has_snat_in_programs(const struct ct_entry *ct) {
    return ct->mark && !uses_stack(ct);
}

// Whether the programs replace the client's address with one of this node's pod CIDR.
INLINE bool hides_client(const struct ct_entry *ct) {
    return ct->ext_flags & CT_EXT_DSR || has_snat_in_programs(ct);
}

// The address that opened the packet's connection.
INLINE const struct address *client_of(const struct packet *p) {
    return p->ct.flags & CT_REPLY ? &p->ct.translated.destination : &p->tuple.source;
}

// Older verifiers allow direct packet access only at offsets known to be small.
#define MAX_DIRECT_OFFSET 256

// The bytes at `offset` if they lie in the packet's linear part, as headers usually do. That saves a helper
// call.
INLINE void *direct_access(struct __sk_buff *skb, __u64 offset, __u32 size) {
    barrier_var(offset);
    if (offset > MAX_DIRECT_OFFSET)
        return NULL;
    void *start = (void *)(long)skb->data + offset;
    return start + size <= (void *)(long)skb->data_end ? start : NULL;
}

// Like the kernel's `skb_header_pointer`: falls back to a copy in `buffer`. NULL past the packet's end.
INLINE const void *header_pointer(struct __sk_buff *skb, __u32 offset, void *buffer, __u32 size) {
    const void *direct = direct_access(skb, offset, size);
    return likely(direct) ? direct : bpf_skb_load_bytes(skb, offset, buffer, size) ? NULL : buffer;
}

INLINE __u32 load_tcp_word(struct __sk_buff *skb, const struct packet *p, __u32 offset) {
    __be32 buffer;
    const __be32 *word = header_pointer(skb, p->ip.payload_offset + offset, &buffer, sizeof buffer);
    return word ? bpf_ntohl(*word) : 0;
}

INLINE bool read_ipv4(struct __sk_buff *skb, __u32 offset, struct ip_header *ip, struct tuple *t) {
    struct iphdr buffer;
    const struct iphdr *header = header_pointer(skb, offset, &buffer, sizeof buffer);
    if (!header || header->version != 4 || header->ihl < 5)
        return false;
    t->source = mapped(header->saddr);
    t->destination = mapped(header->daddr);
    t->protocol = header->protocol;
    ip->ttl = header->ttl;
    ip->payload_offset = offset + header->ihl * 4;
    ip->payload_size = bpf_ntohs(header->tot_len) - header->ihl * 4;

    const __u16 fragment_offset = 0x1fff, more_fragments = 0x2000;
    if (unlikely(header->frag_off & bpf_htons(fragment_offset | more_fragments))) {
        ip->fragment = header->frag_off & bpf_htons(fragment_offset) ? LATER_FRAGMENT : FIRST_FRAGMENT;
        ip->fragment_id = header->id;
        ip->fragment_protocol = header->protocol;
    }
    return true;
}

INLINE bool is_extension_header(__u8 next) {
    return next == IPPROTO_HOPOPTS || next == IPPROTO_ROUTING || next == IPPROTO_FRAGMENT ||
           next == IPPROTO_DSTOPTS;
}

INLINE bool read_ipv6(struct __sk_buff *skb, __u32 offset, struct ip_header *ip, struct tuple *t) {
    struct ipv6hdr header;
    if (bpf_skb_load_bytes(skb, offset, &header, sizeof header) || header.version != 6)
        return false;
    __builtin_memcpy(&t->source, &header.addrs, sizeof header.addrs);
    // Reject IPv4-mapped addresses, which would match IPv4 entries in every map.
    if (!is_ipv6(&t->source) || !is_ipv6(&t->destination))
        return false;
    ip->ttl = header.hop_limit;

    __u8 next = header.nexthdr;
    __u32 skipped = 0;
    UNROLLED for (int i = 0; i <= MAX_EXTENSION_HEADERS; i++) {
        if (!is_extension_header(next) || ip->fragment == LATER_FRAGMENT)
            break;
        struct {
            __u8 next;
            __u8 length;
            __be16 fragment_offset;
            __u32 fragment_id;
        } extension;
        if (i == MAX_EXTENSION_HEADERS ||
            bpf_skb_load_bytes(skb, offset + sizeof header + skipped, &extension, sizeof extension))
            return false;
        if (next == IPPROTO_FRAGMENT) {
            ip->fragment = extension.fragment_offset & bpf_htons(0xfff8) ? LATER_FRAGMENT : FIRST_FRAGMENT;
            ip->fragment_id = extension.fragment_id;
            ip->fragment_protocol = extension.next;
            extension.length = 0;
        }
        skipped += (extension.length + 1) * 8;
        next = extension.next;
    }
    t->protocol = next;
    ip->payload_offset = offset + sizeof header + skipped;
    ip->payload_size = bpf_ntohs(header.payload_len) - skipped;
    return true;
}

INLINE bool read_ip(struct __sk_buff *skb, bool ipv6, __u32 offset, struct ip_header *ip, struct tuple *t) {
    ip->offset = offset;
    return ipv6 ? read_ipv6(skb, offset, ip, t) : read_ipv4(skb, offset, ip, t);
}

// The first eight bytes of a transport header: all that an ICMP error is sure to quote.
union transport_start {
    struct {
        __be16 source_port;
        __be16 destination_port;
        __u32 sctp_tag;
    };
    struct {
        __u8 icmp_type;
        __u8 icmp_code;
        __u16 icmp_checksum;
        __be16 echo_id;
    };
};

INLINE bool is_icmp(bool ipv6, __u8 protocol) {
    return protocol == (ipv6 ? IPPROTO_ICMPV6 : IPPROTO_ICMP);
}

// Unreachable, too big, time exceeded and parameter problem.
INLINE bool is_error_type(bool ipv6, __u8 type) {
    return ipv6 ? type >= 1 && type <= 4 : type == 3 || type == 11 || type == 12;
}

// An echo's identifier serves as its client's port.
INLINE void extract_ports(bool ipv6, const union transport_start *start, struct tuple *t) {
    if (has_ports(t->protocol)) {
        t->source_port = start->source_port;
        t->destination_port = start->destination_port;
    } else if (start->icmp_type == (ipv6 ? ICMPV6_ECHO_REQUEST : ICMP_ECHO_REQUEST)) {
        t->source_port = start->echo_id;
    } else if (start->icmp_type == (ipv6 ? ICMPV6_ECHO_REPLY : ICMP_ECHO_REPLY)) {
        t->destination_port = start->echo_id;
    }
}

INLINE bool read_quoted(struct __sk_buff *skb, struct packet *p) {
    struct ip_header ip = {};
    struct tuple quoted = {};
    union transport_start start;
    if (!read_ip(skb, p->ipv6, p->ip.payload_offset + ICMP_HEADER_SIZE, &ip, &quoted) ||
        bpf_skb_load_bytes(skb, ip.payload_offset, &start, sizeof start))
        return false;
    // An error must be addressed to the quoted packet's source. Otherwise it could affect another client's
    // connection.
    if (!same_address(&quoted.source, &p->tuple.destination))
        return false;
    if (has_ports(quoted.protocol) || is_icmp(p->ipv6, quoted.protocol))
        extract_ports(p->ipv6, &start, &quoted);
    p->tuple = reversed(&quoted);
    p->ports_unknown = ip.fragment == LATER_FRAGMENT;
    p->quoted_ports_offset = ip.payload_offset;
    return true;
}

// A VLAN's packet is left to that VLAN's device.
INLINE bool is_ip(const struct __sk_buff *skb) {
    return (skb->protocol == bpf_htons(ETH_P_IP) || skb->protocol == bpf_htons(ETH_P_IPV6)) &&
           !skb->vlan_present;
}

// Fills a zeroed `p`.
INLINE bool read_headers(struct __sk_buff *skb, __u32 link_header, struct packet *p) {
    p->ipv6 = skb->protocol == bpf_htons(ETH_P_IPV6);
    if (!is_ip(skb) || !read_ip(skb, p->ipv6, link_header, &p->ip, &p->tuple))
        return false;
    p->sender = p->tuple.source;

    __u8 protocol = p->tuple.protocol;
    bool icmp = is_icmp(p->ipv6, protocol);
    if (p->ip.fragment == LATER_FRAGMENT || !(icmp || has_ports(protocol)))
        return true;

    // Link padding after a short first fragment must not be read as ports.
    union transport_start buffer;
    const union transport_start *start = header_pointer(skb, p->ip.payload_offset, &buffer, sizeof buffer);
    if (!start || (p->ip.fragment == FIRST_FRAGMENT && p->ip.payload_size < sizeof buffer))
        return false;
    if (unlikely(icmp)) {
        p->icmp_type = start->icmp_type;
        p->icmp_code = start->icmp_code;
        if (is_error_type(p->ipv6, start->icmp_type))
            return read_quoted(skb, p);
    }
    extract_ports(p->ipv6, start, &p->tuple);

    if (protocol == IPPROTO_SCTP && !start->sctp_tag)
        p->tcp_flags = TCP_SYN;
    if (protocol == IPPROTO_UDP)
        p->data_offset = p->ip.payload_offset + UDP_HEADER_SIZE;
    if (protocol == IPPROTO_TCP) {
        // From the flags to the end of the shortest header, so that the checksum is known to be there.
        const __u8 *rest = header_pointer(skb, p->ip.payload_offset + TCP_FLAGS_OFFSET, &buffer, 8);
        if (!rest)
            return false;
        p->data_offset = p->ip.payload_offset + (rest[0] >> 4) * 4;
        p->tcp_flags = rest[1];
    }
    return true;
}

// The parsed packet lives in a map because verifiers do not track map values. On the stack, older ones would
// walk the whole program once for each kind of packet.
SCRATCH(current_packet, struct packet);

INLINE struct packet *find_packet(void) {
    return lookup_singleton(&current_packet);
}

__noinline int parse_into_scratch(struct __sk_buff *skb, __u32 link_header) {
    struct packet *p = find_packet();
    if (!p)
        return false;
    *p = (struct packet){};
    return read_headers(skb, link_header, p);
}

// NULL for anything but well-formed IP. `link_header` is 0 on devices without one.
INLINE struct packet *parse_packet(struct __sk_buff *skb, __u32 link_header) {
    return parse_into_scratch(skb, link_header) ? find_packet() : NULL;
}
