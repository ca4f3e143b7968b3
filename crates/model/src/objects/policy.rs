//! The one form that every policy API is lowered to: ordered rules that allow, deny or pass.

use std::fmt;
use std::sync::Arc;

use ipnet::IpNet;

use super::{Flaws, Name};
use crate::dns_patterns::Patterns;
use crate::labels::{Labels, Selector, Test};
use crate::net::Protocol;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    NetworkPolicy,
    Cilium,
    CiliumClusterwide,
    Cluster,
    Admin,
    BaselineAdmin,
    Calico,
    CalicoGlobal,
}

/// How the API server serves a kind.
#[derive(Clone, Copy)]
pub struct Resource {
    pub kind: &'static str,
    pub plural: &'static str,
    /// Each with its group, the newest first.
    pub api_versions: &'static [&'static str],
}

impl Resource {
    pub const CIDR_GROUPS: Self = Self {
        kind: "CiliumCIDRGroup",
        plural: "ciliumcidrgroups",
        api_versions: &["cilium.io/v2", "cilium.io/v2alpha1"],
    };

    /// The name of its CustomResourceDefinition.
    pub fn crd(&self) -> String {
        format!("{}.{}", self.plural, self.api_versions[0].split('/').next().unwrap_or_default())
    }

    pub fn is(&self, api_version: &str, kind: &str) -> bool {
        self.kind == kind && self.api_versions.contains(&api_version)
    }
}

impl Kind {
    pub const ENFORCED: [Self; 4] =
        [Self::NetworkPolicy, Self::Cilium, Self::CiliumClusterwide, Self::Cluster];
    /// These are only reported.
    pub const FOREIGN: [Self; 4] = [Self::Admin, Self::BaselineAdmin, Self::Calico, Self::CalicoGlobal];

    pub fn all() -> impl Iterator<Item = Self> {
        Self::ENFORCED.into_iter().chain(Self::FOREIGN)
    }

    pub fn resource(self) -> Resource {
        const CILIUM: &[&str] = &["cilium.io/v2"];
        const CLUSTER: &[&str] = &["policy.networking.k8s.io/v1beta1", "policy.networking.k8s.io/v1alpha2"];
        const ADMIN: &[&str] = &["policy.networking.k8s.io/v1alpha1"];
        const CALICO: &[&str] = &["crd.projectcalico.org/v1"];
        let (kind, plural, api_versions) = match self {
            Self::NetworkPolicy => ("NetworkPolicy", "networkpolicies", &["networking.k8s.io/v1"][..]),
            Self::Cilium => ("CiliumNetworkPolicy", "ciliumnetworkpolicies", CILIUM),
            Self::CiliumClusterwide => {
                ("CiliumClusterwideNetworkPolicy", "ciliumclusterwidenetworkpolicies", CILIUM)
            }
            Self::Cluster => ("ClusterNetworkPolicy", "clusternetworkpolicies", CLUSTER),
            Self::Admin => ("AdminNetworkPolicy", "adminnetworkpolicies", ADMIN),
            Self::BaselineAdmin => ("BaselineAdminNetworkPolicy", "baselineadminnetworkpolicies", ADMIN),
            Self::Calico => ("NetworkPolicy", "networkpolicies", CALICO),
            Self::CalicoGlobal => ("GlobalNetworkPolicy", "globalnetworkpolicies", CALICO),
        };
        Resource { kind, plural, api_versions }
    }

    pub fn is_namespaced(self) -> bool {
        matches!(self, Self::NetworkPolicy | Self::Cilium | Self::Calico)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let maker = if matches!(self, Self::Calico | Self::CalicoGlobal) { "Calico's " } else { "" };
        write!(f, "{maker}{}", self.resource().kind)
    }
}

/// Sorts by namespace first, so the cluster-wide policies lead.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PolicyName {
    pub name: Name,
    pub kind: Kind,
}

/// A plain NetworkPolicy goes without its kind.
impl fmt::Display for PolicyName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            Kind::NetworkPolicy => write!(f, "{}", self.name),
            kind => write!(f, "{kind} {}", self.name),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
pub enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::Ingress, Self::Egress];
}

