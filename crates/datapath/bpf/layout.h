// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The keys, values and constants that the programs share with the agent. Rust's are generated from here.
//
// Pinned maps outlive a release. A change to what a struct means needs a new version of its map in
// src/bpf/maps.rs. `struct flow` holds connections, so it may only grow at its end, by fields that may be
// zero. Ports are in network order.
#pragma once

typedef unsigned char __u8;
typedef unsigned short __u16;
typedef unsigned int __u32;
typedef unsigned long long __u64;

// Bootlace's three bits of the packet mark.
#define MARK_BITS 0x10c0
// Translated and tracked on its way in, so the hook on its way out has nothing to do.
#define MARK_SEEN 0x0080
// Requests to the nftables table. All but the first include MARK_SEEN.
#define MARK_MASQUERADE      0x1000
#define MARK_REJECT          0x00c0
#define MARK_SNAT_TO_GATEWAY 0x10c0

// The kernel's source NAT takes ports from here up and ours stay below, so the two never collide.
#define FIRST_KERNEL_NAT_PORT 32768

// The source ports of probes between gateway IPs, and the identifiers of echoes. The second forces the
// tunnel.
#define PROBE_PORT        9747
#define TUNNEL_PROBE_PORT 9748

// Every device of ours has the MAC address of six such bytes.
#define GATEWAY_MAC_BYTE 0xee

// IPv4 addresses are mapped into IPv6, as ::ffff:a.b.c.d.
struct address {
    __u32 words[4];
};

// The one entry of `this_node`.
struct node {
    // The node's own address in its pod block, for IPv4 and for IPv6.
    struct address gateway_ip[2];
    // Where peers reach it, likewise.
    struct address underlay[2];
    __u64 host_netns;
    __u32 host_ifindex;
    // Zero for a device that the node lacks. It has both while encryption is turned on or off.
    __u32 tunnel_ifindex;
    __u32 wireguard_ifindex;
    __u32 pod_mtu;
    // Raised after every change to Services or policy, so that flows know when to look again.
    __u32 generation;
    // VXLAN's, or else WireGuard's. Zero without a tunnel.
    __u16 tunnel_port;
    __u8 masquerade[2];
    // `routingMode: auto`: a peer may move between the tunnel and the native path.
    __u8 paths_vary;
    __u8 pad[7];
};

#define MAX_NODE_ADDRESSES 8

// The node behind a peer's gateway IP: its addresses of that family, and then zeroes.
struct gateway {
    struct address node_addresses[MAX_NODE_ADDRESSES];
};

struct pod {
    __u32 ifindex;
    __u8 mac[6];
    __u16 pad;
};

struct range_key {
    __u32 prefix_length;
    struct address address;
};

enum range_kind {
    RANGE_OUTSIDE,
    RANGE_HOST,
    RANGE_LOCAL_PODS,
    RANGE_PEER,
    RANGE_PEER_PODS,
    // With encryption on: pods' addresses for which no key is known.
    RANGE_KEYLESS,
    // With encryption on: the Service range, whose traffic is for pods even if no Service is known.
    RANGE_SERVICES,
};

enum peer_path {
    PATH_NATIVE,
    // Native, and connections that began on the tunnel may stay there.
    PATH_NATIVE_OR_TUNNEL,
    PATH_TUNNEL,
    PATH_WIREGUARD,
};

// What becomes of a pod's address on its way to a range.
enum source_nat {
    SOURCE_NAT_IF_ENABLED,
    SOURCE_NAT_NEVER,
    SOURCE_NAT_ALWAYS,
};

struct range {
    // The underlay address of the peer that the range belongs to.
    struct address owner;
    __u8 kind;
    __u8 path;
    __u8 source_nat;
    __u8 pad;
};

struct announcement_key {
    struct address address;
    __u32 ifindex;
};

struct mac {
    __u8 bytes[6];
};

enum scope {
    // Clients on this node: its pods and its own sockets.
    SCOPE_INSIDE,
    SCOPE_OUTSIDE,
};

