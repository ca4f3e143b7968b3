//! `doctor`, `migrate` and `check --fix` as commands, against the real API server, kubelets and Helm.
//!
//! Cilium and kube-vip cannot run here. Their objects stand in for them, and Cilium's pods run a shell.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use bootlace_lab::{Family, Lab, Pod, Run, Spec, artifacts, items, product, tools, wait_for};
use serde_json::{Value, json};

use crate::support::own_cluster;

const CILIUM: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/cilium";
const KUBE_VIP: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-vip";
const TIMEOUT: &str = "Unable to contact k8s api-server: dial tcp 10.43.0.1:443: i/o timeout";

/// One cluster goes through each fault in turn, since booting it takes longer than all of them.
#[test]
fn finds_each_fault_of_a_cluster_without_bootlace() -> Result<()> {
    own_cluster(Spec { nodes: 2, ..Spec::default() }, |lab| {
        expect_first(lab, "error", "cni-config-missing", &["no CNI is installed"])?;
        dialling_the_cluster_ip(lab)?;
        values_that_never_arrived(lab)?;
        a_vip_loop(lab)?;
        ready_pods_and_no_cni(lab)?;
        working_until_the_next_reboot(lab)?;
        migrating_from_the_cluster_itself(lab)?;
        crashing_components(lab)?;
        a_refused_route(lab)
    })
}