impl fmt::Display for Direction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ingress => "ingress",
            Self::Egress => "egress",
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policy {
    pub uid: Box<str>,
    pub specs: Vec<Spec>,
    pub flaws: Flaws,
    /// The parts that are valid, and that Bootlace cannot enforce. They allow nothing.
    pub unsupported: Flaws,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Spec {
    pub subjects: Subjects,
    /// Where it denies all that no rule of the Admin or NetworkPolicy tier decides.
    pub isolates: Vec<Direction>,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Subjects {
    Pods(PodSelector),
    Nodes(Selector),
}

impl Spec {
    pub fn rules(&self, direction: Direction) -> impl Iterator<Item = &Rule> {
        self.rules.iter().filter(move |rule| rule.name.direction == direction)
    }

    pub fn affects(&self, direction: Direction) -> bool {
        self.isolates.contains(&direction) || self.rules(direction).next().is_some()
    }
}

/// Unlike in the APIs, an empty list matches nothing.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Rule {
    pub name: Arc<RuleName>,
    pub action: Action,
    /// `None` is anyone.
    pub peers: Option<PeerSelector>,
    pub ports: Vec<Port>,
    pub condition: Option<Condition>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    Allow,
    Deny,
    /// Skips the rest of its tier.
    Pass,
}

/// Narrows a rule that allows egress.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Condition {
    /// The pod has looked the peer's address up by one of these names.
    Named(Patterns),
    /// The traffic is DNS, and asks for one of these names.
    Lookup(Patterns),
}

/// From the first to be evaluated to the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tier {
    /// What a node needs to recover, which no policy may deny.
    Exempt,
    Admin,
    /// Cilium's policies are in it too.
    NetworkPolicy,
    Baseline,
}

/// Where a rule is written.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RuleName {
    pub policy: PolicyName,
    pub tier: Tier,
    pub priority: u16,
    pub direction: Direction,
    /// As in `specs[0].egressDeny`.
    pub list: Box<str>,
    pub index: usize,
    /// The name that its author gave it, if any.
    pub title: Box<str>,
}

impl fmt::Display for RuleName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { policy, tier, priority, list, index, title, .. } = self;
        if *tier == Tier::Exempt {
            return write!(f, "the exemption for {title}");
        }
        write!(f, "{policy} {list}[{index}]")?;
        if !title.is_empty() {
            write!(f, " {title:?}")?;
        }
        match policy.kind {
            Kind::Cluster => write!(f, " ({tier:?} tier, priority {priority})"),
            _ => Ok(()),
        }
    }
}

/// A rule's `from` or `to` list.
pub type PeerSelector = Arc<[Peer]>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Peer {
    Pods(PodSelector),
    /// The addresses in nodes' pod CIDRs that no known Pod has.
    UnknownPods,
    /// Whoever has such an address.
    Block(Block),
    /// Such an address, unless it is a pod's or a node's. This is what Cilium means by a CIDR.
    Outside(Block),
    LocalNode,
    RemoteNodes,
    Nodes(Selector),
    /// This and the next stand for other peers, which depend on further objects.
    CidrGroups {
        groups: Reference,
        except: Vec<IpNet>,
    },
    /// An empty namespace is any.
    Services {
        namespace: Box<str>,
        services: Reference,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Reference {
    Named(Box<str>),
    Selected(Selector),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Block {
    pub range: IpNet,
    pub except: Vec<IpNet>,
}

impl Block {
    pub fn whole(range: impl Into<IpNet>) -> Self {
        Self { range: range.into(), except: Vec::new() }
    }

    pub fn contains(&self, net: &IpNet) -> bool {
        self.range.contains(net) && !self.except.iter().any(|hole| hole.contains(net))
    }
}

/// Matches the pods that meet all of its requirements.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PodSelector(pub Vec<(Attribute, Test)>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Attribute {
    Namespace,
    ServiceAccount,
    Label(Box<str>),
    NamespaceLabel(Box<str>),
}

impl PodSelector {
    pub fn of_namespace(namespace: &str) -> Self {
        Self(vec![(Attribute::Namespace, Test::In(vec![namespace.into()]))])
    }

    /// `attribute` says what the selector's keys are of.
    pub fn and(mut self, attribute: fn(Box<str>) -> Attribute, selector: Selector) -> Self {
        self.0.extend(selector.0.into_iter().map(|it| (attribute(it.key), it.test)));
        self
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Port {
    /// Every protocol, those without ports included.
    Any,
    /// Of the IP protocol with this number. ICMP's types count as its ports.
    Range(u8, u16, u16),
    /// Whichever port of the receiving pod has this name, and this protocol if there is one.
    Named(Option<Protocol>, Box<str>),
}

impl Port {
    pub const ICMP: u8 = 1;
    pub const ICMPV6: u8 = 58;

    pub fn one(protocol: Protocol, port: u16) -> Self {
        Self::Range(protocol as u8, port, port)
    }

    pub fn all_of(protocol: u8) -> Self {
        Self::Range(protocol, 0, u16::MAX)
    }
}

/// A CiliumCIDRGroup.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CidrGroup {
    pub uid: Box<str>,
    pub labels: Labels,
    pub ranges: Vec<IpNet>,
    pub flaws: Flaws,
}
