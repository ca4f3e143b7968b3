//! Files as people save them, and files that must be refused.

use bootlace_check::{Configuration, Error};

use crate::cases;
use crate::support::{Project, Tree, read_tree, tree};

type Encode = fn(&str) -> Vec<u8>;

const ENCODINGS: [Encode; 4] = [
    |text| text.replace('\n', "\r\n").into_bytes(),
    |text| format!("\u{feff}{text}").into_bytes(),
    |text| {
        format!("\u{feff}{}", text.replace('\n', "\r\n")).encode_utf16().flat_map(u16::to_le_bytes).collect()
    },
    |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_be_bytes).collect(),
];

fn encoded(tree: &Tree, encode: Encode) -> Tree {
    tree.iter().map(|(path, bytes)| (path.clone(), encode(str::from_utf8(bytes).unwrap()))).collect()
}

#[test]
fn encodings_change_no_finding_and_survive_a_fix() {
    for case in cases::all() {
        let plain = Project::new(&case.broken);
        let expected = plain.check().to_text(false);
        plain.fix();
        for encode in ENCODINGS {
            let project = Project::new(&encoded(&case.broken, encode));
            assert_eq!(project.check().to_text(false), expected);
            project.fix();
            assert!(
                read_tree(project.dir.path()) == encoded(&read_tree(plain.dir.path()), encode),
                "{}",
                case.name
            );
        }
    }
}

#[test]
fn a_file_that_is_not_unicode_is_judged_and_never_rewritten() {
    let files =
        [("config.yaml".to_owned(), b"# caf\xe9\ncluster-init: true\nflannel-backend: wireguard\n".to_vec())];
    let mut project = Project::new(&files.into());
    project.assumptions.push("k3s-version=1.30.0".parse().unwrap());
    assert_eq!((project.check().exit_code(), project.fix()), (1, String::new()));
}

#[test]
fn names_are_recognised_in_any_letter_case() {
    let inventory = "[kube_control_plane]\ncp\n[all:vars]\nkube_network_plugin=none\nkube_service_addresses=10.233.64.0/18\n";
    for files in [
        &[("inventory.INI", inventory)][..],
        &[("INSTALL.SH", "k3s server --flannel-backend=nope\n")],
        &[("K3S/Config.YAML", "flannel-backend: nope\n")],
    ] {
        assert_eq!(Project::new(&tree(files)).check().exit_code(), 1, "{files:?}");
    }
}

#[test]
fn a_fix_keeps_comments_quotes_and_a_missing_last_line_end() {
    let values = "# ours\nkubeProxyReplacement:   'strict'  # why\nipam: {mode: kubernetes}\nk8sServiceHost: localhost";
    let mut project =
        Project::new(&tree(&[("config.yaml", "flannel-backend: none\n"), ("values.yaml", values)]));
    project.assumptions.push("cilium-version=1.16.0".parse().unwrap());
    project.fix();
    let fixed = format!("{}\nk8sServicePort: 6444", values.replace("strict", "true"));
    assert_eq!(str::from_utf8(&read_tree(project.dir.path())["values.yaml"]).unwrap(), fixed);
}

#[test]
fn a_broken_file_that_matters_gets_its_line_and_cause() {
    let bomb: String = (1..30).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1)).collect();
    let deep =
        format!("module \"k\" {{\n control_plane_nodepools = {}{}\n}}\n", "[".repeat(5000), "]".repeat(5000));
    for (path, text, line, cause) in [
        ("etc/rancher/k3s/config.yaml", "cluster-init: true\n  token: hunter2\n", 2, "mapping values"),
        ("values.yaml", "routingMode:\u{a0}native\nMTU: 1\n", 2, "no-break space"),
        ("values.yaml", &format!("kubeProxyReplacement: true\na0: &a0 x\n{bomb}"), 12, "aliases expand"),
        (
            "kube.tf",
            "module \"k\" {\n source = \"kube-hetzner/x\"\n token = = \"hunter2\"\n}\n",
            3,
            "expected",
        ),
        ("kube.tf", &deep, 2, "nest"),
        ("hosts.ini", "[kube_control_plane]\ncp1 hunter2\n", 2, "key=value"),
        ("hosts.ini", "[kube_control_plane]\ncp[1:99999999]\n", 2, "limit of 10000 hosts"),
    ] {
        let report = Project::new(&tree(&[(path, text)])).check();
        let shown = report.to_text(false);
        assert_eq!((report.exit_code(), report.findings[0].location()), (2, Some((path, line))), "{shown}");
        assert!(shown.contains(cause) && !shown.contains("hunter2"), "{shown}");
    }
}

#[test]
fn only_a_large_file_that_matters_is_refused() {
    let padding = "# padding\n".repeat(500_000);
    let unrelated = Project::new(&tree(&[("config.yaml", "cni: canal\n"), ("crds.yaml", &padding)]));
    assert_eq!(unrelated.check().exit_code(), 0);
    let large = Project::new(&tree(&[("values.yaml", &format!("kubeProxyReplacement: true\n{padding}"))]));
    assert_eq!(large.read().err().unwrap().to_string(), "values.yaml is larger than the limit of 4 MiB");
}

#[test]
fn evaluation_past_its_limits_leaves_the_value_unknown() {
    let appended = format!("cni: canal\n{}", "tls-san+: a\n".repeat(2000));
    let module =
        "module \"k\" {\n source = \"kube-hetzner/x\"\n cluster_ipv4_cidr = templatefile(\"t\", {})\n}\n";
    let recursive = "${templatefile(\"t\", {})}".repeat(2);
    for files in [&[("config.yaml", &*appended)][..], &[("main.tf", module), ("t", &recursive)]] {
        let report = Project::new(&tree(files)).check();
        assert!(
            report.exit_code() == 0 && report.to_text(false).contains("past the limit"),
            "{}",
            report.to_text(false)
        );
    }
}

#[test]
fn one_file_founds_a_limited_number_of_clusters() {
    let kubeadm = "apiVersion: kubeadm.k8s.io/v1beta3\nkind: ClusterConfiguration\n";
    for document in [kubeadm, "routingMode: tunnel\n"] {
        let text = format!("---\n{document}").repeat(40);
        let report = Project::new(&tree(&[("values.yaml", &text)])).check();
        assert_eq!(report.clusters.len(), 16);
        assert!(report.to_text(false).contains("more clusters than the limit"));
    }
}

#[test]
fn unrelated_files_are_no_cluster() {
    let files = [
        ("config.yaml", "server: https://example.org\ntoken: x\n"),
        ("setup.cfg", "[flake8]\na = 1\n"),
        ("values.yaml", "replicas: 2\n"),
    ];
    assert!(matches!(Project::new(&tree(&files)).read(), Err(Error::NothingRecognised(_))));
}

#[test]
fn one_named_file_brings_its_companions() {
    for (case, file) in [
        ("kubespray-node-prefix-26", "inventory/edge/inventory.ini"),
        ("hetzner-service-cidr-default-dns", "variables.tf"),
    ] {
        let project = Project::new(&cases::named(case).broken);
        assert_eq!(
            Configuration::read(project.dir.path(), &[file.into()], &[]).unwrap().check().exit_code(),
            1
        );
    }
}

#[test]
fn text_from_the_files_cannot_steer_the_terminal() {
    let project = Project::new(&tree(&[(
        "config.yaml",
        "cluster-init: true\nflannel-backend: \"a\\e[2J\" # \u{202e}\n",
    )]));
    let shown = project.check().to_text(false);
    assert!(shown.contains("a\\u{1b}[2J") && !shown.contains(['\u{1b}', '\u{202e}']), "{shown}");
}