fn dialling_the_cluster_ip(lab: &Lab) -> Result<()> {
    let api = lab.api()?;
    let data = json!({
        "kube-proxy-replacement": "true",
        "ipam": "kubernetes",
        "write-cni-conf-when-ready": "/host/etc/cni/net.d/05-cilium.conflist",
    });
    api.apply(&json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": in_system("cilium-config"), "data": data}))?;
    api.apply(&cilium(None, false))?;
    for n in 0..20 {
        let mut pod = Pod::manifest("waiting", &format!("waiting-{n}"), 1);
        (pod["spec"]["nodeName"], pod["spec"]["tolerations"]) = (Value::Null, Value::Null);
        api.apply(&pod)?;
    }
    let report =
        expect_first(lab, "error", "api-unreachable", &["log/kube-system/cilium-", "22 pods Pending"])?;
    ensure!(items(&report["findings"]).len() == 1, "only the cause is reported: {report:#}");

    let kubectl = |arguments: &str| lab.kubectl()?.args(arguments.split(' ')).read();
    let saved = [
        "get nodes,daemonsets,pods -A -o yaml",
        "-n kube-system get configmap cilium-config -o json",
        "describe nodes",
        "-n kube-system logs daemonset/cilium",
    ];
    let file = lab.switch().path("/run/saved.txt")?;
    fs::write(&file, saved.map(kubectl).into_iter().collect::<Result<String>>()?)?;
    let mut offline = doctor(lab)?;
    first(
        offline.args(["--from", "-"]).stdin(fs::File::open(file)?),
        "error",
        "api-unreachable",
        &["it is happening"],
    )?;
    api.delete("/api/v1/namespaces/default/pods")
}

fn values_that_never_arrived(lab: &Lab) -> Result<()> {
    let spec = json!({"valuesContent": "k8sServiceHost: 127.0.0.1\nk8sServicePort: 6443\n"});
    let config = json!({"apiVersion": "helm.cattle.io/v1", "kind": "HelmChartConfig", "metadata": in_system("cilium"), "spec": spec});
    let configs = post_of_a_new_kind(lab, "helmchartconfigs", &config)?;
    expect_first(lab, "error", "values-not-applied", &["name the HelmChartConfig `rke2-cilium`"])?;
    lab.api()?.delete(&configs)
}

fn a_vip_loop(lab: &Lab) -> Result<()> {
    let (api, vip) = (lab.api()?, Family::V4.lan(100).to_string());
    let env = json!([{"name": "cp_enable", "value": "true"}, {"name": "address", "value": vip}]);
    let container = json!({"name": "kube-vip", "image": "localhost/kube-vip:v0.8.9", "imagePullPolicy": "Never", "env": env});
    api.apply(&daemon_set("kube-vip", &container))?;
    api.apply(&cilium(Some(&vip), false))?;
    expect_first(lab, "error", "boot-cycle", &["kube-vip takes its lease through the ClusterIP"])?;

    let dead = format!("https://{vip}:6443");
    first(doctor(lab)?.args(["--server", &dead]), "error", "api-unreachable", &["which does not answer"])?;

    // On a server, a kubeconfig that points at the dead VIP is the first finding, and the local API gives the rest.
    let server = lab.node(1);
    let flat = lab.kubectl()?.args(["config", "view", "--raw", "--flatten", "-o", "json"]).read()?;
    let mut kubeconfig: Value = serde_json::from_str(&flat)?;
    kubeconfig["clusters"][0]["cluster"]["server"] = dead.into();
    server.write("/etc/kubernetes/admin.conf", kubeconfig.to_string())?;
    let binary = "/etc/kubernetes/bootlace";
    fs::copy(artifacts::Product::current()?.binary, server.path(binary)?)?;
    let mut on_server = server.command(binary)?;
    on_server.args(["doctor", "--format=json", "--kubeconfig=/etc/kubernetes/admin.conf"]);
    let report = first(&mut on_server, "error", "api-unreachable", &["your kubeconfig points at the VIP"])?;
    ensure!(report["findings"][1]["kind"] == "boot-cycle", "{report:#}");
    api.delete(KUBE_VIP)
}

fn ready_pods_and_no_cni(lab: &Lab) -> Result<()> {
    lab.api()?.apply(&cilium(Some(&lab.node(1).ip().to_string()), true))?;
    expect_first(lab, "error", "cni-config-missing", &["pods are Ready, but the kubelet on n1 and n2"])
        .map(drop)
}

fn working_until_the_next_reboot(lab: &Lab) -> Result<()> {
    let config = json!({"cniVersion": "0.4.0", "name": "cilium", "plugins": [{"type": "cilium-cni"}]});
    lab.nodes()
        .iter()
        .try_for_each(|node| node.write("/etc/cni/net.d/05-cilium.conflist", config.to_string()))?;
    wait_for("`doctor` to find nothing", || {
        let report: Value = serde_json::from_str(&doctor(lab)?.read()?)?;
        ensure!(items(&report["findings"]).is_empty(), "{report:#}");
        Ok(())
    })?;
    lab.api()?.apply(&cilium(Some("kubernetes.default.svc"), true))?;
    expect_first(lab, "warning", "api-unreachable", &["works now, but will not survive a reboot"])?;
    Ok(())
}

fn migrating_from_the_cluster_itself(lab: &Lab) -> Result<()> {
    let spec = json!({"addresses": ["192.0.2.0/28"]});
    for (kind, plural, spec) in
        [("IPAddressPool", "ipaddresspools", spec), ("L2Advertisement", "l2advertisements", json!({}))]
    {
        let object = json!({"apiVersion": "metallb.io/v1beta1", "kind": kind, "metadata": in_system("lan"), "spec": spec});
        post_of_a_new_kind(lab, plural, &object)?;
    }
    let rule = json!({"ingress": [{"toPorts": [{"rules": {"http": [{"path": "/"}]}}]}]});
    let policy = json!({"apiVersion": "cilium.io/v2", "kind": "CiliumNetworkPolicy", "metadata": in_system("paths"), "spec": rule});
    post_of_a_new_kind(lab, "ciliumnetworkpolicies", &policy)?;
    let outcome = lab.bootlace()?.arg("migrate").outcome()?;
    let says = |text: &str, words: &[&str]| words.iter().all(|words| text.contains(words));
    ensure!(
        says(
            &outcome.stdout,
            &[
                "# Verdict: this cluster cannot move",
                "- 192.0.2.0/28\n      name: lan",
                "routingMode: tunnel"
            ]
        ) && says(&outcome.stderr, &["warning: Rules with HTTP conditions"]),
        "{outcome:?}"
    );
    lab.api()?.delete("/apis/metallb.io/v1beta1/namespaces/kube-system/ipaddresspools")?;
    lab.api()?.delete(CILIUM)
}

/// The containers really exit, so the kubelet's own statuses and logs are what is read.
fn crashing_components(lab: &Lab) -> Result<()> {
    let cases = [
        (
            "coredns",
            "[FATAL] plugin/loop: Loop (127.0.0.1:1 -> :53) detected for zone .",
            "dns-failure",
            "forwards queries to itself",
        ),
        (
            "kube-multus",
            "panic: the moon is in the wrong phase",
            "unhealthy",
            "the moon is in the wrong phase",
        ),
    ];
    for (name, log, kind, words) in cases {
        let mut container = Pod::manifest("", "", 1)["spec"]["containers"][0].take();
        container["command"] = json!(["sh", "-c", format!("echo '{log}'; exit 1")]);
        lab.api()?.apply(&daemon_set(name, &container))?;
        expect_first(lab, "error", kind, &[words, &format!("log/kube-system/{name}-")])?;
        lab.api()?.delete(&format!("/apis/apps/v1/namespaces/kube-system/daemonsets/{name}"))?;
    }
    Ok(())
}

/// Defines the kind of an object in `kube-system`, and creates the object. Returns the path of its like.
fn post_of_a_new_kind(lab: &Lab, plural: &str, object: &Value) -> Result<String> {
    let (group, version) =
        object["apiVersion"].as_str().and_then(|text| text.split_once('/')).context("no group")?;
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let definition = json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": object["kind"], "plural": plural},
            "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
        },
    });
    let (api, path) = (lab.api()?, format!("/apis/{group}/{version}/namespaces/kube-system/{plural}"));
    api.post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &definition)?;
    wait_for("the new kind to be served", || api.post(&path, object))?;
    Ok(path)
}

