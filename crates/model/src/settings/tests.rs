use serde_json::json;

use super::*;
use crate::reason::Reason;

const CHART: &str = r#"{"settingsConfigMap": "bootlace-settings", "encryption": {"enabled": true}}"#;
const POOL: (&str, &str) = ("loadBalancer", r#"{"pools": ["192.0.2.10-192.0.2.19"]}"#);

/// An agent's disk, through restarts and edits.
#[derive(Default)]
struct Node(Option<LastGood>);

impl Node {
    fn resolve(&mut self, json: &str, live: Live) -> Current {
        let (current, last_good) = resolve(json, live, self.0.as_ref());
        self.0 = Some(last_good);
        current
    }

    fn edit(&mut self, data: &[(&str, &str)]) -> Current {
        let data = data.iter().map(|(key, text)| ((*key).into(), (*text).into())).collect();
        self.resolve(CHART, Live::Listed(&data))
    }
}

#[track_caller]
fn assert_reports(current: &Current, words: &str) {
    let [problem] = &current.problems[..] else { panic!("{:?}", current.problems) };
    assert!(problem.to_string().contains(words) && !problem.is_warning(), "{problem}");
}

#[test]
fn empty_strings_and_null_are_unset_and_ports_may_be_quoted() {
    let json = r#"{"k8sServicePort": "6443", "ipv4NativeRoutingCIDR": "", "ipam": null, "cni": {}}"#;
    assert_eq!(
        Settings::from_json(json),
        Ok(Settings { k8s_service_port: Some(6443), ..Settings::default() })
    );
}

#[test]
fn a_mistake_is_named_and_gets_the_default() {
    for (json, named) in [
        (r#"{"routingmode": "native"}"#, "unknown key routingmode"),
        (r#"{"egress": {"a": 1, "b": 2}}"#, "unknown key egress"),
        (r#"{"hubble": {"metrics": {"prot": 1}}}"#, "unknown key hubble.metrics.prot"),
        (r#"{"k8sServicePort": "https"}"#, "\"https\""),
        (r#"{"MTU": {"a": 1}}"#, "MTU in BOOTLACE_SETTINGS is invalid"),
        (r#"{"logLevel": "loud"}"#, "`debug`"),
        (r#"{"policyAuditMode": "yes"}"#, "policyAuditMode"),
        (r#"{"autoDirectNodeRoutes": true}"#, "routingMode: native"),
        (r#"{"ipv4NativeRoutingCIDR": "fd00::/8"}"#, "give an IPv4 range"),
        (r#"{"ipam": {"pool": ["10.0.0.0/25"]}}"#, "from 25 to 30"),
        (r#"{"ipam": {"pool": ["10.0.0.0/16", "10.1.0.0/16"]}}"#, "two IPv4 ranges"),
        (r#"{"loadBalancer": {"pools": ["0.0.0.0/0"]}}"#, "includes 0.0.0.0"),
        (r#"{"encryption": {"podCIDRs": ["0.0.0.0/0"]}}"#, "would cut the nodes off"),
        (r#"{"MTU": 100}"#, "576 to 65535"),
        (r#"{"bpf": {"pods": 0}}"#, "bpf.pods is 0"),
        (r#"{"healthPort": 0}"#, "healthPort is 0"),
        (r#"{"cni": {"binPath": "bin"}}"#, "absolute path"),
    ] {
        let current = Node::default().resolve(json, Live::Unlisted);
        assert_reports(&current, named);
        assert_eq!((current.settings, current.is_listed), (Settings::default(), true), "{json}");
    }
}

#[test]
fn the_config_map_is_laid_over_the_variable() {
    let json = r#"{"settingsConfigMap": "s", "MTU": 1400, "ipam": {"ipv4MaskSize": 26}, "logLevel": "warn"}"#;
    let data =
        [("ipam", r#"{"pool": ["10.0.0.0/16"]}"#), ("logLevel", "debug\n"), ("ipv6NativeRoutingCIDR", "")];
    let data = data.map(|(key, text)| (key.into(), text.into())).into();
    let Current { settings, problems, is_listed } = Node::default().resolve(json, Live::Listed(&data));
    assert_eq!((problems, is_listed), (vec![], true));
    assert_eq!((settings.mtu, settings.log_level), (1400, LogLevel::Debug));
    assert_eq!((settings.ipam.pool.len(), settings.ipam.ipv4_mask_size), (1, 26));
}

#[test]
fn a_bad_live_value_keeps_its_last_good_state_while_the_others_apply() {
    for (bad, named) in [
        (("loadBalancer", r#"{"pools": ["192.0.2.39-192.0.2.30"]}"#), "192.0.2.39-192.0.2.30"),
        (("loadBalancer", r#"{"pools": ["127.0.0.1"]}"#), "includes 127.0.0.1"),
        (("loadBalancer", r#"{"pools": ["#), "loadBalancer in ConfigMap bootlace-settings is invalid: EOF"),
        (("loadBalancer", r#"{"pool": []}"#), "unknown key loadBalancer.pool"),
        (("loadBalancer", "7"), "invalid type"),
        (("loadbalancer", "{}"), "unknown key loadbalancer"),
    ] {
        let mut node = Node::default();
        let good = node.edit(&[POOL]).settings;
        // Twice, since a fallback must itself be remembered.
        for mtu in [1400, 1300] {
            let current = node.edit(&[bad, ("MTU", &mtu.to_string())]);
            assert_reports(&current, named);
            assert_eq!(current.settings, Settings { mtu, ..good.clone() });
        }
        let mended = node.edit(&[]);
        assert_eq!((mended.problems, mended.settings.load_balancer.pools.len()), (vec![], 0));
    }
}

#[test]
fn an_inconsistent_pair_is_taken_back_together() {
    let mut node = Node::default();
    let good = node.edit(&[("ipam", r#"{"pool": ["10.0.0.0/16"]}"#)]).settings;
    let current = node.edit(&[("ipam", r#"{"pool": ["10.1.0.0/24"], "ipv4MaskSize": 20}"#)]);
    assert_reports(&current, "10.1.0.0/24 cannot be cut into /20");
    assert_eq!(current.settings, good);
}

#[test]
fn a_last_good_value_that_no_longer_fits_gives_way_to_the_default() {
    let mut node = Node::default();
    node.resolve(r#"{"routingMode": "native", "autoDirectNodeRoutes": true}"#, Live::Unlisted);
    let current = node.resolve(r#"{"routingMode": "tunnel", "autoDirectNodeRoutes": true}"#, Live::Unlisted);
    assert_reports(&current, "needs routingMode: native");
    assert_eq!(current.settings, Settings { routing_mode: RoutingMode::Tunnel, ..Settings::default() });
}

#[test]
fn the_config_map_cannot_change_what_needs_a_restart() {
    let current = Node::default().edit(&[("encryption", r#"{"enabled": false}"#)]);
    assert_reports(&current, "has encryption, which a running agent cannot change");
    assert!(current.settings.encryption.enabled);
}

#[test]
fn the_last_good_settings_outlast_the_api_the_config_map_and_the_variable() {
    let mut node = Node::default();
    assert!(!node.resolve(CHART, Live::Unlisted).is_listed);
    let good = node.edit(&[POOL, ("policyAuditMode", "true")]);
    assert_eq!(node.resolve(CHART, Live::Unlisted), Current { is_listed: false, ..good.clone() });

    let deleted = node.resolve(CHART, Live::Missing);
    assert_eq!(deleted.problems[0].reason, Reason::SettingsMissing);
    assert_eq!(Current { problems: vec![], ..deleted }, good);

    let garbled = node.resolve("{", Live::Unlisted);
    assert_reports(&garbled, "BOOTLACE_SETTINGS is no JSON object");
    assert_eq!(garbled.settings, good.settings);
}

#[test]
fn with_nothing_stored_encryption_fails_closed() {
    for (json, encrypts) in [
        ("[]", true),
        (r#"{"encryption": {"enabled": "true"}}"#, true),
        (r#"{"encryption": {"enable": true}}"#, true),
        (r#"{"encryption": true}"#, true),
        (r#"{"Encryption": {"enabled": true}}"#, true),
        (r#"{"encryption": {"enabled": true, "port": -1}}"#, true),
        (r#"{"encryption": {"enabled": false, "prot": 1}}"#, false),
        (r#"{"encryption": {"port": -1}}"#, false),
    ] {
        let current = Node::default().resolve(json, Live::Unlisted);
        assert_eq!((current.settings.encryption.enabled, current.problems.len()), (encrypts, 1), "{json}");
    }
}

#[test]
fn what_another_release_stored_is_used_as_far_as_it_is_understood() {
    let stored = serde_json::from_value(json!({"MTU": 1400, "novel": 1, "logLevel": "novel"})).unwrap();
    let current = Node(Some(stored)).resolve(CHART, Live::Unlisted);
    assert_eq!((current.settings.mtu, current.problems), (1400, vec![]));
}
