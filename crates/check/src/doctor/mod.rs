//! `bootlace doctor`: the same plan and rules, filled from a cluster that exists, and held against its symptoms.

mod agents;
mod components;
mod crashes;
mod describe;
mod health;
mod intent;
mod listing;
mod live_plan;
mod logs;
mod parts;
mod routes;
mod snapshot;

pub use snapshot::{LogSource, Outage, Snapshot};

use crate::finding::{Finding, Kind, Severity};
use crate::migrate::{self, Migration};
use crate::net::Endpoint;
use crate::plan::Plan;
use crate::world::World;
use crate::{Assumption, Error, Report};
use health::Health;

impl Snapshot {
    /// The findings, with the root cause first.
    pub fn diagnose(&self, name: &str, assumptions: &[Assumption]) -> Result<Report, Error> {
        if !self.unreadable.is_empty() {
            return Ok(Report::new(self.unreadable.iter().map(Finding::unreadable).collect(), Vec::new()));
        }
        let health = Health::of(&self.objects);
        let plan = live_plan::read(&World::newest(assumptions), self, &health);
        let mut findings = Vec::new();
        if !self.objects.is_empty() {
            findings = crate::judge(name, assumptions, |world| live_plan::read(world, self, &health));
            // A snapshot is expected to be partial; what could not be read is said once, below.
            findings.retain(|finding| !matches!(finding.kind, Kind::UnknownValue | Kind::Bootstrap));
        }
        routes::explain(self, &plan, &mut findings);
        if health.works {
            findings.iter_mut().for_each(defer);
        } else {
            health.missing_cni(self, &plan, &mut findings);
        }
        let lines = logs::lines(self);
        let is_well = health.works
            && crashes::failing(&self.objects).is_empty()
            && crashes::dns_without_endpoint(&self.objects).is_none();
        findings.extend(agents::explain(&self.objects, &lines));
        let explained = logs::confirm(&lines, &plan, is_well, &mut findings);
        crashes::explain(&self.objects, &lines, explained, &mut findings);
        if self.objects.is_empty() && findings.is_empty() && self.outages.is_empty() {
            if lines.is_empty() {
                return Err(Error::EmptySnapshot);
            }
            findings.push(crashes::unknown_log(&lines));
        }
        findings.extend(self.gaps.iter().map(|gap| Finding::new(Kind::UnknownValue, Severity::Note, gap)));

        let mut report = Report::new(findings, vec![name.to_owned()]);
        health.account_for_symptoms(self, &mut report.findings);
        report.findings.splice(
            ..0,
            self.outages.iter().map(|outage| unreachable(outage, &plan, !self.objects.is_empty())),
        );
        for finding in &mut report.findings {
            name.clone_into(&mut finding.cluster);
            // These objects are not files: nothing can edit them, and a patch would only suggest so.
            finding.edits.clear();
        }
        Ok(report)
    }

    /// What a move to Bootlace takes.
    pub fn migrate(&self, name: &str, assumptions: &[Assumption]) -> Result<Migration, Error> {
        let plan = live_plan::read(&World::newest(assumptions), self, &Health::of(&self.objects));
        let gaps: Vec<Finding> =
            self.gaps.iter().map(|gap| Finding::new(Kind::NotRead, Severity::Note, gap)).collect();
        migrate::choose([(name.to_owned(), plan)].into_iter(), "", &gaps).map_err(Error::CannotMigrate)
    }
}

/// A cluster that works has passed these steps once, and meets them again only later.
fn defer(finding: &mut Finding) {
    let when = match finding.kind {
        Kind::ApiUnreachable | Kind::BootCycle => "will not survive a reboot",
        Kind::CniConfigMissing => "will fail on its next new node",
        _ => return,
    };
    let certainty =
        if finding.severity == Severity::Error { when.to_owned() } else { when.replacen("will", "may", 1) };
    finding.message = format!("the cluster works now, but {certainty}: {}", finding.message);
    finding.severity = finding.severity.min(Severity::Warning);
}

fn unreachable(outage: &Outage, plan: &Plan, has_answer: bool) -> Finding {
    let Outage { server, source, failure } = outage;
    let endpoint = Endpoint::parse(server);
    let vip = plan.vips.iter().find(|vip| endpoint.as_ref().is_some_and(|endpoint| vip.holds(endpoint)));
    let finding = match vip {
        _ if failure.to_ascii_lowercase().replace(' ', "").contains("notvalidforname") => Finding::error(
            Kind::TlsSanMissing,
            format!("your kubeconfig points at {server}, which the API's certificate does not name"),
        ),
        Some(vip) => Finding::error(
            Kind::ApiUnreachable,
            format!("your kubeconfig points at the VIP {server}, which is down"),
        )
        .at(&vip.address, format!("{} should hold it", vip.holder)),
        None => Finding::error(
            Kind::ApiUnreachable,
            format!("your kubeconfig points at {server}, which does not answer"),
        ),
    };
    let finding = finding.log(failure).note(format!("the address comes from {source}"));
    match has_answer {
        true => finding.help("an API server answers at another address, and the findings below come from it"),
        false => finding.help("if that is a VIP or a load balancer, it may be the very thing that is down: run this as root on a server node, or pass `--server https://ADDRESS:6443` with a server's own address"),
    }
}
