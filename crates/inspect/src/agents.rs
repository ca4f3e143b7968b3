//! Runs commands in the agents' pods, as `kubectl exec` does.

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::api::AttachParams;
use kube::{Api, Client, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::installation::{self, AGENT_CONTAINER, AGENT_LABEL, node_of};
use crate::text::one_line;

const PATIENCE: Duration = Duration::from_secs(20);
const MOST_OUTPUT: u64 = 64 << 20;

pub struct Agents {
    pub namespace: String,
    pub api: Api<Pod>,
    pub pods: Vec<Pod>,
}

impl Agents {
    pub async fn find(client: &Client, namespace: Option<&str>) -> anyhow::Result<Self> {
        let set =
            installation::daemon_set(client, namespace).await.map_err(|problem| anyhow!("{problem}"))?;
        let namespace = set.namespace().unwrap_or_default();
        let api = Api::namespaced(client.clone(), &namespace);
        let pods =
            installation::list("Pods", &api, AGENT_LABEL).await.map_err(|problem| anyhow!("{problem}"))?;
        Ok(Self { namespace, api, pods })
    }

    /// Runs `bootlace` with these arguments, and reads its output as JSON.
    pub async fn ask<T: DeserializeOwned>(&self, node: &str, arguments: &[&str]) -> anyhow::Result<T> {
        let on_node = self.pods.iter().filter(|pod| node_of(pod) == Some(node));
        let pod = on_node.max_by_key(|pod| pod.creation_timestamp()).context("it has no agent")?;
        let run = async {
            let command = ["/usr/bin/bootlace"].iter().chain(arguments).copied();
            let parameters = AttachParams::default().container(AGENT_CONTAINER);
            let process = self.api.exec(&pod.name_any(), command, &parameters).await;
            let mut process =
                process.context("this needs a running agent and kubelet, and the right to `kubectl exec`")?;
            let (output, errors) = tokio::try_join!(read(process.stdout()), read(process.stderr()))?;
            ensure!(
                !output.is_empty(),
                "its agent does not answer: {}",
                one_line(&String::from_utf8_lossy(&errors))
            );
            serde_json::from_slice(&output).context("its agent's answer cannot be read; use the same release")
        };
        tokio::time::timeout(PATIENCE, run).await.map_err(|_| anyhow!("its kubelet does not answer"))?
    }
}

async fn read(stream: Option<impl AsyncRead + Unpin>) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if let Some(stream) = stream {
        stream.take(MOST_OUTPUT).read_to_end(&mut bytes).await?;
    }
    Ok(bytes)
}
