//! Whether every node holds what the API says, and nothing else.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bootlace_lab::{Api, Lab, Node, Run, Service, items, wait_for};
use bootlace_lab_policies::Cluster;
use serde_json::{Value, from_value};

use super::NAMESPACES;
use crate::shared::policy::probe::{Member, probe};
use crate::support::ensure_holds_only;

/// A frontend and its protocol, with its backends.
type Frontends = BTreeMap<(SocketAddr, String), BTreeSet<SocketAddr>>;

/// Waits for one moment at which all of it holds. Returns how many verdicts were tried.
pub fn everything(lab: &Lab, round: usize) -> Result<usize> {
    wait_for("the nodes to agree with the API", || {
        let api = lab.api()?;
        let mut cluster = Cluster {
            namespaces: api.list("/api/v1/namespaces")?,
            policies: api.list("/apis/networking.k8s.io/v1/networkpolicies")?,
            ..Cluster::default()
        };
        for namespace in NAMESPACES {
            cluster.pods.extend(api.list(&format!("/api/v1/namespaces/{namespace}/pods"))?);
        }
        let members = cluster.pods.iter().map(|pod| member(lab, &api, pod)).collect::<Result<Vec<_>>>()?;
        let wanted = frontends_in_the_api(&api)?;
        for node in lab.nodes() {
            let pods = members.iter().map(|member| &member.pod).filter(|pod| pod.node.number == node.number);
            ensure_holds_only(&node, &pods.collect::<Vec<_>>())?;
            let held = frontends_in_the_maps(&node)?;
            let odd = wanted.keys().chain(held.keys()).find(|key| wanted.get(key) != held.get(key));
            if let Some(key) = odd {
                bail!("{} has {:?} for {key:?}, and the API {:?}", node.name, held.get(key), wanted.get(key));
            }
        }
        Ok(probe(&members, &cluster, round, Duration::from_secs(2))?.len())
    })
}

fn member<'a>(lab: &'a Lab, api: &Api, object: &Value) -> Result<Member<'a>> {
    let pod = lab.pod_from(object)?;
    let object = api.get(&format!("/api/v1/namespaces/{}/services/{}", pod.namespace, pod.name))?;
    let service = Service { cluster_ips: from_value(object["spec"]["clusterIPs"].clone())?, object };
    Ok(Member { net: pod.net()?, pod, service })
}

fn frontends_in_the_api(api: &Api) -> Result<Frontends> {
    let (mut frontends, slices) = (Frontends::new(), api.list("/apis/discovery.k8s.io/v1/endpointslices")?);
    for service in api.list("/api/v1/services")? {
        let is_its_own = |slice: &&Value| {
            slice["metadata"]["namespace"] == service["metadata"]["namespace"]
                && slice["metadata"]["labels"]["kubernetes.io/service-name"] == service["metadata"]["name"]
        };
        for port in items(&service["spec"]["ports"]) {
            let mut backends = Vec::new();
            for slice in slices.iter().filter(is_its_own) {
                let Some(target) = items(&slice["ports"]).iter().find(|it| it["name"] == port["name"]) else {
                    continue;
                };
                for endpoint in
                    items(&slice["endpoints"]).iter().filter(|it| it["conditions"]["ready"] == true)
                {
                    backends.push(socket(&endpoint["addresses"][0], &target["port"])?);
                }
            }
            for address in items(&service["spec"]["clusterIPs"]) {
                let frontend = socket(address, &port["port"])?;
                let of_its_family = backends.iter().filter(|backend| backend.is_ipv4() == frontend.is_ipv4());
                frontends.insert(
                    (frontend, from_value(port["protocol"].clone())?),
                    of_its_family.copied().collect(),
                );
            }
        }
    }
    Ok(frontends)
}

fn frontends_in_the_maps(node: &Node) -> Result<Frontends> {
    let listing: Value = serde_json::from_str(&node.bootlace()?.args(["services", "--format=json"]).read()?)?;
    let entry = |it: &Value| {
        let key = (socket(&it["address"], &it["port"])?, from_value(it["protocol"].clone())?);
        Ok((key, from_value(it["backends"].clone())?))
    };
    items(&listing["frontends"]).iter().map(entry).collect()
}

fn socket(address: &Value, port: &Value) -> Result<SocketAddr> {
    let address: IpAddr = from_value(address.clone()).context("no address")?;
    Ok(SocketAddr::new(address, from_value(port.clone())?))
}
