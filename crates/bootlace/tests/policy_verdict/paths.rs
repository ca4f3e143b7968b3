//! Verdicts through Services and nodes, on a dump of a cluster. The end-to-end tests compare them with packets.

use serde_json::{Value, json};

use super::{Outcome, expect, verdict_on};

const OUTSIDER: &str = "198.51.100.7";
const BALANCER: &str = "192.0.2.1";

/// Node `nN` has 172.30.0.N and the gateway IP 10.42.N.1. `web-1` runs on n1 and `web-2` on n2, and both admit
/// only `admitted`. `cart` runs on n1.
fn cluster(admitted: &[&str], service: Value) -> String {
    let node = |n| {
        let addresses = json!([{"type": "InternalIP", "address": format!("172.30.0.{n}")}]);
        let (metadata, cidrs) = (json!({"name": format!("n{n}")}), [format!("10.42.{n}.0/24")]);
        json!({"kind": "Node", "metadata": metadata, "spec": {"podCIDRs": cidrs}, "status": {"addresses": addresses}})
    };
    let pod = |name: &str, app, n, host, ports: Value| {
        json!({
            "kind": "Pod",
            "metadata": {"name": name, "labels": {"app": app}},
            "spec": {"nodeName": format!("n{n}"), "containers": [{"ports": ports}]},
            "status": {"podIPs": [{"ip": format!("10.42.{n}.{host}")}]},
        })
    };
    let mut spec = json!({
        "type": "LoadBalancer",
        "clusterIP": "10.43.0.5",
        "ports": [{"port": 80, "nodePort": 30080}],
    });
    service.as_object().into_iter().flatten().for_each(|(key, value)| spec[key] = value.clone());
    let status = json!({"loadBalancer": {"ingress": [{"ip": BALANCER}]}});
    let endpoints =
        [1, 2].map(|n| json!({"addresses": [format!("10.42.{n}.5")], "nodeName": format!("n{n}")}));
    let pod_cidrs: Vec<_> =
        admitted.iter().map(|ip| json!({"ipBlock": {"cidr": format!("{ip}/32")}})).collect();
    json!([
        node(1), node(2), node(3),
        pod("web-1", "web", 1, 5, json!([])),
        pod("web-2", "web", 2, 5, json!([{"containerPort": 8080, "hostPort": 8443}])),
        pod("cart", "cart", 1, 6, json!([])),
        {"kind": "Service", "metadata": {"name": "web"}, "spec": spec, "status": status},
        {
            "kind": "EndpointSlice",
            "metadata": {"name": "web-x", "labels": {"kubernetes.io/service-name": "web"}},
            "addressType": "IPv4",
            "ports": [{"port": 8080}],
            "endpoints": endpoints,
        },
        {
            "apiVersion": "networking.k8s.io/v1",
            "kind": "NetworkPolicy",
            "metadata": {"name": "web"},
            "spec": {"podSelector": {"matchLabels": {"app": "web"}}, "ingress": [{"from": pod_cidrs}]},
        },
    ])
    .to_string()
}

/// `question` is the client, what it dials, the port, and any other arguments.
fn ask(admitted: &[&str], service: Value, question: &str) -> Outcome {
    let [from, to, rest] = question.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!("{question}") };
    verdict_on(
        &[("dump.json", &cluster(admitted, service))],
        &format!("--from {from} --to {to} --port {rest}"),
    )
}

