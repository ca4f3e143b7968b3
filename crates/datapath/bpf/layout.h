// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The keys, values and constants that the programs share with the agent. The Rust types are generated from
// this file.
//
// Pinned maps outlive a release, so changing a struct's meaning needs a new version of its map in
// src/bpf/pins.rs. `struct ct_entry` holds open connections and may only grow at its end, by fields for which
// zero is valid. Ports are in network order. A "peer" is another node.
#pragma once

typedef unsigned char __u8;
typedef unsigned short __u16;
typedef unsigned int __u32;
typedef unsigned long long __u64;

// Bootlace's three bits of the packet mark.
#define MARK_BITS 0x10c0
// An earlier hook has translated and tracked the packet, so the egress hook can skip it.
#define MARK_SEEN 0x0080
// Requests to the nftables table. All but the first include MARK_SEEN.
#define MARK_MASQUERADE      0x1000
#define MARK_REJECT          0x00c0
#define MARK_SNAT_TO_GATEWAY 0x10c0

// The kernel's SNAT picks ports from here up and ours stays below, so the two do not collide.
#define FIRST_KERNEL_NAT_PORT 32768

// Source ports (or echo identifiers) of health probes between gateway IPs. The second forces the tunnel, and
// the third is answered only while the node's agent reaches the API server.
#define PROBE_PORT        9747
#define TUNNEL_PROBE_PORT 9748
#define SYNC_PROBE_PORT   9749

// The range from which the VXLAN device picks source ports: the kernel's default one.
#define FIRST_TUNNEL_SOURCE_PORT 32768
#define LAST_TUNNEL_SOURCE_PORT  60999

// Bootlace's devices all have the MAC address that repeats this byte.
#define GATEWAY_MAC_BYTE 0xee

// IPv4 addresses are mapped into IPv6, as ::ffff:a.b.c.d.
struct address {
    __u32 words[4];
};

// The one entry of `this_node`.
struct node {
    // The node's own address in its pod CIDR: IPv4, then IPv6.
    struct address gateway_ip[2];
    // The addresses at which peers reach the node: IPv4, then IPv6.
    struct address underlay[2];
    __u64 host_netns;
    __u32 host_ifindex;
    // Zero if the device does not exist. Both exist while encryption is being turned on or off.
    __u32 tunnel_ifindex;
    __u32 wireguard_ifindex;
    __u32 pod_mtu;
    // Changes whenever Services or policy do. Conntrack entries of another generation are revalidated.
    __u32 generation;
    // The UDP port of VXLAN, or else of WireGuard. Zero without a tunnel.
    __u16 tunnel_port;
    __u8 masquerade[2];
    // `routingMode: auto`: a peer may move between the tunnel and the native path.
    __u8 paths_vary;
    // The host has rules that choose among routing tables.
    __u8 has_policy_routing;
    // Some frontend has FRONTEND_DSR.
    __u8 serves_dsr;
    // Some route of the host's has several next hops.
    __u8 has_multipath;
    // Some route of the host's has an MTU below the pods'. Only the stack heeds that.
    __u8 has_narrow_route;
    // No firewall of the host's looks at forwarded packets.
    __u8 has_no_forward_rules;
    __u8 pad[6];
    // Keys the SYN cookies of health_check.h.
    __u32 secret;
};

struct pod {
    // In bytes a second. Zero for none.
    __u64 egress_limit;
    __u32 ifindex;
    __u8 mac[6];
    // A qdisc on the host's side of its veth limits what it receives.
    __u8 is_shaped;
    __u8 pad[5];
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
    // With encryption on: pod addresses whose node has no known WireGuard key.
    RANGE_KEYLESS,
    // With encryption on: the Service CIDR. It must not leave in cleartext, even if no Service is known.
    RANGE_SERVICES,
};

enum peer_path {
    PATH_NATIVE,
    // Native, and connections that began on the tunnel may stay there.
    PATH_NATIVE_OR_TUNNEL,
    PATH_TUNNEL,
    PATH_WIREGUARD,
};

// Whether pod traffic to a range is masqueraded.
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

// Follows the ARP and NDP messages by which nodes elect an address's holder. NDP takes it for an experimental
// option, and ARP for padding.
#define TAG_MAGIC 0xfd011ace
// In `tag.fitness`: the sender of this request holds the address itself.
#define TAG_CLAIMS 0x80

struct tag {
    __u8 fitness;
    __u8 node[3];
};

struct announcement {
    struct mac mac;
    struct tag tag;
};

struct bfd_session {
    __u32 discriminator;
    // Until when the router has said that it is up, in milliseconds of CLOCK_MONOTONIC. Zero while it is
    // down.
    __u32 up_until;
    __u32 is_multihop;
};

// A whole HTTP response, padded to this size.
#define HEALTH_RESPONSE_SIZE 384

enum scope {
    // Clients on this node: its pods and host sockets.
    SCOPE_INSIDE,
    SCOPE_OUTSIDE,
};

