//! `bootlace trace`: a connection's steps, as the maps of the nodes on its way would take them.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use bootlace_model::net::Protocol;
use bootlace_model::policy::path::{Party, Path, Source};
use bootlace_model::policy::verdict::{Evaluation, Evaluator};
use bootlace_model::policy::{Direction, Role};
use bootlace_model::programmed::{Check, Question, Reading, Ruling, Way};
use serde::Serialize;

use super::answer::{SeenAs, why_denied};
use super::connection::{Trace, in_words};

#[derive(Serialize)]
pub struct Journey {
    /// On every path.
    pub delivered: bool,
    pub from: String,
    pub to: String,
    pub port: u16,
    pub protocol: Protocol,
    pub paths: Vec<Route>,
    pub notes: Vec<String>,
}

/// The way to one backend. It ends at the step that drops.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Route {
    pub delivered: bool,
    server: Option<String>,
    /// The source that a pod would see.
    seen_as: Option<IpAddr>,
    steps: Vec<Step>,
}

#[derive(Serialize)]
struct Step {
    node: Box<str>,
    stage: &'static str,
    passes: bool,
    what: String,
}

/// A step before the nodes are asked.
pub(super) enum Planned {
    Known { stage: &'static str, passes: bool, what: String },
    Policy(Check, Evaluation),
    Forwarding(IpAddr),
}

pub(super) type Plan = Vec<(Box<str>, Planned)>;

pub(super) fn plan(trace: &Trace, entry: Option<&str>, path: &Path, evaluator: &Evaluator) -> Plan {
    let (client, server, mut plan) = (&trace.from.party, &path.server, Plan::new());
    let mut add = |node: Option<&str>, step| plan.extend(node.map(|node| (node.into(), step)));
    let service = || {
        let (through, backend) =
            (in_words(path.through.as_ref()?), SocketAddr::new(server.address?, path.port.0));
        let (passes, what) = match path.source {
            Source::OutOfRange(address) => {
                (false, format!("the source ranges of {through} do not hold {address}"))
            }
            _ => (true, format!("{through} picks {backend}, of {}", trace.label(server))),
        };
        Some(Planned::Known { stage: "service", passes, what })
    };
    let first_hop = path.egress.last().map(|(party, _)| party).filter(|_| !client.is_outsider());
    let is_translated_here = first_hop == Some(server);
    let (home, is_to_itself) = (client.node.as_deref(), path.is_to_itself(client));
    service().filter(|_| is_translated_here).into_iter().for_each(|step| add(home, step));
    for (Party { address, .. }, port) in path.egress.iter().filter(|_| !is_to_itself) {
        let Some((subject, peer)) = client.address.zip(*address) else { continue };
        let check = Check {
            subject,
            direction: Direction::Egress,
            peer,
            role: Role::Any,
            port: (*port, path.port.1),
        };
        add(home, Planned::Policy(check, evaluator.egress(client, path, trace.dns_name.as_deref())));
    }
    // A node's own packets to anything but a pod go by its routes alone.
    let is_planned = |to: &&Party| client.pod.is_some() || to.pod.is_some();
    first_hop
        .filter(is_planned)
        .and_then(|to| to.address)
        .into_iter()
        .for_each(|to| add(home, Planned::Forwarding(to)));

    let entry = entry.or(trace.to.party.node.as_deref()).filter(|_| !is_translated_here);
    service().into_iter().for_each(|step| add(entry, step));
    server
        .address
        .filter(|_| server.pod.is_some())
        .into_iter()
        .for_each(|to| add(entry, Planned::Forwarding(to)));
    if let Some(SeenAs { node, reason, .. }) = SeenAs::new(&path.source) {
        add(Some(&node), Planned::Known { stage: "nat", passes: true, what: reason });
    }
    let (peer, role) = match path.source {
        Source::NodeSocket { gateway, .. } => (Some(gateway), Role::HostSocket),
        Source::Forwarded { gateway, .. } => (Some(gateway), Role::Forwarded),
        Source::Masqueraded { address, .. } => (Some(address), Role::Any),
        Source::Client if !is_to_itself => (client.address, Role::Any),
        _ => (None, Role::Any),
    };
    if let Some((subject, peer)) = server.address.zip(peer) {
        let check = Check { subject, direction: Direction::Ingress, peer, role, port: path.port };
        add(server.node.as_deref(), Planned::Policy(check, evaluator.ingress(client, path)));
    }
    plan
}

/// What each node must be asked.
pub(super) fn questions<'a>(plans: impl Iterator<Item = &'a Plan>) -> BTreeMap<&'a str, Question> {
    let mut questions = BTreeMap::<_, Question>::new();
    for (node, step) in plans.flatten() {
        match step {
            Planned::Known { .. } => {}
            Planned::Policy(check, _) => questions.entry(&**node).or_default().checks.push(*check),
            Planned::Forwarding(to) => questions.entry(&**node).or_default().destinations.push(*to),
        }
    }
    questions
}

