//! Debian's BGP daemons, each with every node as a neighbour. Between them they cover the kinds of session.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use serde_json::{Value, json};

use crate::{Family, Lab, Machine, items, wait_for};

pub const NODES_ASN: u32 = 4_200_000_001;
const PASSWORD: &str = "open sesame";

/// Each with its next hops.
pub type Routes = BTreeMap<IpNet, BTreeSet<IpAddr>>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Router {
    /// On the gateway, which then spreads connections by ECMP. eBGP over IPv4, with a password and BFD.
    Bird,
    /// On `outside`. iBGP over IPv6, with BFD.
    Frr,
    /// On `internet`. eBGP beyond the gateway, on a port of its own.
    GoBgp,
}

impl Router {
    pub const ALL: [Self; 3] = [Self::Bird, Self::Frr, Self::GoBgp];

    pub fn machine(self, lab: &Lab) -> Machine<'_> {
        match self {
            Self::Bird => lab.switch(),
            Self::Frr => lab.outside(),
            Self::GoBgp => lab.internet(),
        }
    }

    /// Its entry of `bgp.peers`.
    pub fn peer(self, lab: &Lab) -> Value {
        let address = self.machine(lab).ip_in(if self == Self::Frr { Family::V6 } else { Family::V4 });
        match self {
            Self::Bird => {
                json!({"address": address, "asn": 4_200_000_000u32, "passwordSecret": "router", "bfd": true})
            }
            Self::Frr => json!({"address": address, "asn": NODES_ASN, "bfd": true}),
            Self::GoBgp => {
                json!({"address": address, "asn": 65_000, "port": 1790, "ebgpMultihop": true, "holdTime": "1m"})
            }
        }
    }

    pub fn start(self, lab: &Lab) -> Result<()> {
        let machine = self.machine(lab);
        let each = |family, line: &dyn Fn(u8, IpAddr) -> String| {
            String::from_iter(lab.nodes().iter().map(|node| line(node.number, node.ip_in(family))))
        };
        match self {
            Self::Bird => {
                let metadata = json!({"name": "router", "namespace": "kube-system"});
                let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"password": format!("{PASSWORD}\n")}});
                lab.namespace("kube-system").and_then(|()| lab.api()?.apply(&secret))?;
                machine.net()?.sysctl("ipv4/fib_multipath_hash_policy", "1")?;
                machine.net()?.sysctl("ipv6/fib_multipath_hash_policy", "1")?;
                let neighbours = each(Family::V4, &|number, address| {
                    format!("protocol bgp n{number} from node {{ neighbor {address} as {NODES_ASN}; }}\n")
                });
                machine.write("/etc/bird.conf", BIRD.replace("PASSWORD", PASSWORD) + &neighbours)?;
                machine.sh("mkdir -p /run/bird")?;
                machine.add_service("bird", ["bird", "-d", "-c", "/etc/bird.conf"])?;
            }
            Self::Frr => {
                let neighbours =
                    each(Family::V6, &|_, address| format!("neighbor {address} peer-group nodes\n"));
                machine.write(
                    "/etc/frr/bgpd.conf",
                    FRR.replace("ASN", &NODES_ASN.to_string()).replace("NEIGHBOURS", &neighbours),
                )?;
                machine.sh("mkdir -p /run/frr; echo frrvty:x:9000:root >> /etc/group; touch /etc/frr/zebra.conf /etc/frr/bfdd.conf")?;
                for (daemon, flags) in
                    [("zebra", ""), ("bfdd", ""), ("bgpd", "--no_kernel -f /etc/frr/bgpd.conf")]
                {
                    let command = format!("/usr/lib/frr/{daemon} -u root -g root --log stdout {flags}");
                    machine.add_service(daemon, command.split_whitespace())?;
                    wait_for(daemon, || machine.sh(&format!("test -e /run/frr/{daemon}.vty")))?;
                }
            }
            Self::GoBgp => {
                let neighbours = each(Family::V4, &|_, address| {
                    GOBGP_NEIGHBOUR
                        .replace("ADDRESS", &address.to_string())
                        .replace("ASN", &NODES_ASN.to_string())
                });
                machine.write("/etc/gobgpd.toml", GOBGP.to_owned() + &neighbours)?;
                machine.add_service("gobgpd", ["gobgpd", "-f", "/etc/gobgpd.toml"])?;
            }
        }
        wait_for("the router", || self.routes(lab)).map(drop)
    }

    /// What it has learnt from the nodes.
    pub fn routes(self, lab: &Lab) -> Result<Routes> {
        let ask = |command: String| -> Result<Value> {
            Ok(serde_json::from_str(&self.machine(lab).sh(&command)?)?)
        };
        let mut routes = Routes::new();
        for version in [4, 6] {
            let mut add = |route: &str, hop: &Value| -> Result<()> {
                let route = route.parse().or_else(|_| route.parse::<IpAddr>().map(IpNet::from))?;
                routes
                    .entry(route)
                    .or_default()
                    .insert(hop.as_str().with_context(|| format!("{route} has no next hop"))?.parse()?);
                Ok(())
            };
            if self == Self::Bird {
                for route in items(&ask(format!(
                    "birdc show status > /dev/null; ip -{version} -json route show proto bird"
                ))?) {
                    let hops = route.get("nexthops").map_or(std::slice::from_ref(route), items);
                    hops.iter().try_for_each(|hop| {
                        add(route["dst"].as_str().unwrap_or_default(), &hop["gateway"])
                    })?;
                }
                continue;
            }
            let table = match self {
                Self::Frr => {
                    ask(format!("vtysh -c 'show bgp ipv{version} unicast json' 2> /dev/null"))?["routes"]
                        .take()
                }
                _ => ask(format!("gobgp global rib -a ipv{version} --json"))?,
            };
            for (route, paths) in table.as_object().into_iter().flatten() {
                for path in items(paths) {
                    let of_gobgp =
                        items(&path["attrs"]).iter().find_map(|attribute| attribute.get("nexthop"));
                    add(route, of_gobgp.unwrap_or(&path["nexthops"][0]["ip"]))?;
                }
            }
        }
        Ok(routes)
    }

    /// Waits until it has `route` by exactly these nodes.
    pub fn await_route(self, lab: &Lab, route: impl Into<IpNet>, nodes: &[u8]) -> Result<()> {
        let route = route.into();
        let expected =
            BTreeSet::from_iter(nodes.iter().map(|number| lab.node(*number).ip_in(Family::of(route.addr()))));
        wait_for(&format!("{self:?} to route {route} by {nodes:?}"), || {
            let hops = self.routes(lab)?.remove(&route).unwrap_or_default();
            ensure!(hops == expected, "it has {hops:?}");
            Ok(())
        })
    }
}

