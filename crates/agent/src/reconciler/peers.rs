//! Probes the peers, and acts on what that shows: each peer's path, and who announces LoadBalancer addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use bootlace_datapath::net::{TUNNEL_DEVICE, WIREGUARD_DEVICE};
use bootlace_datapath::prober::Prober;
use bootlace_model::network::{Facts, Plan, Tunnels};
use bootlace_model::probes::{Announcer, Paths, Probes, Reachability};
use bootlace_model::report::Problem;
use bootlace_model::services::Eligible;

use super::Reconciler;
use super::kernel::map_problem;

/// How long after its last packet a peer still counts as having traffic.
const BUSY_FOR: Duration = Duration::from_secs(10);
/// When a new holder tells the link, counted from taking over. One frame may be lost.
const ANNOUNCE_AFTER: [Duration; 4] =
    [Duration::ZERO, Duration::from_millis(300), Duration::from_secs(1), Duration::from_secs(3)];

pub struct Peers {
    pub probes: Probes,
    pub reach: Reachability,
    pub paths: Paths,
    prober: Prober,

    /// The addresses in `loadBalancer.pools` that Services have.
    pub balanced: BTreeMap<IpAddr, Eligible>,
    /// `None` until the pinned map has been read.
    announcer: Option<Announcer>,
    /// Whether the map must be written even if the election's outcome is the same.
    announcements_stale: bool,
    to_announce: BTreeSet<(Duration, IpAddr)>,
    garp: bootlace_vip::GarpSender,
    pub announce_problem: Option<Problem>,
}

impl Peers {
    pub fn open() -> anyhow::Result<Self> {
        Ok(Self {
            probes: Probes::default(),
            reach: Reachability::default(),
            paths: Paths::default(),
            prober: Prober::open()?,
            balanced: BTreeMap::new(),
            announcer: None,
            announcements_stale: false,
            to_announce: BTreeSet::new(),
            garp: bootlace_vip::GarpSender::open()?,
            announce_problem: None,
        })
    }

    /// Moves the peers whose native path is proven off the tunnel, and takes note of the rest of the plan.
    pub fn consider(&mut self, facts: &Facts, plan: &mut Plan, announced: impl FnOnce() -> BTreeSet<IpAddr>) {
        let index_of = |name| facts.host.device(name).map(|device| device.index);
        let tunnels = Tunnels { vxlan: index_of(TUNNEL_DEVICE), wireguard: index_of(WIREGUARD_DEVICE) };
        self.paths.set_peers(facts, plan, tunnels);
        plan.promote(facts, |peer| self.paths.proven(peer));
        self.reach.set_peers(facts, &plan.peers);
        let announcer = self.announcer.get_or_insert_with(|| Announcer::resume(announced()));
        announcer.set_addresses(facts, &plan.peers, &self.balanced);
        self.announcements_stale = true;
    }

    pub fn announced(&self) -> Vec<IpAddr> {
        self.announcer.iter().flat_map(Announcer::held).copied().collect()
    }
}

impl Reconciler {
    pub(super) fn probe_peers(&mut self, now: Duration) {
        let (Ok(kernel), peers) = (&self.kernel, &mut self.peers) else { return };
        peers.prober.take_answered(&kernel.maps, now).iter().for_each(|probe| peers.probes.answered(probe));
        self.elect(now);
        let (Ok(kernel), peers) = (&self.kernel, &mut self.peers) else { return };
        peers.reach.advance(&mut peers.probes, now);
        let busy = kernel.maps.peers_used_since(now.saturating_sub(BUSY_FOR));
        self.network.stale |= peers.paths.advance(&mut peers.probes, &busy, now);
        peers.probes.end_round().into_iter().for_each(|probe| peers.prober.send(&kernel.maps, probe, now));
    }

    fn elect(&mut self, now: Duration) {
        let (peers, host) = (&mut self.peers, &self.network.host);
        let (Ok(kernel), Some(announcer)) = (&mut self.kernel, &mut peers.announcer) else { return };
        let devices_for = |address| host.links_for(address, &self.network.underlay);

        let before = announcer.held().clone();
        if announcer.advance(&mut peers.probes, now) | std::mem::take(&mut peers.announcements_stale) {
            let held = announcer.held().iter();
            let wanted: Vec<_> = held
                .flat_map(|address| devices_for(*address).into_iter().map(|device| (*address, device)))
                .collect();
            let written = kernel.maps.set_announcements(&wanted);
            peers.announce_problem = written
                .err()
                .map(|error| map_problem(&error, "some LoadBalancer addresses are not announced"));
            if let Err(error) = kernel.network.ensure_solicitation_groups(host, &wanted) {
                tracing::warn!("neighbour solicitations may not reach this node: {error}");
            }
            for address in announcer.held().difference(&before) {
                tracing::info!("announcing {address}");
                peers.to_announce.extend(ANNOUNCE_AFTER.map(|delay| (now + delay, *address)));
            }
        }
        let due = peers.to_announce.extract_if(.., |(at, _)| *at <= now).map(|(_, address)| address);
        for address in due.filter(|address| announcer.held().contains(address)) {
            // Without it clients still learn, when their cached entry goes stale.
            devices_for(address)
                .iter()
                .for_each(|device| _ = peers.garp.announce(address, device.index, device.mac));
        }
    }
}
