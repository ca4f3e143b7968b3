//! The stretch of traffic that `policy suggest` and `policy preview` go by.

use std::time::Duration;

use anyhow::{anyhow, bail};
use bootlace_cluster::operator::ClusterArgs;
use bootlace_flows::api::flow::FlowFilter;
use bootlace_flows::api::observer::GetFlowsRequest;
use bootlace_flows::api::{SECOND, Status, nanoseconds, now, timestamp};
use bootlace_inspect::policy::Observed;
use futures::StreamExt;

use crate::commands::duration;
use crate::commands::observe::{Narrator, connect};
use crate::commands::output::note;

#[derive(clap::Args)]
pub struct Window {
    /// Keep observing for this long, like 10m. The nodes remember only their latest flows
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    watch: Option<Duration>,
}

impl Window {
    /// Fails if a node is missing, since the result would then break its traffic.
    pub async fn observe(&self, cluster: &ClusterArgs, namespace: Option<&str>) -> anyhow::Result<Observed> {
        let either_end = |namespace| {
            let (pods, any) = (vec![format!("{namespace}/")], FlowFilter::default());
            [
                FlowFilter { source_pod: pods.clone(), ..any.clone() },
                FlowFilter { destination_pod: pods, ..any },
            ]
        };
        let request = GetFlowsRequest {
            since: Some(timestamp(SECOND)),
            follow: self.watch.is_some(),
            whitelist: namespace.into_iter().flat_map(either_end).collect(),
            ..GetFlowsRequest::default()
        };
        let in_words = |status: Status| anyhow!("{}", status.message());
        let relay = connect(&ClusterArgs { namespace: None, ..cluster.clone() }).await?;
        let end = async {
            match self.watch {
                Some(duration) => tokio::time::sleep(duration).await,
                None => std::future::pending().await,
            }
        };
        let mut responses = std::pin::pin!(relay.flows(request).map_err(in_words)?.take_until(end));
        let (mut observed, mut narrator, mut flows, mut first) =
            (Observed::default(), Narrator::default(), 0, now());
        while let Some(response) = responses.next().await {
            let response = response.map_err(in_words)?;
            narrator.aside(&response).iter().for_each(|line| note(line));
            if let Some(flow) = response.flow() {
                observed.add(flow);
                (flows, first) = (flows + 1, flow.time.map_or(first, nanoseconds).min(first));
            }
        }
        if narrator.misses_a_node() {
            bail!("the traffic of some nodes is not known; see `bootlace status`");
        }
        note(&format!(
            "note: this goes by {flows} flows of the last {} s",
            now().saturating_sub(first) / SECOND
        ));
        Ok(observed)
    }
}
