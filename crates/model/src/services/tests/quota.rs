//! How the maps' capacity is divided.

use std::net::Ipv4Addr;

use super::*;

const SMALL_MAPS: &str = r#"{"bpf": {"frontends": 64, "backends": 256, "sourceRanges": 32}}"#;

#[derive(Clone)]
struct App(Name, Service, EndpointSlice);

fn addresses(first: Ipv4Addr, count: u32) -> impl Iterator<Item = IpAddr> {
    (0..count).map(move |number| Ipv4Addr::from_bits(first.to_bits() + number).into())
}

/// A LoadBalancer with source ranges and affinity, so that it needs entries in every map.
fn app(namespace: &str, number: u8, backends: u32, balancers: u32, ranges: u32) -> App {
    let name = Name::new(namespace, &if number == 1 { "kubernetes".into() } else { number.to_string() });
    let service = Service {
        affinity_seconds: Some(60),
        load_balancer_ips: addresses([100, number, 0, 1].into(), balancers).collect(),
        source_ranges: Some(addresses([192, 0, 0, 1].into(), ranges).map(Into::into).collect()),
        ..service(&format!("10.43.0.{number}"))
    };
    let endpoints =
        addresses([10, 42, 0, 1].into(), backends).map(|address| Endpoint { address, ..endpoint(0, "") });
    App(name.clone(), service, EndpointSlice { service: name, ..slice("", endpoints.collect()) })
}

/// What the maps hold after each app was applied in turn.
fn after<'a>(apps: impl Iterator<Item = &'a App>) -> (ServiceTable, BTreeMap<String, Frontend>) {
    let (mut table, mut held) = (empty_table(SMALL_MAPS), BTreeMap::new());
    for App(name, service, slice) in apps.cloned() {
        table.apply_service(Change::Applied(name.clone(), service));
        table.apply_slice(Change::Applied(name, slice));
        held.extend(changes(&mut table));
        let sum = |count: fn(&Frontend) -> usize| held.values().flatten().map(count).sum::<usize>();
        assert!(sum(|_| 1) <= 64 && sum(|it| it.backends.len()) <= 256 / 4);
        assert!(sum(|it| it.source_ranges.iter().flatten().count()) <= 32);
    }
    (table, held.into_iter().filter_map(|(key, frontend)| Some((key, frontend?))).collect())
}

#[test]
fn small_services_are_served_in_full_beside_huge_ones_in_any_order() {
    let small = [app("default", 1, 3, 0, 1), app("shop", 2, 4, 1, 3)];
    let (_, alone) = after(small.iter());
    for hogs in [
        vec![app("shop", 3, 1000, 1, 1)],
        vec![app("default", 3, 1, 1000, 1)],
        vec![app("aaa", 3, 1, 1, 1000)],
        vec![app("aaa", 3, 1000, 1000, 1000), app("zzz", 4, 500, 500, 500)],
        (3..200).map(|number| app("aaa", number, 1, 1, 1)).collect(),
        (3..200).map(|number| app("default", number, 1, 0, 1)).collect(),
    ] {
        let (table, held) = after(small.iter().chain(&hogs));
        assert!(alone.iter().all(|(key, frontend)| held.get(key) == Some(frontend)), "{held:?}");
        assert_eq!(after(hogs.iter().rev().chain(&small)).1, held);
        let is_hog = |cut: Cut| hogs.iter().any(|App(name, ..)| *name == cut.owner.name);
        assert!(table.cuts().next().is_some() && table.cuts().all(is_hog));
    }
}

#[test]
fn the_kubernetes_service_is_served_even_if_not_all_namespaces_fit() {
    let others = (2..200).map(|number| app(&format!("a{number}"), number, 1, 0, 1));
    let (_, held) = after(Vec::from_iter(others.chain([app("default", 1, 1, 0, 1)])).iter());
    assert_eq!(held["10.43.0.1:80/TCP"].backends.len(), 1);
}

#[test]
fn a_cut_service_is_not_rewritten_for_small_changes_and_regains_freed_quota() {
    let (mut table, _) = after([app("aaa", 3, 60, 0, 1), app("shop", 2, 5, 0, 1)].iter());
    let App(name, _, grown) = app("shop", 2, 6, 0, 1);
    table.apply_slice(Change::Applied(name.clone(), grown));
    assert_eq!(Vec::from_iter(changes(&mut table).into_keys()), ["10.43.0.2", "10.43.0.2:80/TCP"]);
    table.apply_service(Change::Deleted(name));
    assert_eq!(changes(&mut table)["10.43.0.3:80/TCP"].as_ref().unwrap().backends.len(), 60);
    assert_eq!(table.cuts().count(), 0);
}

#[test]
fn a_billion_frontends_are_never_made() {
    let App(name, mut service, slice) = app("aaa", 3, 1, 50_000, 1);
    service.ports = (1..=20_000).map(|port| ServicePort { port, ..service.ports[0].clone() }).collect();
    assert_eq!(after([App(name, service, slice)].iter()).1.len(), 64);
}
