//! `config.yaml` and `config.yaml.d`: recognising them, merging them, and sorting them into clusters.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use crate::limits;
use crate::net::Endpoint;
use crate::plan::{App, Machine, Role};
use crate::platform::Platform;
use crate::setting::{Layers, Lookup, Parse};
use crate::source::{file_name, lower_name};
use crate::value::{Data, Entry, Value};
use crate::version::Versions;

/// Keys that an agent does not take.
pub const SERVER_KEYS: &str = "cni cluster-cidr service-cidr cluster-dns cluster-domain tls-san tls-san-security disable \
    cluster-init flannel-backend flannel-external-ip flannel-ipv6-masq disable-network-policy disable-cloud-controller \
    disable-helm-controller disable-apiserver disable-etcd disable-scheduler disable-controller-manager \
    egress-selector-mode advertise-address advertise-port https-listen-port write-kubeconfig write-kubeconfig-mode \
    kube-apiserver-arg kube-controller-manager-arg kube-scheduler-arg etcd-arg etcd-expose-metrics \
    etcd-snapshot-retention etcd-snapshot-schedule-cron etcd-s3 datastore-endpoint secrets-encryption agent-token \
    service-node-port-range no-deploy no-flannel enable-servicelb embedded-registry ingress-controller";

pub const SHARED_KEYS: &str = "node-ip node-external-ip node-name node-label node-taint kubelet-arg kube-proxy-arg \
    disable-kube-proxy flannel-iface flannel-conf lb-server-port cloud-provider-name cloud-provider-config \
    protect-kernel-defaults system-default-registry private-registry with-node-id";

pub const RKE2_CNIS: &str = "none canal calico cilium flannel";

/// Keys that many other programs have too.
const COMMON_KEYS: &str =
    "server token token-file data-dir bind-address debug selinux profile snapshotter resolv-conf";

pub fn among(keys: &str, key: &str) -> bool {
    keys.split_whitespace().any(|known| known == key.trim_end_matches('+'))
}

/// Whether a path is where RKE2 or k3s keep their configuration.
pub fn is_config_path(path: &Path) -> bool {
    let node = node_file(path);
    lower_name(&node) == "config.yaml"
        && node.parent().is_some_and(|dir| matches!(&*lower_name(dir), "rke2" | "k3s"))
}

pub fn is_drop_in(path: &Path) -> bool {
    node_file(path) != path
}

/// The file that a drop-in belongs to, or the file itself.
fn node_file(path: &Path) -> PathBuf {
    let main = path.parent().and_then(|dir| {
        Some(dir.with_file_name(file_name(dir).strip_suffix(".yaml.d")?.to_owned() + ".yaml"))
    });
    main.unwrap_or_else(|| path.to_owned())
}

/// Whether no other program is likely to have this key.
pub fn is_own_key(key: &str) -> bool {
    among(SERVER_KEYS, key) || among(SHARED_KEYS, key)
}

pub fn is_config(tree: &Value, path: &Path) -> bool {
    let own = is_own_key;
    let entries = tree.entries();
    let known = entries.iter().filter(|entry| own(&entry.key) || among(COMMON_KEYS, &entry.key)).count();
    let names_cni = |name: &String| name == "none" || App::named(name).is_some();
    let telling = entries.iter().any(|entry| entry.key.contains('-') && own(&entry.key))
        || tree.at("cni").and_then(Vec::<String>::parse).is_some_and(|names| names.iter().any(names_cni))
        || joins(tree).is_some_and(|server| matches!(server.port, Some(6443 | 9345)));
    !entries.is_empty() && (is_config_path(path) || (telling && known * 2 >= entries.len()))
}

fn joins(config: &Value) -> Option<Endpoint> {
    Endpoint::parse(config.text_at("server"))
}

/// A config with `server` and no key that only servers take is an agent's.
pub fn role(config: &Value) -> Role {
    let is_server =
        config.at("server").is_none() || config.entries().iter().any(|entry| among(SERVER_KEYS, &entry.key));
    if is_server { Role::Server } else { Role::Agent }
}

