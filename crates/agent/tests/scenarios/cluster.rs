//! An API server of sorts: it stores objects, and turns them into the updates that a watch would give.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use bootlace_cluster::convert::{self, Converted};
use bootlace_cluster::{KEY_ANNOTATION, POD_CIDRS_ANNOTATION, UNDERLAY_ANNOTATION};
use bootlace_model::key::PublicKey;
use bootlace_model::objects::{Change, Name, Update};
use bootlace_model::policy::Kind;
use serde_json::{Value, json};

const KINDS: [&str; 7] =
    ["Node", "ServiceCIDR", "Service", "EndpointSlice", "Pod", "Namespace", "CiliumCIDRGroup"];

/// By kind and name.
#[derive(Default)]
pub struct Objects(pub BTreeMap<(String, Name), Value>);

/// `NAME`, or `NAMESPACE/NAME`.
pub fn name(text: &str) -> Name {
    let (namespace, name) = text.split_once('/').unwrap_or(("", text));
    Name::new(namespace, name)
}

/// A Ready Node on which an agent runs.
pub fn node(name: &str, address: &str, pod_cidr: &str, key: Option<PublicKey>) -> Value {
    let key = key.map(|key| key.to_string());
    json!({
        "metadata": {"annotations": {UNDERLAY_ANNOTATION: address, POD_CIDRS_ANNOTATION: pod_cidr, KEY_ANNOTATION: key}, "name": name},
        "spec": {"podCIDRs": [pod_cidr]},
        "status": {
            "addresses": [{"type": "InternalIP", "address": address}],
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    })
}

pub fn merge(object: &mut Value, patch: Value) {
    match patch {
        Value::Object(fields) => fields.into_iter().for_each(|(key, value)| merge(&mut object[key], value)),
        other => *object = other,
    }
}

impl Objects {
    pub fn apply(&mut self, kind: &str, name: Name, mut object: Value) -> Result<Update> {
        let metadata = &mut object["metadata"];
        (metadata["namespace"], metadata["name"]) = (json!(name.namespace), json!(name.name));
        metadata["uid"] = name.to_string().into();
        metadata["creationTimestamp"] = format!("2030-01-01T00:00:{:02}Z", self.0.len()).into();
        self.0.insert((kind.into(), name.clone()), object);
        self.update(kind, Some(name))
    }

    pub fn delete(&mut self, kind: &str, name: Name) -> Result<Update> {
        self.0.remove(&(kind.into(), name.clone())).context("there is no such object")?;
        self.update(kind, Some(name))
    }

    pub fn list(&self) -> Result<Vec<Update>> {
        let kinds = KINDS.map(String::from).into_iter().chain(Kind::all().map(|kind| kind.to_string()));
        kinds.map(|kind| self.update(&kind, None)).collect()
    }

    /// About one object, or with `None` the whole list.
    fn update(&self, kind: &str, name: Option<Name>) -> Result<Update> {
        Ok(match kind {
            "Node" => Update::Nodes(self.change(kind, name, convert::node)),
            "ServiceCIDR" => Update::ServiceRanges(self.change(kind, name, convert::service_ranges)),
            "Service" => Update::Services(self.change(kind, name, convert::service)),
            "EndpointSlice" => Update::Slices(self.change(kind, name, convert::slice)),
            "Pod" => Update::Pods(self.change(kind, name, convert::pod)),
            "Namespace" => Update::Namespaces(self.change(kind, name, convert::namespace)),
            "CiliumCIDRGroup" => Update::CidrGroups(self.change(kind, name, convert::cidr_group)),
            _ => match Kind::all().find(|policy| policy.to_string() == kind) {
                Some(policy) => Update::Policies(policy, self.change(kind, name, convert::policy(policy))),
                None => bail!("the kinds are {KINDS:?} and those of policies"),
            },
        })
    }

    fn change<T>(
        &self,
        kind: &str,
        name: Option<Name>,
        convert: fn(&str) -> Option<Converted<T>>,
    ) -> Change<T> {
        let chosen = self.0.iter().filter(|((own_kind, own_name), _)| {
            own_kind == kind && name.as_ref().is_none_or(|it| it == own_name)
        });
        let converted = chosen.filter_map(|(_, object)| convert(&object.to_string()));
        let mut all: Vec<_> = converted.filter_map(|it| Some((it.name, it.object?))).collect();
        match name {
            None => Change::Listed(all),
            Some(name) => {
                all.pop().map_or(Change::Deleted(name), |(name, object)| Change::Applied(name, object))
            }
        }
    }
}
