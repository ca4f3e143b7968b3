//! From the question as it was typed to the paths that the connection can take.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, anyhow, bail, ensure};
use bootlace_model::ipcache::CachedPod;
use bootlace_model::net::{Family, Protocol};
use bootlace_model::objects::Name;
use bootlace_model::policy::Direction;
use bootlace_model::policy::path::{Network, NoPath, Party, Path, Through};
use bootlace_model::settings::Current;

use super::network;
use super::objects::Objects;
use super::parties::{self, Found};
use super::query::{Query, Target};

pub struct Trace {
    pub network: Network,
    pub from: Found,
    pub to: Found,
    pub port: (u16, Protocol),
    /// That by which the client has looked the server up.
    pub dns_name: Option<String>,
    /// Several if an outsider dials an address that any node serves, and `--via` does not say which does.
    pub entries: Vec<Entry>,
    pub notes: Vec<String>,
}

/// A Service turns the connection away, whatever policies say.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refused(pub String);

pub struct Entry {
    /// Where an outsider enters, unless the address that it dials tells.
    pub node: Option<Box<str>>,
    pub paths: Vec<Path>,
}

impl Trace {
    pub fn new(objects: &Objects, query: &Query) -> anyhow::Result<Self> {
        let mut trace = Self::between(objects, query)?;
        trace.find_paths(objects, query).map(|()| trace)
    }

    /// With its ends, and no path yet.
    pub fn between(objects: &Objects, query: &Query) -> anyhow::Result<Self> {
        ensure!(
            !matches!(query.from, Target::Domain(_)),
            "a client has no DNS name; write NAMESPACE/NAME or an IP address"
        );
        let dns_name = if let Target::Domain(name) = &query.to { Some(name.clone()) } else { None };
        let mut network = network::read(objects);
        let mut from = parties::find(objects, &mut network, &query.from)?;
        let mut to = parties::find(objects, &mut network, &query.to)?;
        [from.party.address, to.party.address] = addresses(&from, &to)?;
        let mut trace = Self {
            network,
            from,
            to,
            port: query.port,
            dns_name,
            entries: Vec::new(),
            notes: objects.notes.clone(),
        };

        if let Some(address) = trace.to.party.address.filter(|_| trace.to.party.pod.is_none()) {
            network::add_services(objects, &mut trace.network, address, query.port.0)?;
        }
        let Current { settings, problems, is_listed } = network::settings(objects).unwrap_or_default();
        trace.network.settings = settings;
        trace.notes.extend(problems.iter().map(|it| format!("{}; its default is assumed", it.message)));
        if !is_listed && !trace.network.services.is_empty() {
            trace.notes.push("Bootlace's settings were not found, so the defaults are assumed".into());
        }
        trace.check_client(objects, query.via.as_deref())?;
        Ok(trace)
    }

    pub fn find_paths(&mut self, objects: &Objects, query: &Query) -> anyhow::Result<()> {
        self.entries = self.follow(query.via.as_deref()).map_err(|cause| self.explain(&cause))?;
        self.check_servers(objects)?;
        self.add_notes();
        Ok(())
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.entries.iter().flat_map(|entry| &entry.paths)
    }

    /// The client and each server, with the direction in which their policies apply.
    pub fn ends(&self) -> impl Iterator<Item = (&Party, Direction)> {
        let servers = self.paths().map(|path| (&path.server, Direction::Ingress));
        [(&self.from.party, Direction::Egress)].into_iter().chain(servers)
    }

    /// The ends that are pods.
    pub fn subjects(&self) -> impl Iterator<Item = (&CachedPod, Direction)> {
        self.ends().filter_map(|(party, direction)| {
            Some((&**self.network.ipcache.pod(party.pod.as_ref()?)?, direction))
        })
    }

    pub fn namespaces(&self) -> BTreeSet<Box<str>> {
        self.subjects().map(|(resident, _)| resident.name.namespace.as_str().into()).collect()
    }

    pub fn label(&self, party: &Party) -> String {
        let typed = [&self.to, &self.from].into_iter().find(|found| found.party == *party);
        typed.map_or_else(|| parties::label(party), |found| found.label.clone())
    }

    fn follow(&self, via: Option<&str>) -> Result<Vec<Entry>, NoPath> {
        let (client, dialled) = (&self.from.party, &self.to.party);
        let enter = |node: Option<&str>| {
            let paths = self.network.paths(client, dialled, self.port, node)?;
            Ok(Entry { node: node.map(Box::from), paths })
        };
        let to_service = !self.network.services.is_empty();
        if to_service && client.is_outsider() && self.from.is_host_network {
            return Err(NoPath::Unscheduled);
        }
        if !(to_service && via.is_none() && client.is_outsider() && dialled.is_outsider()) {
            return Ok(vec![enter(via)?]);
        }
        // Traffic is drawn only to the nodes that can serve it.
        let (entries, failures): (Vec<_>, Vec<_>) =
            self.network.nodes.keys().map(|node| enter(Some(&node.name))).partition(Result::is_ok);
        if entries.is_empty() { failures } else { entries }.into_iter().collect()
    }

