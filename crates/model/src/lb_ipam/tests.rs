use serde_json::json;

use super::*;
use crate::net::{Family, Protocol};
use crate::objects::Node;
use crate::reason::Reason;

fn addresses(texts: &str) -> Vec<IpAddr> {
    texts.split_whitespace().map(|text| text.parse().unwrap()).collect()
}

#[derive(Default)]
struct Cluster {
    settings: LoadBalancer,
    namespaces: BTreeMap<Name, Labels>,
    reserved: Vec<Reserved>,
    ledger: Ledger,
    services: Vec<(Name, Applicant)>,
    events: Vec<String>,
}

impl Cluster {
    fn with_pools(texts: &str) -> Self {
        Self::with(json!({"pools": Vec::from_iter(texts.split_whitespace())}))
    }

    fn with(settings: serde_json::Value) -> Self {
        Self { settings: serde_json::from_value(settings).unwrap(), ..Self::default() }
    }

    /// An IPv4 Service, younger than all before it.
    fn add(&mut self, name: &str, requested: &str) -> &mut Applicant {
        let wish = Wish { families: vec![Family::V4], requested: addresses(requested), ..Wish::default() };
        let created = self.services.len().to_string().into();
        let service = Applicant { uid: name.into(), created, wish: Some(wish), ..Applicant::default() };
        self.services.push((Name::new("ns", name), service));
        self.get(name)
    }

    fn get(&mut self, name: &str) -> &mut Applicant {
        &mut self.services.iter_mut().find(|(known, _)| &*known.name == name).unwrap().1
    }

    fn wish(&mut self, name: &str) -> &mut Wish {
        self.get(name).wish.as_mut().unwrap()
    }

    fn plan(&self) -> Plan {
        let Self { settings, reserved, ledger, namespaces, services, .. } = self;
        plan(
            &Inputs { settings, reserved, ledger, namespaces },
            services.iter().map(|(name, service)| (name, service)),
        )
    }

    /// Applies plans until one is empty, and gives each Service's addresses and reason.
    fn settle(&mut self) -> Vec<String> {
        let is_settled = (0..5).any(|_| {
            let Plan { ledger, edits } = self.plan();
            let is_empty = edits.is_empty() && ledger == self.ledger;
            self.ledger = ledger;
            for (name, edit) in edits {
                self.events.extend(edit.warnings.into_iter().map(|warning| warning.message));
                let service = self.get(&name.name);
                service.condition = edit.condition;
                service.shown = edit.addresses.unwrap_or(service.shown.clone());
            }
            is_empty
        });
        assert!(is_settled, "the plans go round in circles");
        let outcome = |(_, service): &(Name, Applicant)| {
            format!("{:?} {}", service.shown, service.condition.as_ref().map_or("-", |known| &known.reason))
        };
        self.services.iter().map(outcome).collect()
    }
}

#[test]
fn requests_come_first_then_the_oldest_until_the_pools_run_out() {
    let mut cluster = Cluster::with_pools("10.0.0.254-10.0.1.1 10.0.0.254 192.0.2.7");
    for (name, requested) in [("d", ""), ("c", ""), ("b", ""), ("a", "10.0.0.254"), ("edge", "10.0.1.0")] {
        cluster.add(name, requested);
    }
    let given = ["[10.0.1.1] Assigned", "[192.0.2.7] Assigned", "[] PoolExhausted", "[10.0.0.254] Assigned"];
    assert_eq!(cluster.settle(), [&given[..], &["[10.0.1.0] Assigned"]].concat());
    assert_eq!(cluster.events, ["loadBalancer.pools has no free IPv4 address"]);
}

#[test]
fn deletion_and_a_change_of_type_free_the_address() {
    let mut cluster = Cluster::with_pools("10.0.0.1-10.0.0.2");
    for name in ["deleted", "changed", "c", "d"] {
        cluster.add(name, "");
    }
    cluster.settle();
    cluster.services.remove(0);
    // The API server clears the ingress.
    (cluster.get("changed").wish, cluster.get("changed").shown) = (None, Vec::new());
    assert_eq!(cluster.settle(), ["[] -", "[10.0.0.1] Assigned", "[10.0.0.2] Assigned"]);
}

