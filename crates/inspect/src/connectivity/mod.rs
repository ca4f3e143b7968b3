//! `bootlace connectivity`: sends real traffic between probe pods.
//!
//! Results come back in the pods' statuses, so the API server need not reach the kubelets.

mod fixture;
mod matrix;
mod outcome;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use bootlace_cluster::UNDERLAY_ANNOTATION;
use bootlace_cluster::operator::ClusterArgs;
use bootlace_model::reason::Reason;
use bootlace_model::report::Problem;
use k8s_openapi::api::core::v1::{Node, Pod, Service};
use kube::ResourceExt;
use tokio::signal::unix::{Signal, SignalKind, signal};

use self::fixture::Fixture;
use self::matrix::{Origin, Shared, Site};
pub use self::outcome::Outcome;
use crate::Progress;
use crate::installation::{self, is_ready};
use crate::probe::{self, Results};
use crate::text::{self, count};

pub struct Test {
    pub cluster: ClusterArgs,
    /// The nodes to test. With none, a sample is taken.
    pub nodes: Vec<String>,
    pub sample: usize,
    /// Servers beyond the cluster that pods should reach over TCP.
    pub outside: Vec<SocketAddr>,
    /// How long a probe pod may take to start.
    pub timeout: Duration,
    pub progress: Progress,
}

impl Test {
    /// Catches SIGINT, SIGTERM and SIGHUP once it has something to clean up, and fails only if it cannot.
    pub async fn run(&self) -> std::io::Result<Outcome> {
        let mut outcome = Outcome::new();
        match self.prepare(&mut outcome).await {
            Ok((fixture, nodes)) => self.test_and_clean_up(&fixture, &nodes, &mut outcome).await?,
            Err(problem) => outcome.problems.push(problem),
        }
        outcome.conclude();
        Ok(outcome)
    }

    async fn prepare(&self, outcome: &mut Outcome) -> Result<(Fixture, Vec<Node>), Problem> {
        let client = installation::connect(&self.cluster, self.progress).await?;
        let agents = installation::daemon_set(&client, self.cluster.namespace.as_deref()).await?;
        let all = installation::nodes(&client).await?;
        outcome.nodes_in_cluster = all.len();
        let (ready, unready): (Vec<_>, Vec<_>) =
            choose(all, &self.nodes, self.sample)?.into_iter().partition(is_ready);
        let names: Vec<_> = unready.iter().filter_map(|node| node.metadata.name.as_deref()).collect();
        let message = format!("no probe can run on a node that is not Ready: {}", text::some_of(&names));
        let problem = Problem::new(Reason::NodeNotReady, message, "run `bootlace status`");
        if ready.is_empty() {
            return Err(problem);
        }
        outcome.problems.extend((!unready.is_empty()).then_some(problem));
        Ok((Fixture::new(client, agents, 3 * self.client_timeout(), self.progress), ready))
    }

