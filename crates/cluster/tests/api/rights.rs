//! What an agent writes, under the chart's RBAC and admission policy.

use std::collections::BTreeSet;

use bootlace_cluster::{
    Api, Freshness, KEY_ANNOTATION, POD_CIDRS_ANNOTATION, REPORT_ANNOTATION, UNDERLAY_ANNOTATION,
};
use bootlace_model::key::PublicKey;
use bootlace_model::objects::{Name, NetworkUnavailable, NodeClaim, Update};
use bootlace_model::reason::Reason;
use bootlace_model::report::{Problem, Report, Subject};
use bootlace_model::settings::{CONFIG_MAP, ConfigMapData};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::control_plane::{ControlPlane, PATIENCE, Server, call, eventually, listed, run, tool};

#[tokio::test]
async fn an_agent_writes_its_own_fields_and_no_others() {
    let plane = ControlPlane::new();
    let _etcd = plane.etcd("etcd");
    let server = plane.server(1, "192.0.2.1", "").await;
    server.install(&["--set", "ipam.pool={10.42.0.0/16}"]);
    let api = plane.agent(&server, "a").await;
    plane.enrol(&server, "b").await;
    let pod_cidrs = vec!["10.42.0.0/24".parse().unwrap(), "fd00::/64".parse().unwrap()];
    let claim = NodeClaim {
        underlay: vec![[192, 0, 2, 9].into()],
        pod_cidrs,
        key: Some(PublicKey([0; 32])),
        wireguard_port: Some(51871),
        pool_links: Default::default(),
        wireguard_is_optional: true,
    };
    let denial =
        eventually("the policy is in force", async || api.publish_claim("b", &claim).await.err()).await;
    assert!(format!("{denial:#}").contains("only to its own Node"), "{denial:#}");

    api.publish_claim("a", &claim).await.unwrap();
    let available = NetworkUnavailable { unavailable: false, reason: "Up".into() };
    api.set_network_unavailable("a", &available, "it works").await.unwrap();
    let node = server.get("/api/v1/nodes/a").await;
    let expected = json!({
        UNDERLAY_ANNOTATION: "192.0.2.9",
        POD_CIDRS_ANNOTATION: "10.42.0.0/24,fd00::/64",
        KEY_ANNOTATION: format!("{}=", "A".repeat(43)),
        "bootlace.io/wireguard-port": "51871",
        "bootlace.io/wireguard-optional": "true",
    });
    assert_eq!(node["metadata"]["annotations"], expected);
    assert_eq!(node["status"]["conditions"].as_array().unwrap().len(), 2);
    api.publish_claim("a", &NodeClaim::default()).await.unwrap();
    assert_eq!(server.get("/api/v1/nodes/a").await["metadata"]["annotations"], Value::Null);

    let report = Report { node: "a".into(), ..Report::default() };
    api.publish_report(&Name::new("kube-system", "a"), &report).await.unwrap();
    let pod = server.get("/api/v1/namespaces/kube-system/pods/a").await;
    assert_eq!(pod["metadata"]["annotations"][REPORT_ANNOTATION], serde_json::to_string(&report).unwrap());

    for (kind, name) in [("Node", Name::new("", "a")), ("Service", Name::new("default", "kubernetes"))] {
        let kubectl = |verb: &str, flags: &[&str]| {
            let mut kubectl = tool("kubectl");
            kubectl.args([verb, kind, &name.name, "--cache-dir="]).args(flags);
            run(kubectl.env("KUBECONFIG", &server.kubeconfig)).unwrap()
        };
        let uid = kubectl("get", &["-o", "jsonpath={.metadata.uid}"]).into();
        let about = Subject { api_version: "v1", kind, name: name.clone(), uid };
        api.warn("a", &about, &Problem::new(Reason::MapFull, "it broke", "mend it")).await.unwrap();
        assert!(kubectl("describe", &[]).contains("it broke. Fix: mend it."), "{kind}");
    }

    let agent = plane.client_of("a").await;
    let annotation = |key: &str| json!({"metadata": {"annotations": {key: "x"}}});
    for (path, patch, refusal) in [
        ("nodes/a/status", annotation("other"), "no metadata"),
        ("nodes/a/status", json!({"metadata": {"labels": {"role": "x"}}}), "no metadata"),
        ("nodes/a/status", json!({"status": {"conditions": []}}), "nothing in a status"),
        ("nodes/a/status", json!({"status": {"capacity": {"pods": "1"}}}), "nothing in a status"),
        ("nodes/b", annotation(UNDERLAY_ANNOTATION), "no metadata"),
        ("nodes/b", annotation(KEY_ANNOTATION), "no metadata"),
        ("nodes/b/status", annotation(KEY_ANNOTATION), "its own Node"),
        ("nodes/b", json!({"spec": {"unschedulable": true}}), "nothing in a spec"),
        ("namespaces/kube-system/pods/b/status", annotation(REPORT_ANNOTATION), "its own Pod"),
        ("namespaces/kube-system/pods/a/status", annotation("other"), "no metadata"),
        (
            "namespaces/kube-system/pods/a/status",
            json!({"status": {"phase": "Running"}}),
            "nothing in a status",
        ),
        ("namespaces/kube-system/configmaps/other", json!({}), "cannot patch"),
    ] {
        let error = call(&agent, "PATCH", &format!("/api/v1/{path}"), patch).await.unwrap_err().to_string();
        assert!(error.contains(refusal), "{path}: {error}");
    }
    reads_the_cluster_cidr(&api, &agent, &server).await;
    follows_its_settings(&api, &server).await;
    finds_the_newest_sandbox_failure(&api, &server).await;
    assigns_pod_cidrs(&plane, &server).await;

    server.delete("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/bootlace").await;
    let api = plane.agent(&server, "e").await;
    let _updates = api.watch(Freshness::Cached);
    let is_named = |warning: &Problem| {
        warning.reason == Reason::WatchForbidden && warning.message.starts_with("Services")
    };
    eventually("missing rights show", async || {
        api.state().borrow().warnings.iter().any(is_named).then_some(())
    })
    .await;
}

