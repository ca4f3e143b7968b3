//! What runs in the cluster while it is upgraded.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use bootlace_lab::{Family, Lab, PORT, Pod, Service, Transport, items, wait_for};
use serde_json::{Value, from_value, json};

use crate::shared::policy::{await_answers, await_silence};
use crate::support::{Expect, Traffic, assigned_addresses, ensure_holds_only, load_balancer, reach};

pub fn vip() -> IpAddr {
    Family::V4.lan(100)
}

/// `client` and `stranger` are on n2, and `web` and `vault` on n3. A policy lets only `client` reach `vault`.
pub struct Workload<'a> {
    lab: &'a Lab,
    client: Pod<'a>,
    stranger: Pod<'a>,
    web: Pod<'a>,
    vault: Pod<'a>,
    /// These lead to `web`, and differ in `externalTrafficPolicy`.
    cluster: LoadBalancer,
    local: LoadBalancer,
}

struct LoadBalancer {
    service: Service,
    addresses: Vec<IpAddr>,
}

impl LoadBalancer {
    fn create(lab: &Lab, name: &str, traffic_policy: &str) -> Result<Self> {
        let mut manifest = load_balancer(name);
        manifest["spec"]["selector"]["app"] = "web".into();
        manifest["spec"]["externalTrafficPolicy"] = traffic_policy.into();
        Ok(Self { service: lab.apply_service(&manifest)?, addresses: assigned_addresses(lab, &manifest)? })
    }
}

impl<'a> Workload<'a> {
    pub fn start(lab: &'a Lab) -> Result<Self> {
        lab.node(1).add_service("server", ["lab-helper", "serve", "n1", &PORT.to_string()])?;
        isolate_vault(lab)?;
        let (cluster, local) =
            (LoadBalancer::create(lab, "cluster", "Cluster")?, LoadBalancer::create(lab, "local", "Local")?);
        let pods = [("client", 2), ("stranger", 2), ("web", 3), ("vault", 3)];
        let pods = lab.start_pods(&pods.map(|(name, node)| Pod::manifest(name, name, node)))?;
        let [client, stranger, web, vault] = pods.try_into().ok().context("a pod went missing")?;
        Ok(Self { lab, client, stranger, web, vault, cluster, local })
    }

    /// `across_nodes` is what to expect of packets between two nodes' pods.
    pub fn traffic(&self, across_nodes: Expect) -> Result<Traffic> {
        let (lab, mut traffic) = (self.lab, Traffic::default());
        let clients = [
            ("a pod", self.client.net()?),
            ("a pod without socket hooks", self.client.net()?.unhooked()),
            ("a node", lab.node(1).net()?),
            ("a pod that policy denies", self.stranger.net()?),
            ("outside", lab.outside().net()?),
        ];
        let [pod, unhooked, node, stranger, outside] = &clients;
        let node_port = from_value(self.cluster.service.object["spec"]["ports"][0]["nodePort"].clone())?;

        // The only candidate gives the VIP up while its pod is replaced.
        let mut paths = vec![(outside, (vip(), PORT), Expect::NoReset)];
        for (n, &family) in lab.spec.families.all().iter().enumerate() {
            let cluster_ip = (self.cluster.service.cluster_ips[n], Service::PORT);
            let vault = (self.vault.ips[n], PORT);
            paths.extend([
                (pod, vault, across_nodes),
                (pod, cluster_ip, across_nodes),
                (unhooked, cluster_ip, across_nodes),
                (node, cluster_ip, across_nodes),
                (pod, (lab.internet().ip_in(family), PORT), Expect::NoLoss),
                (outside, (lab.node(2).ip_in(family), node_port), across_nodes),
                (outside, (lab.node(3).ip_in(family), node_port), Expect::NoLoss),
                (outside, (self.local.addresses[n], Service::PORT), across_nodes),
                (stranger, (self.web.ips[n], PORT), across_nodes),
                (stranger, vault, Expect::Denied),
            ]);
            // Peers take over the addresses of a node that pauses, and connections do not survive that move.
            if across_nodes == Expect::NoLoss {
                paths.push((outside, (self.cluster.addresses[n], Service::PORT), Expect::NoLoss));
            }
        }
        for ((name, net), target, expect) in paths {
            let target = SocketAddr::from(target);
            if expect == Expect::Denied { await_silence(net, target) } else { await_answers(net, target) }?;
            traffic.add(name, net, target, expect)?;
        }
        Ok(traffic)
    }

    /// Everything that an upgrade must leave as it is.
    pub fn identities(&self) -> Result<Value> {
        let (api, mut all) = (self.lab.api()?, json!({}));
        for node in self.lab.nodes() {
            let object = node.object()?;
            all[&node.name] = json!({
                "podCIDRs": object["spec"]["podCIDRs"],
                "publicKey": object["metadata"]["annotations"]["bootlace.io/wireguard-key"],
                "addresses": node.sh("ip -brief address show scope global | tr -s ' ' '\\n' | grep / | sort")?,
            });
        }
        for pod in api.list("/api/v1/namespaces/default/pods")? {
            let containers = items(&pod["status"]["containerStatuses"]).iter().map(|one| &one["containerID"]);
            all[pod["metadata"]["name"].as_str().unwrap_or_default()] =
                json!({"addresses": pod["status"]["podIPs"], "containers": Vec::from_iter(containers)});
        }
        for name in ["cluster", "local"] {
            let service = api.get(&format!("/api/v1/namespaces/default/services/{name}"))?;
            all[name] = service["status"]["loadBalancer"].clone();
        }
        Ok(all)
    }

    /// The new agents know what the old ones allocated, and follow the API.
    pub fn change(&self) -> Result<()> {
        let lab = self.lab;
        let late = lab.start_pod(&Pod::manifest("late", "late", 3))?;
        ensure_holds_only(&late.node, &[&self.web, &self.vault, &late])?;
        reach(&self.client.net()?, Transport::Tcp, late.address(), "late")?;
        await_silence(&late.net()?, self.vault.address())?;
        lab.api()?.patch(&late.api_path(), &json!({"metadata": {"labels": {"app": "client"}}}))?;
        await_answers(&late.net()?, self.vault.address())?;
        late.delete()?;
        wait_for("its address to be freed", || ensure_holds_only(&late.node, &[&self.web, &self.vault]))?;

        let third = LoadBalancer::create(lab, "third", "Cluster")?;
        let taken = [&self.cluster.addresses[..], &self.local.addresses].concat();
        for address in third.addresses {
            ensure!(!taken.contains(&address), "{address} was given out twice");
            await_answers(&lab.outside().net()?, (address, Service::PORT).into())?;
        }
        Ok(())
    }
}

fn isolate_vault(lab: &Lab) -> Result<()> {
    let selector = |app: &str| json!({"matchLabels": {"app": app}});
    let policy = json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": "vault", "namespace": "default"},
        "spec": {"podSelector": selector("vault"), "ingress": [{"from": [{"podSelector": selector("client")}]}]},
    });
    lab.api()?.apply(&policy).map(drop)
}
