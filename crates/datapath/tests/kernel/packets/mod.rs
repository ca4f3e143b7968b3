//! One packet in, one packet out, in both families. Each output is compared in every byte with a packet
//! built from scratch, which checks its checksums too.

mod address_owners;
mod bad_packets;
mod conntrack;
mod conntrack_quota;
mod denials;
mod events;
mod fragments;
mod host_policy;
mod icmp;
pub mod policy;
mod random_policies;
mod services;
mod snat;

use std::net::{Ipv4Addr, SocketAddrV4};

use bootlace_model::net::Protocol;

use crate::fixture::addresses::{ANY, CLUSTER_IP, FAR_POD, HOST, NEIGHBOUR, OUTSIDER, POD, at, node};
use crate::guest::is_emulated;

const PROTOCOLS: [Protocol; 3] = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp];

const ROUTER: Ipv4Addr = node(254);

const CLIENT: SocketAddrV4 = at(POD, 40_000);
const HOST_CLIENT: SocketAddrV4 = at(HOST, 40_000);
const OUTSIDE_CLIENT: SocketAddrV4 = at(OUTSIDER, 40_000);

const SERVICE: SocketAddrV4 = at(CLUSTER_IP, 80);
const ANY_NODE_PORT: SocketAddrV4 = at(ANY, 30_080);
const NODE_PORT: SocketAddrV4 = at(HOST, 30_080);

const BACKEND: SocketAddrV4 = at(NEIGHBOUR, 8080);
const FAR_BACKEND: SocketAddrV4 = at(FAR_POD, 8080);
