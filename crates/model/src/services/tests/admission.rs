//! What a Service or a pod may claim.

use super::*;
use crate::net::Protocol::{Tcp, Udp};

const HERE: &str = "172.30.0.1";
const THERE: &str = "172.30.0.2";
const VIP: &str = "172.30.0.100";

fn node(name: &str, address: &str, pod_cidr: &str, kubelet_port: u16) -> Change<Node> {
    let node = Node {
        internal_ips: vec![ip(address)],
        pod_cidrs: vec![pod_cidr.parse().unwrap()],
        kubelet_port: Some(kubelet_port),
        ..Node::default()
    };
    Change::Applied(Name::new("", name), node)
}

/// The API server is on the other node, at port 443. `web` has two ports on every node.
fn cluster(allowed: &[&str]) -> ServiceTable {
    let settings = serde_json::json!({
        "externalIPs": {"allowedCIDRs": allowed},
        "loadBalancer": {"pools": ["192.0.2.0/28"]},
        "vip": {"address": VIP},
    });
    let mut table = empty_table(&settings.to_string());
    table.apply_node(node("here", HERE, "10.42.0.0/24", 11001));
    table.apply_node(node("there", THERE, "10.42.1.0/24", 11002));
    table.set_local_addresses([ip(HERE), ip("172.31.0.1")]);
    table.reserve_api_servers(["127.0.0.1:7443", "198.51.100.1:8443"].map(|it| it.parse().unwrap()));
    let mut api = slice("", vec![Endpoint { address: ip(THERE), ..endpoint(0, "there") }]);
    (api.service, api.ports[0].port) = (Name::new("default", "kubernetes"), 443);
    table.apply_slice(Change::Applied(api.service.clone(), api));
    let mut web = Service { health_check_port: Some(31000), ..service("10.43.0.5") };
    web.ports[0].node_port = Some(30080);
    table.apply_service(Change::Applied(name("web"), web));
    changes(&mut table);
    table
}

fn on_port(port: u16, protocol: Protocol) -> Service {
    let ports = vec![ServicePort { name: "http".into(), protocol, port, node_port: None }];
    Service { ports, ..service("10.43.0.66") }
}

fn external(address: &str, port: u16) -> Service {
    Service { external_ips: vec![ip(address)], ..on_port(port, Tcp) }
}

fn refusals(table: &ServiceTable) -> Vec<String> {
    table.refusals(10).map(|(_, problem)| problem.message).collect()
}

/// Which clients are served at `key` after the pending changes.
fn served(table: &mut ServiceTable, key: &str) -> Option<Clients> {
    changes(table).remove(key).flatten().map(|frontend| frontend.clients)
}

#[track_caller]
fn assert_refused(mut table: ServiceTable, key: &str, cause: &str) {
    assert_eq!(served(&mut table, key), None, "{key}");
    let told = refusals(&table);
    assert!(told.len() == 1 && told[0].starts_with(key) && told[0].contains(cause), "{key}: {told:?}");
}

#[test]
fn reserved_addresses_and_ports_are_refused_even_if_every_cidr_is_allowed() {
    for (address, port, protocol, cause) in [
        (THERE, 443, Tcp, "API server"),
        (VIP, 443, Tcp, "API server"),
        (VIP, 6443, Tcp, "API server"),
        (HERE, 9345, Tcp, "API server"),
        ("198.51.100.1", 8443, Tcp, "API server"),
        (THERE, 11002, Tcp, "kubelet"),
        ("172.31.0.1", 11001, Tcp, "kubelet"),
        (THERE, 2380, Tcp, "etcd"),
        (THERE, 8472, Udp, "Bootlace"),
        (HERE, 51871, Udp, "Bootlace"),
        (THERE, 9745, Tcp, "Bootlace"),
        (THERE, 30080, Tcp, "nodePort"),
        (HERE, 31000, Tcp, "healthCheckNodePort"),
        ("10.42.1.7", 80, Tcp, "pod CIDR"),
        ("10.43.0.5", 80, Tcp, "ClusterIP"),
        ("10.43.0.5", 81, Udp, "ClusterIP"),
        ("169.254.169.254", 80, Tcp, "metadata"),
        ("168.63.129.16", 80, Tcp, "metadata"),
        ("127.0.0.53", 53, Udp, "loopback"),
        ("0.0.0.0", 80, Tcp, "unspecified"),
    ] {
        let (plain, addresses) = (on_port(port, protocol), vec![ip(address)]);
        for thief in [
            Service { external_ips: addresses.clone(), ..plain.clone() },
            Service { load_balancer_ips: addresses, ..plain },
        ] {
            let mut table = cluster(&["0.0.0.0/0"]);
            table.apply_service(Change::Applied(name("thief"), thief));
            assert_refused(table, &format!("{address}:{port}/{protocol}"), cause);
        }
    }
}

