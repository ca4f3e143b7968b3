use rustbgpd_wire::{Afi, PathAttribute};

use super::*;

const NOW: Duration = Duration::ZERO;

fn advertisement(routes: impl IntoIterator<Item = String>) -> Arc<Advertisement> {
    let routes = routes.into_iter().map(|route| (route.parse().unwrap(), 0)).collect();
    Arc::new(Advertisement {
        routes,
        next_hops: vec!["fd00::1".parse().unwrap()],
        ..Advertisement::default()
    })
}

fn dial() -> Session {
    let config = Config {
        local_asn: 4_200_000_000,
        peer: ([192, 0, 2, 254], 179).into(),
        peer_asn: 65_000,
        hold_time: 30,
        multihop: None,
        password_file: None,
    };
    let routes = ["198.51.100.1/32", "2001:db8::1/128"].map(String::from);
    Session::new(config, [192, 0, 2, 1].into(), advertisement(routes), NOW).unwrap()
}

fn greeting(asn: u16, families: &[Afi]) -> Vec<u8> {
    let mut capabilities =
        Vec::from_iter(families.iter().map(|&afi| Capability::MultiProtocol { afi, safi: Safi::Unicast }));
    capabilities.push(Capability::FourOctetAs { asn: asn.into() });
    let open = OpenMessage {
        version: 4,
        my_as: asn,
        hold_time: 9,
        bgp_identifier: [1, 1, 1, 1].into(),
        capabilities,
    };
    [Message::Open(open), Message::Keepalive]
        .iter()
        .flat_map(|message| encode_message(message).unwrap())
        .collect()
}

fn established(families: &[Afi]) -> Session {
    let mut session = dial();
    greeting(65_000, families).chunks(1).for_each(|byte| session.receive(byte, NOW).unwrap());
    assert!(session.is_established());
    session
}

/// An update is shown as how many routes it announces and withdraws. Its ASNs may have four bytes or two.
fn said(session: &mut Session) -> Vec<String> {
    let (mut output, mut lines) = (Bytes::from(session.take_output()), Vec::new());
    while !output.is_empty() {
        lines.push(match decode_message(&mut output, MAX_MESSAGE_LEN).unwrap() {
            Message::Update(update) => {
                let update =
                    update.parse(true, false, &[]).or_else(|_| update.parse(false, false, &[])).unwrap();
                let mut counts = (update.announced.len(), update.withdrawn.len());
                for attribute in update.attributes {
                    match attribute {
                        PathAttribute::MpReachNlri(reach) => counts.0 += reach.announced.len(),
                        PathAttribute::MpUnreachNlri(unreach) => counts.1 += unreach.withdrawn.len(),
                        _ => {}
                    }
                }
                format!("+{} -{}", counts.0, counts.1)
            }
            Message::Notification(why) => format!("error {}/{}", why.code.as_u8(), why.subcode),
            other => other.to_string(),
        });
    }
    lines
}

#[test]
fn routes_of_the_routers_families_come_before_the_end_of_rib_and_then_only_changes() {
    let mut session = established(&[]);
    assert_eq!(said(&mut session), ["OPEN AS=23456 hold=30", "KEEPALIVE", "+1 -0", "+0 -0"]);

    let mut session = established(&[Afi::Ipv4, Afi::Ipv6]);
    assert_eq!(said(&mut session)[2..], ["+1 -0", "+1 -0", "+0 -0", "+0 -0"]);
    session.advertise(advertisement((1..=200).map(|number| format!("2001:db8::{number}/128")))).unwrap();
    assert_eq!(said(&mut session), ["+0 -1", "+120 -0", "+79 -0"]);
    assert_eq!((session.report().route_count, session.report().routes.len()), (200, 100));
}

#[test]
fn the_shorter_hold_time_counts() {
    let mut session = established(&[]);
    session.take_output();
    for second in 1..9 {
        session.tick(Duration::from_secs(second)).unwrap();
    }
    assert!(session.tick(Duration::from_secs(9)).unwrap_err().why.contains("silent"));
    assert_eq!(said(&mut session), ["KEEPALIVE", "KEEPALIVE", "error 4/0"]);
}

#[test]
fn a_wrong_asn_and_other_protocols_are_named() {
    for (bytes, why, error) in [
        (greeting(65_001, &[]), "has ASN 65001, not 65000", "error 2/2"),
        (b"SSH-2.0-OpenSSH_9.2p1\r\n".into(), "malformed", "error 1/1"),
        (encode_message(&Message::Keepalive).unwrap().into(), "out of turn", "error 5/0"),
    ] {
        let mut session = dial();
        assert!(session.receive(&bytes, NOW).unwrap_err().why.contains(why), "{why}");
        assert_eq!(said(&mut session)[1..], [error]);
    }
}

#[test]
fn whatever_a_router_sends_at_worst_ends_the_session() {
    let update = Message::Update(withdraw(Family::V6, &["2001:db8::/32".parse().unwrap()]).unwrap());
    let valid = [greeting(65_000, &[Afi::Ipv4, Afi::Ipv6]), encode_message(&update).unwrap().into()].concat();
    let (mut random, mut ended) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..20_000 {
        let (mut session, mut bytes) = (dial(), valid.clone());
        (0..random.usize(1..4)).for_each(|_| bytes[random.usize(16..valid.len())] = random.u8(..));
        ended += usize::from(session.receive(&bytes, NOW).is_err());
        assert!(session.input.len() <= bytes.len() && !said(&mut session).is_empty());
    }
    assert!((1..20_000).contains(&ended));
}
