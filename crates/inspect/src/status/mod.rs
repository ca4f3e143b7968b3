//! `bootlace status`: reads what the agents have published, and checks that it can be believed.

mod evaluate;
mod faults;
mod heartbeat;
mod placement;
pub mod render;
#[cfg(test)]
mod testing;
mod verdict;
mod vips;

use std::time::Duration;

use bootlace_cluster::operator::ClusterArgs;
use bootlace_cni::protocol::Request;
use bootlace_model::reason::Reason;
use bootlace_model::report::{Problem, Report};
use kube::{Api, Client, ResourceExt};
use tokio::time::{Instant, sleep};

use self::heartbeat::Heartbeats;
pub use self::verdict::{NodeVerdict, Verdict};
use crate::Progress;
use crate::installation::{self, AGENT_LABEL};

const SHORTEST_PAUSE: Duration = Duration::from_millis(300);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

#[derive(PartialEq)]
pub enum Scope {
    Cluster,
    Node(String),
    /// The agent on this machine, asked through its socket.
    Local,
}

impl Scope {
    pub fn new(node: Option<String>, is_local: bool) -> Self {
        node.map_or(if is_local { Self::Local } else { Self::Cluster }, Self::Node)
    }
}

/// Checks the status, once or repeatedly.
pub struct Monitor {
    cluster: ClusterArgs,
    scope: Scope,
    progress: Progress,
    /// Dropped after a failure, since its server may be gone.
    client: Option<Client>,
}

impl Monitor {
    pub fn new(cluster: ClusterArgs, scope: Scope, progress: Progress) -> Self {
        Self { cluster, scope, progress, client: None }
    }

    /// A failure to ask is a problem of the verdict.
    pub async fn check(&mut self) -> Verdict {
        self.try_check().await.unwrap_or_else(|problem| Verdict::new(vec![problem], Vec::new()))
    }

    /// Checks until the verdict is healthy or the time is up.
    pub async fn wait(&mut self, timeout: Duration) -> Verdict {
        let began = Instant::now();
        let (mut shown, mut quiet_until) = (String::new(), began);
        loop {
            let check_began = Instant::now();
            let verdict = self.check().await;
            if verdict.healthy || began.elapsed() >= timeout {
                return verdict;
            }
            let line = render::progress(&verdict);
            if line != shown && Instant::now() >= quiet_until {
                (self.progress)(&format!("[{:>3}s] {line}", began.elapsed().as_secs()));
                (shown, quiet_until) = (line, Instant::now() + PROGRESS_INTERVAL);
            }
            // A large cluster takes longer to list, so it is asked less often.
            let pause = SHORTEST_PAUSE.max(check_began.elapsed() * 2);
            sleep(pause.min(timeout.saturating_sub(began.elapsed()))).await;
        }
    }

    async fn try_check(&mut self) -> Result<Verdict, Problem> {
        if self.scope == Scope::Local {
            return ask_this_node();
        }
        let verdict = self.check_cluster().await?;
        let Scope::Node(name) = &self.scope else { return Ok(verdict) };
        let node = verdict.nodes.into_iter().find(|node| node.name == *name);
        Ok(Verdict::new(Vec::new(), vec![node.ok_or_else(|| installation::no_such_node(name))?]))
    }

    async fn check_cluster(&mut self) -> Result<Verdict, Problem> {
        let client = match self.client.take() {
            Some(client) => client,
            None => installation::connect(&self.cluster, self.progress).await?,
        };
        let set = installation::daemon_set(&client, self.cluster.namespace.as_deref()).await?;
        let pods = Api::namespaced(client.clone(), &set.namespace().unwrap_or_default());
        let (nodes, pods) =
            tokio::try_join!(installation::nodes(&client), installation::list("Pods", &pods, AGENT_LABEL))?;
        let mut verdict = evaluate::of_cluster(&set, &nodes, &pods, &Heartbeats::new());
        // Heartbeats only tell who is at fault, so a healthy cluster is spared the list.
        if verdict.nodes.iter().any(|node| !node.healthy) {
            verdict = evaluate::of_cluster(&set, &nodes, &pods, &heartbeat::read(&client).await);
        }
        self.client = Some(client);
        Ok(verdict)
    }
}

fn ask_this_node() -> Result<Verdict, Problem> {
    let report: Report = bootlace_cni::client::ask(&Request::Status).map_err(|error| {
        // The client's errors end in their own advice.
        let text = error.to_string();
        let (message, fix) = text.rsplit_once("; ").unwrap_or((&text, "see the log of the agent's pod"));
        Problem::new(Reason::AgentUnreachable, message, fix)
    })?;
    Ok(Verdict::new(Vec::new(), vec![evaluate::of_report(report)]))
}