// The unspecified address matches every address of this node, as for a NodePort. Port and protocol 0 match
// the ports that a ClusterIP does not define, and with FRONTEND_OUTSIDE_ONLY those of a pool's address.
struct frontend_key {
    struct address address;
    __u16 port;
    __u8 protocol;
    // Selects a frontend's list of backends. Always SCOPE_INSIDE in `frontends` and `source_ranges`.
    __u8 scope;
};

// Outside clients have their own backend list, as with `externalTrafficPolicy: Local`.
#define FRONTEND_SPLIT 0x1
// Only clients in `source_ranges` (`loadBalancerSourceRanges`) are served.
#define FRONTEND_RESTRICTED 0x2
// The Service has backends, though perhaps none that outside clients may use through this node.
#define FRONTEND_SERVED_ELSEWHERE 0x4
// Packets from the other scope pass untranslated.
#define FRONTEND_INSIDE_ONLY  0x8
#define FRONTEND_OUTSIDE_ONLY 0x10
// A ClusterIP that the host has on a device. A socket that is bound to it gets the traffic, as NodeLocal
// DNSCache expects.
#define FRONTEND_HELD_BY_HOST 0x20
// Pods on other nodes reply to outside clients directly. See dsr.h.
#define FRONTEND_DSR 0x40

// A prime, and the largest table that fits in 32 KiB with its map's overhead.
#define MAGLEV_SIZE 16319

struct frontend {
    // By scope.
    __u32 backend_count[2];
    __u32 affinity_seconds;
    __u32 flags;
    // Its key in `maglev_tables`, for outside clients. Zero picks at random.
    __u64 maglev_table;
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

// Socket LB's record: the address given to connect(), and the backend that replaced it.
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
} __attribute__((aligned(8))); // Copied in 8-byte words.

// `ct_entry.flags`
#define CT_REPLY   0x01
#define CT_SERVICE 0x02
#define CT_NAT     0x04
// The first packet passed an ingress hook and then the host's stack. Replies are translated at egress.
#define CT_VIA_STACK 0x08
// The first packet came from the host's stack. Replies are translated at ingress.
#define CT_FROM_STACK 0x10
// A host socket of this node opened the connection.
#define CT_FROM_HOST 0x20
// A policy selects the local pod, or the host, at either end.
#define CT_ISOLATED 0x40
// Policy denies the connection, and audit mode has reported that already.
#define CT_AUDITED 0x80

// `ct_entry.ext_flags`
// A host socket of a peer opened the connection, from that node's gateway IP.
#define CT_EXT_FROM_PEER_HOST 0x01
// A packet has arrived through the tunnel, so the connection stays on the tunnel.
#define CT_EXT_TUNNELLED 0x02
// Tracking began after the SYN, or an address has passed to another pod. Either end may be the client, so
// policy must allow both directions.
#define CT_EXT_MIDSTREAM 0x04
// The handshake is complete, so the source is not spoofed.
#define CT_EXT_ESTABLISHED 0x08
// Tracked only to keep the connection on one path, or to reserve its port. It produces no events.
#define CT_EXT_PATH_ONLY 0x10
// Replies leave by the hop that the requests came from. See last_hop.h.
#define CT_EXT_LAST_HOP 0x20
// This node forwards it by DSR, and so sees no replies. See dsr.h.
#define CT_EXT_DSR 0x40
// The client's packets pass the DNS proxy. See dns_proxy.h.
#define CT_EXT_DNS_PROXY 0x80

// In seconds. An entry with a longer timeout is an established connection.
#define CT_TIMEOUT_DATAGRAM 180

// The parts of the conntrack table. See conntrack_quota.h.
enum pool {
    POOL_OVERFLOW,
    POOL_SHORT_LIVED,
    POOL_CONNECTIONS,
};

// The slots of a map that grows. See maps.h.
enum slot {
    SLOT_CURRENT,
    // Only in maps that the programs write, and only while the agent copies from it.
    SLOT_FORMER,
};

// Account 0 holds the node's totals.
#define ACCOUNTS 16384

// How many connections a client has in each pool. POOL_OVERFLOW is not counted.
struct account {
    __u32 short_lived;
    __u32 connections;
};

enum ct_state {
    CT_STATE_OPEN,
    // Open, and revalidated after a change to Services or policy.
    CT_STATE_REVALIDATED,
    // This direction has sent its FIN.
    CT_STATE_HALF_CLOSED,
    CT_STATE_CLOSED,
};

// No release may exceed this, or a rollback could not write to that release's table.
#define MAX_CT_ENTRY_SIZE 256

// A conntrack entry: one direction of a connection. Its key is the tuple that packets arrive with, and
// `translated` is the tuple after NAT. The other direction's key is `translated`, reversed.
struct ct_entry {
    struct tuple translated;
    // Seconds of CLOCK_MONOTONIC.
    __u32 last_seen;
    __u32 timeout;
    __u32 generation;
    // The SNAT that the connection needs. The kernel does it, unless the connection bypasses the stack.
    __u16 mark;
    __u8 flags;
    __u8 state;
    // Set in the reply entry only.
    __u32 syn_ack_sequence;
    __u16 account;
    __u8 pool;
    __u8 ext_flags;
#ifdef LAYOUT_DRILL
    __u32 added_by_the_next_release[2];
#endif
};

