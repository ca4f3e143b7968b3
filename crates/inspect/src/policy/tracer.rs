//! Asks the nodes what `bootlace trace` needs: first their Services, and then their verdicts and paths.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, ensure};
use bootlace_model::net::Family;
use bootlace_model::policy::verdict::Evaluator;
use bootlace_model::programmed::{Question, Reading};
use bootlace_model::services::FrontendKey;

use super::connection::{Refused, Trace};
use super::live::Cluster;
use super::policies;
use super::query::{Query, Target};
use super::steps::{self, Journey, Route};
use crate::agents::Agents;

/// Each may be on a node of its own, which must be asked.
const MOST_PATHS: usize = 16;

pub async fn trace(cluster: &Cluster, agents: &Agents, mut query: Query) -> anyhow::Result<Journey> {
    let mut notes = Vec::new();
    let dns_name = if let Target::Domain(name) = &query.to { Some(name.clone()) } else { None };
    query.to = resolve(cluster, agents, &query, &mut notes).await?;
    let mut objects = cluster.ends(&query).await?;
    let mut trace = Trace::between(&objects, &query)?;
    trace.dns_name = dns_name;
    let (from, to) = (&trace.from.party, &trace.to.party);
    let dialled = from
        .address
        .and(to.address)
        .context("both ends must be running; `bootlace policy verdict` judges the rest")?;
    let nodes = BTreeSet::from_iter(
        [from.node.as_deref(), query.via.as_deref(), to.node.as_deref()].into_iter().flatten(),
    );
    let first = from.node.as_deref().or(query.via.as_deref()).or(to.node.as_deref());
    let first = first.context("name the node by which the client enters, with --via")?.to_owned();

    let exact = FrontendKey { address: dialled, port: Some(query.port) };
    let frontends = vec![
        exact,
        FrontendKey { port: None, ..exact },
        FrontendKey { address: Family::of(dialled).unspecified(), ..exact },
    ];
    let question = Question { frontends, ..Question::default() };
    let mut programmed = BTreeMap::new();
    for node in nodes.into_iter().filter(|_| to.pod.is_none()) {
        programmed.insert(node.into(), ask(agents, node, &question).await?.frontends);
    }
    trace.network.programmed = programmed;

    let paths = match trace.find_paths(&objects, &query).map_err(anyhow::Error::downcast) {
        Ok(()) => {
            cluster.add_policies(&mut objects, Some(trace.namespaces())).await?;
            let policies = policies::read(&objects, &mut trace)?;
            notes.extend(
                (trace.paths().count() > MOST_PATHS)
                    .then(|| format!("only the first {MOST_PATHS} backends are followed")),
            );
            follow(agents, &trace, &Evaluator::new(&policies, &trace.network), query.via.as_deref()).await?
        }
        Err(Ok(Refused(why))) => vec![Route::refused(&first, why)],
        Err(Err(error)) => return Err(error),
    };
    let (port, protocol) = query.port;
    let (from, to) = (trace.from.label, trace.to.label);
    Ok(Journey { delivered: paths.iter().all(|path| path.delivered), from, to, port, protocol, paths, notes })
}

async fn follow(
    agents: &Agents,
    trace: &Trace,
    evaluator: &Evaluator<'_>,
    via: Option<&str>,
) -> anyhow::Result<Vec<Route>> {
    let plans: Vec<_> =
        trace.paths().take(MOST_PATHS).map(|path| steps::plan(trace, via, path, evaluator)).collect();
    let questions = steps::questions(plans.iter());
    let asked = questions
        .iter()
        .map(async |(node, question)| anyhow::Ok((*node, ask(agents, node, question).await?)));
    let mut readings = futures::future::try_join_all(asked).await?.into_iter().collect();
    let routes = trace.paths().zip(&plans).map(|(path, plan)| Route::new(trace, path, plan, &mut readings));
    let mut routes: Vec<_> =
        routes.collect::<Option<_>>().context("a node's answer is incomplete; use the same release")?;
    routes.sort_by_key(|route| route.delivered);
    Ok(routes)
}

/// Gives a Service or a DNS name its address.
async fn resolve(
    cluster: &Cluster,
    agents: &Agents,
    query: &Query,
    notes: &mut Vec<String>,
) -> anyhow::Result<Target> {
    let name = match &query.to {
        Target::Address(_) => return Ok(query.to.clone()),
        Target::Named { name, kind } => {
            let may_be_service =
                kind.as_deref().is_none_or(|it| ["service", "svc"].contains(&&*it.to_lowercase()));
            let address = if may_be_service { cluster.cluster_ip(name).await? } else { None };
            ensure!(
                address.is_some() || !may_be_service || kind.is_none(),
                "there is no Service {name} with a ClusterIP"
            );
            notes.extend(address.map(|address| format!("{address} is the ClusterIP of Service {name}")));
            return Ok(address.map_or(query.to.clone(), Target::Address));
        }
        Target::Domain(name) => name,
    };
    let client = Trace::between(&cluster.ends(query).await?, query)?.from.party;
    let (node, own) =
        client.node.zip(client.address).context("a name needs a running client in the cluster")?;
    let question = Question { name: Some((own, name.clone())), ..Question::default() };
    let of_family =
        |addresses: Vec<_>| addresses.into_iter().min_by_key(|address| !Family::of(own).has(*address));
    let (address, by) = match of_family(ask(agents, &node, &question).await?.addresses) {
        Some(address) => (Some(address), "as the pod has looked it up"),
        None => {
            let found = tokio::net::lookup_host((&**name, 0)).await.into_iter().flatten();
            (of_family(found.map(|socket| socket.ip()).collect()), "by this machine's resolver")
        }
    };
    let address = address.with_context(|| format!("no address of {name} is known here; give one"))?;
    notes.push(format!("{name} is {address}, {by}"));
    Ok(Target::Address(address))
}

async fn ask(agents: &Agents, node: &str, question: &Question) -> anyhow::Result<Reading> {
    let asked = agents.ask(node, &["read-maps", &serde_json::to_string(question)?]).await;
    asked.with_context(|| format!("the maps of node {node} cannot be read"))
}
