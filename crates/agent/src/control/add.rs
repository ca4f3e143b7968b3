//! CNI ADD. It makes the veth and the endpoint; the controllers do for a new pod what they do for every pod.

use std::net::IpAddr;
use std::os::fd::OwnedFd;

use anyhow::{Context, bail};
use bootlace_cni::protocol::{Connected, NewPod, Reply};
use bootlace_datapath::net::PodNetns;
use bootlace_datapath::uptime;
use bootlace_model::endpoints::{Endpoint, PodLink};
use bootlace_model::node::{Event, NodeState};
use bootlace_model::objects::Name;

use super::engine::Engine;
use crate::cni::{describe, failed, refused};
use crate::store::endpoints::digest;

pub fn connect(engine: &mut Engine, node: &mut NodeState, pod: NewPod, netns: OwnedFd) -> Reply<Connected> {
    node.handle(Event::RuntimeCalled, uptime());
    engine.converge(node);
    let name = Name::new(&pod.namespace, &pod.name);
    let addresses = node.admit(&name, pod.uid.as_deref(), uptime()).map_err(refused)?;
    create(engine, node, pod, name, addresses, netns).map_err(failed)
}

fn create(
    engine: &mut Engine,
    node: &mut NodeState,
    NewPod { attachment, uid, host_ports, bandwidth, .. }: NewPod,
    pod: Name,
    addresses: Vec<IpAddr>,
    netns: OwnedFd,
) -> anyhow::Result<Connected> {
    let (mut netns, mtu) = (PodNetns::open(netns)?, *node.network.pod_mtu);
    let link = engine.network.create_pod_link(
        &mut netns,
        &attachment.ifname,
        digest(&attachment),
        addresses,
        mtu,
    )?;
    let endpoint =
        Endpoint { attachment, pod, pod_uid: uid, link: PodLink { bandwidth, ..link }, host_ports };
    let Endpoint { pod, link, .. } = &endpoint;
    if let Err(error) = wire(engine, node, &endpoint, &mut netns) {
        engine
            .network
            .delete_device(&link.device)
            .with_context(|| format!("{error:#}; then, undoing that"))?;
        return Err(error);
    }
    tracing::info!("connected pod {:?} at {:?} on {}", pod.to_string(), link.addresses, link.device);
    Ok(describe(link))
}

/// The pod's side comes up last, so that its first packet finds everything in place.
fn wire(
    engine: &mut Engine,
    node: &mut NodeState,
    endpoint: &Endpoint,
    netns: &mut PodNetns,
) -> anyhow::Result<()> {
    engine.refresh(node);
    node.handle(Event::EndpointAdded(Box::new(endpoint.clone())), uptime());
    engine.converge(node);
    if let Err(why) = node.require_datapath() {
        bail!(refused(why).message);
    }
    if let Some(problem) = node.problems_of(&endpoint.subject()).next() {
        bail!("{problem}");
    }
    if !node.endpoints.all.contains_key(&endpoint.link.index) {
        bail!("{} went away while it was being set up", endpoint.link.device);
    }
    netns.configure(&endpoint.attachment.ifname, &endpoint.link)
}
