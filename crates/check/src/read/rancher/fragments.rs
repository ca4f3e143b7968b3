//! Configuration of RKE2 and k3s from command lines, templates and variables, sorted into clusters.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use super::config::{self, Group};
use crate::limits;
use crate::plan::{Machine, Role};
use crate::platform::Platform;
use crate::setting::Layers;
use crate::value::Value;
use crate::version::Versions;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    /// Part of the configuration, for every inventory below its home.
    Role,
    /// Part of the configuration, for one inventory.
    Inventory,
    /// One machine's command line, in a script.
    Machine,
}

#[derive(Clone)]
pub struct Fragment {
    pub home: PathBuf,
    pub scope: Scope,
    pub platform: Platform,
    pub role: Role,
    pub config: Value,
    pub versions: Versions,
}

impl Fragment {
    fn machine(&self, config: Value) -> Machine {
        let name = match (self.role, self.config.at("server")) {
            (Role::Agent, _) => "an agent",
            (_, None) => "the first server",
            _ => "a joining server",
        };
        Machine {
            name: name.into(),
            role: self.role,
            count: 1,
            origin: config.origin.clone(),
            config: Layers::of(config),
        }
    }
}

/// Adds the fragments to the clusters that configuration files describe, or makes new ones of them.
pub fn add(groups: &mut Vec<Group>, fragments: Vec<Fragment>) {
    let mut described: HashMap<PathBuf, Vec<usize>> = HashMap::new();
    for (n, group) in groups.iter().enumerate() {
        group.home.ancestors().for_each(|dir| described.entry(dir.to_owned()).or_default().push(n));
    }
    for (home, fragments) in by_home(fragments) {
        let near = home.ancestors().take(2).find_map(|dir| described.get(dir));
        match near.map(Vec::as_slice) {
            Some(&[only]) => overlay(&mut groups[only], &fragments),
            Some(_) => {}
            None if fragments.iter().all(|fragment| fragment.scope == Scope::Machine) => {
                groups.extend(of_script(&fragments))
            }
            None => groups.extend(of_project(&home, &fragments)),
        }
    }
}

fn by_home(fragments: Vec<Fragment>) -> BTreeMap<PathBuf, Vec<Fragment>> {
    let (shared, own): (Vec<_>, Vec<_>) =
        fragments.into_iter().partition(|fragment| fragment.scope == Scope::Role);
    let mut homes: BTreeMap<PathBuf, Vec<Fragment>> = BTreeMap::new();
    own.into_iter().for_each(|fragment| homes.entry(fragment.home.clone()).or_default().push(fragment));
    for fragment in shared {
        // The inventories lie in the project's folder, or beside it.
        let within = |dir: &Path| {
            let below = homes
                .range(dir.to_owned()..)
                .take_while(|(home, _)| home.starts_with(dir))
                .take(limits::VARIANTS);
            let own = below.filter(|(home, own)| own[0].scope == Scope::Inventory || **home == fragment.home);
            Some(own.map(|(home, _)| home.clone()).collect::<Vec<_>>()).filter(|homes| !homes.is_empty())
        };
        let below =
            fragment.home.ancestors().take(2).find_map(within).unwrap_or_else(|| vec![fragment.home.clone()]);
        below.into_iter().for_each(|home| homes.entry(home).or_default().push(fragment.clone()));
    }
    homes
}

/// Flags beat the files, where one command line is for all the machines of a role.
fn overlay(group: &mut Group, fragments: &[Fragment]) {
    for role in [Role::Server, Role::Agent] {
        let mut own = fragments
            .iter()
            .filter(|fragment| fragment.role == role && !fragment.config.entries().is_empty());
        let (Some(only), None) = (own.next(), own.next()) else { continue };
        let Some(config) = config::merge([&only.config]) else { continue };
        group
            .machines
            .iter_mut()
            .filter(|machine| machine.role == role)
            .for_each(|machine| machine.config.push(config.clone()));
    }
    group.versions = version(fragments);
}

fn version(fragments: &[Fragment]) -> Versions {
    fragments
        .iter()
        .map(|fragment| fragment.versions)
        .find(|versions| *versions != Versions::ANY)
        .unwrap_or(Versions::ANY)
}

/// Each server that joins nobody founds a cluster, and the other machines join the last of them.
fn of_script(fragments: &[Fragment]) -> Vec<Group> {
    let mut ordered: Vec<&Fragment> = fragments.iter().collect();
    let founds =
        |fragment: &Fragment| fragment.role == Role::Server && fragment.config.at("server").is_none();
    ordered.sort_by_key(|fragment| (!founds(fragment), fragment.role == Role::Agent));
    let mut groups: Vec<Group> = Vec::new();
    for fragment in ordered {
        let Some(machine) = config::merge([&fragment.config]).map(|config| fragment.machine(config)) else {
            continue;
        };
        match groups.last_mut().filter(|_| !founds(fragment)) {
            Some(group) => group.machines.push(machine),
            None => groups.push(Group {
                platform: fragment.platform,
                home: fragment.config.origin.path().to_owned(),
                machines: vec![machine],
                versions: fragment.versions,
            }),
        }
    }
    groups
}

/// One server and one agent stand for an inventory's hosts.
fn of_project(home: &Path, fragments: &[Fragment]) -> Option<Group> {
    let machine = |role: Role| {
        let mut own: Vec<&Fragment> = fragments
            .iter()
            .filter(|fragment| fragment.role == role && fragment.scope != Scope::Machine)
            .collect();
        // Of empty ones there is nothing to point at, and `key+` must come after what it adds to.
        own.sort_by_key(|fragment| {
            (
                fragment.config.entries().is_empty(),
                fragment.config.entries().iter().any(|entry| entry.key.ends_with('+')),
                fragment.scope,
            )
        });
        let machine = own.first()?.machine(config::merge(own.iter().map(|fragment| &fragment.config))?);
        Some(if role == Role::Server {
            Machine { name: "the first server".into(), ..machine }
        } else {
            machine
        })
    };
    let machines = [machine(Role::Server)?].into_iter().chain(machine(Role::Agent)).collect();
    Some(Group {
        platform: fragments.first()?.platform,
        home: home.to_owned(),
        machines,
        versions: version(fragments),
    })
}
