//! The packets: VRRPv3 advertisements, and the frames that announce the address to the link.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Settings;

/// VRRP's IP protocol number.
pub const PROTOCOL: u8 = 112;
/// Routers lower the hop limit, so a packet that still has this one came from the link.
pub const HOP_LIMIT: u8 = 255;

const VERSION_AND_TYPE: u8 = 0x31;
/// Our own type, which a backup sends to the holder alone.
const VERSION_AND_STANDBY: u8 = 0x3f;
const HEADER_LEN: usize = 8;
const ICMPV6: u8 = 58;

/// The multicast group for advertisements of this address's family.
pub fn group(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(_) => Ipv4Addr::new(224, 0, 0, 18).into(),
        IpAddr::V6(_) => Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 0x12).into(),
    }
}

/// What matters of the IP header around an advertisement.
#[derive(Clone, Copy, Debug)]
pub struct Envelope {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub hop_limit: u8,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Advertisement {
    pub router_id: u8,
    /// Zero when the holder is leaving.
    pub priority: u8,
    /// In whole centiseconds, up to 4095.
    pub interval: Duration,
    pub addresses: Vec<IpAddr>,
    /// From a backup that offers its API server for balancing. That server's address follows the VIP.
    pub is_standby: bool,
}

/// Why an advertisement took no part in the election.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum IgnoreReason {
    Malformed,
    WrongVersion,
    BadChecksum,
    OffLink,
    /// Our router id, but not our address.
    OtherCluster,
    /// Our address, but not our router id.
    OtherRouterId,
    /// From a node that is not among the unicast peers.
    UnknownPeer,
}

impl Advertisement {
    /// The checksum covers a pseudo-header for IPv4 too. The RFC leaves it out, but keepalived demands it.
    pub fn encode(&self, source: IpAddr, destination: IpAddr) -> Vec<u8> {
        let kind = if self.is_standby { VERSION_AND_STANDBY } else { VERSION_AND_TYPE };
        let mut bytes = vec![kind, self.router_id, self.priority, self.addresses.len() as u8];
        bytes.extend(((self.interval.as_millis() / 10).min(0xfff) as u16).to_be_bytes());
        bytes.extend([0, 0]);
        bytes.extend(self.addresses.iter().copied().flat_map(octets));
        let sum = checksum(&[&pseudo_header(source, destination, PROTOCOL, bytes.len()), &bytes]);
        bytes[6..8].copy_from_slice(&sum.to_be_bytes());
        bytes
    }

    /// Accepts both IPv4 checksums.
    pub fn decode(envelope: Envelope, bytes: &[u8]) -> Result<Self, IgnoreReason> {
        let (&[kind, router_id, priority, count, high, low, _, _], body) =
            bytes.split_first_chunk::<HEADER_LEN>().ok_or(IgnoreReason::Malformed)?;
        if envelope.hop_limit != HOP_LIMIT {
            return Err(IgnoreReason::OffLink);
        }
        if kind >> 4 != VERSION_AND_TYPE >> 4 {
            return Err(IgnoreReason::WrongVersion);
        }
        let Envelope { source, destination, .. } = envelope;
        let width = if source.is_ipv4() { 4 } else { 16 };
        let listed = body.get(..usize::from(count) * width).ok_or(IgnoreReason::Malformed)?;
        let centiseconds = u16::from_be_bytes([high & 0x0f, low]);
        let is_standby = kind == VERSION_AND_STANDBY && count == 2;
        if (kind != VERSION_AND_TYPE && !is_standby) || count == 0 || centiseconds == 0 {
            return Err(IgnoreReason::Malformed);
        }
        let pseudo_header = pseudo_header(source, destination, PROTOCOL, bytes.len());
        let intact = checksum(&[&pseudo_header, bytes]) == 0 || source.is_ipv4() && checksum(&[bytes]) == 0;
        if !intact {
            return Err(IgnoreReason::BadChecksum);
        }
        let addresses = match source {
            IpAddr::V4(_) => listed.as_chunks::<4>().0.iter().map(|&address| address.into()).collect(),
            IpAddr::V6(_) => listed.as_chunks::<16>().0.iter().map(|&address| address.into()).collect(),
        };
        let interval = Duration::from_millis(u64::from(centiseconds) * 10);
        Ok(Self { router_id, priority, interval, addresses, is_standby })
    }
}

/// What a received packet means to this VIP.
#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Ours(Advertisement),
    Ignored(IgnoreReason),
    /// Another virtual router shares the link, which is normal.
    Unrelated,
}

