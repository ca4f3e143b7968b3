//! The kernel's WireGuard, over generic netlink.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;

use bootlace_model::key::PublicKey;
use bootlace_netlink::Netlink;
use ipnet::IpNet;
use netlink_packet_generic::ctrl::nlas::GenlCtrlAttrs;
use netlink_packet_generic::ctrl::{GenlCtrl, GenlCtrlCmd};
use netlink_packet_generic::{GenlFamily, GenlMessage};
use netlink_packet_wireguard::{
    WireguardAddressFamily, WireguardAllowedIp, WireguardAllowedIpAttr as RangeAttribute,
    WireguardAttribute as Attribute, WireguardCmd, WireguardMessage, WireguardPeer,
    WireguardPeerAttribute as PeerAttribute, WireguardPeerFlags,
};
use rtnetlink::sys::protocols::NETLINK_GENERIC;

use super::{Config, Peer, PrivateKey};
use crate::layout::MARK_SEEN;

/// One attribute holds them all, and its length has 16 bits.
const PEERS_PER_MESSAGE: usize = 128;

/// What the device says of itself.
#[derive(Default)]
struct Held {
    key: Option<PublicKey>,
    port: u16,
    mark: u32,
    peers: BTreeMap<PublicKey, HeldPeer>,
}

#[derive(Default, PartialEq)]
struct HeldPeer {
    endpoint: Option<SocketAddr>,
    pod_cidrs: BTreeSet<IpNet>,
}

/// Writes only what differs. A peer that has roamed keeps its endpoint, unless that differs from the `applied` one.
pub fn configure(device: u32, key: &PrivateKey, config: &Config, applied: Option<&Config>) -> io::Result<()> {
    let (family, mut netlink) = (find_family()?, Netlink::open(NETLINK_GENERIC)?);
    let message = |cmd, mut attributes: Vec<_>| {
        attributes.insert(0, Attribute::IfIndex(device));
        let mut message = GenlMessage::from_payload(WireguardMessage { cmd, attributes });
        message.set_resolved_family_id(family);
        message
    };
    let answers = netlink.dump(message(WireguardCmd::GetDevice, Vec::new()))?;
    let held = read(answers.into_iter().flat_map(|answer| answer.payload.attributes));

    if (held.key, held.port, held.mark) != (Some(key.public()), config.port, MARK_SEEN) {
        let own = vec![
            Attribute::PrivateKey(key.secret.to_bytes()),
            Attribute::ListenPort(config.port),
            Attribute::Fwmark(MARK_SEEN),
        ];
        netlink.request(message(WireguardCmd::SetDevice, own), 0)?;
    }
    for peers in changes(&held, config, applied).chunks(PEERS_PER_MESSAGE) {
        netlink.request(message(WireguardCmd::SetDevice, vec![Attribute::Peers(peers.into())]), 0)?;
    }
    Ok(())
}

fn find_family() -> io::Result<u16> {
    let nlas = vec![GenlCtrlAttrs::FamilyName(WireguardMessage::family_name().into())];
    let question = GenlMessage::from_payload(GenlCtrl { cmd: GenlCtrlCmd::GetFamily, nlas });
    let answers = Netlink::open(NETLINK_GENERIC)?.request(question, 0)?;
    (answers.into_iter().flat_map(|answer| answer.payload.nlas))
        .find_map(|attribute| if let GenlCtrlAttrs::FamilyId(id) = attribute { Some(id) } else { None })
        .ok_or_else(|| io::Error::other("the kernel does not name WireGuard's netlink family"))
}

fn read(attributes: impl Iterator<Item = Attribute>) -> Held {
    let mut held = Held::default();
    for attribute in attributes {
        match attribute {
            Attribute::PublicKey(key) => held.key = Some(PublicKey(key)),
            Attribute::ListenPort(port) => held.port = port,
            Attribute::Fwmark(mark) => held.mark = mark,
            Attribute::Peers(peers) => peers.iter().for_each(|peer| read_peer(peer, &mut held)),
            _ => {}
        }
    }
    held
}

/// A peer at the end of one message may go on in the next.
fn read_peer(WireguardPeer(attributes): &WireguardPeer, held: &mut Held) {
    let key = attributes.iter().find_map(|attribute| match attribute {
        PeerAttribute::PublicKey(key) => Some(PublicKey(*key)),
        _ => None,
    });
    let Some(peer) = key.map(|key| held.peers.entry(key).or_default()) else { return };
    for attribute in attributes {
        match attribute {
            PeerAttribute::Endpoint(endpoint) => peer.endpoint = Some(*endpoint),
            PeerAttribute::AllowedIps(ranges) => peer.pod_cidrs.extend(ranges.iter().filter_map(read_range)),
            _ => {}
        }
    }
}

fn read_range(WireguardAllowedIp(attributes): &WireguardAllowedIp) -> Option<IpNet> {
    let (mut address, mut length) = (None, None);
    for attribute in attributes {
        match attribute {
            RangeAttribute::IpAddr(given) => address = Some(*given),
            RangeAttribute::Cidr(given) => length = Some(*given),
            _ => {}
        }
    }
    IpNet::new(address?, length?).ok()
}

fn changes(held: &Held, config: &Config, applied: Option<&Config>) -> Vec<WireguardPeer> {
    let about = |key: &PublicKey, attributes: &[PeerAttribute]| {
        WireguardPeer([&[PeerAttribute::PublicKey(key.0)], attributes].concat())
    };
    let gone = held.peers.keys().filter(|key| !config.peers.contains_key(key));
    let mut changes: Vec<_> =
        gone.map(|key| about(key, &[PeerAttribute::Flags(WireguardPeerFlags::RemoveMe)])).collect();
    for (key, Peer { endpoint, pod_cidrs }) in &config.peers {
        let was_applied =
            applied.and_then(|applied| applied.peers.get(key)).is_some_and(|it| it.endpoint == *endpoint);
        let roamed = held.peers.get(key).and_then(|peer| peer.endpoint).filter(|_| was_applied);
        let wanted =
            HeldPeer { endpoint: roamed.or(Some(*endpoint)), pod_cidrs: pod_cidrs.iter().copied().collect() };
        if held.peers.get(key) != Some(&wanted) {
            let attributes = [
                PeerAttribute::Flags(WireguardPeerFlags::ReplaceAllowedIps),
                PeerAttribute::Endpoint(*endpoint),
                PeerAttribute::AllowedIps(pod_cidrs.iter().map(range).collect()),
            ];
            changes.push(about(key, &attributes));
        }
        // Turning keepalives on sends one at once, which takes a handshake.
        if held.key.is_some() && !held.peers.contains_key(key) {
            changes.extend([1, 0].map(|seconds| about(key, &[PeerAttribute::PersistentKeepalive(seconds)])));
        }
    }
    changes
}

fn range(cidr: &IpNet) -> WireguardAllowedIp {
    let family = match cidr {
        IpNet::V4(_) => WireguardAddressFamily::Ipv4,
        IpNet::V6(_) => WireguardAddressFamily::Ipv6,
    };
    WireguardAllowedIp(vec![
        RangeAttribute::Family(family),
        RangeAttribute::IpAddr(cidr.network()),
        RangeAttribute::Cidr(cidr.prefix_len()),
    ])
}