#[test]
fn a_nodes_address_admits_its_own_sockets_and_nobody_whom_it_forwards() {
    for (admitted, question, code, words) in [
        ("172.30.0.3", "172.30.0.3 default/web-2 8080", 0, "own sockets have its gateway IP 10.42.3.1"),
        ("10.42.3.1", "172.30.0.3 10.43.0.5 80", 0, "through Service default/web to pod default/web-1"),
        ("172.30.0.1", "172.30.0.3 default/web-2 8080", 1, "ingress: denied"),
        (
            "172.30.0.3",
            "198.51.100.7 172.30.0.3 30080",
            1,
            "replaces its address with the gateway IP 10.42.3.1",
        ),
        ("10.42.3.1", "198.51.100.7 172.30.0.3 30080", 0, "node n3 forwards the client"),
        ("172.30.0.3", "10.42.3.1 default/web-2 8080", 1, "partly denied"),
        ("10.42.3.1", "10.42.3.1 default/web-2 8080", 0, "10.42.3.1 is the gateway IP of node n3"),
        ("10.42.1.6", "default/cart 172.30.0.2 8443", 1, "node n1 replaces the client's address"),
        ("172.30.0.1", "default/cart 172.30.0.2 8443", 0, "through a hostPort to pod default/web-2"),
        ("10.42.1.6", "default/cart 172.30.0.1 30080", 0, "by default/web ingress[0]"),
        (OUTSIDER, "198.51.100.7 default/web-2 8080", 0, "name that node with --via"),
        (OUTSIDER, "198.51.100.7 default/web-2 8080 --via n1", 1, "the gateway IP 10.42.1.1"),
        (OUTSIDER, "default/cart default/web-2 8080 --via n1", 2, "--via is for clients outside"),
        (OUTSIDER, "198.51.100.7 default/web-2 8080 --via n9", 2, "there is no Node \"n9\""),
        (OUTSIDER, "default/cart 10.43.0.5 8080", 2, "is Service default/web, which refuses 8080/TCP"),
    ] {
        expect(ask(&[admitted], json!({}), question), code, words);
    }
}

#[test]
fn every_backend_must_be_allowed() {
    let (exit, output) = ask(&[OUTSIDER], json!({}), "198.51.100.7 172.30.0.1 30080 --format json");
    let answer: Value = serde_json::from_str(&output).unwrap();
    assert_eq!((exit, &answer["allowed"], &answer["ingress"]["allowed"]), (1, &json!(false), &json!(false)));
    let path = |path: &Value| json!([path["allowed"], path["server"]["name"], path["seenAs"]["address"]]);
    assert_eq!(
        Value::from_iter(answer["paths"].as_array().unwrap().iter().map(path)),
        json!([[false, "pod default/web-2", "10.42.1.1"], [true, "pod default/web-1", null]])
    );
}

#[test]
fn the_node_of_entry_is_asked_for_only_where_it_matters() {
    let (question, local) = (format!("{OUTSIDER} {BALANCER} 80"), json!({"externalTrafficPolicy": "Local"}));
    expect(ask(&[OUTSIDER], local.clone(), &question), 0, "allowed: 198.51.100.7 to Service default/web");
    expect(ask(&[OUTSIDER], local, &format!("{question} --via n3")), 2, "has no backend");
    expect(ask(&["172.30.0.3"], json!({}), &question), 1, "denied: by way of node n3");
    expect(ask(&["10.42.3.1"], json!({}), &question), 2, "allowed by way of n3, but not of n1, n2");
    expect(ask(&["10.42.3.1"], json!({}), &format!("{question} --via n3")), 0, "allowed");
}

#[test]
fn source_ranges_come_before_policies() {
    let ranges = json!({"externalTrafficPolicy": "Local", "loadBalancerSourceRanges": ["203.0.113.0/24"]});
    let outcome = ask(&[OUTSIDER], ranges, &format!("{OUTSIDER} {BALANCER} 80"));
    expect(outcome, 1, "loadBalancerSourceRanges do not hold 198.51.100.7");
}

#[test]
fn with_direct_server_return_a_backend_elsewhere_sees_the_client() {
    let question = format!("--from {OUTSIDER} --to {BALANCER} --port 80 --via n3");
    let plain = cluster(&[OUTSIDER], json!({}));
    let annotated = r#"{"name":"web","annotations":{"service.cilium.io/forwarding-mode":"dsr"}}"#;
    let direct = plain.replace(r#"{"name":"web"}"#, annotated);
    expect(verdict_on(&[("dump.json", &plain)], &question), 1, "node n3 forwards the client");
    expect(verdict_on(&[("dump.json", &direct)], &question), 0, "by default/web ingress[0]");
}