async fn reads_the_cluster_cidr(api: &Api, agent: &kube::Client, server: &Server) {
    let maps = "/api/v1/namespaces/kube-system/configmaps";
    let error = call(agent, "GET", maps, Value::Null).await.unwrap_err().to_string();
    assert!(error.contains("cannot list"), "{error}");

    let (mut updates, mut seen) = (api.watch(Freshness::Current), BTreeSet::new());
    let mut next = async || loop {
        let update = timeout(PATIENCE, updates.recv()).await.unwrap().unwrap();
        let (Update::KubeadmConfig(change) | Update::ControllerManagers(change)) = update else { continue };
        if let Some((name, Some(ranges))) = change.into_edits([].iter()).pop()
            && seen.insert(name.clone())
        {
            break format!("{} {ranges:?}", name.name);
        }
    };

    let data = json!({"ClusterConfiguration": "networking: {podSubnet: 10.244.0.0/16}"});
    server.create(maps, json!({"metadata": {"name": "kubeadm-config"}, "data": data})).await;
    assert_eq!(next().await, "kubeadm-config [10.244.0.0/16]");

    let pods = "/api/v1/namespaces/kube-system/pods";
    let containers =
        json!([{"name": "main", "image": "none", "command": ["kcm", "--cluster-cidr=10.8.0.0/14"]}]);
    let spec = json!({"nodeName": "a", "hostNetwork": true, "serviceAccountName": "bootlace", "containers": containers});
    server.create(pods, json!({"metadata": {"name": "kube-controller-manager-a"}, "spec": spec})).await;
    assert_eq!(next().await, "kube-controller-manager-a [10.8.0.0/14]");
}

