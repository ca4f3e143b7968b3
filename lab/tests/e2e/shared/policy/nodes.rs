//! Policies for nodes, and policies that are not enforced.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use bootlace_lab::{Api, Pod, Run, Transport, wait_for};
use serde_json::json;

use super::{await_answers, await_silence, cilium, pod_in};
use crate::shared::clusters::TUNNEL;
use crate::support::{await_failing_status, await_warning};

#[test]
fn a_node_that_denies_everything_stays_healthy_and_serves_its_pods() -> Result<()> {
    const HOST_PORT: u16 = 18_446;
    TUNNEL.alone(|lab| {
        let (api, node) = (lab.api()?, lab.node(2));
        let mut manifest = Pod::manifest("on-host", "on-host", 2);
        manifest["spec"]["hostNetwork"] = true.into();
        manifest["spec"]["containers"][0]["command"][3] = HOST_PORT.to_string().into();
        let server = lab.start_pod(&manifest)?;
        let (target, outside, pod) = (SocketAddr::new(node.ip(), HOST_PORT), lab.outside().net()?, lab.pod("web-0")?);
        let mut open = outside.connect(Transport::Tcp, target)?;
        let selector = json!({"matchLabels": {"kubernetes.io/hostname": node.name}});
        let policy = |mut spec: serde_json::Value| {
            spec["nodeSelector"] = selector.clone();
            json!({"apiVersion": "cilium.io/v2", "kind": "CiliumClusterwideNetworkPolicy", "metadata": {"name": "node"}, "spec": spec})
        };

        let from_world = json!({"fromEntities": ["world"], "toPorts": [{"ports": [{"port": HOST_PORT.to_string()}]}]});
        api.apply(&policy(json!({"ingress": [from_world]})))?;
        await_silence(&pod.net()?, target)?;
        await_answers(&outside, target)?;
        open.exchange(b"from before the policy")?;
        node.net()?.ask(Transport::Udp, pod.address())?;

        let closed = policy(json!({"ingressDeny": [{"fromEntities": ["all"]}], "egressDeny": [{"toEntities": ["all"]}]}));
        api.apply(&closed)?;
        await_silence(&outside, target)?;
        let question = format!("policy verdict --from {} --to {} --port {HOST_PORT}", lab.outside().ip(), node.ip());
        let verdict = lab.bootlace()?.args(question.split(' ')).outcome()?;
        ensure!(verdict.stdout.contains("denied: by CiliumClusterwideNetworkPolicy node ingressDeny[0]"), "{}", verdict.text());
        lab.restart_agents()?;
        lab.await_healthy()?;
        let own = lab.pod("web-2")?;
        await_answers(&pod.net()?, own.address())?;
        await_answers(&own.net()?, (lab.internet().ip(), bootlace_lab::PORT).into())?;

        api.delete(&Api::path_of(&closed)?)?;
        await_answers(&pod.net()?, target)?;
        server.delete()
    })
}

#[test]
fn what_is_not_enforced_allows_nothing_and_fails_status() -> Result<()> {
    const NAMESPACE: &str = "policy-foreign";
    TUNNEL.alone(|lab| {
        let api = lab.api()?;
        lab.namespace(NAMESPACE)?;
        let server = lab.start_pod(&pod_in(NAMESPACE, "api", 1))?;
        let ports = json!([{"ports": [{"port": "8080"}], "rules": {"http": [{"method": "GET"}]}}]);
        let http = cilium(NAMESPACE, "api", json!({"ingress": [{"fromEntities": ["all"], "toPorts": ports}]}));
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let crd = json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": "globalnetworkpolicies.crd.projectcalico.org"},
            "spec": {
                "group": "crd.projectcalico.org",
                "scope": "Cluster",
                "names": {"kind": "GlobalNetworkPolicy", "plural": "globalnetworkpolicies"},
                "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
            },
        });
        let calico = json!({"apiVersion": "crd.projectcalico.org/v1", "kind": "GlobalNetworkPolicy", "metadata": {"name": "old"}});
        for object in [&http, &crd, &calico] {
            wait_for("its kind to be served", || api.apply(object))?;
        }

        await_silence(&lab.pod("web-2")?.net()?, server.address())?;
        for words in [["CiliumNetworkPolicy policy-foreign/api", "HTTP conditions"], ["GlobalNetworkPolicy old", "not enforced"]] {
            await_warning(lab, &words)?;
            await_failing_status(|| lab.bootlace(), &[], &words)?;
        }
        [&http, &crd].into_iter().try_for_each(|object| api.delete(&Api::path_of(object)?))?;
        api.delete(&format!("/api/v1/namespaces/{NAMESPACE}"))
    })
}
