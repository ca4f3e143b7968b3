//! Takes Bootlace's condition off a Node, for `bootlace cleanup`.
//!
//! The agent's own rights have gone with the chart by then. The kubelet's reach exactly this Node.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow};
use bootlace_model::objects::NetworkUnavailable;
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams, PostParams};
use kube::config::Kubeconfig;
use kube::{Api, Client};
use serde_json::json;

use crate::discovery::kubelet;
use crate::operator::load;

const PATIENCE: Duration = Duration::from_secs(10);
const CONDITION: &str = "NetworkUnavailable";

/// One that another controller has written stays.
pub async fn withdraw_condition() -> anyhow::Result<()> {
    let path = kubelet::kubeconfigs(Path::new("/"))
        .into_iter()
        .next()
        .context("the kubelet's kubeconfig was not found")?;
    let withdraw =
        async { withdraw(Client::try_from(load(Kubeconfig::read_from(&path), None).await?)?).await };
    let outcome = tokio::time::timeout(PATIENCE, withdraw).await;
    outcome
        .unwrap_or_else(|_| Err(anyhow!("the API server does not answer")))
        .with_context(|| format!("with {}", path.display()))
}

async fn withdraw(client: Client) -> anyhow::Result<()> {
    let review =
        Api::all(client.clone()).create(&PostParams::default(), &SelfSubjectReview::default()).await?;
    let user = review.status.and_then(|status| status.user_info?.username).unwrap_or_default();
    let name = user.strip_prefix("system:node:").with_context(|| format!("the user {user:?} is no node"))?;

    let nodes = Api::<Node>::all(client);
    let conditions = nodes.get_opt(name).await?.and_then(|node| node.status?.conditions).unwrap_or_default();
    let held = conditions.iter().find(|condition| condition.type_ == CONDITION);
    if held
        .and_then(|held| held.reason.as_deref())
        .is_some_and(|reason| NetworkUnavailable::OWN_REASONS.contains(&reason))
    {
        let patch = json!({"status": {"conditions": [{"type": CONDITION, "$patch": "delete"}]}});
        nodes.patch_status(name, &PatchParams::default(), &Patch::Strategic(patch)).await?;
    }
    Ok(())
}
