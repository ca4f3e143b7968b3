//! Reads one source of settings value by value, so that a bad value spoils no other.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::values::Settings;

/// The top-level keys that a running agent follows. Any other needs a restart.
pub const LIVE_KEYS: &[&str] = &[
    "MTU",
    "autoDirectNodeRoutes",
    "bgp",
    "enableIPv4Masquerade",
    "enableIPv6Masquerade",
    "externalIPs",
    "ipam",
    "ipv4NativeRoutingCIDR",
    "ipv6NativeRoutingCIDR",
    "loadBalancer",
    "logLevel",
    "policyAuditMode",
    "serviceCIDR",
    "socketLB",
    "vip",
];

/// A ConfigMap's `data`: a top-level key to its value, as JSON or as a bare string.
pub type ConfigMapData = BTreeMap<String, String>;

/// The keys that lead to a value. Empty for the whole source.
pub type Path = Vec<String>;

/// Values by path. A list is one value.
pub type Values = BTreeMap<Path, Value>;

pub enum Fault {
    Invalid(String),
    UnknownKey,
    NeedsRestart,
}

#[derive(Default)]
pub struct Layer {
    pub values: Values,
    pub rejected: Vec<(Path, Fault)>,
}

impl Layer {
    pub fn from_json(text: &str) -> Self {
        let mut layer = Self::default();
        match serde_json::from_str::<Map<String, Value>>(text) {
            Ok(all) => layer.add(Path::new(), all.into()),
            Err(error) => layer.rejected.push((Path::new(), Fault::Invalid(error.to_string()))),
        }
        layer
    }

    pub fn from_value(all: Value) -> Self {
        let mut layer = Self::default();
        layer.add(Path::new(), all);
        layer
    }

    pub fn from_config_map(data: &ConfigMapData) -> Self {
        let mut layer = Self::default();
        for (key, text) in data {
            let path = vec![key.clone()];
            if !is_live(&path) {
                let is_unknown = matches!(fault_of(&path, &Value::Null), Some(Fault::UnknownKey));
                layer.rejected.push((path, if is_unknown { Fault::UnknownKey } else { Fault::NeedsRestart }));
                continue;
            }
            match serde_json::from_str(text) {
                Ok(value) => layer.add(path, value),
                Err(error) if text.trim_start().starts_with(['{', '[']) => {
                    layer.rejected.push((path, Fault::Invalid(error.to_string())));
                }
                Err(_) => layer.add(path, text.trim().into()),
            }
        }
        layer
    }

    fn add(&mut self, path: Path, value: Value) {
        match (fault_of(&path, &value), value) {
            // Of an unknown section only the name is reported.
            (_, Value::Object(entries)) if fault_of(&path, &Map::new().into()).is_none() => {
                for (key, value) in entries {
                    self.add([&path[..], &[key]].concat(), value);
                }
            }
            // As in Helm, null asks for the default.
            (None | Some(Fault::Invalid(_)), Value::Null) => {}
            (Some(fault), _) => self.rejected.push((path, fault)),
            (None, value) => drop(self.values.insert(path, value)),
        }
    }

    /// Whether a rejected entry may have been meant to set this path. An unknown key may be a misspelling of any
    /// of its siblings.
    pub fn is_in_doubt(&self, path: &[String]) -> bool {
        let is_meant = |(rejected, fault): &(Path, Fault)| match fault {
            Fault::Invalid(_) => path.starts_with(rejected),
            Fault::UnknownKey => rejected.split_last().is_some_and(|(_, parent)| path.starts_with(parent)),
            Fault::NeedsRestart => false,
        };
        !self.values.contains_key(path) && self.rejected.iter().any(is_meant)
    }
}

pub fn is_live(path: &[String]) -> bool {
    path.first().is_some_and(|key| LIVE_KEYS.contains(&key.as_str()))
}

pub fn path_of(dotted: &str) -> Path {
    dotted.split('.').map(String::from).collect()
}

/// Tries one value, with all others at their defaults.
fn fault_of(path: &[String], value: &Value) -> Option<Fault> {
    let error = Settings::deserialize(nest([(path, value)])).err()?.to_string();
    // Serde tells the kind of an error only in its text. In a list, an unknown key spoils just that list.
    let is_unknown = path.last().is_some_and(|key| error.starts_with(&format!("unknown field `{key}`")));
    Some(if is_unknown { Fault::UnknownKey } else { Fault::Invalid(error) })
}

/// Puts values back into the shape of the chart's.
pub fn nest<'a>(values: impl IntoIterator<Item = (&'a [String], &'a Value)>) -> Value {
    let mut all = Value::from(Map::new());
    for (path, value) in values {
        let place = path.iter().fold(&mut all, |parent, key| {
            if !parent.is_object() {
                *parent = Map::new().into();
            }
            &mut parent[key]
        });
        *place = value.clone();
    }
    all
}
