//! Rules by name, through the real DNS proxy.

use std::net::{IpAddr, SocketAddr};
use std::thread;

use anyhow::{Result, ensure};
use bootlace_lab::resolver::{Resolver, look_up};
use bootlace_lab::{Family, Lab, Netns, PORT, Run, Service, Transport, wait_for};
use serde_json::{Value, json};

use super::{app_is, await_silence, cilium, ensure_silent, pod_in};
use crate::shared::clusters::{NATIVE, TUNNEL};
use crate::support::crash;

const DNS: u16 = 53;

/// `api.example.com` leads to the Internet, and the other names to the client beside the nodes.
fn zone(lab: &Lab) -> Vec<(&'static str, IpAddr)> {
    let names = [
        ("api.example.com", lab.internet()),
        ("www.example.com", lab.outside()),
        ("evil.example.org", lab.outside()),
    ];
    names
        .iter()
        .flat_map(|(name, machine)| [Family::V4, Family::V6].map(|family| (*name, machine.ip_in(family))))
        .collect()
}

fn policy(namespace: &str, mut resolver: Value, name: Value) -> Value {
    resolver["toPorts"] =
        json!([{"ports": [{"port": "53"}], "rules": {"dns": [{"matchPattern": "*.example.com"}]}}]);
    cilium(namespace, "client", json!({"egress": [resolver, {"toFQDNs": [name]}]}))
}

fn await_refusals(client: &Netns, resolver: SocketAddr) -> Result<()> {
    wait_for("the proxy to refuse a name", || {
        for transport in [Transport::Udp, Transport::Tcp] {
            let answer = look_up(client, (transport, resolver), "evil.example.org", Family::V4)?;
            ensure!(answer.is_none(), "{transport:?} gave {answer:?}");
        }
        Ok(())
    })
}

/// With no second try.
fn reach(client: &Netns, resolver: (Transport, SocketAddr), name: &str, family: Family) -> Result<()> {
    let Some(address) = look_up(client, resolver, name, family)? else { anyhow::bail!("{name} was refused") };
    client.ask(Transport::Udp, (address, PORT))?;
    Ok(client.ask(Transport::Tcp, (address, PORT)).map(drop)?)
}

#[test]
fn a_lookup_opens_its_addresses_to_that_pod_alone_and_at_once() -> Result<()> {
    const NAMESPACE: &str = "policy-names";
    TUNNEL.test(|lab| {
        lab.namespace(NAMESPACE)?;
        let mut manifests = [("client", 1), ("twin", 1), ("resolver", 2), ("near", 1)]
            .map(|(name, node)| pod_in(NAMESPACE, name, node));
        manifests[1]["metadata"]["labels"]["app"] = "client".into();
        let pods = lab.start_pods(&manifests)?;
        let (client, twin, near) = (pods[0].net()?, pods[1].net()?, SocketAddr::new(pods[3].ip(), DNS));
        let resolvers = [&pods[2], &pods[3]].map(|pod| Resolver::start(&pod.net()?, DNS, zone(lab)));
        let [resolver, _near] = resolvers;
        let (resolver, _near) = (resolver?, _near?);
        let mut manifest = Service::manifest("resolver");
        manifest["metadata"]["namespace"] = NAMESPACE.into();
        manifest["spec"]["ports"] =
            ["TCP", "UDP"].map(|it| json!({"name": it.to_lowercase(), "protocol": it, "port": DNS})).into();
        let service = lab.apply_service(&manifest)?;
        let [v4, v6] = [0, 1].map(|family| SocketAddr::new(service.cluster_ips[family], DNS));
        let resolvers = json!({"toEndpoints": [app_is("resolver"), app_is("near")]});
        lab.api()?.apply(&policy(NAMESPACE, resolvers.clone(), json!({"matchName": "api.example.com"})))?;
        [v4, v6, near].into_iter().try_for_each(|resolver| await_refusals(&client, resolver))?;

        let (internet, outside) =
            (SocketAddr::new(lab.internet().ip(), PORT), SocketAddr::new(lab.outside().ip(), PORT));
        ensure_silent(&client, internet)?;
        reach(&client, (Transport::Udp, v6), "api.example.com", Family::V4)?;
        reach(&client, (Transport::Tcp, v4), "API.example.com", Family::V6)?;
        ensure_silent(&twin, internet)?;
        for (from, to, code, words) in [
            ("client", "api.example.com", 0, "has looked this address up"),
            ("twin", &*internet.ip().to_string(), 1, "until the pod looks"),
        ] {
            let trace = lab
                .bootlace()?
                .args(format!("trace --from {NAMESPACE}/{from} --to {to} --port {PORT}").split(' '))
                .outcome()?;
            ensure!(trace.code == Some(code) && trace.stdout.contains(words), "{}", trace.text());
        }
        reach(&twin.unhooked(), (Transport::Tcp, v6), "api.example.com", Family::V4)?;
        reach(&twin, (Transport::Udp, near), "api.example.com", Family::V6)?;
        let clients = resolver.clients();
        ensure!(
            clients.iter().all(|it| pods[..2].iter().any(|pod| pod.ips.contains(it))),
            "the resolver saw {clients:?}"
        );

        // A name that may be looked up is not thereby open, until a rule covers what was learnt.
        ensure!(look_up(&client, (Transport::Udp, v4), "www.example.com", Family::V4)? == Some(outside.ip()));
        ensure_silent(&client, outside)?;
        lab.api()?.apply(&policy(NAMESPACE, resolvers, json!({"matchPattern": "w*.example.com"})))?;
        super::await_answers(&client, outside)?;
        await_silence(&client, internet)?;
        lab.api()?.delete(&format!("/api/v1/namespaces/{NAMESPACE}"))
    })
}

