//! What a node is told, and what it asks to have done besides what controllers keep in the kernel.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;

use super::checkpoint::Checkpoint;
use super::conditions::Conditions;
use crate::announce::Candidacy;
use crate::endpoints::Endpoint;
use crate::firewall::Firewall;
use crate::key::PublicKey;
use crate::objects::{Name, Update};
use crate::probes::{Outcome, Request};
use crate::report::{ApiState, Encryption, Problem, SessionReport, Stage, VipReport};
use crate::settings::Current;

pub enum Event {
    Cluster(Box<Update>),
    Api(ApiState),
    Settings(Box<Current>),
    /// The API server is away, and the maps are those that an earlier run left with this.
    Restored(Box<Checkpoint>),
    /// The machine is shutting down.
    Stopping,

    /// The runtime called CNI ADD, whatever came of it.
    RuntimeCalled,
    /// Its veth must be among the host's devices already. The endpoint ends when that does.
    EndpointAdded(Box<Endpoint>),
    /// Answers [`Action::AskAboutSandbox`] with the kubelet's words.
    SandboxFailed(Name, String),

    Probed(Vec<(Request, Outcome)>),
    /// The underlay addresses of the peers that native traffic went to lately.
    BusyPeers(HashSet<IpAddr>),
    /// The LoadBalancer addresses that this node has won, each with its device.
    Announced(BTreeSet<(IpAddr, u32)>),
    BgpSessions(Vec<SessionReport>),
    Vips(Vec<VipReport>),
    /// Those that filter what the node receives.
    InputFirewalls(Vec<Firewall>),
    /// What drives the WireGuard device, and with which key. `None` while it does not work.
    WireGuard(Option<(Encryption, PublicKey)>),

    /// From the controller of that name, which is one of those that the stage waits for.
    Reconciled(&'static str, Stage, Conditions),
    /// From the worker of that name. They replace its earlier ones.
    Problems(&'static str, Vec<Problem>),
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Probe(Vec<Request>),
    /// These candidacies have changed. With `is_all`, there are no others.
    Elect {
        candidacies: BTreeMap<IpAddr, Option<Candidacy>>,
        is_all: bool,
    },
    /// The BGP routers, or what they should be told, may have changed.
    Advertise,
    /// Delete the connections of these former local pods.
    FlushConntrack(Vec<IpAddr>),
    /// These addresses may belong to other pods now. After a `gap` in the watch, any may.
    UpdateAddressOwners {
        changed: HashSet<IpAddr>,
        gap: bool,
    },
    /// Find out why the runtime does not start the Pod of this name and UID.
    AskAboutSandbox(Name, Box<str>),
}
