//! Ways in which other software undoes the agent's work on a node. The tests, the soak and the benchmark share them.

use anyhow::{Context, Result};

use crate::Node;
use crate::pins::PinnedMap;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Drift {
    ForwardingOff,
    UplinkForwardingOff,
    NeighboursFlushed,
    RoutesFlushed,
    RulesetFlushed,
    TableDormant,
    HostDeviceDeleted,
    HostDeviceDown,
    TunnelDeleted,
    TunnelDown,
    PodFilterRemoved,
    MapEntryDeleted,
    PinsDeleted,
    RunDirectoryEmptied,
}

use Drift::*;

/// Lists the host's ends of pods' veths.
const POD_DEVICES: &str = "ls /sys/class/net | grep '^lace[0-9a-f]'";
const MAP: &str = "frontends";

impl Drift {
    pub const ALL: [Self; 14] = [
        ForwardingOff,
        UplinkForwardingOff,
        NeighboursFlushed,
        RoutesFlushed,
        RulesetFlushed,
        TableDormant,
        HostDeviceDeleted,
        HostDeviceDown,
        TunnelDeleted,
        TunnelDown,
        PodFilterRemoved,
        MapEntryDeleted,
        PinsDeleted,
        RunDirectoryEmptied,
    ];

    pub fn title(self) -> &'static str {
        match self {
            ForwardingOff => "forwarding turned off",
            UplinkForwardingOff => "forwarding turned off on the uplink",
            NeighboursFlushed => "flushed neighbours",
            RoutesFlushed => "flushed routes",
            RulesetFlushed => "a flushed nftables ruleset",
            TableDormant => "a dormant nftables table",
            HostDeviceDeleted => "lace_host deleted",
            HostDeviceDown => "lace_host down",
            TunnelDeleted => "lace_vxlan deleted",
            TunnelDown => "lace_vxlan down",
            PodFilterRemoved => "a pod's tc filter removed",
            MapEntryDeleted => "a map entry deleted",
            PinsDeleted => "deleted pins",
            RunDirectoryEmptied => "/run/bootlace emptied",
        }
    }

    pub fn needs_tunnel(self) -> bool {
        matches!(self, TunnelDeleted | TunnelDown)
    }

    /// Whether [`Self::state`] stays the same while pods, Services and peers come and go.
    pub fn has_steady_state(self) -> bool {
        !matches!(
            self,
            NeighboursFlushed | RoutesFlushed | MapEntryDeleted | PinsDeleted | RunDirectoryEmptied
        )
    }

    pub fn inject(self, node: &Node) -> Result<()> {
        let script = match self {
            ForwardingOff => {
                "cd /proc/sys/net; echo 1 > ipv4/conf/lace_host/rp_filter
                 echo 0 | tee ipv4/ip_forward ipv6/conf/all/forwarding"
            }
            UplinkForwardingOff => "echo 0 > /proc/sys/net/ipv4/conf/eth0/forwarding",
            // A flush fails if the agent refills what it empties.
            NeighboursFlushed => "ip neighbour flush nud all || true",
            RoutesFlushed => "ip -4 route flush metric 8472 || true; ip -6 route flush metric 8472 || true",
            RulesetFlushed => "nft flush ruleset",
            TableDormant => "nft 'add table inet bootlace { flags dormant; }'",
            HostDeviceDeleted => "ip link delete lace_host",
            HostDeviceDown => "ip link set lace_host down",
            TunnelDeleted => "ip link delete lace_vxlan",
            TunnelDown => "ip link set lace_vxlan down",
            // Of the first pod that is still there, if any.
            PodFilterRemoved => &format!(
                "for pod in $({POD_DEVICES}); do tc filter delete dev $pod ingress && break; done; true"
            ),
            MapEntryDeleted => return PinnedMap::named(node, MAP)?.delete_one_entry(),
            // A rename is one step, whereas the agent could refill a directory that is being emptied.
            PinsDeleted => "cd /sys/fs/bpf; mv bootlace deleted; rm -r deleted",
            RunDirectoryEmptied => "rm -rf /run/bootlace/* || true",
        };
        node.sh(script).map(drop).with_context(|| format!("injecting {}", self.title()))
    }

    /// The part of the node that this drift changes, as text. It is mended once that reads as before.
    pub fn state(self, node: &Node) -> Result<String> {
        let script = match self {
            ForwardingOff => {
                "cd /proc/sys/net; grep . ipv4/ip_forward ipv6/conf/all/forwarding ipv4/conf/lace_host/rp_filter"
            }
            UplinkForwardingOff => "cat /proc/sys/net/ipv4/conf/eth0/forwarding",
            // A device that is made again may have another MAC address.
            NeighboursFlushed => "ip neighbour show nud permanent | cut -d' ' -f1-3 | sort",
            RoutesFlushed => "ip -4 route show metric 8472 | sort; ip -6 route show metric 8472 | sort",
            RulesetFlushed | TableDormant => "nft --stateless list table inet bootlace",
            HostDeviceDeleted | HostDeviceDown => "ip -brief address show up dev lace_host scope global",
            TunnelDeleted | TunnelDown => "ip -brief link show up | grep -o lace_vxlan || true",
            PodFilterRemoved => &format!(
                "for pod in $({POD_DEVICES}); do tc filter show dev $pod ingress | grep -q bpf || echo $pod; done"
            ),
            MapEntryDeleted => {
                let mut keys = PinnedMap::named(node, MAP)?.keys()?;
                keys.sort();
                return Ok(keys.iter().map(|key| format!("{key:02x?}\n")).collect());
            }
            // Links are named by their devices' indexes, which may change.
            PinsDeleted => "cd /sys/fs/bpf/bootlace; ls maps; ls links | wc -l",
            RunDirectoryEmptied => "cd /run/bootlace; ls agent.sock; ls leases",
        };
        node.sh(script)
    }
}
