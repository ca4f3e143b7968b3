//! Answers the CNI plugin, each request on a thread of its own.
//!
//! Only ADD needs the control loop. The others read, or delete a veth, which takes the kernel tens of
//! milliseconds. The loop hears of that from the kernel, and frees the pod's addresses.

use std::net::IpAddr;
use std::os::fd::OwnedFd;

use anyhow::{Context, ensure};
use bootlace_cni::protocol::{Attachment, Connected, PodAddress, Refusal, Reply, Request};
use bootlace_datapath::net::{Network, PodNetns, gateway};
use bootlace_model::endpoints::PodLink;
use bootlace_model::net::Family;
use bootlace_model::node::NotAdmitted;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use crate::shared::{Message, Shared};
use crate::store::endpoints::device_of;

pub fn answer(request: Request, netns: Option<OwnedFd>, shared: &Shared) -> Reply<Value> {
    let netns = || netns.ok_or_else(|| Refusal::for_good("the request came without a network namespace"));
    match request {
        Request::Status => Ok(json!(shared.status.borrow().report)),
        Request::Ready => ask(shared, Message::Settle).map(|()| Value::Null),
        Request::Add(pod) => {
            let netns = netns()?;
            // The plugin repeats an ADD whose answer was lost.
            delete_veth(&device_of(&pod.attachment)).map_err(failed)?;
            ask(shared, |reply| Message::Add(pod, netns, reply)).map(|connected| json!(connected))
        }
        Request::Check(attachment) => {
            check(&attachment, netns()?, shared).map(|it| json!(it)).map_err(failed)
        }
        Request::Del(attachment) => disconnect(&[device_of(&attachment)], shared),
        Request::Gc { keep } => disconnect(&garbage(&keep, shared), shared),
    }
}

fn ask<T>(shared: &Shared, message: impl FnOnce(oneshot::Sender<Reply<T>>) -> Message) -> Reply<T> {
    let (reply, replied) = oneshot::channel();
    let _ = shared.inbox.blocking_send(message(reply));
    replied.blocking_recv().unwrap_or_else(|_| Err(Refusal::for_now("the agent is stopping")))
}

fn garbage(keep: &[Attachment], shared: &Shared) -> Vec<String> {
    let node = shared.node.read();
    let garbage = node.endpoints.all.values().filter(|endpoint| !keep.contains(&endpoint.attachment));
    garbage.map(|endpoint| endpoint.link.device.clone()).collect()
}

fn disconnect(veths: &[String], shared: &Shared) -> Reply<Value> {
    let deleted = veths.iter().map(|veth| delete_veth(veth)).fold(Ok(()), Result::and);
    // The addresses are free once this returns, whether or not pods can be connected.
    let _ = ask(shared, Message::Settle);
    deleted.map(|()| Value::Null).map_err(failed)
}

fn delete_veth(name: &str) -> anyhow::Result<()> {
    Network::open()?.delete_device(name)
}

fn check(attachment: &Attachment, netns: OwnedFd, shared: &Shared) -> anyhow::Result<Connected> {
    let link = shared.node.read().endpoints.on_device(&device_of(attachment)).map(|it| it.link.clone());
    let link = link.context("Bootlace did not connect this container")?;
    let device = Network::open()?.find_device(&link.device)?;
    ensure!(device.is_some_and(|device| device.up), "{} is down or gone", link.device);
    PodNetns::open(netns)?.check(&attachment.ifname, &link)?;
    Ok(describe(&link))
}

pub fn describe(link: &PodLink) -> Connected {
    let assigned =
        |address: &IpAddr| PodAddress { address: *address, gateway: gateway(Family::of(*address)) };
    Connected {
        host_device: link.device.clone(),
        pod_mac: link.mac,
        addresses: link.addresses.iter().map(assigned).collect(),
    }
}

pub fn failed(error: anyhow::Error) -> Refusal {
    Refusal::for_good(format!("{error:#}"))
}

pub fn refused(why: NotAdmitted) -> Refusal {
    match why {
        NotAdmitted::Yet(message) => Refusal::for_now(message),
        NotAdmitted::Exhausted(problem) => Refusal::for_good(problem.to_string()),
    }
}
