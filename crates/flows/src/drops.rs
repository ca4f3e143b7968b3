//! Why packets are dropped, in words that a person can act on.

use std::sync::Arc;

use bootlace_model::policy::{PolicyName, RuleName};

use crate::api::flow::{DropReason, Explanation, TrafficDirection};

const MOST_POLICIES_NAMED: usize = 5;

#[derive(Clone, Debug)]
pub struct Denial {
    pub reason: &'static Reason,
    /// The rule that denies it. Most denials are for want of one that allows.
    pub rule: Option<Arc<RuleName>>,
    /// For a denial by policy, those that isolate the pod or the node.
    pub policies: Option<Arc<[PolicyName]>>,
    /// Whether ingress policy saw a node's address in place of the client's.
    pub source_nat: SourceNat,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SourceNat {
    None,
    /// A node has forwarded the packet under an address of its own.
    Forwarded,
    /// It has another node's address, as that node's sockets and its masqueraded pods both do.
    Possible,
}

#[derive(Debug)]
pub struct Reason {
    /// The datapath's.
    pub name: &'static str,
    /// The direction in which policy denied it, if that is the reason.
    pub policy: Option<TrafficDirection>,
    /// The nearest of Cilium's reasons.
    pub(crate) nearest: DropReason,
    cause: &'static str,
    fix: &'static str,
}

const fn reason(name: &'static str, nearest: DropReason, cause: &'static str, fix: &'static str) -> Reason {
    Reason { name, policy: None, nearest, cause, fix }
}

/// The programs of a newer release may still be attached while this agent starts.
pub static UNKNOWN: Reason = reason(
    "unknown",
    DropReason::Unknown,
    "the datapath gave a reason that this agent does not know",
    "let the rollout finish",
);

static REASONS: [Reason; 20] = [
    Reason {
        policy: Some(TrafficDirection::Ingress),
        ..reason(
            "policy_ingress",
            DropReason::PolicyDenied,
            "no ingress rule of the destination allows this",
            "add an ingress rule for this source and port to a NetworkPolicy that selects the destination",
        )
    },
    Reason {
        policy: Some(TrafficDirection::Egress),
        ..reason(
            "policy_egress",
            DropReason::PolicyDenied,
            "no egress rule of the source allows this",
            "add an egress rule for this destination and port to a NetworkPolicy that selects the source",
        )
    },
    reason(
        "no_backend",
        DropReason::ServiceBackendNotFound,
        "the Service has no ready backend",
        "see that its selector matches pods and that they are ready; with internalTrafficPolicy: Local, one \
         must run on the client's node",
    ),
    reason(
        "no_local_backend",
        DropReason::ServiceBackendNotFound,
        "the Service has externalTrafficPolicy: Local, and no ready backend on this node",
        "have the load balancer check the Service's healthCheckNodePort, or use externalTrafficPolicy: Cluster",
    ),
    reason(
        "undefined_port",
        DropReason::IsAClusterip,
        "the address is a ClusterIP, but its Service has no such port or protocol",
        "dial the Service's port, not its targetPort; a ClusterIP does not answer ping",
    ),
    reason(
        "source_range",
        DropReason::DeniedByLbSrcRangeCheck,
        "the source is outside the Service's loadBalancerSourceRanges",
        "add the client's range to them",
    ),
    reason(
        "no_route",
        DropReason::StaleOrUnroutableIp,
        "no pod has this address, or there is no way to its node",
        "if the pod is gone, the client holds a stale address; else see `bootlace status`",
    ),
    reason(
        "spoofed_source",
        DropReason::InvalidSourceIp,
        "a pod sent from an address that is not its own",
        "have the pod masquerade what it forwards, or run it with hostNetwork",
    ),
    reason(
        "tunnel_port",
        DropReason::EncapsulationTrafficIsProhibited,
        "a pod sent to the UDP port of the nodes' tunnel",
        "move the application to another port, or change tunnelPort",
    ),
    reason(
        "foreign_tunnel",
        DropReason::UnknownSender,
        "a tunnelled packet did not come from the node that owns its source",
        "a few are normal while a node joins; else see that no NAT lies between the nodes, and that no other \
         cluster sends to this tunnelPort",
    ),
    reason(
        "tunnel_mtu",
        DropReason::IpFragmentationNotSupported,
        "the packet is too big for the tunnel",
        "restart pods that began with a higher MTU, and let ICMP reach the sender",
    ),
    reason(
        "no_key",
        DropReason::UnencryptedTraffic,
        "encryption is on, and the destination's node has no key",
        "see `bootlace status` for that node's agent",
    ),
    reason(
        "cleartext",
        DropReason::UnencryptedTraffic,
        "encryption is on, and this packet would cross the network between nodes without it",
        "let the rollout finish; if it has, find what sends from this address",
    ),
    reason(
        "no_free_port",
        DropReason::NoMappingForNatMasquerade,
        "the connection could not be tracked, as no source port was free",
        "have the client reuse its connections, or add backends",
    ),
    reason(
        "connection_limit",
        DropReason::NoMappingForNatMasquerade,
        "the client has used up its share of the node's connection table",
        "have the client close the connections that it does not need, or raise bpf.flows",
    ),
    reason(
        "bandwidth",
        DropReason::DropRateLimited,
        "the pod sends faster than its kubernetes.io/egress-bandwidth, past the qdisc that would slow it",
        "raise the annotation, or find what in the pod removes or bypasses the qdisc on eth0",
    ),
    reason(
        "no_connection",
        DropReason::ServiceBackendNotFound,
        "the packet is for a LoadBalancer address, and belongs to no connection that this node knows",
        "nothing, after the address has moved; if it lasts, have the router keep a connection on one node, or use DSR",
    ),
    reason(
        "no_dns_proxy",
        DropReason::PolicyDenied,
        "the pod's policy sends its lookups through the DNS proxy, which does not run",
        "see `bootlace status` for this node's agent",
    ),
    reason(
        "malformed",
        DropReason::InvalidPacketDropped,
        "the packet is not IP, or its headers are broken",
        "look at what the sender sends, with tcpdump",
    ),
    reason(
        "rewrite_failed",
        DropReason::ErrorWritingToPacket,
        "the kernel could not rewrite the packet",
        "see whether the node is short of memory",
    ),
];

impl Reason {
    pub fn named(name: &str) -> Option<&'static Self> {
        REASONS.iter().find(|reason| reason.name == name)
    }
}

