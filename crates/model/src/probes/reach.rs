//! Whether pods' packets reach each of a sample of peers, and if not, why.

use std::time::Duration;

use super::{FAST, Paths, Probe, Probes, SLOW, Transport, rendezvous_score};
use crate::net::Family;
use crate::network::{Facts, Path, Peer};
use crate::reason::Reason;
use crate::report::{PeerReport, Problem, Reach};
use crate::settings::Settings;

/// How many peers a node reports on, however large the cluster.
pub(super) const SAMPLE: usize = 16;

struct Watched {
    peer: Peer,
    pod_path: Vec<Probe>,
    underlay: Option<Probe>,
    reach: Reach,
    /// What is lost, if other probes pass.
    filtered: Option<Transport>,
}

#[derive(Default)]
pub struct Reachability(Vec<Watched>);

impl Reachability {
    pub fn set_peers(&mut self, facts: &Facts, peers: &[Peer]) {
        // Each node draws another sample, and a node that joins displaces one member at most.
        let mut sample: Vec<_> = peers.iter().collect();
        sample.sort_by_cached_key(|peer| rendezvous_score(&facts.me.name, &peer.name.name));
        sample.truncate(SAMPLE);
        sample.sort_by_key(|peer| &peer.name);

        let watch = |peer: &Peer| {
            let own = facts.underlay.iter().find(|own| Family::of(**own).has(peer.underlay));
            let known = self.0.iter().find(|known| known.peer.name == peer.name);
            Watched {
                pod_path: Probe::along_pod_path(facts, peer).flat_map(Probe::by_each_transport).collect(),
                underlay: own.map(|own| Probe::echo(*own, peer.underlay)),
                reach: known.map_or(Reach::Probing, |known| known.reach),
                filtered: known.and_then(|known| known.filtered),
                peer: peer.clone(),
            }
        };
        self.0 = sample.into_iter().map(watch).collect();
    }

    pub fn advance(&mut self, probes: &mut Probes, now: Duration) {
        for watched in &mut self.0 {
            let interval = if watched.reach == Reach::Reached { SLOW } else { FAST };
            let standings: Vec<_> =
                watched.pod_path.iter().map(|probe| probes.watch(*probe, interval, now)).collect();
            // The node's own address matters only for telling why the pod path fails.
            let underlay = watched.underlay.filter(|_| standings.iter().any(|standing| standing.misses > 0));
            let node_answers = underlay.is_some_and(|probe| probes.watch(probe, FAST, now).hits > 0);
            let with = |transport| {
                let all = watched.pod_path.iter().zip(&standings);
                all.filter(move |(probe, _)| probe.transport == transport).map(|(_, standing)| standing)
            };
            let some_pass =
                Transport::ALL.into_iter().any(|transport| with(transport).all(|standing| standing.hits > 0));
            let is_lost =
                |transport: &Transport| some_pass && with(*transport).any(|standing| standing.has_failed());
            watched.filtered = Transport::ALL.into_iter().find(is_lost);
            watched.reach = match standings.iter().any(|standing| standing.has_failed()) {
                true if node_answers || some_pass => Reach::Blocked,
                true => Reach::Silent,
                false if standings.iter().all(|standing| standing.ever_answered) => Reach::Reached,
                false => Reach::Probing,
            };
        }
    }

    pub fn reports(&self, paths: &Paths, settings: &Settings) -> Vec<PeerReport> {
        let report = |Watched { peer, reach, filtered, .. }: &Watched| PeerReport {
            node: peer.name.to_string(),
            underlay: peer.underlay,
            path: peer.path.to_string(),
            why: paths.why(peer).into(),
            reach: *reach,
            problem: explain(peer, *reach, *filtered, settings),
        };
        self.0.iter().map(report).collect()
    }
}

fn explain(
    Peer { name, underlay, path, key, wireguard_port, .. }: &Peer,
    reach: Reach,
    filtered: Option<Transport>,
    settings: &Settings,
) -> Option<Problem> {
    const ROLLOUT: &str = "let the rollout finish; if it has, see that node's agent";
    let allow = |port| format!("allow UDP port {port} between all nodes, in both directions");
    let (lost, fix) = match path {
        Path::None if key.is_some() => {
            return Some(Problem::new(
                Reason::PeerKeyShared,
                format!("node {name} has the same WireGuard key as another Node, so its traffic is dropped"),
                "remove the annotation bootlace.io/wireguard-key from both, and each makes a new key",
            ));
        }
        Path::None => {
            let message = format!("node {name} has published no WireGuard key, so its traffic is dropped");
            return Some(Problem::new(Reason::PeerWithoutKey, message, ROLLOUT));
        }
        _ if let Some(transport) = filtered => (
            format!("{transport} between pod addresses is lost on the {path} path, while other packets pass"),
            format!(
                "if the agents are being upgraded, let that finish; else allow {transport} between pod addresses in the network's firewalls"
            ),
        ),
        Path::WireGuard => (
            format!("not through WireGuard on UDP port {wireguard_port}"),
            format!("{}; without kernel WireGuard its agent must be running too", allow(*wireguard_port)),
        ),
        Path::Tunnel => {
            (format!("VXLAN on UDP port {} is blocked", settings.tunnel_port), allow(settings.tunnel_port))
        }
        Path::Native | Path::NativeOrTunnel => (
            "packets between pod addresses are lost".into(),
            "have the network route each pod block to its node and allow pod addresses as sources, \
             or use routingMode: tunnel"
                .into(),
        ),
    };
    match reach {
        Reach::Reached | Reach::Probing => None,
        Reach::Blocked => Some(Problem::new(
            Reason::PodPathBlocked,
            format!("node {name} answers at {underlay}, but {lost}"),
            fix,
        )),
        Reach::Silent => Some(Problem::new(
            Reason::PeerSilent,
            format!("node {name} answers neither at {underlay} nor on the pod network"),
            format!("see that it is up; if it is, {fix}"),
        )),
    }
}

#[test]
fn a_lost_peer_is_explained_by_who_encrypts() {
    let key = Some(crate::network::PublicKey([2; 32]));
    for (path, key, reason, words) in [
        (Path::WireGuard, key, Reason::PodPathBlocked, "WireGuard on UDP port 51871"),
        (Path::None, None, Reason::PeerWithoutKey, "node n2 has published no"),
        (Path::None, key, Reason::PeerKeyShared, "node n2 has the same"),
        (Path::Tunnel, None, Reason::PodPathBlocked, "VXLAN on UDP port 8472"),
    ] {
        let name = crate::objects::Name::new("", "n2");
        let peer = Peer {
            name,
            underlay: [172, 30, 0, 2].into(),
            pod_cidrs: Vec::new(),
            key,
            wireguard_port: 51871,
            path,
        };
        let problem = explain(&peer, Reach::Blocked, None, &Settings::default()).unwrap();
        assert!(problem.reason == reason && problem.message.contains(words), "{problem:?}");
    }
}
