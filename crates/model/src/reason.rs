//! Why something is wrong, in one word. Users see these names in `status`, Events and metrics, so none changes.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    /// Fails `status`.
    Error,
    /// Fails `status` too, but every start-up passes through it, so it gets an Event only if it lasts.
    Transient,
    /// Shown, while the node stays healthy.
    Warning,
}

macro_rules! reasons {
    ($($name:ident: $severity:ident,)*) => {
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum Reason {
            $($name,)*
            /// From the report of another release.
            #[serde(untagged)]
            Other(String),
        }

        impl Reason {
            pub fn as_str(&self) -> &str {
                match self {
                    $(Self::$name => stringify!($name),)*
                    Self::Other(name) => name,
                }
            }

            pub fn severity(&self) -> Severity {
                match self {
                    $(Self::$name => Severity::$severity,)*
                    Self::Other(_) => Severity::Error,
                }
            }
        }
    };
}

reasons! {
    // The agent's start-up stages.
    KernelUnsupported: Error,
    ApiSearching: Transient,
    ApiNotFound: Error,
    NodeMissing: Error,
    NoPodRange: Transient,
    PodRangeTooSmall: Error,
    PodRangeConflict: Error,
    NotListed: Transient,
    DatapathFailed: Error,
    CniInstallFailed: Error,
    CniConfigShadowed: Error,
    PortmapMissing: Error,
    KubeletSeesNoNetwork: Transient,

    // The API server and its objects.
    WatchForbidden: Error,
    WatchFailed: Error,
    WrongApiHint: Warning,
    ApiEndpointsNotSaved: Warning,
    MalformedObject: Error,
    NetworkUnavailable: Error,

    // Settings.
    BadSetting: Error,
    SettingsMissing: Error,

    // The node's own network.
    NoNodeAddress: Error,
    NoCommonFamily: Error,
    PeerNotOnLink: Error,
    RouteFailed: Error,
    DeviceNotServed: Error,
    PodOutsideBlock: Error,
    UnreadableLease: Error,
    EndpointUnknown: Error,
    EndpointFailed: Error,
    PodRangeExhausted: Error,
    CniNotUsed: Error,
    StateNotSaved: Error,
    MapFull: Error,
    MapWriteFailed: Error,
    PolicyNotProgrammed: Error,
    PolicyNotEnforced: Error,
    DnsProxyFailed: Error,
    FirewallBlocks: Error,
    Firewalld: Warning,
    MoreProblems: Error,

    // Probes of peers.
    PeerSilent: Error,
    PodPathBlocked: Error,
    PathMtuTooSmall: Error,
    PeerKeyShared: Error,
    PeerWithoutKey: Error,
    NativePathLost: Warning,
    TunnelLost: Warning,

    // Services. A refused claim is its owner's mistake, so it does not fail the node.
    AddressRefused: Warning,
    ExternalIPRestricted: Warning,
    HealthCheckPortTaken: Warning,

    // Node and LoadBalancer IPAM.
    PoolFailed: Error,
    PoolExhausted: Error,
    AddressConflict: Error,
    AddressUnavailable: Error,
    AddressWithdrawn: Error,
    BadRequest: Error,
    ServedElsewhere: Error,

    // Announcing LoadBalancer addresses. An agent of an older release passes for another host.
    AddressClaimedElsewhere: Transient,
    AnnouncingFailed: Error,
    BgpSessionDown: Transient,
    BfdDown: Transient,
    BgpNoGracefulRestart: Warning,

    // Flows, without which traffic still passes.
    BadMetric: Warning,
    FlowPortTaken: Warning,
    FlowsNotExported: Warning,
    NoFlows: Warning,

    // The control-plane VIP. Any host on the link can cause ignored advertisements.
    VipBootCycle: Error,
    VipProcessDown: Error,
    VipReportUnreadable: Error,
    VipUnusable: Error,
    VipContested: Error,
    VipHeldTwice: Error,
    VipNotHeld: Error,
    VipNotBalanced: Error,
    VipHealthFailing: Warning,
    VipNotInCertificate: Warning,
    VipAdvertsIgnored: Warning,

    // Found by `status` and the other commands, not by an agent.
    ClusterUnreachable: Error,
    Forbidden: Error,
    RequestFailed: Error,
    NotInstalled: Error,
    InstalledTwice: Error,
    NoNodes: Error,
    NoSuchNode: Error,
    NodeLost: Error,
    NodeUnreachable: Error,
    NodeNotReady: Error,
    NoAgent: Error,
    ImageUnavailable: Error,
    AgentNotRunning: Error,
    AgentExited: Error,
    AgentNotReady: Error,
    AgentUnreachable: Error,
    NoReport: Error,
    ReportUnreadable: Error,
    ReportStale: Error,
    Starting: Error,
    PeerNotProbed: Error,
    RolloutPending: Error,
    RolloutInProgress: Error,
    ProbePodFailed: Error,
    Interrupted: Error,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

#[test]
fn a_reason_is_stored_as_its_name_and_an_unknown_one_is_kept() {
    for (reason, json) in [(Reason::MapFull, r#""MapFull""#), (Reason::Other("Novel".into()), r#""Novel""#)] {
        assert_eq!(serde_json::to_string(&reason).unwrap(), json);
        assert_eq!(serde_json::from_str::<Reason>(json).unwrap(), reason);
    }
}