#[test]
fn no_node_port_or_host_port_takes_a_reserved_port() {
    for port in [6443, 6444, 7443, 7445, 9345, 10250, 11001, 2379, 9745, 9746, 9965] {
        let (mut table, mut thief) = (cluster(&[]), on_port(80, Tcp));
        thief.ports[0].node_port = Some(port);
        table.apply_service(Change::Applied(name("thief"), thief));
        assert_refused(table, &format!("0.0.0.0:{port}/TCP"), "reserved");

        let (mut table, thief) =
            (cluster(&[]), Service { health_check_port: Some(port), ..on_port(80, Tcp) });
        table.apply_service(Change::Applied(name("thief"), thief));
        changes(&mut table);
        assert_eq!(Vec::from_iter(table.health_checks().into_keys()), [31000]);
        assert_refused(table, &format!("0.0.0.0:{port}/TCP"), "reserved");

        for host_ip in [None, Some("0.0.0.0"), Some("127.0.0.1"), Some(HERE)] {
            let mut table = cluster(&[]);
            table.set_host_ports(&name("thief"), "veth", &[ip("10.42.0.2")], &[host_port(host_ip, port)]);
            assert_refused(table, &format!("{}:{port}/TCP", host_ip.unwrap_or("0.0.0.0")), "reserved");
        }
    }
}

#[test]
fn a_port_is_reserved_only_where_it_is_used() {
    let mut own_node_port = external(THERE, 30081);
    own_node_port.ports[0].node_port = Some(30081);
    for service in
        [external(HERE, 443), external("192.0.2.1", 6443), external("192.0.2.1", 30080), own_node_port]
    {
        let (mut table, key) =
            (cluster(&[]), format!("{}:{}/TCP", service.external_ips[0], service.ports[0].port));
        table.apply_service(Change::Applied(name("honest"), service));
        assert_eq!(served(&mut table, &key), Some(Clients::All), "{key}");
    }

    let mut table = cluster(&[]);
    table.set_host_ports(&name("ingress"), "veth", &[ip("10.42.0.2")], &[host_port(None, 443)]);
    assert_eq!(served(&mut table, "0.0.0.0:443/TCP"), Some(Clients::All));
    table.reserve_api_servers([(ip(HERE), 443).into()]);
    assert_eq!(changes(&mut table)["0.0.0.0:443/TCP"], None);
}

#[test]
fn allowed_cidrs_admit_more_addresses_for_pods_and_fewer_for_outside_clients() {
    let listed: &[&str] = &["203.0.113.0/24"];
    for (allowed, address, clients) in [
        (&[][..], THERE, Some(Clients::All)),
        (&[], "172.31.0.1", Some(Clients::All)),
        (&[], "192.0.2.1", Some(Clients::All)),
        (&[], "203.0.113.1", Some(Clients::Outside)),
        (listed, "203.0.113.1", Some(Clients::All)),
        (listed, THERE, Some(Clients::Inside)),
        (listed, "192.0.2.1", Some(Clients::Inside)),
        (listed, "198.51.100.10", None),
    ] {
        let mut table = cluster(allowed);
        table.apply_service(Change::Applied(name("shop"), external(address, 80)));
        assert_eq!(served(&mut table, &format!("{address}:80/TCP")), clients, "{address} with {allowed:?}");
        assert_eq!(refusals(&table).is_empty(), clients == Some(Clients::All));
    }
}

#[test]
fn a_host_ip_is_served_while_the_node_has_it() {
    let (mut table, key) = (cluster(&["0.0.0.0/0"]), "198.51.100.10:80/TCP");
    table.set_host_ports(&name("pod"), "veth", &[ip("10.42.0.2")], &[host_port(Some("198.51.100.10"), 80)]);
    assert_eq!(served(&mut table, key), None);
    table.set_local_addresses([ip(HERE), ip("198.51.100.10")]);
    assert_eq!((served(&mut table, key), refusals(&table)), (Some(Clients::All), vec![]));
    table.set_local_addresses([ip(HERE)]);
    assert_eq!(changes(&mut table)[key], None);
    assert_refused(table, key, "does not have that address");
}