/// Later files replace a key whole; `key+` appends to it.
pub fn merge<'a>(trees: impl IntoIterator<Item = &'a Value>) -> Option<Value> {
    let mut trees = trees.into_iter().peekable();
    let origin = trees.peek()?.origin.clone();
    // Replaced entries stay in front of those that count, so that a rule can tell what was discarded.
    let mut merged: Vec<Entry> = Vec::new();
    let mut latest: HashMap<&str, usize> = HashMap::new();
    for tree in trees {
        if tree.why_unknown().is_some() {
            return Some(tree.clone());
        }
        for entry in tree.entries() {
            let key = entry.key.trim_end_matches('+');
            match latest.get(key).filter(|_| entry.key.ends_with('+')).map(|&n| &mut merged[n]) {
                Some(earlier) if earlier.value.why_unknown().is_some() => {}
                Some(earlier) => {
                    let (items, origin) = (
                        [&earlier.value, &entry.value].map(Value::one_or_many).concat(),
                        &entry.value.origin,
                    );
                    earlier.slot = None;
                    earlier.value = match items.len() > limits::ITEMS {
                        true => Value::unknown("it is past the limit on appended items", origin),
                        false => Value::list(items, origin),
                    };
                }
                None => {
                    latest.insert(key, merged.len());
                    merged.push(Entry { key: key.into(), ..entry.clone() });
                }
            }
        }
    }
    Some(Value::new(Data::Map(merged.into()), &origin))
}

pub fn platform(path: &Path, config: &Value) -> Platform {
    let has = |keys: &str| config.entries().iter().any(|entry| among(keys, &entry.key));
    let disabled = config.at("disable").and_then(Vec::<String>::parse).unwrap_or_default();
    let in_path = |part: &str| {
        [("rke2", Platform::Rke2), ("k3s", Platform::K3s)]
            .into_iter()
            .find(|(name, _)| part.contains(name))
            .map(|(_, p)| p)
    };
    let by_folder = path.parent().and_then(|dir| in_path(file_name(dir))).filter(|_| is_config_path(path));
    let port = joins(config).and_then(|server| server.port);
    by_folder.unwrap_or(match () {
        () if has("cni profile cloud-provider-name") || port == Some(9345) => Platform::Rke2,
        () if disabled.iter().any(|name| name.starts_with("rke2-")) => Platform::Rke2,
        () if has(
            "flannel-backend flannel-iface flannel-external-ip disable-network-policy https-listen-port",
        ) =>
        {
            Platform::K3s
        }
        () if has("cluster-init") || disabled.iter().any(|name| name == "traefik" || name == "servicelb") => {
            Platform::K3s
        }
        () => {
            let name = config.origin.span().map_or("", |span| span.source.name.as_str());
            name.rsplit('/').find_map(in_path).unwrap_or(Platform::Unknown)
        }
    })
}

/// The machines of one cluster, the founder first.
pub struct Group {
    pub platform: Platform,
    pub home: PathBuf,
    pub machines: Vec<Machine>,
    pub versions: Versions,
}

struct NodeConfig {
    path: PathBuf,
    platform: Platform,
    config: Value,
}

impl NodeConfig {
    /// The folder that stands for the machine's `/`, or else the file's own.
    fn root(&self) -> &Path {
        let dir = self.path.parent().unwrap_or(&self.path);
        if dir.parent().is_some_and(|parent| parent.ends_with("etc/rancher")) {
            dir.ancestors().nth(3).unwrap_or(dir)
        } else {
            dir
        }
    }