/// Graceful restart and BFD's timers are at their defaults, here and in FRR.
const BIRD: &str = r#"router id 172.30.0.254;
log stderr all;
protocol device {}
protocol bfd {}
protocol kernel { ipv4 { export all; }; merge paths on; }
protocol kernel { ipv6 { export all; }; merge paths on; }
template bgp node {
    local as 4200000000; passive; password "PASSWORD"; bfd on; error wait time 1, 2;
    ipv4 { import all; export none; };
    ipv6 { import all; export none; };
}
"#;

const FRR: &str = "router bgp ASN
bgp router-id 172.30.0.200
neighbor nodes peer-group
neighbor nodes remote-as internal
neighbor nodes bfd
NEIGHBOURS
address-family ipv6 unicast
neighbor nodes activate
exit-address-family
";

const GOBGP: &str = "global.config = { as = 65000, router-id = '198.51.100.10', port = 1790 }\n";
const GOBGP_NEIGHBOUR: &str = "[[neighbors]]
config = { neighbor-address = 'ADDRESS', peer-as = ASN }
transport.config = { passive-mode = true }
ebgp-multihop.config = { enabled = true, multihop-ttl = 8 }
graceful-restart.config = { enabled = true }
afi-safis = [
    { config = { afi-safi-name = 'ipv4-unicast' }, mp-graceful-restart = { config = { enabled = true } } },
    { config = { afi-safi-name = 'ipv6-unicast' }, mp-graceful-restart = { config = { enabled = true } } },
]
";
