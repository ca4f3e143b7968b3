//! Ansible projects: an inventory, the variables around it, and the installer that they are for.

pub mod inventory;
mod kubespray;
mod kubespray_cilium;
pub mod nested;
pub mod pool;
mod rke2_role;
mod scope;
pub mod tasks;
mod vars;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::Draft;
use crate::files::{Files, shared_depth};
use crate::setting::{Layers, Lookup};
use crate::source::{Source, SyntaxError, extension, file_name, is_yaml};
use crate::syntax::yaml;
use crate::value::{Origin, Value};
use crate::version::Versions;
use crate::world::World;
use inventory::Inventory;
pub use rke2_role::unreadable_config;
use vars::{Shared, Vars};

#[derive(Clone, Copy, PartialEq)]
pub enum Installer {
    Kubespray,
    Rke2Role,
}

impl Installer {
    /// By the name of a role, a collection or a repository.
    pub fn named(name: &str) -> Option<Self> {
        let name = name.to_ascii_lowercase();
        let is_role = name.contains("lablabs.rke2") || name.contains("ansible-role-rke2") || name == "rke2";
        name.contains("kubespray").then_some(Self::Kubespray).or(is_role.then_some(Self::Rke2Role))
    }
}

/// What a repository holds for all of its inventories.
#[derive(Default)]
pub struct Surroundings {
    pub plays: Vec<Value>,
    /// Where a file pins an installer, and to what.
    pub pins: Vec<(PathBuf, Installer, Value)>,
    /// Whether some task copies files into RKE2's manifests folder by itself.
    pub copies_manifests: bool,
}

pub struct Project {
    pub installer: Installer,
    pub home: PathBuf,
    versions: Versions,
    /// Where the version is pinned, or else the inventory.
    origin: Origin,
    /// In the order in which the inventory lists them.
    hosts: Vec<Vars>,
    inventory: Inventory,
    is_complete: bool,
    /// Variable files named for a group that the inventory does not have.
    stray: Vec<(String, Value)>,
    /// The role's custom manifests and static pods, rendered.
    manifests: Vec<Value>,
    copies_manifests: bool,
}

/// `group_vars` or `host_vars` of one folder, by the name that each file or subfolder stands for.
fn variable_files<'a>(files: &'a Files, dir: &'a Path) -> BTreeMap<String, Vec<&'a PathBuf>> {
    let mut by_name: BTreeMap<String, Vec<&PathBuf>> = BTreeMap::new();
    for path in files.below(dir) {
        let Some(first) = path.strip_prefix(dir).ok().and_then(|rest| rest.iter().next()?.to_str()) else {
            continue;
        };
        let has_ending = |path: &Path| is_yaml(path) || extension(path) == "json";
        let stem = first.rsplit_once('.').filter(|_| has_ending(Path::new(first))).map(|(stem, _)| stem);
        let is_read = path.extension().is_none() || has_ending(path) || path.parent() == Some(dir);
        if is_read && !file_name(path).starts_with('.') && !file_name(path).ends_with('~') {
            by_name.entry(stem.unwrap_or(first).to_owned()).or_default().push(path);
        }
    }
    by_name
}

fn read_variables(source: &Rc<Source>) -> Result<Vec<Value>, SyntaxError> {
    if !source.text.starts_with("$ANSIBLE_VAULT") {
        return yaml::parse(source);
    }
    // A file named for its secrets is taken to hold only those; any other could set anything.
    let only_secrets = ["vault", "secret", "cred"].iter().any(|word| source.file_name().contains(word));
    let unknown =
        Value::unknown("it may be set in this encrypted file", &Origin::Written(source.span(0..14)));
    Ok(if only_secrets { Vec::new() } else { vec![unknown] })
}

/// The variables in one kind of folder, for the names that are asked for.
struct Folder(HashMap<String, Vec<Value>>);

