//! `bootlace policy verdict`: may this connect, and which rule decides?

mod answer;
mod files;
mod left_out;
mod live;
mod network;
mod objects;
mod parties;
mod policies;
mod query;
mod render;
mod trace;

use std::path::PathBuf;

use bootlace_cluster::operator::ClusterArgs;

pub use self::answer::Answer;
use self::live::Cluster;
pub use self::query::{Query, Target};
use self::trace::Trace;
use crate::Progress;

pub async fn in_cluster(query: &Query, cluster: &ClusterArgs, progress: Progress) -> anyhow::Result<Answer> {
    let cluster = Cluster::connect(cluster, progress).await?;
    let mut objects = cluster.ends(query).await?;
    let mut trace = Trace::new(&objects, query)?;
    cluster.add_policies(&mut objects, trace.namespaces()).await?;
    let policies = policies::read(&objects, &mut trace)?;
    Answer::new(&trace, &policies)
}

/// Manifests that name no namespace are in `namespace`.
pub fn in_files(query: &Query, paths: &[PathBuf], namespace: &str) -> anyhow::Result<Answer> {
    let objects = files::read(paths, namespace)?;
    let mut trace = Trace::new(&objects, query)?;
    let policies = policies::read(&objects, &mut trace)?;
    Answer::new(&trace, &policies)
}
