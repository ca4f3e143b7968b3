//! `bootlace policy`: may this connect, which rule decides, and which rules would suit the traffic?

mod answer;
mod connection;
mod files;
mod left_out;
mod live;
mod network;
mod objects;
mod observed;
mod parties;
mod policies;
mod preview;
mod query;
mod render;
mod steps;
mod suggest;
mod tracer;

use std::path::PathBuf;

use bootlace_cluster::operator::ClusterArgs;

pub use self::answer::Answer;
use self::connection::Trace;
use self::live::Cluster;
use self::objects::Objects;
pub use self::observed::Observed;
pub use self::preview::Preview;
pub use self::query::{Query, Target};
pub use self::steps::Journey;
pub use self::suggest::{Suggestion, suggest};
use crate::Progress;
use crate::agents::Agents;

pub async fn in_cluster(query: &Query, cluster: &ClusterArgs, progress: Progress) -> anyhow::Result<Answer> {
    let cluster = Cluster::connect(cluster, progress).await?;
    let mut objects = cluster.ends(query).await?;
    let mut trace = Trace::new(&objects, query)?;
    cluster.add_policies(&mut objects, Some(trace.namespaces())).await?;
    let policies = policies::read(&objects, &mut trace)?;
    Answer::new(&trace, &policies)
}

/// Goes by the nodes' maps, where [`in_cluster`] goes by the cluster's objects.
pub async fn trace(query: Query, args: &ClusterArgs, progress: Progress) -> anyhow::Result<Journey> {
    let cluster = Cluster::connect(args, progress).await?;
    tracer::trace(&cluster, &Agents::find(&cluster.0, args.namespace.as_deref()).await?, query).await
}

/// The files are read first, so that a mistake in them shows before `observed` is waited for.
pub async fn preview(
    paths: &[PathBuf],
    cluster: &ClusterArgs,
    observed: impl Future<Output = anyhow::Result<Observed>>,
    progress: Progress,
) -> anyhow::Result<Preview> {
    let change = files::read(paths, cluster.namespace.as_deref().unwrap_or("default"))?;
    Preview::new(&Objects::default(), &change, &Observed::default())?;
    let observed = observed.await?;
    let objects = Cluster::connect(cluster, progress).await?.everything().await?;
    Preview::new(&objects, &change, &observed)
}

/// Manifests that name no namespace are in `namespace`.
pub fn in_files(query: &Query, paths: &[PathBuf], namespace: &str) -> anyhow::Result<Answer> {
    let objects = files::read(paths, namespace)?;
    let mut trace = Trace::new(&objects, query)?;
    let policies = policies::read(&objects, &mut trace)?;
    Answer::new(&trace, &policies)
}
