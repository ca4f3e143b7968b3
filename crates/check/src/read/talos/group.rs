//! Sorts Talos's documents into clusters, and merges each cluster's into a control-plane node's config.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use super::documents::{as_patch, is_talhelper, is_whole, merge_lists};
use crate::files::Files;
use crate::limits;
use crate::plan::Role;
use crate::source::lower_name;
use crate::syntax::{embedded, patch, template, yaml};
use crate::value::{Origin, Value};

/// Folders that hold one part of a cluster's documents.
const PARTS: &str = "patches patch global all common shared controller controllers controlplane controlplanes control-plane worker workers nodes node generated rendered clusterconfig machine-config templates configs _out";

pub struct Cluster {
    pub home: PathBuf,
    pub origin: Origin,
    /// What a control-plane node gets.
    pub config: Value,
    /// Each node's role, and its entry in talhelper's list or its own document.
    pub nodes: Vec<(Role, Value)>,
    /// Whether the config starts from what `talosctl gen config` makes.
    pub is_generated: bool,
    pub lists_all_nodes: bool,
}

fn home(path: &Path) -> &Path {
    let part = path
        .ancestors()
        .skip(1)
        .take(3)
        .filter(|dir| PARTS.split(' ').any(|name| lower_name(dir) == name))
        .last();
    part.unwrap_or(path).parent().unwrap_or(path)
}

fn merged<'a>(patches: impl IntoIterator<Item = &'a Value>, origin: &Origin) -> Value {
    let patches = patches.into_iter().take(limits::PATCHES);
    patches.fold(Value::map::<&str>([], origin), |config, change| patch::apply(&config, change, merge_lists))
}

pub fn clusters(files: &Files, documents: &[Value]) -> Vec<Cluster> {
    let mut clusters: Vec<Cluster> = documents
        .iter()
        .filter(|document| is_talhelper(document))
        .map(|document| talhelper(files, document))
        .collect();
    // What lies beside talhelper's file is its input or its output.
    let taken: HashSet<PathBuf> = clusters.iter().map(|cluster| cluster.home.clone()).collect();
    let mut homes: BTreeMap<&Path, Vec<Value>> = BTreeMap::new();
    for document in documents {
        let path = document.origin.path();
        if !files.is_claimed(path) && !path.ancestors().any(|dir| taken.contains(dir)) {
            homes.entry(home(path)).or_default().extend(as_patch(document));
        }
    }
    for (home, mut patches) in homes {
        patches.sort_by_key(|document| !is_whole(document));
        let mut names: Vec<&str> = patches
            .iter()
            .map(|document| document.text_at("cluster.clusterName"))
            .filter(|name| !name.is_empty())
            .collect();
        names.sort_unstable();
        names.dedup();
        for name in names.iter().copied().take(limits::VARIANTS).chain(names.is_empty().then_some("")) {
            let own = patches
                .iter()
                .filter(|document| ["", name].contains(&document.text_at("cluster.clusterName")));
            clusters.extend(of_documents(home, own.collect()));
        }
    }
    // A `templates` folder beside a real cluster is what that was once made from.
    let is_template =
        |cluster: &Cluster| files.folder_among(&cluster.home.join("_"), &["templates"]).is_some();
    if !clusters.iter().all(is_template) {
        clusters.retain(|cluster| !is_template(cluster));
    }
    clusters
}

fn of_documents(home: &Path, documents: Vec<&Value>) -> Option<Cluster> {
    let is_worker = |document: &&Value| match document.text_at("machine.type") {
        "" => document.origin.path().ancestors().take(2).any(|part| lower_name(part).contains("worker")),
        role => role == "worker",
    };
    let (workers, servers): (Vec<&Value>, Vec<&Value>) = documents.into_iter().partition(is_worker);
    let first = servers.first().or(workers.first())?;
    let origin = first
        .entries()
        .first()
        .and_then(|entry| entry.slot.as_ref())
        .map_or(first.origin.clone(), |slot| Origin::Written(slot.key.clone()));
    let config = merged(servers.iter().copied(), &origin);
    let nodes = [(Role::Server, config.clone())]
        .into_iter()
        .chain(workers.first().map(|worker| (Role::Agent, (*worker).clone())))
        .collect();
    Some(Cluster {
        home: home.to_owned(),
        is_generated: !servers.iter().any(|document| is_whole(document)),
        origin,
        config,
        nodes,
        lists_all_nodes: false,
    })
}

fn talhelper(files: &Files, document: &Value) -> Cluster {
    let (origin, path) = (document.origin_at("clusterName"), document.origin.path());
    let home = path.parent().unwrap_or(path);
    let role = |node: &Value| {
        if node.at("controlPlane").and_then(Value::flag) == Some(true) { Role::Server } else { Role::Agent }
    };
    let mut nodes: Vec<(Role, Value)> = document
        .items_at("nodes")
        .iter()
        .take(limits::HOSTS)
        .map(|node| (role(node), node.clone()))
        .collect();
    nodes.sort_by_key(|(role, _)| *role == Role::Agent);
    let paths = [
        ("clusterName", "cluster.clusterName"),
        ("endpoint", "cluster.controlPlane.endpoint"),
        ("clusterPodNets", "cluster.network.podSubnets"),
        ("clusterSvcNets", "cluster.network.serviceSubnets"),
        ("cniConfig", "cluster.network.cni"),
        ("kubernetesVersion", "kubernetesVersion"),
        ("networkInterfaces", "machine.network.interfaces"),
        ("nodeLabels", "machine.nodeLabels"),
    ];
    let read = |entry: &Value| match entry.text().and_then(|text| text.strip_prefix('@')) {
        Some(name) => files
            .claim(&home.join(name))
            .map(|file| {
                yaml::parse(&file).unwrap_or_else(|_| {
                    template::documents(
                        &template::outline(&file.text, false, &|_| None, template::blur_yaml),
                        &file.whole(),
                    )
                })
            })
            .unwrap_or_else(|| {
                vec![
                    Value::unknown("a patch is not among the files", &entry.origin)
                        .nested(crate::value::MORE_KEYS)
                        .nested("cluster"),
                ]
            }),
        None => embedded::documents(entry).unwrap_or_default(),
    };
    let mut patches = Vec::new();
    for section in [Some(document), document.at("controlPlane"), nodes.first().map(|(_, node)| node)]
        .into_iter()
        .flatten()
    {
        patches.extend(paths.iter().filter_map(|(key, path)| Some(section.at(key)?.clone().nested(path))));
        let listed = section
            .items_at("patches")
            .iter()
            .take(limits::PATCHES)
            .flat_map(read)
            .chain(section.at("inlinePatch").cloned());
        patches.extend(
            listed.filter_map(|change| as_patch(&change).or(change.at("cluster").map(|_| change.clone()))),
        );
    }
    Cluster {
        home: home.to_owned(),
        config: merged(&patches, &origin),
        origin,
        nodes,
        is_generated: true,
        lists_all_nodes: true,
    }
}
