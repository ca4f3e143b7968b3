//! That the values pass the chart's schema is shown with Helm itself, in the end-to-end tests.

use crate::cases;
use crate::support::{Project, Tree, fixtures, read_tree, tree};

#[test]
fn settings_are_carried_over_or_listed() {
    let values = "\
kubeProxyReplacement: strict
k8sServiceHost: kubernetes.default.svc
k8sServicePort: 443
tunnel: disabled
autoDirectNodeRoutes: 'yes'
ipv4NativeRoutingCIDR: 10.43.0.0/15
MTU: ${MTU}
cni: {chainingMode: aws-cni, exclusive: false}
ipam:
  operator: {clusterPoolIPv4PodCIDRList: 10.42.0.0/16}
operator: {replicas: 1}
encryption: {enabled: true}
clustermesh: {apiserver: {tls: {key: hunter2}}}
";
    let migrated =
        Project::new(&tree(&[("values.yaml", values)])).read().unwrap().migrate("").unwrap().to_yaml();
    insta::assert_snapshot!(migrated);
}

#[test]
fn policy_encryption_and_hubble_are_carried_over() {
    let values = "\
kubeProxyReplacement: true
policyAuditMode: true
policyEnforcementMode: always
encryption: {enabled: true, type: wireguard, nodeEncryption: true}
hubble:
  enabled: true
  eventBufferCapacity: '16383'
  metrics: {enabled: ['dns:query;ignoreAAAA', http], port: 9966, serviceMonitor: {enabled: true, labels: {release: prom}}}
  relay: {enabled: true, replicas: 2}
  ui: {enabled: true}
prometheus: {enabled: true, serviceMonitor: {enabled: true, interval: 30s}}
";
    let migrated =
        Project::new(&tree(&[("values.yaml", values)])).read().unwrap().migrate("").unwrap().to_yaml();
    insta::assert_snapshot!(migrated);
}

#[test]
fn kubesprays_wireguard_is_not_taken_for_ipsec() {
    let migrate = |kind: &str| {
        let inventory = format!(
            "[kube_control_plane]\ncp\n[all:vars]\nkube_network_plugin=cilium\n\
             cilium_encryption_enabled=true\ncilium_encryption_type={kind}\n"
        );
        Project::new(&tree(&[("hosts.ini", &inventory)])).read().unwrap().migrate("").unwrap().to_yaml()
    };
    for (values, is_ipsec) in [(migrate("wireguard"), false), (migrate("ipsec"), true)] {
        assert!(values.contains("\nencryption:\n  enabled: true\n"), "{values}");
        assert_eq!(values.contains("has no IPsec"), is_ipsec, "{values}");
    }
}

#[test]
fn an_installers_own_variables_are_translated() {
    let values = Project::new(&cases::named("hetzner-pod-range-over-node-subnets").broken)
        .read()
        .unwrap()
        .migrate("")
        .unwrap()
        .to_yaml();
    assert!(
        values.contains("\nroutingMode: native\n")
            && values.contains("\nipv4NativeRoutingCIDR: 10.20.128.0/20\n"),
        "{values}"
    );
}

#[test]
fn a_static_kube_vip_becomes_a_static_pod() {
    let values = Project::new(&cases::named("kubeadm-kubevip-admin-conf").broken)
        .read()
        .unwrap()
        .migrate("")
        .unwrap()
        .to_yaml();
    assert!(values.contains("bootlace vip manifest --address 172.22.8.100 --interface bond0"), "{values}");
}

#[test]
fn the_roles_vip_and_its_pool_become_values() {
    let mut files = cases::named("ansible-rke2-vip-waits-for-cni").broken;
    let pool = "rke2_loadbalancer_ip_range: {range-global: 192.168.40.50-192.168.40.60}\n";
    files.insert("group_vars/all.yml".into(), pool.into());
    let values = Project::new(&files).read().unwrap().migrate("").unwrap().to_yaml();
    assert!(values.contains("\nvip:\n  address: 192.168.40.20\n  interface: ens19\n"), "{values}");
    assert!(values.contains("\nloadBalancer:\n  pools:\n    - 192.168.40.50-192.168.40.60\n"), "{values}");
}

