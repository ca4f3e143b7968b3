//! Whether pods' packets reach each of a sample of peers, and if not, why.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::probe::{Outcome, Probe, Transport};
use super::series::{FAST, NEVER, SLOW, Series};
use crate::firewall::{Firewall, allow_udp_between_nodes};
use crate::hash;
use crate::net::Family;
use crate::network::{LocalNode, Path, Peer, Plan};
use crate::objects::Name;
use crate::reason::Reason;
use crate::report::{Problem, Reach};
use crate::settings::Settings;

/// How many peers a node reports on, however large the cluster.
pub(super) const SAMPLE: usize = 16;
/// A node that has been silent for 20 s is probably off, and is asked less often.
const LONG_SILENCE: u32 = 40;
const WHILE_LONG_SILENT: Duration = Duration::from_millis(2500);

#[derive(Default)]
pub struct Reachability {
    /// Each node ranks its peers differently, and a node that joins displaces one member of a sample at most.
    ranked: BTreeSet<(u64, Name)>,
    pub sample: BTreeMap<Name, Watched>,
}

#[derive(Default)]
pub struct Watched {
    /// Small probes, by every transport.
    pod_path: Vec<Series>,
    /// Echoes of the pods' MTU.
    full_size: Vec<Series>,
    /// To the node's own address, only to tell why the pod path fails.
    underlay: Option<Series>,
}

impl Reachability {
    pub fn set_peer(&mut self, me: &Name, name: &Name, exists: bool) {
        let entry = (hash::score(&me.name, &name.name), name.clone());
        let _ = if exists { self.ranked.insert(entry) } else { self.ranked.remove(&entry) };
    }

    pub fn peers(&self) -> impl Iterator<Item = &Name> {
        self.ranked.iter().map(|(_, name)| name)
    }

    pub fn resample(&mut self, local: &LocalNode, plan: &Plan) {
        let mut before = std::mem::take(&mut self.sample);
        for (name, peer) in
            self.ranked.iter().filter_map(|(_, name)| plan.peers.get_key_value(name)).take(SAMPLE)
        {
            let (held, echoes) =
                (before.remove(name).unwrap_or_default(), || Probe::along_pod_path(local, peer));
            let own = local.underlay.iter().find(|own| Family::of(**own).has(peer.underlay));
            let to_node = own.map(|own| Probe::echo(*own, peer.underlay));
            let watched = Watched {
                pod_path: Series::carry_over(&held.pod_path, echoes().flat_map(Probe::by_each_transport)),
                full_size: Series::carry_over(
                    &held.full_size,
                    echoes().map(|it| Probe { size: *plan.pod_mtu, ..it }),
                ),
                underlay: Series::carry_over(held.underlay.as_slice(), to_node).pop(),
            };
            self.sample.insert(name.clone(), watched);
        }
    }

    pub fn record(&mut self, peer: &Name, probe: &Probe, outcome: Outcome) {
        if let Some(Watched { pod_path, full_size, underlay }) = self.sample.get_mut(peer) {
            pod_path
                .iter_mut()
                .chain(full_size)
                .chain(underlay)
                .for_each(|series| series.record(probe, outcome));
        }
    }

    /// Whether there are peers, and nothing at all reaches those that are probed.
    pub fn is_isolated(&self) -> bool {
        !self.sample.is_empty()
            && self.sample.values().all(|watched| watched.pod_path.iter().all(Series::has_failed))
    }

    /// Returns when it is next due.
    pub fn advance(&mut self, now: Duration, mut send: impl FnMut(&Name, Probe)) -> Duration {
        let advance =
            |(name, watched): (&Name, &mut Watched)| watched.advance(now, |probe| send(name, probe));
        self.sample.iter_mut().map(advance).min().unwrap_or(NEVER)
    }
}

impl Watched {
    pub fn echo(&self) -> Option<Probe> {
        self.pod_path.first().map(|series| series.probe)
    }

