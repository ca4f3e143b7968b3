//! Taints, and which pods get past them.

use std::fmt;

use crate::setting::{Parse, Setting};
use crate::value::{Origin, Value};

pub const NOT_READY: &str = "node.kubernetes.io/not-ready";
pub const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";
pub const NETWORK_UNAVAILABLE: &str = "node.kubernetes.io/network-unavailable";
pub const CILIUM_NOT_READY: &str = "node.cilium.io/agent-not-ready";
pub const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";
pub const MASTER: &str = "node-role.kubernetes.io/master";
pub const ETCD: &str = "node-role.kubernetes.io/etcd";
pub const CRITICAL_ADDONS: &str = "CriticalAddonsOnly";

#[derive(Clone, Debug)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
    pub origin: Origin,
}

impl Taint {
    pub fn no_schedule(key: &str, origin: &Origin) -> Self {
        let value = if key == UNINITIALIZED { "true" } else { "" };
        Self { key: key.into(), value: value.into(), effect: "NoSchedule".into(), origin: origin.clone() }
    }

    /// The taints that keep pods away, from `key=value:Effect` strings or from objects.
    pub fn read_all(list: Option<&Value>) -> Vec<Self> {
        let mut taints = Vec::new();
        for item in list.map_or(&[][..], Value::one_or_many) {
            let mut add = |key: &str, value: &str, effect: &str| {
                taints.push(Self {
                    key: key.into(),
                    value: value.into(),
                    effect: effect.into(),
                    origin: item.origin.clone(),
                });
            };
            match item.text() {
                Some(text) => {
                    for (pair, effect) in text.split(',').filter_map(|one| one.trim().rsplit_once(':')) {
                        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
                        add(key, value, effect);
                    }
                }
                None => add(item.text_at("key"), item.text_at("value"), item.text_at("effect")),
            }
        }
        taints.retain(|taint| matches!(taint.effect.as_str(), "NoSchedule" | "NoExecute"));
        taints.truncate(crate::limits::TAINTS);
        taints
    }
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.key, self.effect)
    }
}

/// An empty field matches anything.
#[derive(Clone, Debug)]
struct Toleration {
    key: String,
    value: Option<String>,
    effect: String,
}

#[derive(Clone, Debug, Default)]
pub struct Tolerations(Vec<Toleration>);

impl Tolerations {
    /// From `key` or `key:Effect`; the empty key tolerates everything.
    pub fn of(keys: &[&str]) -> Self {
        let toleration = |text: &&str| {
            let (key, effect) = text.split_once(':').unwrap_or((text, ""));
            Toleration { key: key.into(), value: None, effect: effect.into() }
        };
        Self(keys.iter().map(toleration).collect())
    }

    /// The value that tolerates every taint.
    pub fn everything(origin: &Origin) -> Value {
        Value::list([Value::string("Exists", origin).nested("operator")], origin)
    }

    pub fn and(&self, more: &Self) -> Self {
        Self([&self.0[..], &more.0[..]].concat())
    }
}

impl Parse for Tolerations {
    const EXPECTED: &str = "a list of tolerations";

    fn parse(list: &Value) -> Option<Self> {
        let toleration = |item: &Value| Toleration {
            key: item.text_at("key").into(),
            value: (item.text_at("operator") != "Exists" && item.at("key").and_then(Value::text).is_some())
                .then(|| item.text_at("value").into()),
            effect: item.text_at("effect").into(),
        };
        list.text().is_none().then(|| Self(list.items().iter().map(toleration).collect()))
    }
}

/// Where a workload may run.
#[derive(Clone, Debug)]
pub struct Placement {
    /// Unknown tolerations are taken to be enough.
    pub tolerations: Setting<Tolerations>,
    pub servers_only: bool,
}

impl Placement {
    pub fn anywhere() -> Self {
        Self { tolerations: Setting::unknown("tolerations"), servers_only: false }
    }

    pub fn tolerating(keys: &[&str], product: &str) -> Self {
        Self {
            tolerations: Setting::unset("tolerations").or(Tolerations::of(keys), product),
            servers_only: false,
        }
    }

    /// Whether a node selector admits only control-plane nodes.
    pub fn selects_servers(selector: Option<&Value>) -> bool {
        selector.is_some_and(|selector| {
            [CONTROL_PLANE, MASTER].iter().any(|label| selector.entry(label).is_some())
        })
    }

    pub fn tolerates(&self, taint: &Taint) -> bool {
        let matches = |toleration: &Toleration| {
            (toleration.key.is_empty() || toleration.key == taint.key)
                && (toleration.effect.is_empty() || toleration.effect == taint.effect)
                && toleration.value.as_ref().is_none_or(|value| *value == taint.value)
        };
        self.tolerations.is_unknown() || self.tolerations.get().is_some_and(|all| all.0.iter().any(matches))
    }
}