impl Folder {
    fn read(files: &Files, dir: &Path, wanted: &dyn Fn(&str) -> bool) -> Result<Self, SyntaxError> {
        let mut trees = HashMap::new();
        for (name, paths) in variable_files(files, dir) {
            let parsed =
                paths.iter().filter_map(|path| files.claim(path)).map(|source| read_variables(&source));
            let parsed: Vec<Vec<Value>> =
                if wanted(&name) { parsed.collect::<Result<_, _>>()? } else { parsed.flatten().collect() };
            trees.insert(name, parsed.concat());
        }
        Ok(Self(trees))
    }

    fn of(&self, name: &str) -> impl Iterator<Item = Value> + use<'_> {
        self.0.get(name).into_iter().flatten().cloned()
    }
}

fn uses(play: &Value) -> Option<(Installer, &Value)> {
    let included = ["tasks", "pre_tasks"].iter().flat_map(|key| play.items_at(key));
    play.items_at("roles").iter().chain(included).chain([play]).find_map(|step| {
        let inner = step
            .entries()
            .iter()
            .find(|entry| entry.key.ends_with("_role"))
            .map(|entry| entry.value.text_at("name"));
        let imported = step
            .entries()
            .iter()
            .find(|entry| entry.key.ends_with("import_playbook"))
            .and_then(|e| e.value.text());
        let listed = step.text().or(step.at("role").and_then(Value::text));
        let by_name =
            play.items_at("roles").iter().any(|role| std::ptr::eq(role, step)).then(|| step.text_at("name"));
        Some((Installer::named(listed.or(inner).or(imported).or(by_name)?)?, step))
    })
}

pub fn is_installer_play(play: &Value) -> bool {
    uses(play).is_some()
}

impl Project {
    /// `None` if the inventory is for neither installer. An empty inventory stands for one that is not among the files.
    pub fn load(
        files: &Files,
        home: &Path,
        mut inventory: Inventory,
        around: &Surroundings,
    ) -> Result<Option<Self>, SyntaxError> {
        let dir = if files.paths.contains(home) { home.parent().unwrap_or(home) } else { home };
        let nearness =
            |value: &Value| value.origin.span().map_or(0, |at| shared_depth(&at.source.path, home));
        let play = around.plays.iter().rev().max_by_key(|play| nearness(play));
        let play_dir =
            play.and_then(|play| Some(play.origin.span()?.source.dir())).filter(|play_dir| *play_dir != dir);
        // Without a playbook among the files, it is taken to lie beside the nearest `group_vars` above.
        let above = || {
            dir.ancestors()
                .skip(1)
                .take(3)
                .find(|above| files.below(&above.join("group_vars")).next().is_some())
        };
        let dirs: Vec<&Path> = [dir].into_iter().chain(play_dir.or_else(above)).collect();

        let is_kubespray = ["kube_control_plane", "kube-master", "kube_node", "kube-node"]
            .iter()
            .any(|g| inventory.groups.contains_key(*g));
        let mentions = |prefix: &str| {
            let mut paths =
                dirs.iter().flat_map(|dir| files.below(&dir.join("group_vars")).cloned().collect::<Vec<_>>());
            let in_inventory = files.load(home).is_ok_and(|source| source.text.contains(prefix));
            in_inventory
                || paths.any(|path| files.load(&path).is_ok_and(|source| source.text.contains(prefix)))
        };
        let is_complete = !inventory.hosts.is_empty();
        let installer = match play.and_then(uses) {
            _ if is_kubespray || (!is_complete && mentions("kube_network_plugin")) => Installer::Kubespray,
            Some((Installer::Rke2Role, _)) => Installer::Rke2Role,
            _ if mentions("rke2_") => Installer::Rke2Role,
            _ => return Ok(None),
        };
        let play = play.filter(|play| uses(play).is_some_and(|(used, _)| used == installer));
        let group_vars = |wanted: &dyn Fn(&str) -> bool| -> Result<Vec<Folder>, SyntaxError> {
            dirs.iter().map(|dir| Folder::read(files, &dir.join("group_vars"), wanted)).collect()
        };
        if !is_complete {
            let found = group_vars(&|_| true)?;
            let first = found
                .iter()
                .flat_map(|folder| folder.0.values().flatten())
                .chain(play)
                .filter_map(|tree| tree.origin.span());
            let Some(at) = first.min_by_key(|span| span.source.name.clone()) else { return Ok(None) };
            let groups = if installer == Installer::Kubespray {
                ["kube_control_plane", "etcd"]
            } else {
                ["masters", "k8s_cluster"]
            };
            for group in groups {
                inventory.add_hosts("the first server", at, group, &Value::list([], &Origin::Assumed))?;
            }
        }
        if installer == Installer::Kubespray {
            kubespray::complete_groups(&mut inventory);
        }

        let group_vars = group_vars(&|name| name == "all" || inventory.groups.contains_key(name))?;
        let names: BTreeSet<&str> = inventory.hosts.iter().map(|host| host.name.as_str()).collect();
        let host_vars =
            dirs.iter().map(|dir| Folder::read(files, &dir.join("host_vars"), &|name| names.contains(name)));
        let host_vars = host_vars.collect::<Result<Vec<_>, _>>()?;
        let from_play = play.map_or(Ok(Vec::new()), |play| play_variables(files, play))?;
        let hosts = hosts(&inventory, installer, &group_vars, &host_vars, &from_play);
        let Some(first) = hosts.first() else { return Ok(None) };

        let pin = around.pins.iter().filter(|(_, pinned, _)| *pinned == installer).max_by_key(
            |(path, _, version)| {
                // A checkout's own version beats a tag that one of its scripts mentions.
                (
                    shared_depth(path, home),
                    file_name(path).contains("galaxy"),
                    Versions::parse(version.text().unwrap_or("")).exact().is_some(),
                )
            },
        );
        let strays = group_vars[0]
            .0
            .iter()
            .filter(|(name, _)| *name != "all" && !inventory.groups.contains_key(*name));
        let strays: BTreeMap<&String, &Vec<Value>> = strays.filter(|_| is_complete).collect();
        let mut project = Self {
            installer,
            home: home.to_owned(),
            versions: pin
                .map_or(Versions::ANY, |(.., version)| Versions::parse(version.text().unwrap_or(""))),
            origin: pin.map_or(first.origin.clone(), |(.., version)| version.origin.clone()),
            stray: strays
                .into_iter()
                .flat_map(|(name, trees)| trees.iter().map(|tree| (name.clone(), tree.clone())))
                .collect(),
            hosts,
            inventory,
            is_complete,
            manifests: Vec::new(),
            copies_manifests: around.copies_manifests,
        };
        if installer == Installer::Rke2Role {
            if rke2_role::servers(&project).is_empty() {
                return Ok(None);
            }
            project.manifests = rke2_role::load_manifests(&project, files, dirs[dirs.len() - 1])?;
        }
        Ok(Some(project))
    }

