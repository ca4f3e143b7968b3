mod admission;
mod quota;

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::*;
use crate::net::Protocol;
use crate::objects::*;
use crate::settings::Settings;

fn name(name: &str) -> Name {
    Name::new("shop", name)
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn service(cluster_ip: &str) -> Service {
    let port = ServicePort { name: "http".into(), protocol: Protocol::Tcp, port: 80, node_port: None };
    Service { cluster_ips: vec![ip(cluster_ip)], ports: vec![port], ..Service::default() }
}

fn endpoint(last_byte: u8, node: &str) -> Endpoint {
    Endpoint {
        address: [10, 42, 0, last_byte].into(),
        ready: true,
        serving: true,
        terminating: false,
        node: Some(node.into()),
        hinted_zones: [].into(),
        hinted_nodes: [].into(),
    }
}

fn terminating(last_byte: u8, node: &str) -> Endpoint {
    Endpoint { ready: false, terminating: true, ..endpoint(last_byte, node) }
}

fn slice(of: &str, endpoints: Vec<Endpoint>) -> EndpointSlice {
    let port = SlicePort { name: "http".into(), protocol: Protocol::Tcp, port: 8080 };
    EndpointSlice { service: name(of), ports: vec![port], endpoints, flaws: Vec::new() }
}

fn host_port(host_ip: Option<&str>, host_port: u16) -> HostPort {
    HostPort { host_ip: host_ip.map(ip), host_port, container_port: 80, protocol: Protocol::Tcp }
}

fn empty_table(settings: &str) -> ServiceTable {
    ServiceTable::new(Name::new("", "here"), &Settings::from_json(settings).unwrap())
}

fn table_with(service: Service, endpoints: Vec<Endpoint>) -> ServiceTable {
    let mut table = empty_table("{}");
    let here = Node { zone: Some("east".into()), ..Node::default() };
    table.apply_node(Change::Applied(Name::new("", "here"), here));
    table.apply_service(Change::Applied(name("web"), service));
    table.apply_slice(Change::Applied(name("web-1"), slice("web", endpoints)));
    table
}

fn changes(table: &mut ServiceTable) -> BTreeMap<String, Option<Frontend>> {
    let keys = table.take_changes().unwrap_or_default();
    table.frontends(&keys).map(|(key, frontend)| (key.to_string(), frontend)).collect()
}

fn last_bytes(backends: &[std::net::SocketAddr]) -> Vec<u8> {
    backends
        .iter()
        .map(|backend| backend.ip().to_string().rsplit('.').next().unwrap().parse().unwrap())
        .collect()
}

fn chosen(service: Service, endpoints: Vec<Endpoint>) -> Vec<u8> {
    last_bytes(&changes(&mut table_with(service, endpoints))["10.43.0.5:80/TCP"].as_ref().unwrap().backends)
}

#[test]
fn terminating_endpoints_serve_only_as_a_last_resort() {
    assert_eq!(chosen(service("10.43.0.5"), vec![terminating(1, "here"), endpoint(2, "there")]), [2]);
    let stopped = Endpoint { serving: false, ..terminating(2, "there") };
    assert_eq!(chosen(service("10.43.0.5"), vec![terminating(1, "here"), stopped]), [1]);
    let local = Service { internal_policy: TrafficPolicy::Local, ..service("10.43.0.5") };
    assert_eq!(chosen(local, vec![terminating(1, "here"), endpoint(2, "there")]), [1]);
}

#[test]
fn hints_count_only_when_complete_and_useful() {
    let zoned = |byte, zone: &str| Endpoint { hinted_zones: [zone.into()].into(), ..endpoint(byte, "there") };
    let noded = |byte, node: &str| Endpoint { hinted_nodes: [node.into()].into(), ..zoned(byte, "east") };
    for (endpoints, expected) in [
        (vec![zoned(1, "east"), zoned(2, "west")], vec![1]),
        (vec![zoned(1, "north"), zoned(2, "west")], vec![1, 2]),
        (vec![zoned(1, "east"), endpoint(2, "there")], vec![1, 2]),
        (vec![noded(1, "there"), noded(2, "here")], vec![2]),
        (
            vec![noded(1, "there"), Endpoint { hinted_nodes: ["far".into()].into(), ..zoned(2, "west") }],
            vec![1],
        ),
    ] {
        assert_eq!(chosen(service("10.43.0.5"), endpoints.clone()), expected, "{endpoints:?}");
    }
}

#[test]
fn external_policy_local_applies_to_outside_clients_and_fails_the_health_check_while_draining() {
    let mut web = Service {
        external_policy: TrafficPolicy::Local,
        health_check_port: Some(31000),
        ..service("10.43.0.5")
    };
    web.ports[0].node_port = Some(30080);
    let mut table = table_with(web, vec![terminating(1, "here"), endpoint(2, "there")]);
    let node_port = changes(&mut table)["0.0.0.0:30080/TCP"].clone().unwrap();
    assert_eq!(last_bytes(&node_port.backends), [2]);
    assert_eq!(last_bytes(&node_port.outside_backends.unwrap()), [1]);
    assert_eq!(table.health_checks()[&31000].local_endpoints, 0);
}

#[test]
fn a_relist_applies_missed_deletions_and_touches_nothing_else() {
    let mut table = table_with(service("10.43.0.5"), vec![endpoint(1, "here")]);
    table.apply_service(Change::Applied(name("gone"), service("10.43.0.6")));
    changes(&mut table);
    table.apply_service(Change::Listed(vec![(name("web"), service("10.43.0.5"))]));
    assert_eq!(changes(&mut table), [("10.43.0.6".into(), None), ("10.43.0.6:80/TCP".into(), None)].into());
}

#[test]
fn slices_add_up_and_may_change_service() {
    let mut table = table_with(service("10.43.0.5"), vec![endpoint(1, "here")]);
    let backends =
        |table: &mut ServiceTable| last_bytes(&changes(table)["10.43.0.5:80/TCP"].as_ref().unwrap().backends);
    table.apply_slice(Change::Applied(
        name("web-2"),
        slice("web", vec![endpoint(1, "here"), endpoint(2, "here")]),
    ));
    assert_eq!(backends(&mut table), [1, 2]);
    table.apply_slice(Change::Applied(name("web-2"), slice("other", vec![endpoint(2, "here")])));
    assert_eq!(backends(&mut table), [1]);
}

#[test]
fn host_ports_follow_the_family_of_their_host_ip() {
    let mut table = empty_table("{}");
    let addresses = ["10.42.0.2".parse().unwrap(), "fd00::2".parse().unwrap()];
    table.set_host_ports(
        &name("pod"),
        "veth",
        &addresses,
        &[host_port(None, 80), host_port(Some("127.0.0.1"), 81)],
    );
    assert_eq!(
        Vec::from_iter(changes(&mut table).into_keys()),
        ["0.0.0.0:80/TCP", "127.0.0.1:81/TCP", "[::]:80/TCP"]
    );
    table.set_host_ports(&name("pod"), "veth", &[], &[]);
    assert_eq!(Vec::from_iter(changes(&mut table).into_values()), [None, None, None]);
}