    async fn test_and_clean_up(
        &self,
        fixture: &Fixture,
        nodes: &[Node],
        outcome: &mut Outcome,
    ) -> std::io::Result<()> {
        let mut signals = Vec::new();
        for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
            signals.push(signal(kind)?);
        }
        let tested = tokio::select! {
            tested = self.test(fixture, nodes, outcome) => tested,
            () = any_of(&mut signals) => Err(Problem::new(Reason::Interrupted, "the test was interrupted", "run it again")),
        };
        outcome.problems.extend(tested.err());
        (self.progress)(&format!("Removing namespace {}", fixture.namespace));
        if let Err(problem) = fixture.remove().await {
            outcome.problems.push(problem);
            return Ok(());
        }
        let is_gone = tokio::select! {
            is_gone = fixture.gone() => is_gone,
            () = any_of(&mut signals) => false,
        };
        if !is_gone {
            (self.progress)(
                "  it is still terminating; the cluster removes it once its nodes and API services answer",
            );
        }
        Ok(())
    }

    async fn test(&self, fixture: &Fixture, nodes: &[Node], outcome: &mut Outcome) -> Result<(), Problem> {
        (self.progress)(&format!(
            "Starting servers on {} in namespace {}",
            count(nodes.len(), "node"),
            fixture.namespace
        ));
        fixture.open().await?;
        let sites = self.start_servers(fixture, nodes, outcome).await?;
        outcome.nodes = sites.iter().map(|site| site.node.clone()).collect();
        if sites.is_empty() {
            return Ok(());
        }

        let shared = self.find_shared(fixture, &sites[0], outcome).await?;

        (self.progress)("Probing from pods and hosts");
        let (mut names, mut clients) = (Vec::new(), Vec::new());
        for (index, site) in sites.iter().enumerate() {
            for (origin, label) in [(Origin::Pod, "pod"), (Origin::Host, "host")] {
                let name = format!("{label}-client-{index}");
                let planned = matrix::plan(&sites, &shared, index, origin);
                let probes = serde_json::json!(planned.iter().map(|it| &it.probe).collect::<Vec<_>>());
                fixture
                    .start(&name, &site.node, origin == Origin::Host, ["run", &probes.to_string()])
                    .await?;
                names.push(name);
                clients.push((&site.node, planned));
            }
        }
        let has_ended = |pod: &Pod| termination_message(pod).is_some() || phase(pod) == "Failed";
        let pods = fixture.wait("clients finished", &names, has_ended, self.client_timeout()).await?;
        for (name, (node, planned)) in names.iter().zip(clients) {
            let pod = pods.iter().find(|pod| pod.name_any() == *name);
            match pod
                .and_then(termination_message)
                .and_then(|text| serde_json::from_str::<Results>(text).ok())
            {
                Some(results) => outcome.record(node, &planned, &results),
                None => {
                    outcome.problems.push(pod_failed(node, "gave no results", &fixture.failure_of(pod).await))
                }
            }
        }
        Ok(())
    }

    /// Notes what cannot be tested.
    async fn find_shared(
        &self,
        fixture: &Fixture,
        first: &Site,
        outcome: &mut Outcome,
    ) -> Result<Shared, Problem> {
        let has_dns = fixture.has_dns().await?;
        if !has_dns {
            outcome.untested.push("cluster DNS: kube-system has no Service for it".into());
        }
        if self.outside.is_empty() {
            outcome.untested.push("the way out of the cluster: name a server with --outside".into());
        }
        for target in
            self.outside.iter().filter(|to| !first.pod_ips.iter().any(|ip| ip.is_ipv4() == to.is_ipv4()))
        {
            let message = format!("pods have no address of the family of {target}");
            outcome.problems.push(Problem::new(
                Reason::NoCommonFamily,
                message,
                "give --outside another address",
            ));
        }
        let assigned = match fixture.has_pools().await? {
            true => fixture.balance(&first.server).await?,
            false => Err("the chart has no loadBalancer.pools".into()),
        };
        let load_balancer_ips = assigned.unwrap_or_else(|why| {
            outcome.untested.push(format!("LoadBalancer addresses: {why}"));
            Vec::new()
        });
        Ok(Shared { has_dns, outside: self.outside.clone(), load_balancer_ips })
    }

    /// A node whose server does not start is reported, and the others are tested without it.
    async fn start_servers(
        &self,
        fixture: &Fixture,
        nodes: &[Node],
        outcome: &mut Outcome,
    ) -> Result<Vec<Site>, Problem> {
        let names: Vec<_> = (0..nodes.len()).map(|index| format!("server-{index}")).collect();
        let mut services = Vec::new();
        for (name, node) in names.iter().zip(nodes) {
            let node = node.name_any();
            fixture.start(name, &node, false, ["serve", &node]).await?;
            services.push(fixture.expose(name).await?);
        }
        let has_started = |pod: &Pod| phase(pod) != "Pending";
        let pods = fixture.wait("servers started", &names, has_started, self.timeout).await?;
        let mut sites = Vec::new();
        for ((name, node), service) in names.iter().zip(nodes).zip(services) {
            match pods.iter().find(|pod| pod.name_any() == *name) {
                Some(pod) if phase(pod) == "Running" => sites.push(site(node, pod, service)),
                pod => {
                    let why = fixture.failure_of(pod).await;
                    outcome.problems.push(pod_failed(&node.name_any(), "did not start", &why));
                }
            }
        }
        Ok(sites)
    }

    fn client_timeout(&self) -> Duration {
        self.timeout + 3 * probe::RETRY_PERIOD
    }
}