#[test]
fn either_the_ledger_or_the_status_keeps_an_address_in_place() {
    let mut cluster = Cluster::with_pools("10.0.0.0/24");
    cluster.add("new", "");
    cluster.add("promised", "");
    cluster.add("shown", "").shown = addresses("10.0.0.2");
    cluster.add("copy", "").shown = addresses("10.0.0.2");
    cluster.ledger.insert([10, 0, 0, 1].into(), "promised".into());
    assert_eq!(cluster.settle(), [3, 1, 2, 4].map(|last| format!("[10.0.0.{last}] Assigned")));
    assert_eq!(cluster.events, ["10.0.0.2 was taken back, because it is held by Service ns/shown"]);
}

#[test]
fn reserved_addresses_are_skipped_refused_and_taken_back() {
    let mut cluster = Cluster::with_pools("10.0.0.0/24 fd00::/48");
    let pod_cidrs = vec!["10.0.0.0/25".parse().unwrap(), "fd00::/49".parse().unwrap()];
    let node = Node { internal_ips: addresses("10.0.0.128"), pod_cidrs, ..Node::default() };
    cluster.reserved = Reserved::by_node(&Name::new("", "n1"), &node);
    cluster.add("dual", "");
    cluster.wish("dual").families = vec![Family::V6, Family::V4];
    cluster.add("greedy", "10.0.0.128");
    assert_eq!(cluster.settle(), ["[fd00:0:0:8000::1, 10.0.0.129] Assigned", "[] AddressUnavailable"]);

    cluster.reserved.push(Reserved::vip([10, 0, 0, 129].into()));
    assert_eq!(cluster.settle()[0], "[fd00:0:0:8000::1, 10.0.0.130] Assigned");
    let expected = [
        "the requested address 10.0.0.128 is an address of node n1",
        "10.0.0.129 was taken back, because it is the API server's address",
    ];
    assert_eq!(cluster.events, expected);
}

#[test]
fn exhaustion_names_an_overlap() {
    let mut cluster = Cluster::with_pools("10.43.0.0/24");
    cluster.reserved.push(Reserved::inside("Service", "10.43.0.0/16".parse().unwrap()));
    cluster.add("a", "");
    assert_eq!(cluster.settle(), ["[] PoolExhausted"]);
    assert!(cluster.events[0].ends_with("inside the Service range 10.43.0.0/16"), "{:?}", cluster.events);
}

#[test]
fn a_bad_request_costs_nothing_and_a_good_one_frees_the_old_address_afterwards() {
    let mut cluster = Cluster::with_pools("10.0.0.1-10.0.0.3");
    cluster.add("a", "");
    cluster.add("b", "");
    cluster.settle();
    for (requested, reason) in [
        ("10.0.0.2", Reason::AddressUnavailable),
        ("10.9.9.9", Reason::AddressUnavailable),
        ("fd00::1", Reason::BadRequest),
    ] {
        cluster.wish("a").requested = addresses(requested);
        assert_eq!(cluster.settle()[0], format!("[10.0.0.1] {reason}"), "{requested}");
    }
    cluster.wish("a").requested = addresses("10.0.0.3");
    cluster.add("c", "");
    assert_eq!(cluster.plan().edits[&Name::new("ns", "c")].addresses, None, "a still shows 10.0.0.1");
    assert_eq!(cluster.settle(), [3, 2, 1].map(|last| format!("[10.0.0.{last}] Assigned")));
}

#[test]
fn a_family_without_a_pool_is_a_fault_only_if_it_is_needed() {
    let mut cluster = Cluster::with_pools("10.0.0.0/24");
    for (name, families) in
        [("prefers", &Family::BOTH[..]), ("requires", &Family::BOTH), ("six", &[Family::V6])]
    {
        cluster.add(name, "");
        cluster.wish(name).families = families.into();
    }
    cluster.wish("requires").needs_every_family = true;
    assert_eq!(cluster.settle(), ["[10.0.0.1] Assigned", "[10.0.0.2] PoolExhausted", "[] PoolExhausted"]);
}

#[test]
fn what_others_gave_out_is_neither_touched_nor_given_again() {
    let mut cluster = Cluster::with_pools("10.0.0.0/24");
    let other_class = cluster.add("class", "");
    (other_class.wish, other_class.shown) = (None, addresses("10.0.0.1"));
    other_class.other_addresses = addresses("10.0.0.2");
    cluster.add("cloud", "").shown = addresses("198.51.100.1");
    cluster.add("ours", "");
    assert_eq!(cluster.settle(), ["[10.0.0.1] -", "[198.51.100.1] ServedElsewhere", "[10.0.0.3] Assigned"]);
    cluster.get("class").other_addresses = addresses("10.0.0.3");
    assert_eq!(cluster.settle()[2], "[10.0.0.3] AddressConflict");
}

