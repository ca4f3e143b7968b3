//! Gives pod CIDRs from `ipam.pool` to nodes that have none.

use bootlace_model::node_ipam;
use bootlace_model::objects::{Change, Node};
use bootlace_model::report::Problem;
use bootlace_model::settings::Settings;
use serde_json::json;
use tokio::sync::mpsc;

use super::controller::{Context, Controller};
use super::ledger::Page;
use crate::api::Api;
use crate::link::Request;
use crate::watch::{Collection, follow};

pub struct NodeIpam;

impl Controller for NodeIpam {
    const SETTING: &str = "ipam.pool";
    type Event = Change<Node>;
    /// The nodes for which no pod CIDR is left.
    type Observed = Vec<Box<str>>;

    fn is_wanted(settings: &Settings) -> bool {
        !settings.ipam.pool.is_empty()
    }

    fn watch(api: &Api, events: mpsc::Sender<Self::Event>) {
        tokio::spawn(follow(api.clone(), Collection::nodes(), events, |change| change));
    }

    async fn reconcile(context: &Context<'_>) -> anyhow::Result<(Self::Observed, Option<Problem>)> {
        let ipam = &context.settings.ipam;
        let page = Page::read(context, "pod-blocks.json").await?;
        let nodes = context.api.list(Collection::nodes()).await?;
        let plan = node_ipam::plan(ipam, &page.claims, &nodes);
        page.swap(context, &plan.ledger).await?;
        // One Node that cannot be patched must not keep the others waiting.
        let mut outcome = Ok(());
        for (node, claim) in &plan.assignments {
            let spec = json!({"podCIDR": claim.pod_cidrs.first(), "podCIDRs": claim.pod_cidrs});
            let patch = json!({"metadata": {"uid": claim.uid}, "spec": spec});
            match context.api.call(Request::merge(format!("/api/v1/nodes/{node}"), &patch)).await {
                Ok(_) => tracing::info!("gave node {node} the pod CIDRs {:?}", claim.pod_cidrs),
                Err(failure) => outcome = outcome.and(Err(failure)),
            }
        }
        outcome?;
        let exhaustion = plan.exhaustion(ipam);
        Ok((plan.unserved, exhaustion))
    }

    fn is_relevant(_: &Settings, event: Self::Event, unserved: &Self::Observed) -> bool {
        match event {
            // Either a node has begun to wait, or it has been served by other means.
            Change::Applied(name, node) => node.pod_cidrs.is_empty() != unserved.contains(&name.name),
            Change::Deleted(_) | Change::Listed(_) => true,
        }
    }
}