/// No cloud controller runs here, so the node and its Event are written as one would leave them.
fn a_refused_route(lab: &Lab) -> Result<()> {
    let api = lab.api()?;
    let status = json!({"addresses": [{"type": "InternalIP", "address": "10.42.9.101"}]});
    api.post(
        "/api/v1/nodes",
        &json!({"metadata": {"name": "n9"}, "spec": {"podCIDR": "10.42.9.0/24"}, "status": status}),
    )?;
    let event = json!({
        "metadata": {"name": "route"},
        "involvedObject": {"kind": "Node", "name": "n9"},
        "type": "Warning",
        "reason": "FailedToCreateRoute",
        "message": "Could not create route 1f 10.42.9.0/24 for node n9 after 1s: invalid gateway (invalid_input)",
    });
    api.post("/api/v1/namespaces/default/events", &event)?;
    api.apply(&Pod::manifest("kured", "kured-0", 9))?;
    expect_first(lab, "error", "cidr-overlap", &["the cloud refuses its route", "time out: default/kured-0"])
        .map(drop)
}

fn in_system(name: &str) -> Value {
    json!({"name": name, "namespace": "kube-system"})
}

fn daemon_set(name: &str, container: &Value) -> Value {
    let pod = json!({"hostNetwork": true, "terminationGracePeriodSeconds": 0, "tolerations": [{"operator": "Exists"}], "containers": [container]});
    json!({
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": in_system(name),
        "spec": {
            "selector": {"matchLabels": {"app": name}},
            "updateStrategy": {"rollingUpdate": {"maxUnavailable": "100%"}},
            "template": {"metadata": {"labels": {"app": name}}, "spec": pod},
        },
    })
}