#[test]
fn an_address_whose_pool_is_gone_is_replaced_even_after_an_interrupted_round() {
    let mut cluster = Cluster::with_pools("10.0.0.1");
    cluster.add("a", "");
    cluster.settle();
    cluster.settings = Cluster::with_pools("10.0.1.1").settings;
    cluster.ledger = cluster.plan().ledger;
    assert_eq!(cluster.settle(), ["[10.0.1.1] Assigned"]);
    assert_eq!(cluster.ledger.len(), 1);
}

#[test]
fn selectors_and_requests_choose_among_pools_and_a_failed_request_gets_nothing() {
    let mut cluster = Cluster::with(json!({"classes": ["kube-vip.io/kube-vip-class"], "pools": [
        "10.0.0.0/24",
        {"name": "dmz", "addresses": "10.1.0.1", "autoAssign": false},
        {"name": "blue", "addresses": ["10.2.0.0/24"], "serviceSelector": {"colour": "blue"}},
        {"name": "team", "addresses": ["10.3.0.0/24"], "namespaceSelector": {"matchLabels": {"team": "a"}}},
    ]}));
    for (name, pool) in [("dmz", "dmz"), ("late", "dmz"), ("typo", "dnz"), ("red", "blue")] {
        cluster.add(name, "");
        cluster.wish(name).pool = Some(pool.into());
    }
    cluster.add("blue", "");
    cluster.wish("blue").labels = Labels::from_iter([("colour", "blue")]);
    for (name, class) in [("listed", "kube-vip.io/kube-vip-class"), ("other", "example.com/other")] {
        cluster.add(name, "");
        cluster.wish(name).class = Some(class.into());
    }
    cluster.add("intruder", "10.3.0.9");
    let unavailable = "[] AddressUnavailable";
    let expected = [
        "[10.1.0.1] Assigned",
        "[] PoolExhausted",
        unavailable,
        unavailable,
        "[10.2.0.1] Assigned",
        "[10.0.0.1] Assigned",
        "[] -",
        unavailable,
    ];
    assert_eq!(cluster.settle(), expected);

    cluster.namespaces.insert(Name::new("", "ns"), Labels::from_iter([("team", "a")]));
    cluster.wish("blue").pool = Some("default".into());
    let outcome = cluster.settle();
    assert_eq!(
        [&outcome[4], &outcome[5], &outcome[7]],
        ["[10.0.0.2] Assigned", "[10.0.0.1] Assigned", "[10.3.0.9] Assigned"]
    );
}

#[test]
fn services_with_one_key_share_an_address_while_their_ports_differ() {
    let mut cluster = Cluster::with_pools("10.0.0.0/24");
    let (tcp, udp) = ((53, Protocol::Tcp), (53, Protocol::Udp));
    for (name, key, port, requested) in [
        ("udp", "dns", udp, ""),
        ("tcp", "dns", tcp, "10.0.0.53"),
        ("clash", "dns", tcp, "10.0.0.53"),
        ("other", "web", (80, Protocol::Tcp), "10.0.0.53"),
    ] {
        cluster.add(name, requested);
        cluster.wish(name).sharing = Some(Sharing { key: key.into(), namespaces: Vec::new() });
        cluster.wish(name).ports = vec![port];
    }
    let (shared, refused) = ("[10.0.0.53] Assigned", "[] AddressUnavailable");
    assert_eq!(cluster.settle(), [shared, shared, refused, refused]);
    assert!(
        cluster.events[0].ends_with("held by Service ns/tcp, which has port 53/TCP too"),
        "{:?}",
        cluster.events
    );

    // As after a move from another controller.
    cluster.ledger.clear();
    assert_eq!(cluster.settle(), [shared, shared, refused, refused]);
    cluster.services.remove(1);
    assert_eq!(cluster.settle(), [shared, shared, refused]);
    cluster.services[1].0.namespace = "elsewhere".into();
    assert_eq!(cluster.settle(), [shared, refused, refused]);
}

#[test]
fn a_service_may_request_several_addresses_of_a_family() {
    let mut cluster = Cluster::with_pools("10.0.0.0/24");
    cluster.add("a", "10.0.0.7 10.0.0.8");
    assert_eq!(cluster.settle(), ["[10.0.0.7, 10.0.0.8] Assigned"]);
    cluster.wish("a").requested = addresses("10.0.0.8");
    assert_eq!(cluster.settle(), ["[10.0.0.8] Assigned"]);
}
