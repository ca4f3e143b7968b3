//! One agent in a cluster of many NetworkPolicies and Pods, of which only its own node's pods are real.
//!
//! Each namespace has ten apps, with one policy and ten Pods for each, and a made-up Node of its own. Three
//! namespaces in ten also have a real pod, which all of their policies select.

use std::net::SocketAddr;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::process::programming_time;
use super::rig::Rig;
use super::seed::{multiply, octets};
use super::statistics::Estimate;
use super::{Bench, Unit, nodes};
use crate::{Api, PORT, Pod, Transport, wait_for};

const APPS: usize = 10;
const REPLICAS: usize = 10;

pub(super) fn measure(bench: &mut Bench, rig: &Rig) -> Result<()> {
    let (node, all) = (rig.subject(), usize::from(bench.options.policies) / APPS);
    let real = |namespaces: usize| (namespaces * 3).div_ceil(10);
    for namespaces in [0..all / 10, all / 10..all] {
        seed(rig, namespaces.clone())?;
        let cluster =
            format!("{} policies, {} Pods", namespaces.end * APPS, namespaces.end * APPS * REPLICAS);
        bench.say(&format!("the cluster has {cluster}"));
        // A new agent, so that its peak is that of a start in this cluster.
        rig.replace_agents(std::slice::from_ref(&node), &json!({}))?;
        wait_for("the agent", || node.agent_page("/readyz"))?;
        start_real_pods(rig, real(namespaces.start)..real(namespaces.end))?;
        time_changes(bench, rig, &cluster)?;

        let [now, peak] = rig.process(&node)?.resident()?;
        for (what, bytes) in [
            ("resident memory", now),
            ("peak resident memory", peak),
            ("BPF maps", rig.process(&node)?.map_memory()?),
        ] {
            bench.record(rig.stack, &format!("{cluster}: {what}"), Unit::Bytes, bytes)?;
        }
    }
    Ok(())
}

/// Each change is in the first namespace, where it alters what the real pod may do.
fn time_changes(bench: &mut Bench, rig: &Rig, cluster: &str) -> Result<()> {
    let (node, api, samples) = (rig.subject(), &rig.api, bench.samples());
    let mut time = |what: &str, change: &dyn Fn(usize) -> Result<f64>| {
        rig.settle()?;
        // An even number, since every second change undoes the one before.
        let seconds = (0..samples.next_multiple_of(2)).map(change).collect::<Result<Vec<_>>>()?;
        let worst = seconds.iter().copied().fold(0.0, f64::max);
        bench.record(rig.stack, &format!("{cluster}: {what}"), Unit::Seconds, Estimate::median(seconds))?;
        bench.record(rig.stack, &format!("{cluster}: {what}, worst"), Unit::Seconds, worst)
    };
    let patch = |path: &str, patch: Value| programming_time(&node, || api.patch(path, &patch).map(drop));
    let relabel = |path: &str, key: &str, usual: &str, n: usize| {
        patch(path, json!({"metadata": {"labels": {key: (["other", usual][n % 2])}}}))
    };

    time("a policy is edited", &|n| {
        let mut policy = policy(0, 1);
        policy["spec"]["ingress"][0]["ports"] = json!([{"port": 9000 + n}]);
        patch(&Api::path_of(&policy)?, json!({"spec": policy["spec"]}))
    })?;
    time("a new policy admits every pod", &|_| {
        let mut policy = policy(0, 0);
        policy["metadata"]["name"] = json!("everyone");
        policy["spec"]["ingress"] = json!([{"from": [{"namespaceSelector": {}}], "ports": [{"port": 443}]}]);
        let took = programming_time(&node, || api.apply(&policy).map(drop))?;
        programming_time(&node, || api.delete(&Api::path_of(&policy)?)).map(|_| took)
    })?;
    let peer = format!("/api/v1/namespaces/{}/pods/{}-{}", team(0), app(1), replica(0));
    time("a remote pod's label changes", &|n| relabel(&peer, "app", &app(1), n))?;
    let namespace = format!("/api/v1/namespaces/{}", team(0));
    time("a namespace's label changes", &|n| relabel(&namespace, "group", &group(0), n))
}

fn team(namespace: usize) -> String {
    format!("team-{namespace:03}")
}

