//! Gives pod blocks from `ipam.pool` to nodes that have none.

use bootlace_model::node_ipam;
use bootlace_model::objects::{Change, Node};
use bootlace_model::report::Problem;
use bootlace_model::settings::Settings;
use serde_json::json;
use tokio::sync::mpsc;

use super::ledger::Page;
use super::{Duty, Holder};
use crate::api::Api;
use crate::link::Request;
use crate::watch::{Collection, follow};

pub struct Blocks;

impl Duty for Blocks {
    const SETTING: &str = "ipam.pool";
    type News = Change<Node>;
    /// The nodes for which no block is left.
    type Settled = Vec<Box<str>>;

    fn is_wanted(settings: &Settings) -> bool {
        !settings.ipam.pool.is_empty()
    }

    fn follow(api: &Api, news: mpsc::Sender<Self::News>) {
        tokio::spawn(follow(api.clone(), Collection::nodes(), news, |change| change));
    }

    async fn round(holder: &Holder) -> anyhow::Result<(Self::Settled, Option<Problem>)> {
        let ipam = &holder.settings.ipam;
        let page = Page::read(holder, "pod-blocks.json").await?;
        let nodes = holder.list(Collection::nodes()).await?;
        let plan = node_ipam::plan(ipam, &page.claims, &nodes);
        page.swap(holder, &plan.ledger).await?;
        // One Node that cannot be patched must not keep the others waiting.
        let mut outcome = Ok(());
        for (node, claim) in &plan.assignments {
            let spec = json!({"podCIDR": claim.pod_cidrs.first(), "podCIDRs": claim.pod_cidrs});
            let patch = json!({"metadata": {"uid": claim.uid}, "spec": spec});
            match holder.api.call(Request::merge(format!("/api/v1/nodes/{node}"), &patch)).await {
                Ok(_) => tracing::info!("gave node {node} the pod blocks {:?}", claim.pod_cidrs),
                Err(failure) => outcome = outcome.and(Err(failure)),
            }
        }
        outcome?;
        let exhaustion = plan.exhaustion(ipam);
        Ok((plan.unserved, exhaustion))
    }

    fn needs_a_round(_: &Settings, news: Self::News, unserved: &Self::Settled) -> bool {
        match news {
            // Either a node has begun to wait, or it has been served by other means.
            Change::Applied(name, node) => node.pod_cidrs.is_empty() != unserved.contains(&name.name),
            Change::Deleted(_) | Change::Listed(_) => true,
        }
    }
}
