//! The ports and ICMP types of Cilium's rules, and the conditions on them.

use bootlace_model::net::Protocol;
use bootlace_model::policy::{Condition, Port};
use serde::Deserialize;
use serde_json::Value;

use super::cilium_peers::{WireName, patterns};
use super::{Lowering, Partial};

const PORTLESS_PROTOCOLS: [(&str, u8); 7] =
    [("IGMP", 2), ("IPIP", 4), ("IPV6", 41), ("GRE", 47), ("ESP", 50), ("AH", 51), ("VRRP", 112)];
#[rustfmt::skip]
const ICMP_TYPES: [(&str, u16); 14] = [
    ("EchoReply", 0), ("DestinationUnreachable", 3), ("Redirect", 5), ("Echo", 8), ("EchoRequest", 8),
    ("RouterAdvertisement", 9), ("RouterSelection", 10), ("TimeExceeded", 11), ("ParameterProblem", 12),
    ("Timestamp", 13), ("TimestampReply", 14), ("Photuris", 40), ("ExtendedEchoRequest", 42), ("ExtendedEchoReply", 43),
];
#[rustfmt::skip]
const ICMPV6_TYPES: [(&str, u16); 27] = [
    ("DestinationUnreachable", 1), ("PacketTooBig", 2), ("TimeExceeded", 3), ("ParameterProblem", 4),
    ("EchoRequest", 128), ("EchoReply", 129), ("MulticastListenerQuery", 130), ("MulticastListenerReport", 131),
    ("MulticastListenerDone", 132), ("RouterSolicitation", 133), ("RouterAdvertisement", 134),
    ("NeighborSolicitation", 135), ("NeighborAdvertisement", 136), ("RedirectMessage", 137), ("RouterRenumbering", 138),
    ("ICMPNodeInformationQuery", 139), ("ICMPNodeInformationResponse", 140),
    ("InverseNeighborDiscoverySolicitation", 141), ("InverseNeighborDiscoveryAdvertisement", 142),
    ("HomeAgentAddressDiscoveryRequest", 144), ("HomeAgentAddressDiscoveryReply", 145),
    ("MobilePrefixSolicitation", 146), ("MobilePrefixAdvertisement", 147), ("DuplicateAddressRequestCodeSuffix", 157),
    ("DuplicateAddressConfirmationCodeSuffix", 158), ("ExtendedEchoRequest", 160), ("ExtendedEchoReply", 161),
];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct WirePorts {
    to_ports: Option<Vec<PortRule>>,
    icmps: Option<Vec<IcmpRule>>,
    authentication: Option<Value>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
struct PortRule {
    ports: Option<Vec<WirePort>>,
    rules: Option<Layer7>,
    #[serde(rename = "terminatingTLS")]
    terminating_tls: Value,
    #[serde(rename = "originatingTLS")]
    originating_tls: Value,
    server_names: Value,
    listener: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Layer7 {
    dns: Option<Vec<WireName>>,
    http: Value,
    kafka: Value,
    l7proto: Value,
    l7: Value,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
struct WirePort {
    port: Value,
    end_port: Option<i64>,
    protocol: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct IcmpRule {
    fields: Option<Vec<IcmpField>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct IcmpField {
    family: Option<String>,
    r#type: Value,
}

type DnsRule = (Vec<Port>, Condition);

/// The ports without a condition, or `None` if the rule lists none at all. Then those with DNS rules.
pub(super) fn lower(
    lowering: &mut Lowering,
    place: &str,
    may_look_up: bool,
    WirePorts { to_ports, icmps, authentication }: WirePorts,
) -> (Option<Partial<Port>>, Vec<DnsRule>) {
    let (to_ports, icmps) = (to_ports.unwrap_or_default(), icmps.unwrap_or_default());
    if authentication.is_some_and(|it| it["mode"] != "disabled") {
        lowering.unsupported::<()>(place, "authentication");
        return (Some(Partial::nothing()), Vec::new());
    }
    let is_listed = !to_ports.is_empty() || !icmps.is_empty();
    let (mut plain, mut lookups) = (Vec::new(), Vec::new());
    for rule in &to_ports {
        let ports = rule.ports.iter().flatten().map(|wire| port(lowering, wire)).collect::<Vec<_>>();
        let dns =
            rule.rules.as_ref().and_then(|rules| rules.dns.as_deref()).filter(|names| !names.is_empty());
        match (rule.unsupported_condition(), dns) {
            (Some(condition), _) => plain.push(lowering.unsupported(place, condition)),
            (None, None) => plain.extend(ports),
            (None, Some(names)) if may_look_up => {
                let ports =
                    ports.into_iter().flatten().flatten().filter_map(|it| resolver_port(lowering, place, it));
                lookups.push((ports.collect(), Condition::Lookup(patterns(lowering, names))));
            }
            (None, Some(_)) => plain
                .push(lowering.unsupported(place, "DNS rules for ingress, in a denial or beside toFQDNs")),
        }
    }
    let fields = icmps.iter().flat_map(|rule| rule.fields.iter().flatten());
    plain.extend(fields.map(|field| Some(vec![icmp(lowering, field)?])));
    (is_listed.then(|| plain.into_iter().collect()), lookups)
}

impl PortRule {
    fn unsupported_condition(&self) -> Option<&'static str> {
        let is_set =
            |value: &Value| !value.is_null() && value.as_array().is_none_or(|items| !items.is_empty());
        let tls = [&self.terminating_tls, &self.originating_tls, &self.server_names]
            .map(|it| (it, "TLS conditions"));
        let layer7 = self.rules.iter().flat_map(|Layer7 { http, kafka, l7proto, l7, .. }| {
            [
                (http, "HTTP conditions"),
                (kafka, "Kafka conditions"),
                (l7proto, "an l7proto"),
                (l7, "an l7proto"),
            ]
        });
        let mut all = layer7.chain(tls).chain([(&self.listener, "an Envoy listener")]);
        all.find_map(|(value, words)| is_set(value).then_some(words))
    }
}

/// The proxy listens on single ports of TCP and UDP.
fn resolver_port(lowering: &mut Lowering, place: &str, port: Port) -> Option<Port> {
    match port {
        Port::Range(protocol, ..) if protocol == Protocol::Sctp as u8 => None,
        Port::Range(_, first, last) if first != last => {
            lowering.flaw(format!("{place} has DNS rules for a range of ports"))
        }
        single => Some(single),
    }
}

fn port(lowering: &mut Lowering, WirePort { port, end_port, protocol }: &WirePort) -> Option<Vec<Port>> {
    let text = port
        .as_str()
        .map_or_else(|| if port.is_null() { String::new() } else { port.to_string() }, str::to_lowercase);
    let name = protocol.as_deref().unwrap_or_default().to_uppercase();
    if let Some((_, number)) = PORTLESS_PROTOCOLS.iter().find(|(known, _)| *known == name) {
        return Some(vec![Port::all_of(*number)]);
    }
    let protocol = match &*name {
        "" | "ANY" => None,
        name => Some(lowering.fields.protocol("ports.protocol", Some(name))?),
    };
    let protocols = Protocol::ALL.into_iter().filter(|it| protocol.is_none_or(|only| only == *it));
    match (text.parse::<i64>(), end_port.filter(|last| *last != 0)) {
        (Ok(0), None) => Some(protocols.map(|it| Port::all_of(it as u8)).collect()),
        (Ok(first), last) => {
            let first = if first == 0 { 1 } else { first };
            protocols.map(|it| lowering.port_range("ports", it as u8, first, last.unwrap_or(first))).collect()
        }
        (Err(_), None) if is_port_name(&text) => Some(vec![Port::Named(protocol, text.into())]),
        (Err(_), _) => lowering.fields.flaw("ports.port", &text, "a port's number or name"),
    }
}

fn is_port_name(text: &str) -> bool {
    text.contains(|c: char| c.is_ascii_lowercase())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
}

fn icmp(lowering: &mut Lowering, IcmpField { family, r#type }: &IcmpField) -> Option<Port> {
    let (protocol, names) = match family.as_deref() {
        None | Some("" | "IPv4") => (Port::ICMP, &ICMP_TYPES[..]),
        Some("IPv6") => (Port::ICMPV6, &ICMPV6_TYPES[..]),
        Some(other) => return lowering.fields.flaw("icmps", other, "IPv4 or IPv6"),
    };
    let text = r#type.as_str().map_or_else(|| r#type.to_string(), String::from);
    let named = || names.iter().find_map(|(name, number)| (*name == text).then_some(*number));
    let number = text.parse::<u8>().ok().map(u16::from).or_else(named);
    number
        .map(|it| Port::Range(protocol, it, it))
        .or_else(|| lowering.fields.flaw("icmps", &text, "an ICMP type"))
}