    fn advance(&mut self, now: Duration, mut send: impl FnMut(Probe)) -> Duration {
        let reach = self.reach();
        let is_long_silent =
            reach == Reach::Silent && self.pod_path.iter().all(|series| series.misses >= LONG_SILENCE);
        let retry = if is_long_silent { WHILE_LONG_SILENT } else { FAST };
        let interval = if reach == Reach::Reached { SLOW } else { retry };
        let pod_path = self.pod_path.iter_mut().chain(&mut self.full_size);
        let due = pod_path.map(|series| series.advance(interval, now, &mut send)).min().unwrap_or(NEVER);
        match &mut self.underlay {
            Some(series) if self.pod_path.iter().any(|series| series.misses > 0) => {
                return due.min(series.advance(retry, now, &mut send));
            }
            Some(series) => *series = Series::new(series.probe),
            None => {}
        }
        due
    }

    pub fn reach(&self) -> Reach {
        let all = || self.pod_path.iter().chain(&self.full_size);
        let node_answers = self.underlay.is_some_and(|series| series.hits > 0);
        match all().any(Series::has_failed) {
            true if node_answers || self.some_transport_passes() => Reach::Blocked,
            true => Reach::Silent,
            false if all().all(|series| series.ever_answered) => Reach::Reached,
            false => Reach::Probing,
        }
    }

    fn by(&self, transport: Transport) -> impl Iterator<Item = &Series> {
        self.pod_path.iter().filter(move |series| series.probe.transport == transport)
    }

    fn some_transport_passes(&self) -> bool {
        Transport::ALL.into_iter().any(|transport| self.by(transport).all(|series| series.hits > 0))
    }

    pub fn problem(
        &self,
        name: &Name,
        peer: &Peer,
        settings: &Settings,
        firewalls: &[Firewall],
    ) -> Option<Problem> {
        let small_ones_pass = self.pod_path.iter().all(|series| series.hits > 0);
        let too_large = self.full_size.iter().find(|series| small_ones_pass && series.has_failed());
        let is_lost = |transport: &Transport| self.by(*transport).any(Series::has_failed);
        let filtered = Transport::ALL.into_iter().filter(|_| self.some_transport_passes()).find(is_lost);
        match too_large {
            Some(series) => Some(path_mtu_problem(name, series.probe.size)),
            None => explain(name, peer, self.reach(), filtered, settings, firewalls),
        }
    }
}

fn path_mtu_problem(name: &Name, size: u32) -> Problem {
    Problem::new(
        Reason::PathMtuTooSmall,
        format!(
            "pods' packets of {size} bytes are lost between this node and node {name}, while small ones pass"
        ),
        "give all nodes' network cards, and the network between them, one MTU, or set the chart's MTU to the smallest",
    )
}

/// `filtered` is the transport that is lost, if others pass.
fn explain(
    name: &Name,
    peer: &Peer,
    reach: Reach,
    filtered: Option<Transport>,
    settings: &Settings,
    firewalls: &[Firewall],
) -> Option<Problem> {
    let Peer { underlay, path, key, wireguard_port, .. } = peer;
    const ROLLOUT: &str = "let the rollout finish; if it has, see that node's agent";
    let allow = |port| allow_udp_between_nodes(port, firewalls);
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
            "have the network route each pod CIDR to its node and allow pod addresses as sources, \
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
    let key = Some(crate::key::PublicKey([2; 32]));
    for (path, key, reason, words) in [
        (Path::WireGuard, key, Reason::PodPathBlocked, "WireGuard on UDP port 51871"),
        (Path::None, None, Reason::PeerWithoutKey, "node n2 has published no"),
        (Path::None, key, Reason::PeerKeyShared, "node n2 has the same"),
        (Path::Tunnel, None, Reason::PodPathBlocked, "VXLAN on UDP port 8472"),
    ] {
        let peer = Peer {
            native_hops: Vec::new(),
            mtu: 1450,
            underlay: [172, 30, 0, 2].into(),
            pod_cidrs: Vec::new(),
            key,
            wireguard_port: 51871,
            path,
        };
        let problem =
            explain(&Name::new("", "n2"), &peer, Reach::Blocked, None, &Settings::default(), &[]).unwrap();
        assert!(problem.reason == reason && problem.message.contains(words), "{problem:?}");
    }
}
