//! Explains why a Kubernetes cluster will not come up, from its files or from a snapshot of it.
//!
//! Files are found (`files`), recognised (`scan`) and sorted into clusters (`group`). One reader for each
//! platform (`read`) fills a neutral `plan`, in which every value remembers where it came from. The `rules`
//! judge it, among them a simulated cold `boot` and the tables of `refusals`, once for each version that may be in
//! use (`world`).

mod assume;
mod balancer;
mod boot;
pub mod doctor;
mod edit;
mod fact;
mod files;
mod finding;
mod fix;
mod group;
mod ignore;
mod kind;
mod limits;
mod manifests;
mod migrate;
mod net;
mod plan;
mod platform;
mod read;
mod redact;
mod refusals;
mod report;
mod rules;
mod scan;
mod schema;
mod setting;
mod source;
mod syntax;
mod taint;
mod value;
mod version;
mod world;

use std::path::{Path, PathBuf};
use std::rc::Rc;

pub use assume::Assumption;
pub use finding::{Finding, Kind, Severity};
pub use fix::FixedFile;
pub use manifests::{Manifest, Unread, manifests};
pub use migrate::Migration;
pub use redact::clean as printable;
pub use report::Report;

use files::Files;
use plan::Plan;
use read::Cluster;
use world::World;

/// Why nothing could be judged.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {cause}", printable(name))]
    Unreadable { name: String, cause: std::io::Error },
    #[error("cannot read {}: {}", printable(place), printable(cause))]
    Malformed { place: String, cause: String },
    #[error("{} is larger than the limit of {mebibytes} MiB", printable(name))]
    TooLarge { name: String, mebibytes: u64 },
    #[error(
        "there are more files than the limit of {}; name the folders that hold the cluster's configuration",
        limits::FILES
    )]
    TooManyFiles,
    #[error(
        "found no cluster configuration{}; expected files of RKE2, k3s, kubeadm, Talos, k0s, kind or their \
         installers, or values for Cilium or Bootlace", printable(.0))]
    NothingRecognised(String),
    #[error(
        "the input is empty: it has no Kubernetes objects, descriptions or logs; see `bootlace doctor --help`"
    )]
    EmptySnapshot,
    #[error("{}", printable(.0))]
    CannotMigrate(String),
}

/// The clusters that some files describe.
pub struct Configuration {
    clusters: Vec<Cluster>,
    unreadable: Vec<Finding>,
    not_read: Vec<Finding>,
    conditional: scan::Stretches,
    assumptions: Vec<Assumption>,
}

impl Configuration {
    /// Reads files and folders. `working_dir` must be absolute; paths are taken, and reported, relative to it.
    pub fn read(working_dir: &Path, paths: &[PathBuf], assumptions: &[Assumption]) -> Result<Self, Error> {
        let files = Rc::new(Files::find(working_dir, paths)?);
        let mut found = scan::scan(&files)?;
        let (mut not_read, conditional) =
            (std::mem::take(&mut found.not_read), std::mem::take(&mut found.conditional));
        let unreadable: Vec<Finding> = found.broken.iter().map(Finding::unreadable).collect();
        // What an unreadable file sets would be judged by its default, so nothing is judged.
        let clusters =
            if unreadable.is_empty() { group::clusters(&files, found, &mut not_read) } else { Vec::new() };
        if clusters.is_empty() && unreadable.is_empty() {
            let hint = not_read.first().map_or(String::new(), |note| format!(" ({})", note.message));
            return Err(Error::NothingRecognised(hint));
        }
        Ok(Self { clusters, unreadable, not_read, conditional, assumptions: assumptions.to_vec() })
    }

    pub fn check(&self) -> Report {
        let mut findings = self.unreadable.clone();
        for cluster in &self.clusters {
            let judge =
                |cluster: &Cluster| judge(&cluster.name, &self.assumptions, |world| cluster.plan(world));
            let own = judge(cluster).into_iter();
            findings.extend(own.map(|finding| {
                match cluster.shares_cni && finding.severity == Severity::Error {
                    true => finding
                        .at_most(Severity::Warning)
                        .note("the CNI's values may be for another cluster; give the paths of one"),
                    false => finding,
                }
            }));
            let at_first = cluster.first_boots().flat_map(|first| judge(&first));
            findings.extend(at_first.filter(|finding| finding.severity == Severity::Error).map(|finding| {
                finding
                    .at_most(Severity::Warning)
                    .note("this is how the CNI is first installed; another release of it then takes over")
            }));
        }
        for finding in findings.iter_mut().filter(|finding| finding.kind != Kind::UnreadableInput) {
            if finding.severity == Severity::Error
                && finding.labels.iter().any(|label| self.conditional.contains(&label.span))
            {
                finding.severity = Severity::Warning;
                finding.notes.push("the command runs under a condition that the files do not settle".into());
            }
        }
        findings.extend(self.not_read.iter().cloned());
        Report::new(findings, self.clusters.iter().map(|cluster| cluster.name.clone()).collect())
    }

    /// What a move to Bootlace takes, for the one cluster whose name holds `cluster`.
    pub fn migrate(&self, cluster: &str) -> Result<Migration, Error> {
        match self.unreadable.first() {
            Some(finding) => {
                let line = finding.location().map_or(0, |(_, line)| line);
                Err(Error::CannotMigrate(format!("{} (line {line})", finding.message)))
            }
            None => {
                let world = World::newest(&self.assumptions);
                let plans = self.clusters.iter().map(|cluster| (cluster.name.clone(), cluster.plan(&world)));
                migrate::choose(plans, cluster, &self.not_read).map_err(Error::CannotMigrate)
            }
        }
    }

    /// Each cluster's boot as a Mermaid flowchart, with unknown versions taken to be the newest.
    pub fn to_mermaid(&self) -> String {
        let graph = |cluster: &Cluster| {
            let world = World::newest(&self.assumptions);
            let plan = cluster.plan(&world);
            (cluster.name.clone(), boot::graph(&world, &plan, plan.cnis.last()))
        };
        report::mermaid::render(&self.clusters.iter().map(graph).collect::<Vec<_>>())
    }
}

/// Applies the rules to a cluster's plan in every world that is possible.
fn judge(name: &str, assumptions: &[Assumption], plan: impl Fn(&World) -> Plan) -> Vec<Finding> {
    let mut findings = world::explore(assumptions, |world| {
        let plan = plan(world);
        rules::check(world, &plan);
        world.anchor(&plan.origin);
    });
    findings.iter_mut().for_each(|finding| finding.cluster = name.to_owned());
    findings
}
