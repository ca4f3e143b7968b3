//! The same random Services in a kube-proxy cluster and a Bootlace cluster must look the same to clients.
//!
//! `BOOTLACE_SEED` chooses other Services and other shapes of host. Every exception is in [`intended`], and in docs/services.md.

mod cases;

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use bootlace_lab::Transport::{Tcp, Udp};
use bootlace_lab::{Families, Family, Lab, Pod, ProxyMode, Shape, Spec, Transport};
use clap::ValueEnum;
use fastrand::Rng;
use serde_json::json;

use self::cases::{Case, Target};
use super::fixture::{Cluster, load_balancer_range};
use super::installed;
use super::probe::{Client, SILENCE, served};
use crate::support::own_cluster;

const SERVICES: u8 = 30;
/// Each round changes every Service of the one before.
const ROUNDS: u8 = 2;

#[test]
fn random_services_behave_as_under_kube_proxy() -> Result<()> {
    compare_on_shapes(seed()?)
}

pub fn seed() -> Result<u64> {
    env::var("BOOTLACE_SEED").map_or(Ok(1), |seed| seed.parse()).context("BOOTLACE_SEED")
}

/// Each odd seed has the shapes that the one before lacks.
pub fn compare_on_shapes(seed: u64) -> Result<()> {
    let mut coins = Rng::with_seed(seed / 2);
    let shapes = Shape::value_variants().iter().copied().filter(|_| coins.bool() == seed.is_multiple_of(2));
    let spec = Spec { families: Families::Dual, shapes: shapes.collect(), ..Spec::default() };
    eprintln!("Seed {seed} has the shapes {:?}", spec.shapes);
    own_cluster(spec.clone(), |lab| {
        let reference =
            Lab::boot(Spec { reference_cni: true, kube_proxy: Some(ProxyMode::Nftables), ..spec })?;
        let allowed = [Family::V4, Family::V6].map(load_balancer_range);
        let ours = Side::new(installed(lab, &json!({"externalIPs": {"allowedCIDRs": allowed}}))?)?;
        let theirs = Side::new(Cluster::new(&reference)?)?;
        let mut random = Rng::with_seed(seed);
        (1..=ROUNDS).try_for_each(|round| {
            let cases: Vec<_> = (20..20 + SERVICES).map(|number| Case::draw(number, &mut random)).collect();
            compare(&cases, &theirs, &ours).with_context(|| format!("in round {round} of seed {seed}"))
        })
    })
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Caller {
    Pod,
    Host,
    Outside,
}

#[derive(Clone, Copy, Debug)]
struct Probe<'a> {
    caller: Caller,
    transport: Transport,
    target: Target,
    address: SocketAddr,
    case: &'a Case,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    Refused,
    Silent,
    Failed(ErrorKind),
    Answered {
        by: String,
        saw: Source,
    },
    /// Always the same backend. Which one is chance.
    Sticks,
}

/// Clusters differ in their pods' addresses, so a source is known by whose it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Client,
    Node(u8),
    Dialled,
    Other(IpAddr),
}

/// What Bootlace does where kube-proxy does `theirs`.
fn intended(probe: &Probe, theirs: Outcome) -> Outcome {
    match theirs {
        // `internalTrafficPolicy: Local` with backends only elsewhere. No retry could do better.
        Outcome::Silent if probe.target == Target::ClusterIp => Outcome::Refused,
        Outcome::Answered { by, saw } => {
            Outcome::Answered { saw: source_kept(probe, &by).unwrap_or(saw), by }
        }
        same => same,
    }
}

/// The source that a backend sees where Bootlace has no need of kube-proxy's masquerade.
fn source_kept(probe: &Probe, backend: &str) -> Option<Source> {
    let Probe { caller, target, .. } = *probe;
    let entry = if target == Target::NodePort(2) { 2 } else { 1 };
    let is_on_entry = [["caller", "near"], ["far", "far-host"]][entry - 1].contains(&backend);
    match caller {
        Caller::Outside => is_on_entry.then_some(Source::Client),
        _ if entry == 2 => is_on_entry.then_some(Source::Node(1)),
        Caller::Host => None,
        _ if backend == "far-host" => None,
        _ if backend != "caller" => Some(Source::Client),
        _ if target == Target::NodePort(1) => Some(Source::Node(1)),
        _ => Some(Source::Dialled),
    }
}

