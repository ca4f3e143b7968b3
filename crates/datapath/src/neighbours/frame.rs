//! ARP and NDP messages, with the tag by which nodes know each other's. See bpf/l2_responder.h.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use bootlace_model::announce::{Fitness, Frame, Heard, Message, NodeId, Tag};
use bootlace_model::host::Mac;
use etherparse::{EtherType, Icmpv6Type, NetSlice, PacketBuilder, SlicedPacket, TransportSlice};

use crate::layout::{TAG_CLAIMS, TAG_MAGIC};

const BROADCAST: Mac = [0xff; 6];
/// Unlike a solicited-node group, every host's card takes it.
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
const ALL_NODES_MAC: Mac = [0x33, 0x33, 0, 0, 0, 1];

const ARP_FOR_IPV4_ON_ETHERNET: [u8; 6] = [0, 1, 0x08, 0, 6, 4];
const ARP_REQUEST: [u8; 2] = [0, 1];
const ARP_SIZE: usize = 28;

pub const SOLICITATION: u8 = 135;
pub const ADVERTISEMENT: u8 = 136;
const OVERRIDE: [u8; 4] = [0x20, 0, 0, 0];
const NDP_HOP_LIMIT: u8 = 255;
/// Each is a type and a size, before a MAC address.
const SOURCE_MAC_OPTION: [u8; 2] = [1, 1];
const TARGET_MAC_OPTION: [u8; 2] = [2, 1];

/// `None` if the source is of another family.
pub fn encode(&Frame { mac, source, address, message, tag, .. }: &Frame) -> Option<Vec<u8>> {
    let to = if let Message::Probe(to) = message { to } else { None };
    let claims = if message == Message::Check { TAG_CLAIMS as u8 } else { 0 };
    let trailer = [&TAG_MAGIC.to_be_bytes()[..], &[tag.fitness as u8 | claims], &tag.node.0].concat();
    let announces = message == Message::Announce;
    match (if announces { address } else { source }, address) {
        (IpAddr::V4(sender), IpAddr::V4(target)) => {
            let ethernet = [&to.unwrap_or(BROADCAST)[..], &mac, &EtherType::ARP.0.to_be_bytes()].concat();
            let addresses = [&mac[..], &sender.octets(), &[0; 6], &target.octets()].concat();
            Some([&ethernet[..], &ARP_FOR_IPV4_ON_ETHERNET, &ARP_REQUEST, &addresses, &trailer].concat())
        }
        (IpAddr::V6(sender), IpAddr::V6(target)) => {
            let (type_u8, bytes5to8, option) = if announces {
                (ADVERTISEMENT, OVERRIDE, TARGET_MAC_OPTION)
            } else {
                (SOLICITATION, [0; 4], SOURCE_MAC_OPTION)
            };
            let headers = PacketBuilder::ethernet2(mac, to.unwrap_or(ALL_NODES_MAC))
                .ipv6(sender.octets(), ALL_NODES.octets(), NDP_HOP_LIMIT)
                .icmpv6(Icmpv6Type::Unknown { type_u8, code_u8: 0, bytes5to8 });
            let mut frame = Vec::new();
            headers.write(&mut frame, &[&target.octets()[..], &option, &mac, &trailer].concat()).ok()?;
            Some(frame)
        }
        _ => None,
    }
}

pub fn decode(frame: &[u8]) -> Option<Heard> {
    let (ethernet, payload) = frame.split_first_chunk::<14>()?;
    if ethernet[12..] == EtherType::ARP.0.to_be_bytes() {
        let (arp, trailer) = payload.split_first_chunk::<ARP_SIZE>()?;
        let address = |at: usize| Some(IpAddr::from(Ipv4Addr::from(*arp[at..].first_chunk::<4>()?)));
        let mac = *arp[8..].first_chunk().filter(|_| arp.starts_with(&ARP_FOR_IPV4_ON_ETHERNET))?;
        return Some(heard(address(14)?, address(24)?, mac, trailer));
    }
    let SlicedPacket { net: Some(NetSlice::Ipv6(ip)), transport: Some(TransportSlice::Icmpv6(icmp)), .. } =
        SlicedPacket::from_ethernet(frame).ok()?
    else {
        return None;
    };
    let (target, options) = icmp.payload().split_first_chunk::<16>()?;
    let sender = match icmp.type_u8() {
        _ if ip.header().hop_limit() != NDP_HOP_LIMIT => return None,
        SOLICITATION => ip.header().source_addr().into(),
        ADVERTISEMENT => (*target).into(),
        _ => return None,
    };
    Some(heard(sender, (*target).into(), *ethernet[6..].first_chunk()?, options.get(8..).unwrap_or_default()))
}

fn heard(sender: IpAddr, target: IpAddr, mac: Mac, trailer: &[u8]) -> Heard {
    let Some(&[fitness, first, second, third, ..]) = trailer.strip_prefix(&TAG_MAGIC.to_be_bytes()) else {
        return Heard { address: sender, mac, tag: None };
    };
    let claims = TAG_CLAIMS as u8;
    let tag = Fitness::from_number(fitness & !claims)
        .map(|fitness| Tag { fitness, node: NodeId([first, second, third]) });
    Heard { address: if fitness & claims == 0 { sender } else { target }, mac, tag }
}

#[test]
fn frames_say_what_their_sender_has_and_damaged_ones_do_no_harm() {
    let (mac, tag) = ([2; 6], Tag { fitness: Fitness::Reluctant, node: NodeId::of("n1") });
    let mut random = fastrand::Rng::with_seed(1);
    for pair in [["10.0.0.1", "10.0.0.9"], ["fd00::1", "fd00::9"]] {
        let [source, address] = pair.map(|text| text.parse().unwrap());
        for (message, had) in
            [(Message::Probe(None), source), (Message::Check, address), (Message::Announce, address)]
        {
            let frame = encode(&Frame { index: 0, mac, source, address, message, tag }).unwrap();
            assert_eq!(decode(&frame), Some(Heard { address: had, mac, tag: Some(tag) }));
            for _ in 0..2000 {
                let mut damaged = frame.clone();
                damaged[random.usize(..frame.len())] = random.u8(..);
                damaged.truncate(random.usize(..frame.len()));
                assert!(decode(&damaged).is_none_or(|heard| heard.tag.is_none()));
            }
        }
    }
}