/// Nodes `a` and `b` exist. Two agents compete to share out three pod CIDRs.
async fn assigns_pod_cidrs(plane: &ControlPlane, server: &Server) {
    let settings = watch::Sender::new(listed(r#"{"ipam": {"pool": ["10.42.0.0/22"]}}"#));
    let address = json!({"status": {"addresses": [{"type": "InternalIP", "address": "10.42.1.7"}]}});
    server.call("PATCH", "/api/v1/nodes/a/status", address).await.unwrap();
    let agents = [("c", plane.agent(server, "c").await), ("d", plane.agent(server, "d").await)];
    let mut problems: Vec<_> = agents
        .iter()
        .map(|(node, api)| api.assign_addresses("kube-system", node, settings.subscribe()))
        .collect();
    let exhausted = async || problems.iter().position(|problems| !problems.borrow().is_empty());
    let holder = eventually("the pool runs out", exhausted).await;
    assert_eq!(
        problems[holder].borrow()["ipam.pool"].message,
        "ipam.pool 10.42.0.0/22 has no free pod CIDR for node d"
    );
    let pod_cidr = async |node: &str| {
        server.get(&format!("/api/v1/nodes/{node}")).await["spec"]["podCIDRs"][0].as_str().map(str::to_owned)
    };
    for (node, expected) in [("a", "10.42.0.0/24"), ("b", "10.42.2.0/24"), ("c", "10.42.3.0/24")] {
        assert_eq!(pod_cidr(node).await.as_deref(), Some(expected));
    }

    problems.remove(holder);
    server.delete("/api/v1/nodes/b").await;
    assert_eq!(eventually("the other agent takes over", async || pod_cidr("d").await).await, "10.42.2.0/24");

    server.add_node("f").await;
    let has_problem = || !problems[0].borrow().is_empty();
    eventually("the pool runs out again", async || has_problem().then_some(())).await;
    settings.send_replace(listed("{}"));
    eventually("the problem goes with its pool", async || (!has_problem()).then_some(())).await;
    settings.send_replace(listed(r#"{"ipam": {"pool": ["10.42.0.0/21"]}}"#));
    assert_eq!(eventually("the wider pool serves", async || pod_cidr("f").await).await, "10.42.4.0/24");
}

async fn follows_its_settings(api: &Api, server: &Server) {
    let mut versions = api.watch_config_map("kube-system", CONFIG_MAP);
    let mut expect = async |level: Option<&str>| {
        let is_met = |data: Option<ConfigMapData>| data.as_ref().map(|data| &*data["logLevel"]) == level;
        while !is_met(timeout(PATIENCE, versions.recv()).await.unwrap().unwrap()) {}
    };
    expect(Some("info")).await;
    let maps = "/api/v1/namespaces/kube-system/configmaps";
    let debug = json!({"metadata": {"name": CONFIG_MAP}, "data": {"logLevel": "debug"}});
    server.call("PATCH", &format!("{maps}/{CONFIG_MAP}"), debug.clone()).await.unwrap();
    expect(Some("debug")).await;
    server.delete(&format!("{maps}/{CONFIG_MAP}")).await;
    expect(None).await;
    server.create(maps, debug).await;
    expect(Some("debug")).await;

    let mut forbidden = api.watch_config_map("kube-system", "other");
    assert_eq!(timeout(PATIENCE, forbidden.recv()).await.unwrap(), Some(None));
}

async fn finds_the_newest_sandbox_failure(api: &Api, server: &Server) {
    for (message, uid, reason, minute) in [
        ("a-old", "this", "FailedCreatePodSandBox", 1),
        ("b-newest", "this", "FailedCreatePodSandBox", 3),
        ("c-older", "this", "FailedCreatePodSandBox", 2),
        ("d-mount", "this", "FailedMount", 4),
        ("e-namesake", "former", "FailedCreatePodSandBox", 5),
    ] {
        let event = json!({
            "metadata": {"name": message},
            "involvedObject": {"kind": "Pod", "namespace": "default", "name": "web", "uid": uid},
            "reason": reason,
            "message": message,
            "lastTimestamp": format!("2025-01-01T00:0{minute}:00Z"),
        });
        server.create("/api/v1/namespaces/default/events", event).await;
    }
    let pod = Name::new("default", "web");
    assert_eq!(api.sandbox_failure(&pod, "this").await.unwrap().as_deref(), Some("b-newest"));
    assert_eq!(api.sandbox_failure(&pod, "next").await.unwrap(), None);
}