pub fn classify(settings: &Settings, envelope: Envelope, bytes: &[u8]) -> Verdict {
    let other_id = bytes.get(1).is_some_and(|&id| id != settings.router_id);
    let advertisement = match Advertisement::decode(envelope, bytes) {
        Ok(advertisement) => advertisement,
        Err(_) if other_id => return Verdict::Unrelated,
        Err(reason) => return Verdict::Ignored(reason),
    };
    let known_peer = settings.peers.is_empty() || settings.peers.contains(&envelope.source);
    match (other_id, advertisement.addresses.contains(&settings.address)) {
        (true, false) => Verdict::Unrelated,
        (true, true) => Verdict::Ignored(IgnoreReason::OtherRouterId),
        (false, false) => Verdict::Ignored(IgnoreReason::OtherCluster),
        (false, true) if known_peer => Verdict::Ours(advertisement),
        (false, true) => Verdict::Ignored(IgnoreReason::UnknownPeer),
    }
}

/// The Ethernet frame that tells the link that `address` is at `mac`: a gratuitous ARP request, or an
/// unsolicited neighbour advertisement.
pub fn announcement(address: IpAddr, mac: [u8; 6]) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => {
            let ethernet = [&[0xff; 6][..], &mac, &[0x08, 0x06]].concat();
            let request_for_ipv4_on_ethernet = [0, 1, 0x08, 0, 6, 4, 0, 1];
            let address = address.octets();
            [&ethernet[..], &request_for_ipv4_on_ethernet, &mac, &address, &[0; 6], &address].concat()
        }
        IpAddr::V6(target) => {
            let all_nodes = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
            let advertisement_that_overrides = [136, 0, 0, 0, 0x20, 0, 0, 0];
            let link_address_option = [2, 1];
            let mut icmp =
                [&advertisement_that_overrides[..], &target.octets(), &link_address_option, &mac].concat();
            let sum = checksum(&[&pseudo_header(address, all_nodes.into(), ICMPV6, icmp.len()), &icmp]);
            icmp[2..4].copy_from_slice(&sum.to_be_bytes());
            let ethernet = [&[0x33, 0x33, 0, 0, 0, 1][..], &mac, &[0x86, 0xdd]].concat();
            let ip = [0x60, 0, 0, 0, 0, icmp.len() as u8, ICMPV6, HOP_LIMIT];
            [&ethernet[..], &ip, &target.octets(), &all_nodes.octets(), &icmp].concat()
        }
    }
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

/// IPv4's layout. IPv6's differs only in order and zero padding, so it has the same sum.
fn pseudo_header(source: IpAddr, destination: IpAddr, protocol: u8, length: usize) -> Vec<u8> {
    [octets(source), octets(destination), vec![0, protocol], (length as u16).to_be_bytes().into()].concat()
}