    fn check_client(&self, objects: &Objects, via: Option<&str>) -> anyhow::Result<()> {
        let Found { label, party, is_host_network, .. } = &self.from;
        if let Some(address) = party.address.filter(|_| party.is_outsider()) {
            let services = network::services_at(objects, address, 0).unwrap_or_default();
            if let Some((name, _)) =
                services.iter().find(|(_, service)| service.cluster_ips.contains(&address))
            {
                bail!("{address} is Service {name}, which opens no connections; name the pod behind it");
            }
        }
        ensure!(
            !party.is_outsider() || self.network.services.is_empty() || !self.network.nodes.is_empty(),
            "the way from outside to a Service depends on the Nodes, and the files hold none; add them"
        );
        let Some(via) = via else { return Ok(()) };
        ensure!(
            party.is_outsider() && !is_host_network,
            "--via is for clients outside the cluster, and {label} is inside; leave it out"
        );
        ensure!(
            self.network.nodes.contains_key(&Name::new("", via)),
            "there is no Node {via:?}; give --via a name from `kubectl get nodes`"
        );
        match &self.to.party {
            Party { pod: None, node: Some(node), .. } if **node != *via => {
                bail!("a client that dials node {node} enters there, and not by {via}; leave --via out")
            }
            Party { pod: Some(_), node: None, .. } => {
                bail!(
                    "{} is on no node yet, so --via cannot tell whether it is reached by another",
                    self.to.label
                )
            }
            _ => Ok(()),
        }
    }

    fn check_servers(&self, objects: &Objects) -> anyhow::Result<()> {
        ensure!(
            self.ends().any(|(party, _)| !party.is_outsider())
                || self.paths().any(|path| path.through.is_some()),
            "neither {} nor {} is a pod or a node, and policies apply to nothing else",
            self.from.label,
            self.to.label
        );
        let strangers: BTreeSet<_> = self
            .paths()
            .filter(|path| path.server.is_outsider())
            .filter_map(|path| path.server.address)
            .collect();
        let mut endpoints = self.network.slices.iter().flat_map(|(_, slice)| &slice.endpoints);
        if let Some(endpoint) = endpoints.find(|it| it.node.is_some() && strangers.contains(&it.address)) {
            bail!(
                "the backend {} runs in the cluster, but no Pod or Node has that address",
                endpoint.address
            );
        }
        self.subjects().try_for_each(|(resident, _)| parties::ensure_one_version(objects, &resident.name))
    }

    fn add_notes(&mut self) {
        for Found { label, .. } in [&self.from, &self.to].into_iter().filter(|found| found.is_host_network) {
            self.notes.push(format!("{label} is on its node's network, so policies see only the node"));
        }
        let Found { party, label, .. } = &self.from;
        if let (true, Some(address)) = (self.network.is_gateway(party), party.address) {
            self.notes.push(format!(
                "{address} is the gateway IP of {label}. Pods on other nodes see it for that node's own sockets, and \
                 for every client that the node forwards to them; give a client's own address to ask about it alone"
            ));
        }
        if let (None, Some(node)) = (&party.pod, &party.node)
            && !self.network.nodes.contains_key(&Name::new("", node))
        {
            self.notes
                .push(format!("Node {node} could not be read, so no rule for its gateway IP is counted"));
        }
        if self.network.settings.policy_audit_mode {
            self.notes
                .push("policyAuditMode is on, so what policies deny is reported and let through".into());
        }
    }

    fn explain(&self, cause: &NoPath) -> anyhow::Error {
        let (from, to, (port, protocol)) = (&self.from.label, &self.to.label, self.port);
        match cause {
            NoPath::UndefinedPort(name) => {
                let services = self.network.services.iter().filter(|(other, _)| other == name);
                let ports = services.flat_map(|(_, service)| &service.ports);
                let ports: Vec<_> = ports.map(|own| format!("{}/{}", own.port, own.protocol)).collect();
                let ports = ports.join(", ");
                Refused(format!("{to} is Service {name}, which refuses {port}/{protocol}; its ports are {ports}")).into()
            }
            NoPath::NoBackend(through) => Refused(format!(
                "{} has no backend for {from} at {to}, so the connection fails whatever policies say; see its \
                 EndpointSlices and its traffic policy",
                in_words(through)
            )).into(),
            NoPath::Unscheduled => {
                anyhow!(
                    "the way to {to} depends on the node and address of {from}, which has none yet; name a running pod"
                )
            }
            NoPath::UnknownNode(node, family) => {
                anyhow!(
                    "the way to {to} depends on the {family} address and pod CIDR of Node {node}, which are not known"
                )
            }
        }
    }
}

pub fn in_words(through: &Through) -> String {
    match through {
        Through::Service(name) => format!("Service {name}"),
        Through::HostPort => "a hostPort".into(),
    }
}

/// The first pair of one family, where both have addresses.
fn addresses(from: &Found, to: &Found) -> anyhow::Result<[Option<IpAddr>; 2]> {
    if from.addresses.is_empty() || to.addresses.is_empty() {
        return Ok([from, to].map(|end| end.addresses.first().copied()));
    }
    let pair = |source: &IpAddr| {
        let destination = to.addresses.iter().find(|other| Family::of(*source).has(**other))?;
        Some([Some(*source), Some(*destination)])
    };
    let found = from.addresses.iter().find_map(pair);
    found.with_context(|| format!("{} and {} have no address family in common", from.label, to.label))
}