#[test]
fn a_late_crd_is_noticed_and_lookups_behind_a_nodes_cache_outlive_the_agent() -> Result<()> {
    const NAMESPACE: &str = "policy-cache";
    NATIVE.alone(|lab| {
        lab.namespace(NAMESPACE)?;
        let (node, cache) = (lab.node(1), SocketAddr::from(([169, 254, 20, 10], DNS)));
        let client = lab.start_pod(&pod_in(NAMESPACE, "client", 1))?.net()?;
        node.net()?.ip("link add nodelocaldns type bridge")?;
        node.net()?.ip("address add 169.254.20.10/32 dev nodelocaldns")?;
        let _cache = Resolver::start_at(&node.net()?, cache, zone(lab))?;
        let mut values = NATIVE.values();
        values["crds"] = json!({"cilium": true});
        lab.upgrade(&values)?;
        let policy = policy(NAMESPACE, json!({"toCIDR": ["169.254.20.10/32"]}), json!({"matchPattern": "*.example.com"}));
        wait_for("the CRD to be served", || lab.api()?.apply(&policy))?;
        await_refusals(&client, cache)?;
        reach(&client, (Transport::Tcp, cache), "api.example.com", Family::V4)?;

        thread::scope(|scope| {
            let absence = scope.spawn(|| {
                lab.stop_agents()?;
                ensure_silent(&client, (lab.outside().ip(), PORT).into())?;
                reach(&client, (Transport::Udp, cache), "www.example.com", Family::V4)?;
                lab.start_agents().and_then(|()| lab.await_healthy())?;
                crash(&node.agent()?).and_then(|()| lab.await_healthy())
            });
            while !absence.is_finished() {
                client.ask(Transport::Udp, (lab.internet().ip(), PORT))?;
                ensure!(look_up(&client, (Transport::Udp, cache), "api.example.com", Family::V4)?.is_some());
                thread::sleep(super::SILENCE / 10);
            }
            absence.join().unwrap()
        })?;

        let proxies = || node.sh("find /sys/fs/cgroup -maxdepth 2 -name bootlace-dns | while read -r it; do cat $it/cgroup.procs; done");
        node.command("kill")?.arg("-KILL").args(proxies()?.split_whitespace()).read()?;
        await_refusals(&client.with_timeout(super::SILENCE), cache)?;
        lab.api()?.delete(&bootlace_lab::Api::path_of(&policy)?)?;
        wait_for("the proxy to go", || {
            ensure!(proxies()?.trim().is_empty() && !node.net()?.ip("link")?.contains("lace_dns"));
            Ok(())
        })?;
        node.net()?.ip("link delete nodelocaldns")?;
        lab.api()?.delete(&format!("/api/v1/namespaces/{NAMESPACE}"))
    })
}