#[test]
fn there_must_be_one_cluster_with_something_to_migrate() {
    let migrate = |files, name| {
        Project::new(&tree(files))
            .read()
            .unwrap()
            .migrate(name)
            .map_or_else(|error| error.to_string(), |migration| migration.to_yaml())
    };
    assert!(migrate(&[("bootlace.yaml", "routingMode: native\n")], "").contains("no other CNI"));
    let two = [("a/values.yaml", "routingMode: native\n"), ("b/values.yaml", "routingMode: tunnel\n")];
    assert!(migrate(&two, "").contains("several"));
    assert!(migrate(&two, "a/").contains("\nroutingMode: native\n"));
    assert!(migrate(&two, "c/").contains("there are a/values.yaml and b/values.yaml"));
}

/// What each README under `tests/clean` asks of the output.
const CLEAN: [(&str, &[&str]); 12] = [
    ("ansible-include-vars-holds-the-vip", &["\nvip:\n  address: 192.168.38.5\n"]),
    ("helmfile-bootstraps-the-flux-release", &["\nk8sServicePort: 7445\n"]),
    ("helmfile-shares-the-values-file", &["\nk8sServiceHost: 172.21.3.10\n"]),
    ("k3s-and-cilium-in-role-variables", &["Read from k3s", "\nk8sServicePort: 6444\n"]),
    ("kubevip-values-in-an-overlay", &["\nvip:\n  address: 192.168.37.5\n"]),
    ("kustomize-component-adds-values", &["\nsocketLB:\n  hostNamespaceOnly: true\n"]),
    ("metallb-pool-beside-cilium", &["- 192.168.41.230-192.168.41.240\n      name: lan\n"]),
    (
        "pinned-addresses-and-selectors",
        &["loses nothing", "192.168.41.203 for web", "reach: public", "edge: \"true\"", "- eth1"],
    ),
    ("pool-announced-by-bgp", &["- 172.29.0.0/24\n      announce: bgp\n", "localASN: 64601"]),
    (
        "services-of-kubevips-class",
        &["classes:\n    - kube-vip.io/kube-vip-class\n", "- 192.168.41.200-192.168.41.220"],
    ),
    ("static-vip-written-by-a-script", &["bootlace vip manifest --address 192.168.35.5 --interface eth0"]),
    ("wireguard-without-pod-ranges", &["  podCIDRs:\n    - 10.42.0.0/16\n"]),
];

pub fn clean_cases() -> impl Iterator<Item = Tree> {
    CLEAN.iter().map(|(name, _)| read_tree(&fixtures("clean").join(name)))
}

#[test]
fn working_clusters_are_one_cluster_each_without_errors_and_keep_what_they_have() {
    assert_eq!(std::fs::read_dir(fixtures("clean")).unwrap().count(), CLEAN.len() + 1);
    for ((name, expected), files) in CLEAN.into_iter().zip(clean_cases()) {
        let configuration = Project::new(&files).read().expect(name);
        let (report, values) = (configuration.check(), configuration.migrate("").expect(name).to_yaml());
        assert_eq!((report.exit_code(), report.clusters.len()), (0, 1), "{name}: {}", report.to_text(false));
        assert!(expected.iter().all(|text| values.contains(text)), "{name}: {values}");
    }
}

#[test]
fn load_balancers_and_policies_are_carried_over_or_named() {
    for scenario in crate::scenarios::read("migrate.txt") {
        let values = Project::new(&scenario.files).read().unwrap().migrate("").unwrap().to_yaml();
        assert!(!values.contains("hunter2"), "{values}");
        insta::assert_snapshot!(scenario.name.replace(' ', "-"), values);
    }
}