fn compare(cases: &[Case], theirs: &Side, ours: &Side) -> Result<()> {
    theirs.apply(cases)?;
    ours.apply(cases)?;
    let mut probes = Vec::new();
    for (case, (target, address)) in
        cases.iter().flat_map(|case| case.targets().into_iter().map(move |it| (case, it)))
    {
        let inside = matches!(target, Target::ClusterIp | Target::UndefinedPort);
        let callers = [Caller::Pod, Caller::Host, Caller::Outside];
        for caller in callers.into_iter().filter(|&caller| !inside || caller != Caller::Outside) {
            probes.extend([Tcp, Udp].map(|transport| Probe { caller, transport, target, address, case }));
        }
    }
    let difference = |probe: &Probe| {
        let look = |tries, timeout| {
            let expected: BTreeSet<_> =
                theirs.observe(probe, tries, timeout).into_iter().map(|it| intended(probe, it)).collect();
            let found = ours.observe(probe, tries, timeout);
            (expected != found)
                .then(|| format!("expected {expected:?}\n   found {found:?}\n     for {probe:?}"))
        };
        // A quick look may miss a backend, or take a slow answer for none. A thorough one decides.
        look(8, SILENCE).and_then(|_| look(80, Duration::from_secs(3)))
    };
    let differences: Vec<_> = thread::scope(|scope| {
        let shares = probes.chunks(probes.len().div_ceil(32));
        let threads: Vec<_> = shares
            .map(|share| scope.spawn(|| share.iter().filter_map(difference).collect::<Vec<_>>()))
            .collect();
        threads.into_iter().flat_map(|thread| thread.join().expect("no panic")).collect()
    });
    println!("{} probes", probes.len());
    ensure!(
        differences.is_empty(),
        "{} of {} probes differ:\n{}",
        differences.len(),
        probes.len(),
        differences.join("\n")
    );
    Ok(())
}

/// One of the two clusters.
struct Side<'a> {
    cluster: Cluster<'a>,
    /// A backend on n3, where no client goes first.
    third: Pod<'a>,
    node_addresses: Vec<(IpAddr, u8)>,
}

impl<'a> Side<'a> {
    fn new(cluster: Cluster<'a>) -> Result<Self> {
        let mut node_addresses = Vec::new();
        for (site, node) in cluster.sites().flat_map(|site| (1..=3).map(move |node| (site, node))) {
            node_addresses.extend([(site.node_ip(node), node), (site.gateway_ip(node)?, node)]);
        }
        let third = cluster.lab.start_pod(&Pod::manifest("third", "third", 3))?;
        Ok(Self { cluster, third, node_addresses })
    }

    fn apply(&self, cases: &[Case]) -> Result<()> {
        cases
            .iter()
            .try_for_each(|case| case.apply(&self.cluster, cases::backends(&self.cluster, &self.third)))?;
        // A node that serves a later Service has taken in the earlier ones.
        for site in self.cluster.sites() {
            let marker = site.service(json!({}), &[&site.far])?;
            for node in [1, 2] {
                served(&[&Client::new("a node", site.lab.node(node).net()?)], marker.cluster_ip(), &["far"])?;
            }
        }
        Ok(())
    }

    fn observe(&self, probe: &Probe, tries: u32, timeout: Duration) -> BTreeSet<Outcome> {
        let Cluster { pod, host, outside, .. } = &self.cluster;
        let net = [pod, host, outside][probe.caller as usize].net.with_timeout(timeout);
        let is_kube_proxys_udp = self.cluster.lab.spec.kube_proxy.is_some() && probe.transport == Udp;
        let mut outcomes = BTreeSet::new();
        for _ in 0..tries {
            let outcome = match net.ask(probe.transport, probe.address) {
                Ok(answer) => {
                    Outcome::Answered { saw: self.whose(answer.source(), probe), by: answer.server }
                }
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => Outcome::Refused,
                Err(error) if error.kind() == ErrorKind::TimedOut => Outcome::Silent,
                // Under kube-proxy the host's UDP gets this for a refusal and a drop alike.
                Err(error) if error.kind() == ErrorKind::PermissionDenied && is_kube_proxys_udp => {
                    return self.observe(&Probe { transport: Tcp, ..*probe }, 1, timeout);
                }
                Err(error) => Outcome::Failed(error.kind()),
            };
            let answered = matches!(outcome, Outcome::Answered { .. });
            outcomes.insert(outcome);
            if !answered {
                return outcomes;
            }
        }
        if probe.case.spec["sessionAffinity"] == "ClientIP" && outcomes.len() == 1 {
            [Outcome::Sticks].into()
        } else {
            outcomes
        }
    }

    fn whose(&self, source: IpAddr, probe: &Probe) -> Source {
        let node = self.node_addresses.iter().find(|(address, _)| *address == source);
        let outside = self.cluster.lab.outside().ip_in(probe.case.family);
        match node {
            Some(&(_, node)) => Source::Node(node),
            None if self.cluster.caller.ips.contains(&source) || source == outside => Source::Client,
            None if source == probe.address.ip() => Source::Dialled,
            None => Source::Other(source),
        }
    }
}