struct last_hop {
    __u32 ifindex;
    // The destination and the source of a reply's frame. Zero on a device without a link header.
    __u8 macs[12];
};

struct fragment_ports {
    __u16 source_port;
    __u16 destination_port;
    __u8 protocol;
    __u8 pad[3];
};

// The policy maps are double-buffered in two banks. The agent writes one while the programs read the other.
struct policy_state {
    // Counts bank switches. Its lowest bit is the active bank.
    __u8 switches;
    __u8 audit;
    __u8 nobody_is_isolated;
    // A policy selects the node, so its own connections are tracked.
    __u8 host_is_isolated;
    // Zero while there is no proxy.
    __u32 dns_ifindex;
};

// What a gateway IP stands for as a client. Without an entry for its role, that for ROLE_ANY holds.
enum role {
    ROLE_ANY,
    ROLE_HOST_SOCKET,
    ROLE_FORWARDED,
};

struct policy_address_key {
    __u32 prefix_length;
    __u8 bank;
    // Keeps IPv4's mapped addresses out of `::/0`.
    __u8 ipv6;
    __u8 role;
    __u8 pad;
    struct address address;
};

// A local pod, or an address of the host. fe80:: stands for all of the host's link-local ones.
struct subject {
    // Its rule sets. Zero means that no policy affects that direction.
    __u32 ingress;
    __u32 egress;
    __u8 is_audited;
    __u8 is_host;
    __u16 pad;
};

#define ANY_IDENTITY 0

// ICMP's type counts as its port.
struct policy_key {
    __u32 prefix_length;
    __u32 bank;
    __u32 rule_set;
    __u32 identity;
    __u8 pad;
    __u8 protocol;
    __u16 port;
};

enum action {
    ACTION_DENY,
    ACTION_ALLOW,
    // Allowed if the pod has a `dns_grants` entry for the peer and `names`.
    ACTION_ALLOW_BY_NAME,
    // Allowed through the DNS proxy, which refuses all but `names`.
    ACTION_PROXY,
};

struct verdict {
    // A hash of the patterns.
    __u64 names;
    __u32 action;
    // `subject.is_audited` does not lift its denial.
    __u32 is_firm;
};

// `dns_grants` and `dns_records` are tries, which take no memory while empty. Their keys are always whole.
struct dns_key {
    __u32 prefix_length;
    // Of the pod's veth.
    __u32 ifindex;
    struct address address;
    // A `verdict.names` in `dns_grants`, and the hash of one name in `dns_records`.
    __u64 names;
};

struct dns_record {
    // Seconds of CLOCK_MONOTONIC.
    __u32 expires;
    __u8 is_in_use;
    __u8 length;
    __u8 name[254];
};

// The whole mark of a packet that the DNS proxy sends on for a pod. A pod's own marks end at its veth.
#define MARK_FROM_DNS_PROXY 0x1ace0035

enum event_kind {
    // A SYN, or the first packet of a connectionless flow. Never ICMP.
    EVENT_START,
    // TCP's second FIN, or its first RST.
    EVENT_END,
    // A SYN-ACK or any ICMP packet, from or to a pod of this node.
    EVENT_SIGNAL,
    // DNS or HTTP. The start of the transport's payload follows the event.
    EVENT_PAYLOAD,
    EVENT_DROP,
    // A packet that policy would have dropped but for audit mode.
    EVENT_AUDIT,
};

#define EVENT_IS_REPLY          0x1
#define EVENT_IS_FROM_HOST      0x2
#define EVENT_IS_FROM_PEER_HOST 0x4

#define EVENT_PAYLOAD_LIMIT 512
// In bytes. It also bounds the work of draining the ring once.
#define EVENT_RING_SIZE (256 * 1024)

struct event {
    // Nanoseconds of CLOCK_MONOTONIC.
    __u64 time;
    // In the packet's direction, between the client and the backend.
    struct tuple tuple;
    // The Service address that the client used. Port 0 if there is none, or this node does not know it.
    struct backend frontend;
    __u8 kind;
    __u8 reason;
    __u8 flags;
    __u8 tcp_flags;
    __u8 icmp_type;
    __u8 icmp_code;
    __u8 pad[2];
    // The hook's device. It identifies a pod that spoofs its source address.
    __u32 ifindex;
};

enum tally {
    TALLY_LOST_EVENTS,
    TALLY_AUDITED,
    // Writes to `conntrack_overflow`, and that count when the agent last found the map empty.
    TALLY_OVERFLOW_WRITES,
    TALLY_OVERFLOW_WRITES_WHEN_EMPTY,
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
    DROP_BANDWIDTH,
    DROP_NO_CONNECTION,
    DROP_NO_DNS_PROXY,
};

// Leaves room for new drop reasons and tallies, so that adding one does not reset the counters.
#define COUNTERS 64
