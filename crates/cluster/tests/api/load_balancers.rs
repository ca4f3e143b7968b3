//! The assignment of LoadBalancer addresses, under the chart's RBAC and admission policy.

use bootlace_model::lb_ipam::{CLASS, CONDITION, REQUEST_ANNOTATION};
use bootlace_model::settings::Current;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::control_plane::{ControlPlane, Server, call, eventually, listed};

const SERVICES: &str = "/api/v1/namespaces/default/services";

async fn add(server: &Server, name: &str, annotations: Value, mut spec: Value) {
    spec["type"] = "LoadBalancer".into();
    if spec["ports"].is_null() {
        spec["ports"] = json!([{"port": 80}]);
    }
    server
        .create(SERVICES, json!({"metadata": {"name": name, "annotations": annotations}, "spec": spec}))
        .await;
}

/// Waits until the Service's addresses and its condition's reason, joined by spaces, are as expected.
async fn expect(server: &Server, name: &str, expected: &str) {
    eventually(&format!("{name} shows {expected:?}"), async || {
        let status = server.get(&format!("{SERVICES}/{name}")).await["status"].take();
        let addresses = status["loadBalancer"]["ingress"].as_array().into_iter().flatten();
        let conditions = status["conditions"].as_array().into_iter().flatten();
        let reason =
            conditions.filter(|condition| condition["type"] == CONDITION).map(|ours| &ours["reason"]);
        let words: Vec<_> =
            addresses.map(|entry| &entry["ip"]).chain(reason).filter_map(Value::as_str).collect();
        (words.join(" ") == expected).then_some(())
    })
    .await;
}

async fn expect_event(server: &Server, name: &str, words: &str) {
    let path = format!("/api/v1/namespaces/default/events?fieldSelector=involvedObject.name%3D{name}");
    eventually(words, async || server.get(&path).await.to_string().contains(words).then_some(())).await;
}

#[tokio::test]
async fn services_get_keep_and_give_back_addresses() {
    let plane = ControlPlane::new();
    let _etcd = plane.etcd("etcd");
    let server = &plane.server(1, "192.0.2.1", "--service-cluster-ip-range=10.43.0.0/16,fd00:43::/112").await;
    // Of these, 10.43/16 is the Service range, .1 the API server, .2 a node and .3 a static pod's VIP.
    let values = json!({"loadBalancer": {"pools": ["10.43.7.0/24", "192.0.2.1-192.0.2.6", "2001:db8::/64"]}});
    server.install(&["--set-json", &format!("loadBalancer={}", values["loadBalancer"])]);
    let api = plane.agent(server, "a").await;
    let node_has = async |address: &str| {
        let patch = json!({"status": {"addresses": [{"type": "InternalIP", "address": address}]}});
        server.call("PATCH", "/api/v1/nodes/a/status", patch).await.unwrap();
    };
    node_has("192.0.2.2").await;
    let metadata = json!({"name": "vip", "labels": {"app.kubernetes.io/name": "bootlace-vip"}});
    let containers = json!([{"name": "vip", "image": "none", "args": ["vip", "--address=192.0.2.3"]}]);
    let pod =
        json!({"metadata": metadata, "spec": {"serviceAccountName": "bootlace", "containers": containers}});
    server.create("/api/v1/namespaces/kube-system/pods", pod).await;
    // A pool of the last run, from which nothing may be assigned.
    let stored = Current { is_listed: false, ..listed(r#"{"loadBalancer": {"pools": ["198.51.100.1"]}}"#) };
    let settings = watch::Sender::new(stored);
    let leader = api.assign_addresses("kube-system", "a", settings.subscribe());

    add(server, "theirs", json!({}), json!({"loadBalancerClass": "example.com/other"})).await;
    add(server, "first", json!({}), json!({"loadBalancerClass": CLASS})).await;
    let lease = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/bootlace-addresses";
    assert!(server.call("GET", lease, Value::Null).await.is_err());
    settings.send_replace(listed(&values.to_string()));
    expect(server, "first", "192.0.2.4 Assigned").await;
    let request = json!({REQUEST_ANNOTATION: "2001:db8::53, 192.0.2.6"});
    add(server, "dual", request, json!({"ipFamilyPolicy": "RequireDualStack"})).await;
    expect(server, "dual", "192.0.2.6 2001:db8::53 Assigned").await;
    add(server, "asks", json!({}), json!({"loadBalancerIP": "192.0.2.5"})).await;
    expect(server, "asks", "192.0.2.5 Assigned").await;
    add(server, "late", json!({}), json!({})).await;
    expect(server, "late", "PoolExhausted").await;
    expect_event(server, "late", "no free IPv4 address").await;
    add(server, "vip", json!({}), json!({"loadBalancerIP": "192.0.2.3"})).await;
    expect(server, "vip", "AddressUnavailable").await;
    expect_event(server, "vip", "192.0.2.3 is the API server's address").await;
    add(server, "typo", json!({REQUEST_ANNOTATION: "192.0.2"}), json!({})).await;
    expect(server, "typo", "BadRequest").await;

    // Neither a restart nor the loss of the ledger moves an address.
    drop(leader);
    server.delete("/api/v1/namespaces/kube-system/configmaps/bootlace-addresses").await;
    let leader = api.assign_addresses("kube-system", "a", settings.subscribe());
    server.delete(&format!("{SERVICES}/asks")).await;
    expect(server, "late", "192.0.2.5 Assigned").await;
    expect(server, "first", "192.0.2.4 Assigned").await;

    node_has("192.0.2.5").await;
    expect(server, "late", "192.0.2.2 Assigned").await;
    expect_event(server, "late", "192.0.2.5 was taken back, because it is an address of node a").await;

    server.call("PATCH", &format!("{SERVICES}/dual"), json!({"spec": {"type": "NodePort"}})).await.unwrap();
    expect(server, "dual", "").await;
    add(server, "last", json!({}), json!({"ipFamilyPolicy": "PreferDualStack"})).await;
    expect(server, "last", "192.0.2.6 2001:db8::1 Assigned").await;
    expect(server, "theirs", "").await;
    assert_eq!(leader.borrow().len(), 0);

    // What a cluster brings from MetalLB.
    let dmz = json!({"name": "dmz", "addresses": ["203.0.113.1"], "autoAssign": false});
    settings.send_replace(listed(&json!({"loadBalancer": {"pools": [dmz]}}).to_string()));
    for (name, protocol, pool) in [("tcp", "TCP", "dmz"), ("udp", "UDP", "dmz"), ("lost", "SCTP", "dnz")] {
        let annotations =
            json!({"metallb.universe.tf/address-pool": pool, "metallb.io/allow-shared-ip": "dns"});
        add(server, name, annotations, json!({"ports": [{"port": 53, "protocol": protocol}]})).await;
        expect(server, name, if pool == "dmz" { "203.0.113.1 Assigned" } else { "AddressUnavailable" }).await;
    }

    let agent = plane.client_of("a").await;
    let patch = json!({"status": {"conditions": [{"type": "Other", "status": "True"}]}});
    let path = format!("{SERVICES}/first/status?dryRun=All");
    let refused = async || call(&agent, "PATCH", &path, patch.clone()).await.err();
    let refusal = eventually("the policy is in force", refused).await.to_string();
    assert!(refusal.contains("nothing in a status but its own condition"), "{refusal}");
}