fn group(namespace: usize) -> String {
    format!("group-{}", namespace % 10)
}

fn app(n: usize) -> String {
    format!("app-{}", n % APPS)
}

fn replica(n: usize) -> String {
    format!("replica-{}", n % REPLICAS)
}

fn policy(namespace: usize, n: usize) -> Value {
    let pods = json!({"matchLabels": {"app": app(n + 1)}});
    let group = json!({"matchLabels": {"group": group(namespace)}});
    let (named, port) = (json!([{"port": "http"}]), 8000 + n);
    let mut spec = match n % 4 {
        0 => json!({"ingress": [{"from": [{"podSelector": pods}], "ports": named}]}),
        1 => json!({"ingress": [{"from": [{"namespaceSelector": group}], "ports": [{"port": port}]}]}),
        2 => json!({"egress": [{"to": [{"namespaceSelector": group, "podSelector": pods}], "ports": named}]}),
        _ => {
            let block = json!({"cidr": format!("100.{}.0/24", octets(namespace)), "except": [format!("100.{}.128/25", octets(namespace))]});
            json!({"ingress": [{"from": [{"ipBlock": block}], "ports": [{"port": port, "endPort": port + 100}]}]})
        }
    };
    spec["podSelector"] =
        json!({"matchExpressions": [{"key": "app", "operator": "In", "values": [app(n), "real"]}]});
    json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": app(n), "namespace": team(namespace)},
        "spec": spec,
    })
}

/// Also makes the account that the API server wants a pod to have.
fn pod(rig: &Rig, namespace: usize, app: &str, name: &str) -> Result<Value> {
    let metadata = json!({"name": "default", "namespace": team(namespace)});
    rig.api.apply(&json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}))?;
    let mut pod = Pod::manifest(app, name, rig.subject().number);
    pod["metadata"]["namespace"] = json!(team(namespace));
    pod["metadata"]["labels"]["team"] = json!(team(namespace));
    pod["spec"]["containers"][0]["ports"] = json!([{"name": "http", "containerPort": PORT}]);
    Ok(pod)
}

fn seed(rig: &Rig, namespaces: Range<usize>) -> Result<()> {
    let first = namespaces.start;
    let copy = |object: Value, key: String| {
        let words = |n| vec![team(n), group(n), format!("100.{}.", octets(n))];
        multiply(rig, (&Api::path_of(&rig.api.apply(&object)?)?, &key), namespaces.clone(), words)
    };
    let metadata = json!({"name": team(first), "labels": {"group": group(first)}});
    copy(
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}),
        format!("/registry/namespaces/{}", team(first)),
    )?;
    nodes::seed_nodes(rig, namespaces.clone())?;

    for n in 0..APPS {
        copy(policy(first, n), format!("/registry/networkpolicies/{}/{}", team(first), app(n)))?;

        let words = |copy: usize| {
            let (namespace, [node, host, block]) = (copy / REPLICAS, nodes::words(copy / REPLICAS));
            vec![
                node,
                host,
                format!("{block}{}", 100 + n * REPLICAS + copy % REPLICAS),
                team(namespace),
                replica(copy),
            ]
        };
        let (copies, name) =
            (first * REPLICAS..namespaces.end * REPLICAS, format!("{}-{}", app(n), replica(0)));
        let original =
            nodes::pretend_running(rig, pod(rig, first, &app(n), &name)?, first, 100 + n * REPLICAS)?;
        multiply(
            rig,
            (&Api::path_of(&original)?, &format!("/registry/pods/{}/{name}", team(first))),
            copies,
            words,
        )?;
    }
    Ok(())
}

/// Fails unless the policies are in force for them.
fn start_real_pods(rig: &Rig, namespaces: Range<usize>) -> Result<()> {
    let manifests =
        namespaces.map(|namespace| pod(rig, namespace, "real", "real")).collect::<Result<Vec<_>>>()?;
    let outside = SocketAddr::new(rig.lab.outside().ip(), PORT);
    let Some(pod) = rig.lab.start_pods(&manifests)?.pop() else { return Ok(()) };
    let answer = pod.net()?.with_timeout(Duration::from_millis(300)).ask(Transport::Tcp, outside);
    ensure!(answer.is_err(), "the policies of {} are not enforced", pod.namespace);
    Ok(())
}
