//! A configuration of k3s or RKE2, or a chart's values, inside the variables of any role.

use std::path::{Path, PathBuf};

use super::pool::{Pool, Weight};
use crate::plan::{App, Install, Role};
use crate::platform::Platform;
use crate::read::command::rancher::flags_config;
use crate::read::rancher::config;
use crate::read::rancher::fragments::{Fragment, Scope};
use crate::read::release::{self, Release, Standing};
use crate::source::lower_name;
use crate::syntax::{shell, template};
use crate::value::{Entry, Value};
use crate::version::Versions;

const VERSIONS: [(&str, Platform); 3] = [
    ("k3s_version", Platform::K3s),
    ("k3s_release_version", Platform::K3s),
    ("rke2_version", Platform::Rke2),
];

/// The folder of the inventory or the project that a file belongs to.
pub fn home(path: &Path) -> PathBuf {
    let named = |names: &[&str]| path.ancestors().take(7).find(|dir| names.contains(&&*lower_name(dir)));
    let folder = named(&["group_vars", "host_vars", "roles"])
        .or_else(|| named(&["vars", "defaults", "tasks", "templates"]));
    folder.unwrap_or(path).parent().unwrap_or(path).to_owned()
}

/// The distribution and its version, by the variables that a file sees.
pub fn distribution(pool: &Pool, from: &Path) -> Option<(Platform, Versions)> {
    VERSIONS.iter().find_map(|(name, platform)| {
        Some((*platform, Versions::parse(pool.variable(name, from)?.text().unwrap_or(""))))
    })
}

pub fn is_for_agents(name: &str) -> bool {
    ["agent", "worker"].iter().any(|word| name.contains(word))
}

pub fn is_for_servers(name: &str) -> bool {
    ["server", "master", "control"].iter().any(|word| name.contains(word))
}

/// The variables that are in force, of those whose names hold one of some words.
fn variables<'a>(pool: &'a Pool, words: &'a [&str]) -> impl Iterator<Item = (Weight, &'a Entry)> {
    let all =
        pool.trees.iter().flat_map(|(weight, tree)| tree.entries().iter().map(|entry| (*weight, entry)));
    all.filter(|(weight, entry)| {
        words.iter().any(|word| entry.key.contains(word))
            && (*weight != Weight::RoleDefault || !pool.is_overridden(&entry.key, entry.value.origin.path()))
    })
}

/// A map, or the YAML in a string.
fn tree(pool: &Pool, value: &Value) -> Option<Value> {
    match value.text() {
        Some(text) if text.contains(": ") => {
            template::documents(&pool.text(value, template::blur_yaml), value.origin.span()?).pop()
        }
        _ => value.is_map().then(|| pool.render(value)),
    }
}

pub fn fragments(pool: &Pool) -> Vec<Fragment> {
    let fragment = |(weight, Entry { key, value, .. }): (Weight, &Entry)| {
        let (path, span) = (value.origin.path(), value.origin.span()?);
        let is_flags = ["arg", "exec", "opt", "flag"].iter().any(|word| key.contains(word));
        let config =
            if matches!(&**key, "k3s_version" | "k3s_release_version") && weight != Weight::RoleDefault {
                Value::map::<&str>([], &value.origin)
            } else if is_flags
                && value.one_or_many().iter().any(|item| item.text().is_some_and(|text| text.contains("--")))
            {
                let lines = value
                    .one_or_many()
                    .iter()
                    .map(|item| pool.text(item, template::blur_shell).replace('\n', " "));
                let commands = shell::parse(&lines.collect::<Vec<_>>().join(" "), span).commands;
                let config = flags_config(
                    &commands.into_iter().flat_map(|command| command.words).collect::<Vec<_>>(),
                    &value.origin,
                );
                (config.entries().iter().any(|entry| config::is_own_key(&entry.key))).then_some(config)?
            } else {
                tree(pool, value).filter(|tree| config::is_config(tree, Path::new("")))?
            };
        let (installed, versions) =
            distribution(pool, path).unwrap_or((config::platform(path, &config), Versions::ANY));
        let platform = match () {
            () if key.contains("rke2") => Platform::Rke2,
            () if key.contains("k3s") => Platform::K3s,
            () => installed,
        };
        let group = path.ancestors().take(2).map(lower_name).any(|name| is_for_agents(&name));
        let role =
            if is_for_agents(key) || (group && !is_for_servers(key)) { Role::Agent } else { Role::Server };
        let scope = if weight == Weight::RoleDefault { Scope::Role } else { Scope::Inventory };
        platform.is_rancher().then(|| Fragment { home: home(path), scope, platform, role, config, versions })
    };
    variables(pool, &["k3s", "rke2", "server", "agent", "master", "worker"]).filter_map(fragment).collect()
}

pub fn releases(pool: &Pool) -> Vec<Release> {
    let release = |(_, Entry { key, value, slot }): (Weight, &Entry)| {
        let values = tree(pool, value).filter(|tree| {
            release::has_telling_values(tree)
                && (key.contains("values") || tree.at("kubeProxyReplacement").is_some())
        })?;
        let app = if key.contains("bootlace") { App::Bootlace } else { App::Cilium };
        let origin = slot
            .as_ref()
            .map_or(value.origin.clone(), |slot| crate::value::Origin::Written(slot.key.clone()));
        let mut release =
            Release { standing: Standing::Mentioned, ..Release::new(app, &origin, Install::ByHand) };
        let version = ["cilium_chart_version", "cilium_helm_version", "cilium_version"]
            .iter()
            .find_map(|name| pool.variable(name, origin.path()));
        release.versions = Versions::parse(version.as_ref().and_then(Value::text).unwrap_or(""));
        release.values.push(values);
        Some(release)
    };
    variables(pool, &["cilium", "bootlace"]).filter_map(release).collect()
}
