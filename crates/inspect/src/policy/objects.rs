//! The objects that a verdict rests on, whether they come from files or from a cluster.

use std::collections::BTreeMap;

use anyhow::bail;
use bootlace_check::Manifest;
use bootlace_cluster::convert::Converted;
use bootlace_model::objects::Name;
use bootlace_model::policy::Kind;
use serde_json::Value;

/// The API server gives it to every namespace.
pub const NAME_LABEL: &str = "kubernetes.io/metadata.name";

/// Each with its `apiVersion`.
pub const WORKLOADS: [(&str, &str); 7] = [
    ("Deployment", "apps/v1"),
    ("StatefulSet", "apps/v1"),
    ("DaemonSet", "apps/v1"),
    ("ReplicaSet", "apps/v1"),
    ("CronJob", "batch/v1"),
    ("Job", "batch/v1"),
    ("ReplicationController", "v1"),
];

#[derive(Default)]
pub struct Objects {
    /// Files can hold several versions of an object. That matters only to a verdict that needs it.
    by_kind: BTreeMap<String, BTreeMap<Name, Vec<Manifest>>>,
    /// Whatever is a policy, or may be one.
    pub policies: Vec<Manifest>,
    /// The other templates and broken documents.
    pub unread: Vec<Manifest>,
    pub notes: Vec<String>,
}

impl Objects {
    pub fn add(&mut self, manifest: Manifest) {
        let kind = text(&manifest.object, "/kind");
        let is_namespaced = !matches!(kind, "Namespace" | "Node" | "CiliumCIDRGroup");
        let namespace = if is_namespaced { text(&manifest.object, "/metadata/namespace") } else { "" };
        let name = Name::new(namespace, text(&manifest.object, "/metadata/name"));
        self.by_kind.entry(kind.into()).or_default().entry(name).or_default().push(manifest);
    }

    pub fn versions(&self, kind: &str, name: &Name) -> &[Manifest] {
        self.by_kind.get(kind).and_then(|named| named.get(name)).map_or(&[], Vec::as_slice)
    }

    /// Every version of each.
    pub fn of_kind(&self, kind: &str) -> impl Iterator<Item = (&Name, &Manifest)> {
        let named = self.by_kind.get(kind).into_iter().flatten();
        named.flat_map(|(name, versions)| versions.iter().map(move |version| (name, version)))
    }

    /// What `read` makes of an object. All of its versions that `read` makes anything of must agree.
    pub fn agreed<T: PartialEq>(
        &self,
        kind: &str,
        name: &Name,
        read: impl Fn(&Value) -> Option<T>,
    ) -> anyhow::Result<Option<(&Manifest, T)>> {
        let mut versions =
            self.versions(kind, name).iter().filter_map(|version| Some((version, read(&version.object)?)));
        let Some((first, agreed)) = versions.next() else { return Ok(None) };
        if let Some((other, _)) = versions.find(|(_, other)| *other != agreed) {
            bail!("{}", conflict(kind, name, first, other));
        }
        Ok(Some((first, agreed)))
    }

    /// Why an object of one of these kinds and this name may have been missed.
    pub fn unread_like(&self, kinds: &[&str], name: &str) -> Option<String> {
        let of_kinds = || self.unread.iter().filter(|unread| kinds.contains(&text(&unread.object, "/kind")));
        let named = |name| of_kinds().find(|unread| literal(&unread.object["metadata"]["name"]) == name);
        named(Some(name)).or_else(|| named(None)).and_then(why_unread)
    }
}

pub fn conflict(kind: &str, name: &Name, one: &Manifest, other: &Manifest) -> String {
    format!(
        "{kind} {name} is both at {} and at {}; name the files of one cluster only",
        one.place, other.place
    )
}

pub fn why_unread(manifest: &Manifest) -> Option<String> {
    Some(format!("{}: {}", manifest.place, manifest.unread.as_ref()?.cause))
}

pub fn enforced_kind(policy: &Value) -> Option<Kind> {
    Kind::ENFORCED
        .into_iter()
        .find(|kind| kind.resource().is(text(policy, "/apiVersion"), text(policy, "/kind")))
}

/// Reads an object as the agent does.
pub fn converted<T>(object: &Value, convert: fn(&str) -> Option<Converted<T>>) -> Option<T> {
    convert(&object.to_string())?.object
}

pub fn text<'a>(object: &'a Value, pointer: &str) -> &'a str {
    object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Whether this can be a name or a label, unlike `${NAMESPACE}` or a quoted `{{ .Values.app }}`.
pub fn is_literal(text: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:".contains(c))
        && !text.ends_with(|c: char| c.is_ascii_punctuation())
}

pub fn literal(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty() && is_literal(text))
}

/// The first key or text that something else is still to fill in.
pub fn placeholder(value: &Value) -> Option<&str> {
    match value {
        Value::String(text) => (!is_literal(text)).then_some(text),
        Value::Array(items) => items.iter().find_map(placeholder),
        Value::Object(fields) => fields
            .iter()
            .find_map(|(key, value)| if is_literal(key) { placeholder(value) } else { Some(key.as_str()) }),
        _ => None,
    }
}