// An unspecified address stands for each of this node's. Port and protocol 0 catch a ClusterIP's other ports.
struct frontend_key {
    struct address address;
    __u16 port;
    __u8 protocol;
    // Selects a frontend's list of backends. Always SCOPE_INSIDE in `frontends` and `source_ranges`.
    __u8 scope;
};

// Outside clients have a list of backends of their own.
#define FRONTEND_SPLIT 0x1
// Only clients in `source_ranges` are served.
#define FRONTEND_RESTRICTED 0x2
// The Service has backends, though perhaps none that outside clients may use through this node.
#define FRONTEND_SERVED_ELSEWHERE 0x4
// Clients of the other scope pass as if there were no frontend.
#define FRONTEND_INSIDE_ONLY  0x8
#define FRONTEND_OUTSIDE_ONLY 0x10

struct frontend {
    // By scope.
    __u32 backend_count[2];
    __u32 affinity_seconds;
    __u32 flags;
};

struct backend {
    struct address address;
    __u16 port;
    __u16 pad;
};

struct slot_key {
    struct frontend_key frontend;
    __u32 slot;
};

struct member_key {
    struct frontend_key frontend;
    struct backend backend;
};

struct source_range_key {
    __u32 prefix_length;
    struct frontend_key frontend;
    struct address client;
};

struct affinity_key {
    struct frontend_key frontend;
    struct address client;
};

struct affinity {
    struct backend backend;
    __u32 used_at;
};

// What a TCP socket asked for, and what it got.
struct socket_nat {
    struct backend frontend;
    struct backend backend;
};

struct tuple {
    struct address source;
    struct address destination;
    __u16 source_port;
    __u16 destination_port;
    __u8 protocol;
    __u8 pad[3];
} __attribute__((aligned(8))); // So that it is copied in half as many steps.

#define CT_REPLY   0x01
#define CT_SERVICE 0x02
#define CT_NAT     0x04
// The first packet met a hook and then crossed the host's stack. Replies are rewritten after they cross it.
#define CT_VIA_STACK 0x08
// The first packet came out of the host's stack. Replies are rewritten before they enter it.
#define CT_FROM_STACK 0x10
// A socket of this node opened it.
#define CT_FROM_HOST 0x20
// A pod of this node at either end is isolated.
#define CT_ISOLATED 0x40
// Policy denies it, and audit mode has reported that.
#define CT_AUDITED 0x80

// A socket of another node opened it, from that node's gateway IP.
#define CT_EXT_FROM_PEER_HOST 0x01
// One of its packets has come out of the tunnel, so all others go there.
#define CT_EXT_TUNNELLED 0x02
// It was picked up midway, or an end has changed hands. Either end may be the client, so policy must allow
// both.
#define CT_EXT_MIDSTREAM 0x04
// Both ends have shown that they take part, which a forged source cannot.
#define CT_EXT_ESTABLISHED 0x08
// It is tracked only to keep it on one path, and is not reported.
#define CT_EXT_PATH_ONLY 0x10

// In seconds. A flow that lasts longer is an established connection.
#define CT_TIMEOUT_DATAGRAM 180

// The parts of the connection table. See quota.h.
enum pool {
    POOL_OVERFLOW,
    POOL_SHORT_LIVED,
    POOL_CONNECTIONS,
};

// Account 0 holds the node's totals.
#define ACCOUNTS 16384

// How many flows a client has in each pool but POOL_SPILLED.
struct account {
    __u32 short_lived;
    __u32 connections;
};

enum ct_state {
    CT_STATE_OPEN,
    // Open, and older than a change to Services or policy.
    CT_STATE_REVALIDATED,
    // This direction has sent its FIN.
    CT_STATE_HALF_CLOSED,
    CT_STATE_CLOSED,
};

// No release may outgrow this, or a rollback could not write to its table.
#define MAX_CT_ENTRY_SIZE 256