async fn any_of(signals: &mut [Signal]) {
    futures::future::select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
}

/// The named nodes, or a sample. Names tend to follow pools and racks, so it is spread evenly over them.
fn choose(all: Vec<Node>, named: &[String], size: usize) -> Result<Vec<Node>, Problem> {
    if let Some(unknown) = named.iter().find(|name| !all.iter().any(|node| node.name_any() == **name)) {
        return Err(installation::no_such_node(unknown));
    }
    if !named.is_empty() {
        return Ok(all.into_iter().filter(|node| named.contains(&node.name_any())).collect());
    }
    let ready: Vec<_> = all.iter().filter(|node| is_ready(node)).collect();
    let pool = if ready.len() >= size && all.len() > size { ready } else { all.iter().collect() };
    let size = size.min(pool.len());
    Ok((0..size).map(|index| pool[index * pool.len() / size].clone()).collect())
}

fn site(node: &Node, pod: &Pod, service: Service) -> Site {
    fn parsed(texts: impl IntoIterator<Item: AsRef<str>>) -> Vec<IpAddr> {
        texts.into_iter().filter_map(|text| text.as_ref().parse().ok()).collect()
    }
    let status = node.status.clone().unwrap_or_default();
    let internal =
        status.addresses.iter().flatten().filter(|it| it.type_ == "InternalIP").map(|it| &*it.address);
    let underlay = node.annotations().get(UNDERLAY_ANNOTATION).into_iter().flat_map(|text| text.split(','));
    let kubelet = status.daemon_endpoints.as_ref().and_then(|endpoints| endpoints.kubelet_endpoint.as_ref());
    let spec = service.spec.unwrap_or_default();
    let port = |number: Option<i32>| number.and_then(|number| number.try_into().ok()).unwrap_or_default();
    let node_port = |index: usize| port(spec.ports.as_ref().and_then(|ports| ports.get(index)?.node_port));
    Site {
        node: node.name_any(),
        server: pod.name_any(),
        node_ips: parsed(internal.chain(underlay)),
        kubelet_port: port(kubelet.map(|endpoint| endpoint.port)),
        pod_ips: parsed(
            pod.status.iter().flat_map(|status| status.pod_ips.iter().flatten()).map(|it| &it.ip),
        ),
        cluster_ips: parsed(spec.cluster_ips.iter().flatten()),
        tcp_node_port: node_port(0),
        udp_node_port: node_port(1),
    }
}

fn phase(pod: &Pod) -> &str {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or("Pending")
}

fn termination_message(pod: &Pod) -> Option<&str> {
    let state = pod.status.as_ref()?.container_statuses.as_ref()?.first()?.state.as_ref()?;
    Some(state.terminated.as_ref()?.message.as_deref().unwrap_or_default())
}

fn pod_failed(node: &str, what: &str, why: &str) -> Problem {
    let fix = format!("run `bootlace status --node {node}`; if the node is only slow, raise --timeout");
    Problem::new(Reason::ProbePodFailed, format!("a probe pod on {node} {what}: {why}"), fix)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn chosen(total: usize, named: &[String]) -> Result<Vec<String>, Problem> {
        let node = |n: usize| {
            let conditions = json!([{"type": "Ready", "status": if n == 0 { "False" } else { "True" }}]);
            serde_json::from_value(
                json!({"metadata": {"name": n.to_string()}, "status": {"conditions": conditions}}),
            )
        };
        let all = (0..total).map(|n| node(n).unwrap()).collect();
        Ok(choose(all, named, 3)?.iter().map(ResourceExt::name_any).collect())
    }

    #[test]
    fn a_small_cluster_is_tested_whole_and_a_big_one_by_a_spread_of_ready_nodes() {
        assert_eq!(chosen(3, &[]).unwrap(), ["0", "1", "2"]);
        assert_eq!(chosen(301, &[]).unwrap(), ["1", "101", "201"]);
        assert_eq!(chosen(9, &["7".into()]).unwrap(), ["7"]);
        assert_eq!(chosen(9, &["x".into()]).unwrap_err().reason, Reason::NoSuchNode);
    }
}