fn cilium(api_host: Option<&str>, is_ready: bool) -> Value {
    let mut container = Pod::manifest("", "", 1)["spec"]["containers"][0].take();
    let log = if api_host.is_none() { TIMEOUT } else { "" };
    container["command"] = json!(["sh", "-c", format!("echo '{log}'; exec sleep 3600")]);
    if let Some(host) = api_host {
        container["env"] = json!([{"name": "KUBERNETES_SERVICE_HOST", "value": host}, {"name": "KUBERNETES_SERVICE_PORT", "value": "6443"}]);
    }
    if !is_ready {
        container["readinessProbe"] = json!({"exec": {"command": ["false"]}});
    }
    daemon_set("cilium", &container)
}

fn doctor(lab: &Lab) -> Result<Command> {
    let mut command = lab.bootlace()?;
    command.args(["doctor", "--format=json"]);
    Ok(command)
}

fn expect_first(lab: &Lab, severity: &str, kind: &str, words: &[&str]) -> Result<Value> {
    wait_for(kind, || first(&mut doctor(lab)?, severity, kind, words))
}

/// Runs `doctor`, and returns its report if the first finding and the exit code are as given.
fn first(doctor: &mut Command, severity: &str, kind: &str, words: &[&str]) -> Result<Value> {
    let outcome = doctor.outcome()?;
    let report: Value = serde_json::from_str(&outcome.stdout).with_context(|| outcome.text())?;
    let finding = &report["findings"][0];
    let says_all = words.iter().all(|words| finding.to_string().contains(words));
    ensure!(finding["severity"] == severity && finding["kind"] == kind && says_all, "{report:#}");
    ensure!(outcome.code == Some(i32::from(severity == "error")), "exit code {:?}", outcome.code);
    Ok(report)
}

#[test]
fn migrated_values_pass_the_charts_schema() -> Result<()> {
    let (bootlace, dir) = (artifacts::Product::current()?.binary, tempfile::tempdir()?);
    let (values, mut migrated) = (dir.path().join("values.yaml"), 0);
    let fixtures = artifacts::workspace().join("crates/check/tests");
    let broken = fs::read_dir(fixtures.join("cases"))?.map(|case| Ok(case?.path().join("broken")));
    for case in broken.chain(fs::read_dir(fixtures.join("clean"))?.map(|case| anyhow::Ok(case?.path()))) {
        let outcome = Command::new(&bootlace).arg("migrate").arg(case?).outcome()?;
        // Some cases have nothing to move from.
        if outcome.code == Some(0) {
            fs::write(&values, &outcome.stdout)?;
            let mut helm = Command::new(tools::kubernetes(tools::KUBERNETES, "helm")?);
            helm.arg("template")
                .arg(product::chart())
                .arg("--values")
                .arg(&values)
                .read()
                .context(outcome.stdout)?;
            migrated += 1;
        }
    }
    ensure!(migrated >= 45, "only {migrated} cases were migrated");
    Ok(())
}

#[test]
fn check_fixes_a_file_once() -> Result<()> {
    let (bootlace, dir) = (artifacts::Product::current()?.binary, tempfile::tempdir()?);
    let values = dir.path().join("values.yaml");
    fs::write(dir.path().join("config.yaml"), "flannel-backend: none\ndisable-kube-proxy: true\n")?;
    fs::write(&values, "kubeProxyReplacement: true # ours\nipam: {mode: kubernetes}\n")?;
    let check =
        |arguments: &[&str]| Command::new(&bootlace).current_dir(&dir).arg("check").args(arguments).outcome();

    let preview = check(&["--diff"])?;
    ensure!(preview.code == Some(1) && preview.stdout.contains("+k8sServicePort: 6444"), "{preview:?}");
    let (first, second) = (check(&["--fix"])?, check(&["--fix"])?);
    ensure!(first.code == Some(0) && first.stderr == "Fixed values.yaml\n", "{first:?}");
    ensure!(second.code == Some(0) && second.stderr.is_empty(), "{second:?}");
    let expected = "kubeProxyReplacement: true # ours\nk8sServiceHost: 127.0.0.1\nk8sServicePort: 6444\nipam: {mode: kubernetes}\n";
    ensure!(fs::read_to_string(&values)? == expected);
    ensure!(check(&["missing"])?.code == Some(2));
    Ok(())
}
