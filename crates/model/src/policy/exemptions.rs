//! What no node policy can deny, since the node could not recover without it.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use crate::labels::{Requirement, Selector, Test};
use crate::net::Protocol::{Tcp, Udp};
use crate::objects::policy::Direction::{Egress, Ingress};
use crate::objects::policy::{Action, Block, Direction, Kind, Peer, PolicyName, Port, Rule, RuleName, Tier};
use crate::objects::{Name, Node};
use crate::settings::Settings;

const SERVER_ROLES: [&str; 3] = [
    "node-role.kubernetes.io/control-plane",
    "node-role.kubernetes.io/master",
    "node-role.kubernetes.io/etcd",
];
const API: u16 = 6443;
const ETCD: Port = Port::Range(Tcp as u8, 2379, 2380);
/// RKE2's workers reach their servers through this port too.
const SUPERVISOR: u16 = 9345;
const PROXY_HEALTH: u16 = 10_256;
const VRRP: u8 = 112;

/// `servers` are the API servers' own addresses, and `dialled` all by which this node reaches one.
pub fn of_node(
    node: &Node,
    settings: &Settings,
    servers: &BTreeSet<SocketAddr>,
    dialled: &BTreeSet<SocketAddr>,
) -> Vec<Rule> {
    let mut rules = Exemptions(Vec::new());
    let at = |socket: &SocketAddr| Peer::Block(Block::whole(socket.ip()));
    for socket in dialled {
        rules.add("the API server", &[Egress], Some(vec![at(socket)]), [socket.port(), SUPERVISOR].map(tcp));
    }
    // By label too, since a server that is down is in no EndpointSlice.
    let with_role =
        |key: &str| Peer::Nodes(Selector(vec![Requirement { key: key.into(), test: Test::Exists }]));
    let control_plane: Vec<_> = servers.iter().map(at).chain(SERVER_ROLES.map(with_role)).collect();
    let api_ports = BTreeSet::from_iter(servers.iter().map(SocketAddr::port).chain([API, SUPERVISOR]));
    let api_ports: Vec<_> = api_ports.into_iter().map(tcp).collect();
    rules.add("the API server", &[Egress], Some(control_plane.clone()), api_ports.clone());

    let is_listed = node.addresses().any(|own| servers.iter().any(|server| server.ip() == own));
    if is_listed || SERVER_ROLES.iter().any(|role| node.labels.get(role).is_some()) {
        let clients = dialled.iter().map(at).chain([Peer::RemoteNodes]).collect();
        rules.add("the API server", &[Ingress], Some(clients), api_ports);
        rules.add("etcd", &[Ingress], Some(control_plane), [ETCD]);
        rules.add("etcd", &[Egress], None, [ETCD]);
    }

    let (both, nodes) = (&Direction::BOTH, || Some(vec![Peer::RemoteNodes]));
    let tunnels = [settings.tunnel_port, settings.encryption.port].map(|port| Port::one(Udp, port));
    rules.add("the tunnel", both, nodes(), tunnels);
    rules.add("probes", both, nodes(), [Port::Range(Port::ICMP, 8, 8), Port::Range(Port::ICMPV6, 128, 128)]);
    let health = [settings.health_port, PROXY_HEALTH].map(tcp);
    rules.add("health checks", &[Ingress], None, health);
    rules.add("the VIP", both, None, [Port::all_of(VRRP)]);
    for router in &settings.bgp.peers {
        let peer = Peer::Block(Block::whole(router.address));
        rules.add("BGP", &[Egress], Some(vec![peer]), [tcp(router.port)]);
    }
    let discovery = [Port::Range(Port::ICMPV6, 130, 137), Port::Range(Port::ICMPV6, 143, 143)];
    rules.add("neighbour discovery", both, None, discovery);
    rules.add("DHCP", &[Egress], None, [67, 547].map(|port| Port::one(Udp, port)));
    rules.add("DHCP", &[Ingress], None, [68, 546].map(|port| Port::one(Udp, port)));
    rules.0
}

fn tcp(port: u16) -> Port {
    Port::one(Tcp, port)
}

struct Exemptions(Vec<Rule>);

impl Exemptions {
    fn add(
        &mut self,
        title: &str,
        directions: &[Direction],
        peers: Option<Vec<Peer>>,
        ports: impl Into<Vec<Port>>,
    ) {
        let (peers, ports) = (peers.map(Arc::from), ports.into());
        for &direction in directions {
            let name = RuleName {
                policy: PolicyName { name: Name::default(), kind: Kind::CiliumClusterwide },
                tier: Tier::Exempt,
                priority: 0,
                direction,
                list: Box::default(),
                index: 0,
                title: title.into(),
            };
            let (peers, ports) = (peers.clone(), ports.clone());
            self.0.push(Rule { name: name.into(), action: Action::Allow, peers, ports, condition: None });
        }
    }
}