    fn machine(&self) -> Machine {
        let is_server = role(&self.config) == Role::Server;

        let file = self.config.origin.span().map_or("", |span| span.source.name.as_str());
        let folder =
            file.split_once("/etc/rancher/").map(|(root, _)| root.rsplit('/').next().unwrap_or(root));
        let name = self.config.at("node-name").and_then(Value::text).or(folder);
        let unnamed = || match self.config.at("server") {
            None => "the first server".to_owned(),
            Some(_) => format!("the {} of {file}", if is_server { "server" } else { "agent" }),
        };
        Machine {
            name: name.map_or_else(unnamed, str::to_owned),
            role: if is_server { Role::Server } else { Role::Agent },
            count: 1,
            origin: self.config.origin.clone(),
            config: Layers::of(self.config.clone()),
        }
    }

    fn texts(&self, keys: &str) -> Vec<String> {
        keys.split(' ')
            .filter_map(|key| Vec::<String>::parse(self.config.lookup(key).get()?))
            .flatten()
            .collect()
    }
}

/// Each server that joins nobody founds a cluster, unless a neighbour agrees with it in everything.
/// The others go to the founder that they dial, else the one with their token, else the nearest.
pub fn group(files: Vec<(PathBuf, Value)>) -> Vec<Group> {
    let mut by_node: BTreeMap<PathBuf, Vec<(PathBuf, Value)>> = BTreeMap::new();
    for (path, tree) in files {
        by_node.entry(node_file(&path)).or_default().push((path, tree));
    }
    let nodes = by_node.into_iter().filter_map(|(path, mut parts)| {
        parts.sort_by_key(|(part, _)| (is_drop_in(part), part.clone()));
        let config = merge(parts.iter().map(|(_, tree)| tree))?;
        let is_node = is_config(&config, &path) || parts.iter().any(|(part, tree)| is_config(tree, part));
        is_node.then(|| NodeConfig { platform: platform(&path, &config), path, config })
    });
    let (founders, mut joiners): (Vec<_>, Vec<_>) =
        nodes.partition(|node| node.config.at("server").is_none());
    joiners.sort_by_key(|node| node.machine().role == Role::Agent);

    let mut groups: Vec<Group> = Vec::new();
    let mut alike = HashMap::new();
    // By folder, then by what a joiner may know of it: an address, a token, or nothing.
    let mut index: HashMap<(PathBuf, String), Vec<usize>> = HashMap::new();
    for node in founders.iter().chain(&joiners) {
        let clues = |keys: &str| [node.texts(keys), vec![String::new()]].concat();
        let found = if node.config.at("server").is_some() {
            let fits = |&&n: &&usize| {
                node.platform == Platform::Unknown
                    || [node.platform, Platform::Unknown].contains(&groups[n].platform)
            };
            let mut clues = joins(&node.config).map(|server| server.host).into_iter().chain(clues("token"));
            clues.find_map(|clue| {
                node.path
                    .ancestors()
                    .find_map(|dir| index.get(&(dir.to_owned(), clue.clone()))?.iter().find(fits).copied())
            })
        } else if node.config.at("cluster-init").is_some() {
            None
        } else {
            let shared = node.texts("token tls-san cni flannel-backend cluster-cidr service-cidr disable-kube-proxy datastore-endpoint");
            let known = *alike.entry((node.platform, node.root().parent(), shared)).or_insert(groups.len());
            Some(known).filter(|&known| known < groups.len())
        };
        let n = found.unwrap_or(groups.len());
        if found.is_none() {
            groups.push(Group {
                platform: node.platform,
                home: node.path.clone(),
                machines: Vec::new(),
                versions: Versions::ANY,
            });
            for (dir, clue) in node.path.ancestors().flat_map(|dir| {
                clues("node-ip node-name advertise-address tls-san token").into_iter().map(move |c| (dir, c))
            }) {
                index.entry((dir.to_owned(), clue)).or_default().push(n);
            }
        }
        let group = &mut groups[n];
        if group.platform == Platform::Unknown {
            let dials_k3s = joins(&node.config).is_some_and(|server| server.port == Some(6443));
            group.platform =
                if node.platform == Platform::Unknown && dials_k3s { Platform::K3s } else { node.platform };
        }
        group.machines.push(node.machine());
    }
    groups
}