// One direction of a connection. Its key is the tuple that packets arrive with. The other direction's key
// is `rewritten`, reversed.
struct ct_entry {
    struct tuple translated;
    // Seconds of CLOCK_MONOTONIC.
    __u32 last_seen;
    __u32 timeout;
    __u32 generation;
    __u16 mark;
    __u8 flags;
    __u8 state;
    // Of the SYN-ACK, in the entry for the replies.
    __u32 syn_ack_sequence;
    __u16 account;
    __u8 pool;
    __u8 ext_flags;
#ifdef LAYOUT_DRILL
    __u32 added_by_the_next_release[2];
#endif
};

struct fragment_ports {
    __u16 source_port;
    __u16 destination_port;
    __u8 protocol;
    __u8 pad[3];
};

// The policy maps hold everything twice, in two banks. The agent changes one while the programs read the
// other.
struct policy_state {
    // Counts up. Its lowest bit is the bank in force.
    __u8 switches;
    __u8 audit;
    __u8 nobody_is_isolated;
    __u8 pad;
};

struct policy_address_key {
    __u32 prefix_length;
    __u8 bank;
    // Keeps IPv4's mapped addresses out of `::/0`.
    __u8 ipv6;
    __u16 pad;
    struct address address;
};

// A pod's rule sets: zero where it is not isolated.
struct subject {
    __u32 ingress;
    __u32 egress;
};

#define ANY_IDENTITY 0

struct policy_key {
    __u32 prefix_length;
    __u32 bank;
    __u32 rule_set;
    __u32 identity;
    __u8 pad;
    __u8 protocol;
    __u16 port;
};

enum event_kind {
    // A SYN, or the first packet of a flow without connections. Never ICMP.
    EVENT_START,
    // TCP's second FIN, or its first RST.
    EVENT_END,
    // A SYN-ACK or any ICMP packet, from or to a pod of this node.
    EVENT_SIGNAL,
    // DNS or HTTP. The start of the transport's payload follows the event.
    EVENT_PAYLOAD,
    EVENT_DROP,
    // A drop that audit mode has waived.
    EVENT_AUDIT,
};

#define EVENT_IS_REPLY          0x1
#define EVENT_IS_FROM_HOST      0x2
#define EVENT_IS_FROM_PEER_HOST 0x4

#define EVENT_PAYLOAD_LIMIT 512
// In bytes. It also bounds the work that the agent has between two polls.
#define EVENT_RING_SIZE (256 * 1024)

struct event {
    // Nanoseconds of CLOCK_MONOTONIC.
    __u64 time;
    // In the packet's direction, between the client and the backend.
    struct tuple tuple;
    // The Service that the client asked for. Port 0 if there is none, or this node cannot tell.
    struct backend frontend;
    __u8 kind;
    __u8 reason;
    __u8 flags;
    __u8 tcp_flags;
    __u8 icmp_type;
    __u8 icmp_code;
    __u8 pad[2];
    // The hook's device, which gives away a pod that lies about its address.
    __u32 ifindex;
};

enum tally {
    TALLY_LOST_EVENTS,
    TALLY_AUDITED,
};

enum drop_reason {
    DROP_NONE,
    DROP_MALFORMED,
    DROP_SPOOFED_SOURCE,
    DROP_TUNNEL_PORT,
    DROP_FOREIGN_TUNNEL,
    DROP_NO_ROUTE,
    DROP_NO_BACKEND,
    DROP_NO_LOCAL_BACKEND,
    DROP_UNDEFINED_PORT,
    DROP_SOURCE_RANGE,
    DROP_NO_FREE_PORT,
    DROP_REWRITE_FAILED,
    DROP_TUNNEL_MTU,
    DROP_POLICY_INGRESS,
    DROP_POLICY_EGRESS,
    DROP_NO_KEY,
    DROP_CLEARTEXT,
    DROP_CONNECTION_LIMIT,
};

// Room for later reasons and tallies, so that adding one keeps the counts.
#define COUNTERS 64