/// The Internet checksum (RFC 1071). Only the last part may have an odd length.
fn checksum(parts: &[&[u8]]) -> u16 {
    let words = parts.iter().flat_map(|part| part.chunks(2));
    let mut sum: u64 =
        words.map(|word| u64::from(word[0]) << 8 | u64::from(*word.get(1).unwrap_or(&0))).sum();
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    !(sum as u16)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::tests::parse;

    fn from(source: &str) -> Envelope {
        let source = source.parse().unwrap();
        Envelope { source, destination: group(source), hop_limit: HOP_LIMIT }
    }

    fn advertisement(router_id: u8, address: &str) -> Advertisement {
        let addresses = vec![address.parse().unwrap()];
        Advertisement {
            router_id,
            is_standby: false,
            priority: 100,
            interval: Duration::from_millis(100),
            addresses,
        }
    }

    fn sent(envelope: Envelope, advertisement: &Advertisement) -> Vec<u8> {
        advertisement.encode(envelope.source, envelope.destination)
    }

    #[test]
    fn ipv4_sends_keepaliveds_checksum_and_accepts_the_rfcs_too() {
        let (envelope, ours) = (from("10.0.0.1"), advertisement(9, "10.0.0.9"));
        let with_pseudo_header = [0x31, 9, 100, 1, 0, 10, 0x76, 0x52, 10, 0, 0, 9];
        let without = [0x31, 9, 100, 1, 0, 10, 0x60, 0xe2, 10, 0, 0, 9];
        assert_eq!(sent(envelope, &ours), with_pseudo_header);
        assert_eq!(Advertisement::decode(envelope, &with_pseudo_header), Ok(ours.clone()));
        assert_eq!(Advertisement::decode(envelope, &without), Ok(ours));
    }

    #[test]
    fn ipv6_needs_the_pseudo_header() {
        let mut bytes = sent(from("fe80::1"), &advertisement(9, "fd00::9"));
        bytes[6..8].fill(0);
        let bare = checksum(&[&bytes]);
        bytes[6..8].copy_from_slice(&bare.to_be_bytes());
        assert_eq!(Advertisement::decode(from("fe80::1"), &bytes), Err(IgnoreReason::BadChecksum));
    }

    #[test]
    fn each_fault_has_its_reason() {
        let settings = parse("--address 10.0.0.9 --peer 10.0.0.1").unwrap();
        let peer = from("10.0.0.1");
        let ours = advertisement(9, "10.0.0.9");
        let good = sent(peer, &ours);
        let with = |index: usize, byte| {
            let mut bytes = good.clone();
            bytes[index] = byte;
            bytes
        };
        assert_eq!(classify(&settings, peer, &good), Verdict::Ours(ours.clone()));
        for (envelope, bytes, reason) in [
            (peer, vec![], IgnoreReason::Malformed),
            (peer, good[..11].to_vec(), IgnoreReason::Malformed),
            (peer, with(0, 0x32), IgnoreReason::Malformed),
            (peer, with(3, 0), IgnoreReason::Malformed),
            (peer, with(5, 0), IgnoreReason::Malformed),
            (peer, with(0, 0x21), IgnoreReason::WrongVersion),
            (peer, with(2, 101), IgnoreReason::BadChecksum),
            (Envelope { hop_limit: 254, ..peer }, good.clone(), IgnoreReason::OffLink),
            (peer, sent(peer, &advertisement(9, "10.0.1.9")), IgnoreReason::OtherCluster),
            (peer, sent(peer, &advertisement(8, "10.0.0.9")), IgnoreReason::OtherRouterId),
            (from("10.0.0.2"), sent(from("10.0.0.2"), &ours), IgnoreReason::UnknownPeer),
        ] {
            assert_eq!(classify(&settings, envelope, &bytes), Verdict::Ignored(reason), "{bytes:?}");
        }
        assert_eq!(classify(&settings, peer, &sent(peer, &advertisement(8, "10.0.0.8"))), Verdict::Unrelated);
        let version_2_neighbour = [0x21, 8, 100, 1, 0, 1, 0, 0, 10, 0, 0, 8];
        assert_eq!(classify(&settings, peer, &version_2_neighbour), Verdict::Unrelated);
    }

    #[test]
    fn seeded_packets_round_trip_and_their_damaged_copies_are_refused() {
        let mut random = fastrand::Rng::with_seed(9568);
        for _ in 0..5_000 {
            let envelope = from(if random.bool() { "10.0.0.1" } else { "fe80::1" });
            let addresses = (0..random.u8(1..8)).map(|_| match envelope.source {
                IpAddr::V4(_) => IpAddr::from(random.u32(..).to_be_bytes()),
                IpAddr::V6(_) => IpAddr::from(random.u128(..).to_be_bytes()),
            });
            let addresses: Vec<_> = addresses.collect();
            let original = Advertisement {
                // A standby lists the VIP and its API server.
                is_standby: addresses.len() == 2 && random.bool(),
                addresses,
                router_id: random.u8(..),
                priority: random.u8(..),
                interval: Duration::from_millis(10 * random.u64(1..4096)),
            };
            let mut bytes = sent(envelope, &original);
            assert_eq!(Advertisement::decode(envelope, &bytes), Ok(original));
            assert!(Advertisement::decode(envelope, &bytes[..random.usize(..bytes.len())]).is_err());
            let index = random.usize(..bytes.len());
            bytes[index] ^= 1 << random.u8(..8);
            assert!(Advertisement::decode(envelope, &bytes).is_err(), "{bytes:?}");
        }
    }

    #[test]
    fn seeded_garbage_never_joins_the_election() {
        let mut random = fastrand::Rng::with_seed(112);
        for (address, source) in [("10.0.0.9", "10.0.0.1"), ("fd00::9", "fe80::1")] {
            let settings = parse(&format!("--address {address}")).unwrap();
            for _ in 0..20_000 {
                let mut bytes = vec![0; random.usize(..80)];
                random.fill(&mut bytes);
                // A plausible start takes the garbage past the first checks.
                let start = [VERSION_AND_TYPE, 9, 100, random.u8(..4)];
                let kept = random.usize(..=start.len().min(bytes.len()));
                bytes[..kept].copy_from_slice(&start[..kept]);
                assert!(!matches!(classify(&settings, from(source), &bytes), Verdict::Ours(_)), "{bytes:?}");
            }
        }
    }
}