    /// Whether nothing but the inventory's groups says that Kubespray installs it.
    pub fn is_by_group_names_alone(&self) -> bool {
        self.installer == Installer::Kubespray
            && self.versions == Versions::ANY
            && self.hosts.first().is_some_and(|host| !host.lookup("kube_network_plugin").is_written())
    }

    /// The hosts of a group, in the order in which Ansible goes through them.
    fn members(&self, group: &str) -> Vec<&Vars> {
        let position = |n: usize| {
            self.inventory.hosts[n]
                .listed_in
                .iter()
                .find(|(name, _)| name == group)
                .map_or(usize::MAX, |l| l.1)
        };
        let mut members: Vec<usize> = (0..self.hosts.len()).filter(|&n| self.hosts[n].is_in(group)).collect();
        members.sort_by_key(|&n| position(n));
        members.into_iter().map(|n| &self.hosts[n]).collect()
    }

    pub fn draft(&self, world: &World) -> Draft {
        scope::stray_files(world, self);
        let mut draft = match self.installer {
            Installer::Kubespray => kubespray::draft(world, self),
            Installer::Rke2Role => rke2_role::draft(world, self),
        };
        draft.plan.all_nodes_known = self.is_complete;
        draft
    }
}

/// A play's `vars`, its `vars_files` and `include_vars`, and what it passes to the role; weakest first.
fn play_variables(files: &Files, play: &Value) -> Result<Vec<Value>, SyntaxError> {
    let mut trees: Vec<Value> = play.at("vars").cloned().into_iter().collect();
    for reference in tasks::variable_files(play) {
        match tasks::find(files, reference, "vars").and_then(|path| files.claim(&path)) {
            Some(source) => trees.extend(read_variables(&source)?),
            None if reference
                .text()
                .is_some_and(|name| name.contains("vault") || name.contains("secret")) => {}
            None => trees.push(Value::unknown(
                "it may be set in this file, which is not among those given",
                &reference.origin,
            )),
        }
    }
    if let Some((_, step)) = uses(play).filter(|(_, step)| step.is_map()) {
        trees.extend(step.at("vars").into_iter().chain([step]).cloned());
    }
    Ok(trees)
}

