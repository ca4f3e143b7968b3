//! Kubernetes objects, cut down to the fields that Bootlace acts on.
//!
//! Two versions of an object that compare equal need no work, so nothing that changes by itself
//! (heartbeats, resource versions) belongs here.

pub mod policy;

use std::collections::HashSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use self::policy::{CidrGroup, Kind, Policy};
use crate::key::PublicKey;
use crate::labels::Labels;
use crate::net::{Family, Protocol};

/// An object's name. The namespace is empty for cluster-scoped kinds.
///
/// Each is a key of several indexes, so copies take no allocation.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Name {
    pub namespace: SmolStr,
    pub name: SmolStr,
}

impl Name {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.namespace {
            "" => write!(f, "{}", self.name),
            namespace => write!(f, "{namespace}/{}", self.name),
        }
    }
}

/// How an outside client's backend is picked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Algorithm {
    #[default]
    Random,
    Maglev,
}

/// How an outside client's packets reach a backend on another node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ForwardingMode {
    #[default]
    Snat,
    Dsr,
    /// DSR for TCP alone.
    Hybrid,
}

/// Parts of an object that could not be read and were left out, one sentence each.
pub type Flaws = Vec<String>;

/// A watch event for one kind of object.
#[derive(Clone, Debug, PartialEq)]
pub enum Change<T> {
    Applied(Name, T),
    Deleted(Name),
    /// Every object of the kind: whatever is missing was deleted. Each watch starts with this.
    Listed(Vec<(Name, T)>),
}

impl<T> Change<T> {
    /// Those that it adds or replaces.
    pub fn objects(&self) -> impl Iterator<Item = &T> {
        let (one, all) = match self {
            Self::Applied(_, object) => (Some(object), &[][..]),
            Self::Deleted(_) => (None, &[][..]),
            Self::Listed(all) => (None, &all[..]),
        };
        one.into_iter().chain(all.iter().map(|(_, object)| object))
    }

    /// The change as objects to store (`Some`) and to forget (`None`), given the names stored so far.
    pub fn into_edits<'a>(self, stored: impl Iterator<Item = &'a Name>) -> Vec<(Name, Option<T>)> {
        match self {
            Self::Applied(name, object) => vec![(name, Some(object))],
            Self::Deleted(name) => vec![(name, None)],
            Self::Listed(all) => {
                let listed: HashSet<_> = all.iter().map(|(name, _)| name).collect();
                let gone: Vec<_> = stored.filter(|name| !listed.contains(name)).cloned().collect();
                let kept = all.into_iter().map(|(name, object)| (name, Some(object)));
                gone.into_iter().map(|name| (name, None)).chain(kept).collect()
            }
        }
    }
}

/// One step of the cluster's history, as one node's agent sees it.
#[derive(Clone, Debug, PartialEq)]
pub enum Update {
    Nodes(Change<Node>),
    Services(Change<Service>),
    Slices(Change<EndpointSlice>),
    Pods(Change<Pod>),
    Namespaces(Change<Labels>),
    /// A cluster without the kind lists none.
    Policies(Kind, Change<Policy>),
    CidrGroups(Change<CidrGroup>),
    /// ServiceCIDR objects. A cluster without that API lists none.
    ServiceRanges(Change<Vec<IpNet>>),
    /// The `--cluster-cidr` of the controller managers' Pods.
    ControllerManagers(Change<Vec<IpNet>>),
    /// The `podSubnet` in kubeadm's ConfigMap. It never comes to an agent that may not read that.
    KubeadmConfig(Change<Vec<IpNet>>),
}

/// The agent's checkpoint stores it, so new fields need defaults.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Node {
    pub uid: Box<str>,
    /// In RFC 3339 and UTC, so that text order is time order.
    pub created: Box<str>,
    pub pod_cidrs: Vec<IpNet>,
    /// On a server of k3s or RKE2: the ranges that it may take all nodes' pod CIDRs from.
    pub cluster_cidrs: Vec<IpNet>,
    pub internal_ips: Vec<IpAddr>,
    pub external_ips: Vec<IpAddr>,
    pub kubelet_port: Option<u16>,
    /// The label `topology.kubernetes.io/zone`.
    pub zone: Option<Box<str>>,
    pub labels: Labels,
    pub presence: Presence,
    /// What the node's agent has published.
    pub claim: NodeClaim,
    #[serde(skip)]
    pub kubelet: KubeletStatus,
    /// The `NetworkUnavailable` condition, if the node has one.
    #[serde(skip)]
    pub network_unavailable: Option<NetworkUnavailable>,
    #[serde(skip)]
    pub flaws: Flaws,
}

/// Whether a node should have LoadBalancer addresses, as far as its Node says. From worst to best.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Presence {
    /// Its kubelet has stopped reporting.
    Lost,
    /// It is cordoned, shutting down, being deleted, or labelled to be left out of load balancers.
    Leaving,
    #[default]
    Present,
}

impl Node {
    /// Every address known to be the node's, the underlay first.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.claim.underlay.iter().chain(&self.internal_ips).chain(&self.external_ips).copied()
    }
}

