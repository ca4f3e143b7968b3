//! `k3s server`, `k3sup`, and k3s's install script.

use std::collections::BTreeMap;

use super::flags::{self, Flags};
use crate::plan::Role;
use crate::platform::Platform;
use crate::read::rancher::fragments::{Fragment, Scope};
use crate::value::{GAP, MORE_KEYS, Origin, Value};
use crate::version::Versions;

fn is_switch(name: &str) -> bool {
    name.starts_with("disable-") || "s cluster-init secrets-encryption flannel-ipv6-masq flannel-external-ip embedded-registry docker selinux debug protect-kernel-defaults with-node-id prefer-bundled-bin etcd-expose-metrics".split(' ').any(|switch| switch == name)
}

/// Flags as the `config.yaml` that says the same.
pub fn flags_config(words: &[Value], origin: &Origin) -> Value {
    config(&Flags::parse(words, is_switch), origin)
}

fn config(flags: &Flags, origin: &Origin) -> Value {
    let mut by_name: BTreeMap<&str, Vec<Value>> = BTreeMap::new();
    flags
        .named
        .iter()
        .filter(|(name, _)| name.len() > 1)
        .for_each(|(name, value)| by_name.entry(name).or_default().push(value.clone()));
    let entry = |(name, mut values): (&str, Vec<Value>)| {
        let is_list =
            name.ends_with("-arg") || matches!(name, "disable" | "tls-san" | "node-taint" | "node-label");
        let last = values.last()?.origin.clone();
        Some(match name {
            _ if is_list => (format!("{name}+"), Value::list(values, &last)),
            "node-ip" | "node-external-ip" | "cluster-cidr" | "service-cidr" if values.len() > 1 => {
                (name.to_owned(), Value::list(values, &last))
            }
            _ => (name.to_owned(), values.pop()?),
        })
    };
    let more = flags
        .gap(0)
        .or(flags.get("config"))
        .or(flags.get("c"))
        .map(|gap| (MORE_KEYS.to_owned(), Value::string(GAP, &gap.origin)));
    Value::map(by_name.into_iter().filter_map(entry).chain(more), origin)
}

/// A machine, from its arguments and the variables that the install script reads.
pub fn node(
    platform: Platform,
    arguments: &[Value],
    variable: &dyn Fn(&str) -> Option<Value>,
    origin: &Origin,
) -> Fragment {
    let words: Vec<Value> = variable("INSTALL_K3S_EXEC")
        .iter()
        .flat_map(flags::pieces)
        .chain(arguments.iter().cloned())
        .collect();
    let mut flags = Flags::parse(&words, is_switch);
    let url = variable("K3S_URL");
    let role =
        match flags.plain.iter().filter_map(Value::text).find(|word| matches!(*word, "server" | "agent")) {
            Some("agent") => Role::Agent,
            None if url.is_some() => Role::Agent,
            _ => Role::Server,
        };
    flags.named.splice(..0, url.map(|url| ("server".to_owned(), url)));
    let version = variable("INSTALL_K3S_VERSION").or_else(|| variable("INSTALL_K3S_CHANNEL"));
    Fragment {
        home: origin.path().parent().unwrap_or(origin.path()).to_owned(),
        scope: Scope::Machine,
        platform,
        role,
        config: config(&flags, origin),
        versions: Versions::parse(version.as_ref().and_then(Value::text).unwrap_or("")),
    }
}

/// `k3sup install` or `k3sup join`.
pub fn k3sup(joins: bool, arguments: &[Value], origin: &Origin) -> Fragment {
    let given = |name: &str| {
        let at = arguments
            .iter()
            .position(|word| word.text().is_some_and(|text| text.split('=').next() == Some(name)))?;
        let inline = arguments[at]
            .text()?
            .split_once('=')
            .map(|(_, value)| Value::string(value, &arguments[at].origin));
        inline.or_else(|| arguments.get(at + 1).cloned())
    };
    let has = |name: &str| arguments.iter().any(|word| word.text() == Some(name));
    let mut words = vec![Value::string(if joins && !has("--server") { "agent" } else { "server" }, origin)];
    if has("--no-extras") {
        words.push(Value::string("--disable=servicelb", origin));
    }
    words.extend(given("--tls-san").into_iter().flat_map(|name| [Value::string("--tls-san", origin), name]));
    let variable = |name: &str| match name {
        "INSTALL_K3S_EXEC" => given("--k3s-extra-args"),
        "INSTALL_K3S_VERSION" => given("--k3s-version"),
        "K3S_URL" => joins.then(|| Value::string(GAP, origin)),
        _ => None,
    };
    node(Platform::K3s, &words, &variable, origin)
}