fn hosts(
    inventory: &Inventory,
    installer: Installer,
    group_vars: &[Folder],
    host_vars: &[Folder],
    from_play: &[Value],
) -> Vec<Vars> {
    let lineages: HashMap<&str, BTreeMap<&str, usize>> =
        inventory.groups.keys().map(|name| (&**name, inventory.lineage(name))).collect();
    // Parents come before their children, then priority and name decide.
    let rank = |name: &str| {
        let priority = inventory.groups[name]
            .vars
            .iter()
            .find_map(|vars| vars.text_at("ansible_group_priority").parse::<i64>().ok());
        (lineages[name].values().max().copied(), priority.unwrap_or(1))
    };
    let groups_of = |host: &inventory::Host| {
        let all: BTreeSet<&str> =
            host.listed_in.iter().flat_map(|(group, _)| lineages[&**group].keys().copied()).collect();
        let mut groups: Vec<&str> = all.into_iter().filter(|name| *name != "all").collect();
        groups.sort_by_cached_key(|name| rank(name));
        groups
    };
    let memberships: Vec<Vec<&str>> = inventory.hosts.iter().map(groups_of).collect();
    let mut members: BTreeMap<&str, Vec<Value>> =
        inventory.groups.keys().map(|name| (&**name, Vec::new())).collect();
    for (host, groups) in inventory.hosts.iter().zip(&memberships) {
        for group in groups.iter().copied().chain(["all"]) {
            members.entry(group).or_default().push(Value::string(&host.name, &host.origin));
        }
    }
    let origin = Origin::default_of("the inventory");
    let all_groups = Rc::new(Value::map(
        members.into_iter().map(|(name, hosts)| (name, Value::list(hosts, &origin))),
        &origin,
    ));
    let (defaults, telling): (Layers, _) = match installer {
        Installer::Kubespray => (kubespray::defaults(), ["kube_network_plugin", "kube_pods_subnet"]),
        Installer::Rke2Role => (rke2_role::defaults(), ["rke2_cni", "rke2_version"]),
    };

    let shared_by = |groups: &[&str]| {
        let in_inventory = ["all"].iter().chain(groups).filter_map(|name| inventory.groups.get(*name));
        let mut trees: Vec<Value> =
            defaults.trees().chain(in_inventory.flat_map(|group| &group.vars)).cloned().collect();
        trees.extend(group_vars.iter().flat_map(|folder| folder.of("all")));
        trees.extend(group_vars.iter().flat_map(|folder| groups.iter().flat_map(|group| folder.of(group))));
        let sets = |name: &&str| {
            from_play.iter().rev().chain(trees.iter().rev()).find(|tree| tree.lookup(name).is_written())
        };
        let home = telling.iter().find_map(sets).cloned();
        let groups = groups.iter().map(|&group| group.to_owned()).collect();
        Rc::new(Shared::new(groups, trees, from_play.to_vec(), home, all_groups.clone()))
    };
    let mut shared: HashMap<&[&str], Rc<Shared>> = HashMap::new();
    let mut hosts = Vec::with_capacity(inventory.hosts.len());
    for (host, groups) in inventory.hosts.iter().zip(&memberships) {
        let own = host.vars.iter().cloned().chain(host_vars.iter().flat_map(|folder| folder.of(&host.name)));
        let shared = shared.entry(groups).or_insert_with(|| shared_by(groups));
        hosts.push(Vars::new(&host.name, &host.origin, own.collect(), shared.clone()));
    }
    hosts
}
