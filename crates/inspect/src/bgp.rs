//! `bootlace bgp`: the sessions in the agents' reports.

use std::collections::BTreeSet;

use bootlace_model::report::{Problem, Report, SessionReport};
use serde::Serialize;

use crate::status::Verdict;
use crate::text::{count, explained, some_of, table};

const FORMAT: u32 = 1;

/// The output of `--format json`.
#[derive(Serialize)]
pub struct Sessions {
    pub format: u32,
    pub healthy: bool,
    /// Why the cluster, or some node, could not be asked.
    pub problems: Vec<Problem>,
    pub sessions: Vec<Session>,
}

#[derive(Serialize)]
pub struct Session {
    pub node: String,
    #[serde(flatten)]
    pub report: SessionReport,
}

/// A VIP's process tries routers that are not meant for its node too, so those count only while they work.
fn sessions_of(report: Report) -> impl Iterator<Item = Session> {
    let of_vips = report.vips.into_iter().flat_map(|vip| {
        let has_any = vip.bgp.iter().any(|session| session.established);
        vip.bgp.into_iter().filter(move |session| session.established || !has_any)
    });
    let mut peers = BTreeSet::new();
    let all = report.bgp.into_iter().chain(of_vips).filter(move |session| peers.insert(session.peer));
    all.map(move |session| Session { node: report.node.clone(), report: session })
}

impl Sessions {
    pub fn of(verdict: Verdict) -> Self {
        let (mut problems, mut sessions) = (Vec::new(), Vec::new());
        if verdict.nodes.is_empty() {
            problems = verdict.problems;
        }
        for node in verdict.nodes {
            match node.report {
                Some(report) => sessions.extend(sessions_of(report)),
                None => problems.extend(node.problems),
            }
        }
        let works = |session: &Session| session.report.problems().all(|problem| problem.is_warning());
        Self {
            format: FORMAT,
            healthy: problems.is_empty() && sessions.iter().all(works),
            problems,
            sessions,
        }
    }

    pub fn render(&self, with_routes: bool) -> Vec<String> {
        let row = |Session { node, report }: &Session| {
            let state = if report.established { "established" } else { "down" };
            let bfd = report.bfd.map_or("-", |is_up| if is_up { "up" } else { "down" });
            [
                node.clone(),
                report.peer.to_string(),
                report.asn.to_string(),
                state.into(),
                bfd.into(),
                report.route_count.to_string(),
            ]
        };
        let head = ["NODE", "PEER", "ASN", "STATE", "BFD", "ROUTES"].map(String::from);
        let mut lines = match &self.sessions[..] {
            [] if self.healthy => vec!["No node has a BGP peer. Set bgp.localASN and bgp.peers.".into()],
            [] => Vec::new(),
            sessions => table(&Vec::from_iter([head].into_iter().chain(sessions.iter().map(row)))),
        };
        for Session { node, report } in
            self.sessions.iter().filter(|it| with_routes && it.report.route_count > 0)
        {
            lines.extend([
                String::new(),
                format!("{node} has told {} {}:", report.peer, count(report.route_count, "route")),
            ]);
            lines.extend(report.routes.iter().map(|route| format!("  {route}")));
            let unlisted = report.route_count.saturating_sub(report.routes.len());
            lines.extend((unlisted > 0).then(|| format!("  and {unlisted} more")));
        }
        let of_sessions: BTreeSet<_> =
            self.sessions.iter().flat_map(|session| session.report.problems()).collect();
        for problem in &of_sessions {
            let affected =
                self.sessions.iter().filter(|session| session.report.problems().any(|it| it == *problem));
            let nodes = some_of(&Vec::from_iter(affected.map(|session| &*session.node)));
            let label = format!("{} on {nodes}", if problem.is_warning() { "warning" } else { "error" });
            lines.extend([String::new()].into_iter().chain(explained(&label, problem)));
        }
        lines.extend(self.problems.iter().flat_map(|problem| explained("error", problem)));
        lines
    }
}
