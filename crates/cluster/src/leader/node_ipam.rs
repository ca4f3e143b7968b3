//! Gives pod CIDRs from `ipam.pool` to nodes that have none.

use bootlace_model::node_ipam;
use bootlace_model::objects::{Change, Node};
use bootlace_model::settings::Settings;
use serde_json::json;
use tokio::sync::mpsc;

use super::controller::{Context, Controller, Outcome};
use super::ledger::Page;
use crate::link::Request;
use crate::watch::{Collection, follow};

/// Decides from fresh lists, since Nodes seldom come and their pod CIDRs are for good.
pub struct NodeIpam {
    /// The nodes for which no pod CIDR is left.
    unserved: Vec<Box<str>>,
}

impl Controller for NodeIpam {
    const SETTING: &str = "ipam.pool";
    type Event = Change<Node>;

    fn is_wanted(settings: &Settings) -> bool {
        !settings.ipam.pool.is_empty()
    }

    async fn start(context: &Context<'_>, events: mpsc::Sender<Self::Event>) -> anyhow::Result<Self> {
        tokio::spawn(follow(context.api.clone(), Collection::nodes(), events, |change| change));
        Ok(Self { unserved: Vec::new() })
    }

    async fn reconcile(&mut self, context: &Context<'_>) -> anyhow::Result<Outcome> {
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
        self.unserved = plan.unserved;
        Ok(Outcome::Done(exhaustion))
    }

    fn observe(&mut self, _: &Settings, event: Self::Event) -> bool {
        match event {
            // Either a node has begun to wait, or it has been served by other means.
            Change::Applied(name, node) => {
                node.pod_cidrs.is_empty() != self.unserved.iter().any(|it| **it == name.name)
            }
            Change::Deleted(_) | Change::Listed(_) => true,
        }
    }
}
