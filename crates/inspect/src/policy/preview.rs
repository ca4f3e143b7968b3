//! `bootlace policy preview`: the observed connections that other policies would break.

use std::collections::BTreeMap;

use anyhow::{anyhow, ensure};
use bootlace_cluster::convert;
use bootlace_model::net::Protocol;
use bootlace_model::objects::{Change, Pod, Profile};
use bootlace_model::policy::path::{Network, Party};
use bootlace_model::policy::verdict::{Evaluation, Evaluator};
use bootlace_model::policy::{Direction, Policies};
use serde::Serialize;

use super::answer::why_denied;
use super::network;
use super::objects::{Objects, converted};
use super::observed::{Connection, End, Observed};
use super::policies::{cidr_groups, evaluable, lowered};
use crate::text::count;

#[derive(Serialize)]
pub struct Preview {
    /// How many distinct connections were evaluated.
    pub observed: usize,
    pub broken: Vec<Broken>,
    pub notes: Vec<String>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Broken {
    from: String,
    to: String,
    port: u16,
    protocol: Protocol,
    direction: String,
    reason: String,
    /// How often it was seen.
    connections: usize,
}

impl Preview {
    /// The policies of `change` replace the cluster's of the same names.
    pub(super) fn new(cluster: &Objects, change: &Objects, observed: &Observed) -> anyhow::Result<Self> {
        ensure!(!change.policies.is_empty(), "the files hold no policy");
        let mut before = Policies::default();
        cidr_groups(cluster, &mut before)?;
        for (name, policy) in cluster.policies.iter().filter_map(|manifest| lowered(&manifest.object)) {
            before.apply(name.kind, Change::Applied(name.name, policy));
        }
        let (mut after, mut notes) = (before.clone(), cluster.notes.clone());
        cidr_groups(change, &mut after)?;
        for manifest in &change.policies {
            let (name, policy) = evaluable(manifest).map_err(|cause| anyhow!(cause))?;
            notes.extend(policy.unsupported.iter().map(|part| format!("{name}: {part}")));
            after.apply(name.kind, Change::Applied(name.name, policy));
        }

        let mut network = network::read(cluster);
        network.settings = network::settings(cluster).unwrap_or_default().settings;
        for (name, manifest) in cluster.of_kind("Namespace").chain(change.of_kind("Namespace")) {
            let labels = converted(&manifest.object, convert::namespace).unwrap_or_default();
            network.ipcache.apply_namespace(Change::Applied(name.clone(), labels));
        }
        let mut traced = Vec::new();
        for (connection, times) in observed.connections() {
            let [client, server] =
                [&connection.client, &connection.server].map(|end| party(&mut network, end));
            let paths = network.paths(&client, &server, connection.port, None).unwrap_or_default();
            traced.push((connection, times, client, paths));
        }
        network::add_all_services(cluster, &mut network);

        let evaluators = [&before, &after].map(|policies| Evaluator::new(policies, &network));
        let mut broken = BTreeMap::<Broken, usize>::new();
        for (connection, times, client, paths) in &traced {
            let outcomes = paths.iter().map(|path| {
                evaluators.each_ref().map(|evaluator| match connection.direction {
                    Direction::Egress => {
                        evaluator.egress(client, path, connection.server.dns_name.as_deref())
                    }
                    Direction::Ingress => evaluator.ingress(client, path),
                })
            });
            if let Some([_, now]) = outcomes.into_iter().find(|[then, now]| works(then) && !works(now)) {
                *broken.entry(Broken::new(connection, &now)).or_default() += times;
            }
        }
        let broken = broken.into_iter().map(|(it, connections)| Broken { connections, ..it }).collect();
        Ok(Self { observed: traced.len(), broken, notes })
    }

    pub fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for Broken { from, to, port, protocol, direction, reason, connections } in &self.broken {
            lines.push(format!(
                "would break: {from} to {to} on {port}/{protocol} ({})",
                count(*connections, "connection")
            ));
            lines.push(format!("  {direction}: {reason}"));
        }
        if self.broken.is_empty() {
            lines.push(format!("nothing would break among {}", count(self.observed, "observed path")));
        }
        lines.extend(self.notes.iter().map(|note| format!("note: {note}")));
        lines
    }
}

impl Broken {
    fn new(Connection { client, server, port, direction }: &Connection, evaluation: &Evaluation) -> Self {
        let (from, to, reason) = (client.to_string(), server.to_string(), why_denied(evaluation, *direction));
        Self {
            from,
            to,
            port: port.0,
            protocol: port.1,
            direction: direction.to_string(),
            reason,
            connections: 0,
        }
    }
}

fn works(evaluation: &Evaluation) -> bool {
    evaluation.allowed && !evaluation.may_not_look_up
}

/// A pod that has gone is added with the labels that it had.
fn party(network: &mut Network, End { address, pod, node, .. }: &End) -> Party {
    let (node, address) = (Some(node.as_str().into()).filter(|_| !node.is_empty()), Some(*address));
    if let Some(gone) = pod.as_ref().filter(|pod| network.ipcache.pod(&pod.name).is_none()) {
        let labels = gone.labels.iter().collect();
        let profile =
            Profile { namespace: gone.name.namespace.as_str().into(), labels, ..Profile::default() };
        let pod = Pod { profile: profile.into(), ..Pod::default() };
        network.ipcache.apply_pod(Change::Applied(gone.name.clone(), pod));
    }
    Party { pod: pod.as_ref().map(|pod| pod.name.clone()), node, address }
}