impl Route {
    /// Takes its answers from the front of `readings`. `None` if there are too few.
    pub(super) fn new(
        trace: &Trace,
        path: &Path,
        plan: &Plan,
        readings: &mut BTreeMap<&str, Reading>,
    ) -> Option<Self> {
        let mut steps = Vec::new();
        for (node, step) in plan {
            let reading = readings.get_mut(&**node);
            let (stage, (passes, what)) = match step {
                Planned::Known { stage, passes, what } => (*stage, (*passes, what.clone())),
                Planned::Policy(Check { direction, .. }, written) => {
                    let stage = if *direction == Direction::Egress { "egress" } else { "ingress" };
                    (stage, of_ruling(take(&mut reading?.rulings)?, written, *direction))
                }
                Planned::Forwarding(to) => ("path", of_way(take(&mut reading?.ways)?, *to)),
            };
            steps.push(Step { node: node.clone(), stage, passes, what });
        }
        let first_drop = steps.iter().position(|step| !step.passes);
        steps.truncate(first_drop.map_or(steps.len(), |place| place + 1));
        let seen_as = SeenAs::new(&path.source).map(|seen| seen.address).or(trace.from.party.address);
        let seen_as = seen_as.filter(|_| path.server.pod.is_some());
        Some(Self {
            delivered: first_drop.is_none(),
            server: Some(trace.label(&path.server)),
            seen_as,
            steps,
        })
    }

    pub(super) fn refused(node: &str, what: String) -> Self {
        Self {
            steps: vec![Step { node: node.into(), stage: "service", passes: false, what }],
            ..Self::default()
        }
    }
}

fn take<T>(answers: &mut Vec<T>) -> Option<T> {
    (!answers.is_empty()).then(|| answers.remove(0))
}

/// The maps decide. The cluster's policies only give the rule its name, where the two agree.
fn of_ruling(ruling: Ruling, written: &Evaluation, direction: Direction) -> (bool, String) {
    const STALE: &str = "though the cluster's policies say otherwise; see `bootlace status`";
    let allowed = || match &written.decided_by {
        _ if !written.allowed => format!("allowed, {STALE}"),
        Some(rule) => format!("allowed by {rule}"),
        None => "allowed: no rule denies it".into(),
    };
    let denied = || {
        if written.allowed {
            format!("denied, {STALE}")
        } else {
            format!("denied: {}", why_denied(written, direction))
        }
    };
    match ruling {
        Ruling::Unaffected if written.allowed => (true, "no policy applies".into()),
        Ruling::Unaffected | Ruling::Allowed => (true, allowed()),
        Ruling::AllowedByName => {
            (true, "allowed: the pod has looked this address up by an allowed name".into())
        }
        Ruling::Proxied => (true, format!("{}, through the DNS proxy", allowed())),
        Ruling::Audited => (true, format!("{}; audit mode lets it pass", denied())),
        Ruling::Denied => (false, denied()),
        Ruling::NotLookedUp => {
            (false, "denied until the pod looks this address up by an allowed name".into())
        }
        Ruling::CutOff => (false, "denied: the node has no rules for this pod yet".into()),
    }
}

fn of_way(way: Way, to: IpAddr) -> (bool, String) {
    let what = match way {
        Way::Host => "to the node's own sockets".into(),
        Way::LocalPod => "straight into the pod".into(),
        Way::NoSuchPod => format!("no pod of this node has {to}"),
        Way::Stack { masquerades: true } => "through the host's firewall and routes, masqueraded".into(),
        Way::Stack { masquerades: false } => {
            "through the host's firewall and routes, with its own address".into()
        }
        Way::Native(peer) => format!("natively, towards the node at {peer}"),
        Way::Tunnel(peer) => format!("through VXLAN, to the node at {peer}"),
        Way::WireGuard(peer) => format!("through WireGuard, to the node at {peer}"),
        Way::Refused => format!("encryption is on, and no key is known for {to}"),
    };
    (!matches!(way, Way::NoSuchPod | Way::Refused), what)
}

impl Journey {
    pub fn lines(&self) -> Vec<String> {
        let Self { delivered, from, to, port, protocol, paths, notes } = self;
        let word = |delivered| if delivered { "delivered" } else { "dropped" };
        let is_mixed = !delivered && paths.iter().any(|path| path.delivered);
        let outcome = if is_mixed { "partly dropped" } else { word(*delivered) };
        let mut lines = vec![format!("{outcome}: {from} to {to} on {port}/{protocol}")];
        for Route { delivered, server, steps, .. } in paths {
            lines.extend(
                server
                    .iter()
                    .filter(|_| paths.len() > 1)
                    .map(|it| format!("  {}: to {it}", word(*delivered))),
            );
            let rows: Vec<_> =
                steps.iter().map(|it| [it.node.to_string(), it.stage.into(), it.what.clone()]).collect();
            lines.extend(crate::text::table(&rows).iter().map(|row| format!("    {row}")));
        }
        lines.extend(notes.iter().map(|note| format!("note: {note}")));
        lines
    }
}