/// What an agent tells its peers, through annotations on its Node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct NodeClaim {
    /// Where peers reach the node: one address a family at most, the preferred one first.
    pub underlay: Vec<IpAddr>,
    /// The `pod_cidrs` that the agent found safe. Peers route no others.
    pub pod_cidrs: Vec<IpNet>,
    /// Present while the node has a WireGuard device.
    pub key: Option<PublicKey>,
    /// Where that device listens.
    pub wireguard_port: Option<u16>,
    /// The node has encryption off, and uses WireGuard only with the peers that have it on.
    pub wireguard_is_optional: bool,
    /// Its subnets that hold addresses of `loadBalancer.pools`.
    pub pool_links: Vec<IpNet>,
}

impl NodeClaim {
    /// The underlay address in the family of `like`.
    pub fn underlay_like(&self, like: IpAddr) -> Option<IpAddr> {
        self.underlay.iter().copied().find(|address| Family::of(like).has(*address))
    }

    pub fn refuses_cleartext(&self) -> bool {
        self.key.is_some() && !self.wireguard_is_optional
    }
}

/// What the Node's `Ready` condition says about the pod network.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum KubeletStatus {
    /// The condition is absent or `Unknown`.
    #[default]
    Silent,
    /// The kubelet blames the network (`NetworkPluginNotReady`), in these words.
    NoNetwork(String),
    /// Ready, or not ready for a reason other than the network.
    NetworkReady,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NetworkUnavailable {
    pub unavailable: bool,
    pub reason: Box<str>,
}

impl NetworkUnavailable {
    /// The reasons that Bootlace gives, for `False` and for `True`.
    pub const OWN_REASONS: [&str; 2] = ["BootlaceIsUp", "BootlaceIsDown"];

    pub fn own(unavailable: bool) -> Self {
        Self { unavailable, reason: Self::OWN_REASONS[usize::from(unavailable)].into() }
    }
}

/// A pod with a network of its own. Those on the host's network, and those that have finished, count as deleted.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    /// As the container runtime knows it: for a static pod, not its mirror's.
    pub uid: Box<str>,
    /// In RFC 3339 and UTC, so that text order is time order.
    pub created: Box<str>,
    pub node: Box<str>,
    pub workload: Option<Workload>,
    pub profile: Arc<Profile>,
    pub addresses: Vec<IpAddr>,
}

/// The Deployment, StatefulSet, CronJob or other controller that a pod belongs to.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Workload {
    pub kind: Box<str>,
    pub name: Box<str>,
}

/// All that a policy can see of a pod, besides its addresses. Replicas mostly share one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Profile {
    pub namespace: Box<str>,
    pub service_account: Box<str>,
    pub labels: Labels,
    pub ports: Vec<NamedPort>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NamedPort {
    pub name: Box<str>,
    pub protocol: Protocol,
    pub number: u16,
}

/// A Service that is ours to serve. ExternalName Services, and those labelled
/// `service.kubernetes.io/service-proxy-name`, count as deleted. A headless one has only what policy goes by.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Service {
    pub uid: Box<str>,
    /// In RFC 3339 and UTC, so that text order is time order.
    pub created: Box<str>,
    pub labels: Labels,
    pub selector: Labels,
    pub cluster_ips: Vec<IpAddr>,
    pub ports: Vec<ServicePort>,
    pub external_ips: Vec<IpAddr>,
    /// Ingress addresses of a LoadBalancer Service, except those with `ipMode: Proxy`.
    pub load_balancer_ips: Vec<IpAddr>,
    /// `loadBalancerSourceRanges`; `None` admits everyone. Unreadable ranges admit nobody.
    pub source_ranges: Option<Vec<IpNet>>,
    pub health_check_port: Option<u16>,
    pub internal_policy: TrafficPolicy,
    pub external_policy: TrafficPolicy,
    /// The timeout of `sessionAffinity: ClientIP`.
    pub affinity_seconds: Option<u32>,
    /// These two come from annotations, and go before the chart's values.
    pub algorithm: Option<Algorithm>,
    pub forwarding_mode: Option<ForwardingMode>,
    pub flaws: Flaws,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ServicePort {
    pub name: Box<str>,
    pub protocol: Protocol,
    pub port: u16,
    pub node_port: Option<u16>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TrafficPolicy {
    #[default]
    Cluster,
    Local,
}

/// A slice of IP endpoints. FQDN slices and those of no Service count as deleted.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct EndpointSlice {
    /// The label `kubernetes.io/service-name`, in the slice's namespace.
    pub service: Name,
    pub ports: Vec<SlicePort>,
    pub endpoints: Vec<Endpoint>,
    pub flaws: Flaws,
}

impl EndpointSlice {
    /// Every endpoint at every port, ready or not.
    pub fn sockets(&self) -> impl Iterator<Item = SocketAddr> {
        let at = |port| self.endpoints.iter().map(move |endpoint| SocketAddr::new(endpoint.address, port));
        self.ports.iter().map(|port| port.port).flat_map(at)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct SlicePort {
    pub name: Box<str>,
    pub protocol: Protocol,
    pub port: u16,
}

/// One endpoint, with the API's defaults applied to absent conditions.
#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    /// The first of its addresses; the API gives the others no meaning.
    pub address: IpAddr,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
    pub node: Option<Box<str>>,
    pub hinted_zones: Box<[Box<str>]>,
    pub hinted_nodes: Box<[Box<str>]>,
}