#[test]
fn a_claim_is_evaluated_again_only_when_its_address_or_port_changes_owner() {
    let mut table = cluster(&[]);
    let (address, key) = ("198.51.100.10", "198.51.100.10:30090/TCP");
    table.apply_service(Change::Applied(name("shop"), external(address, 30090)));
    assert_eq!(served(&mut table, key), Some(Clients::Outside));

    table.apply_node(node("unrelated", "172.30.0.3", "10.42.3.0/24", 10250));
    table.apply_node(node("here", HERE, "10.42.0.0/24", 11003));
    assert_eq!(table.take_changes(), None);
    table.apply_node(node("new", "172.30.0.4", "198.51.100.0/24", 10250));
    assert_eq!(changes(&mut table)[key], None);
    table.apply_node(node("new", address, "10.42.4.0/24", 10250));
    assert_eq!(served(&mut table, key), Some(Clients::All));

    let mut with_node_port = service("10.43.0.7");
    with_node_port.ports[0].node_port = Some(30090);
    for owner in [with_node_port, service(address)] {
        table.apply_service(Change::Applied(name("owner"), owner));
        assert_eq!(changes(&mut table)[key], None);
        table.apply_service(Change::Deleted(name("owner")));
        assert_eq!(served(&mut table, key), Some(Clients::All));
    }
    table.apply_node(Change::Deleted(Name::new("", "new")));
    assert_eq!(served(&mut table, key), Some(Clients::Outside));
}

#[test]
fn the_older_service_keeps_a_contested_address_and_the_other_is_told() {
    let (mut table, key) = (cluster(&[]), FrontendKey { address: ip(THERE), port: Some((80, Tcp)) });
    for (who, created, cluster_ip) in [("a-newer", "2026", "10.43.0.8"), ("older", "2025", "10.43.0.9")] {
        let service =
            Service { created: created.into(), cluster_ips: vec![ip(cluster_ip)], ..external(THERE, 80) };
        table.apply_service(Change::Applied(name(who), service));
        changes(&mut table);
    }
    assert_eq!(table.owner_of(&key).unwrap().name, name("older"));
    assert!(matches!(&refusals(&table)[..], [told] if told.contains("shop/a-newer")));

    table.apply_service(Change::Deleted(name("older")));
    assert_eq!(served(&mut table, &key.to_string()), Some(Clients::All));
    assert_eq!((&table.owner_of(&key).unwrap().name, refusals(&table)), (&name("a-newer"), vec![]));
}

#[test]
fn many_refusals_in_one_namespace_hide_none_in_another() {
    let mut table = cluster(&[]);
    for thief in (0..20).map(|number| Name::new("a", &number.to_string())).chain([name("mistake")]) {
        table.apply_service(Change::Applied(thief, external(THERE, 6443)));
    }
    changes(&mut table);
    assert!(refusals(&table)[1].contains("shop/mistake"));
}

#[test]
fn new_settings_give_what_a_restart_with_them_would() {
    let table_under = |settings| {
        let mut table = empty_table(settings);
        table.apply_service(Change::Applied(name("edge"), external("203.0.113.7", 6443)));
        table
    };
    let mut table = table_under("{}");
    let mut before = changes(&mut table).remove("203.0.113.7:6443/TCP").flatten();
    for settings in [
        r#"{"externalIPs": {"allowedCIDRs": ["198.51.100.0/24"]}}"#,
        r#"{"loadBalancer": {"pools": ["203.0.113.0/28"]}}"#,
        r#"{"ipam": {"pool": ["203.0.0.0/16"]}}"#,
        "{}",
        r#"{"vip": {"address": "203.0.113.7"}}"#,
    ] {
        let mut restarted = table_under(settings);
        let expected = changes(&mut restarted).remove("203.0.113.7:6443/TCP").flatten();
        assert_ne!(expected, before, "{settings}");
        let settings = Settings::from_json(settings).unwrap();
        table.set_settings(&settings);
        assert_eq!(changes(&mut table)["203.0.113.7:6443/TCP"], expected);
        assert_eq!(refusals(&table), refusals(&restarted));
        table.set_settings(&settings);
        assert_eq!(table.take_changes(), None);
        before = expected;
    }
}