impl Denial {
    pub(crate) fn nearest(&self) -> DropReason {
        if self.rule.is_some() { DropReason::PolicyDeny } else { self.reason.nearest }
    }

    pub(crate) fn policies(&self) -> &[PolicyName] {
        self.policies.as_deref().unwrap_or_default()
    }

    pub(crate) fn explanation(&self) -> Explanation {
        let named: Vec<_> =
            self.policies().iter().take(MOST_POLICIES_NAMED).map(PolicyName::to_string).collect();
        let isolation = match self.policies().len() - named.len() {
            0 if named.is_empty() => String::new(),
            0 => format!(", and it is isolated by {}", named.join(", ")),
            more => format!(", and it is isolated by {} and {more} more", named.join(", ")),
        };
        let Reason { name, cause, fix, .. } = *self.reason;
        let (cause, fix) = match &self.rule {
            Some(rule) => (
                format!("{rule} denies this"),
                "narrow that rule, since no later one can allow what it denies",
            ),
            None => (format!("{cause}{isolation}"), fix),
        };
        let (replaced, fix) = match self.source_nat {
            SourceNat::None => ("", fix),
            SourceNat::Forwarded => (
                "; a node has replaced the client's address with this one, so policy cannot tell who the client is",
                "set externalTrafficPolicy: Local to keep the client's address, or add an ingress rule for this \
                 address, which admits all whom that node forwards",
            ),
            SourceNat::Possible => (
                "; if the client is a pod that dialled a node's port, its node has replaced its address with this one",
                "have a pod dial the ClusterIP, which keeps its address, or add an ingress rule for this address",
            ),
        };
        Explanation { reason: name.into(), cause: format!("{cause}{replaced}"), fix: fix.into() }
    }
}

#[test]
fn a_drop_says_that_the_clients_address_was_replaced() {
    let name = PolicyName {
        name: bootlace_model::objects::Name::new("shop", "lockdown"),
        kind: bootlace_model::policy::Kind::NetworkPolicy,
    };
    let Explanation { cause, fix, .. } = Denial {
        reason: &REASONS[0],
        rule: None,
        policies: Some([name].into()),
        source_nat: SourceNat::Forwarded,
    }
    .explanation();
    assert!(cause.contains("isolated by shop/lockdown; a node has replaced the client's address"), "{cause}");
    assert!(fix.contains("externalTrafficPolicy: Local"), "{fix}");
}
