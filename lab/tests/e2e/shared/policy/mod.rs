//! Policies on real pods. Each test has its own namespaces, so it disturbs no other.

mod lifecycle;
mod matrix;
mod names;
mod nodes;
mod paths;
pub mod probe;
mod rounds;
mod tools;
mod verdict;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Result, bail};
use bootlace_lab::{Netns, Pod, wait_for};
use ipnet::IpNet;
use serde_json::{Value, json};

use crate::support::TCP_AND_UDP;

/// How long an answer that must not come is waited for. A slow machine can hide a fault, but not invent one.
const SILENCE: Duration = Duration::from_millis(150);

/// A test server whose name is also its `app` label.
fn pod_in(namespace: &str, name: &str, node: u8) -> Value {
    let mut pod = Pod::manifest(name, name, node);
    pod["metadata"]["namespace"] = namespace.into();
    pod
}

/// Isolates the pod `app` in both directions, but for these rules.
fn isolate(namespace: &str, app: &str, ingress: Value, egress: Value) -> Value {
    json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": app, "namespace": namespace},
        "spec": {"podSelector": app_is(app), "policyTypes": ["Ingress", "Egress"], "ingress": ingress, "egress": egress},
    })
}

/// For the pod `app`.
fn cilium(namespace: &str, app: &str, mut spec: Value) -> Value {
    spec["endpointSelector"] = app_is(app);
    json!({"apiVersion": "cilium.io/v2", "kind": "CiliumNetworkPolicy", "metadata": {"name": app, "namespace": namespace}, "spec": spec})
}

fn app_is(app: &str) -> Value {
    json!({"matchLabels": {"app": app}})
}

fn ip_blocks(addresses: impl IntoIterator<Item = IpAddr>) -> Value {
    addresses.into_iter().map(|address| json!({"ipBlock": {"cidr": IpNet::from(address)}})).collect()
}

fn ensure_silent(from: &Netns, target: SocketAddr) -> Result<()> {
    for transport in TCP_AND_UDP {
        match from.with_timeout(SILENCE).ask(transport, target) {
            Err(error) if error.kind() == io::ErrorKind::TimedOut => {}
            other => bail!("{transport:?} to {target} was not dropped: {other:?}"),
        }
    }
    Ok(())
}

pub fn await_silence(from: &Netns, target: SocketAddr) -> Result<()> {
    wait_for(&format!("{target} to be denied"), || ensure_silent(from, target))
}

pub fn await_answers(from: &Netns, target: SocketAddr) -> Result<()> {
    let ask = |transport| from.with_timeout(4 * SILENCE).ask(transport, target).map(drop);
    wait_for(&format!("{target} to answer"), || Ok(TCP_AND_UDP.into_iter().try_for_each(ask)?))
}
