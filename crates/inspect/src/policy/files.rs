//! Reads manifests as `kubectl apply` would take them.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use bootlace_check::{Manifest, Unread};
use bootlace_model::policy::Kind;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use serde_json::Value;

use super::objects::{Objects, WORKLOADS, enforced_kind, literal, placeholder, text};

const OTHER_KINDS: [&str; 7] =
    ["CiliumCIDRGroup", "Pod", "Namespace", "Node", "Service", "EndpointSlice", "ConfigMap"];

pub fn read(paths: &[PathBuf], namespace: &str) -> anyhow::Result<Objects> {
    let mut objects = Objects::default();
    for mut manifest in bootlace_check::manifests(&std::env::current_dir()?, paths)? {
        let kind = text(&manifest.object, "/kind");
        if may_be_policy(&manifest) {
            if manifest.unread.is_none() {
                let verdict = check_policy(&manifest.object);
                // What is missing from a faulty policy may be its namespace.
                if verdict.is_ok() || is_of_another_api(&manifest.object) {
                    put_in(namespace, &mut manifest.object);
                }
                manifest.unread =
                    verdict.err().map(|error| Unread { cause: format!("{error:#}"), text: None });
            }
            objects.policies.push(manifest);
        } else if manifest.unread.is_some() {
            objects.unread.push(manifest);
        } else if let Some(meant) = kind_meant(kind) {
            if kind == meant {
                put_in(namespace, &mut manifest.object);
                objects.add(manifest);
            } else {
                let cause = format!("it has the kind {kind:?}; write {meant}");
                manifest.object["kind"] = meant.into();
                objects.unread.push(Manifest { unread: Some(Unread { cause, text: None }), ..manifest });
            }
        }
    }
    if objects.policies.is_empty() {
        objects.notes.push("the files hold no policy".into());
    }
    Ok(objects)
}

/// One of the kinds that a verdict reads besides policies, whatever its case and punctuation.
fn kind_meant(kind: &str) -> Option<&'static str> {
    let letters = kind.trim_matches(|c: char| !c.is_alphabetic());
    let mut known = OTHER_KINDS.into_iter().chain(WORKLOADS.map(|(kind, _)| kind));
    known.find(|known| known.eq_ignore_ascii_case(letters))
}

fn put_in(namespace: &str, object: &mut Value) {
    if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut)
        && metadata.get("namespace").is_none_or(|given| given.is_null() || given == "")
    {
        metadata.insert("namespace".into(), namespace.into());
    }
}

/// Goes by the shape too, since the kind may be misspelt or missing.
fn may_be_policy(Manifest { object, unread, .. }: &Manifest) -> bool {
    let kind = literal(&object["kind"]).unwrap_or_default().to_lowercase();
    if let Some(unread) = unread {
        let is_open = kind.is_empty() || kind == "list";
        return kind.contains("networkpolic")
            || (is_open && unread.text.as_deref().is_none_or(mentions_policy));
    }
    let has = |fields: &[&str]| fields.iter().any(|field| object["spec"].get(field).is_some());
    let has_rules = has(&["ingress", "egress", "ingressDeny", "egressDeny"]) || object["specs"].is_array();
    let has_no_other_owner = kind.is_empty() || text(object, "/apiVersion").starts_with("networking.k8s.io");
    matches!(&*kind, "networkpolicy" | "networkpolicies" | "networkpolicylist")
        || has(&["policyTypes"])
        || (has(&["podSelector", "endpointSelector"]) && (has_rules || has_no_other_owner))
        || (kind.contains("networkpolic")
            && (has_rules || has(&["podSelector", "endpointSelector", "selector", "subject", "types"])))
}

/// The mere word is not enough: charts' values and helpers have it too.
fn mentions_policy(text: &str) -> bool {
    let text = text.to_lowercase();
    let is_kind = |after: &str| after.split(['\n', ',']).next().is_some_and(|it| it.contains("networkpolic"));
    let has_field =
        ["podselector", "endpointselector", "policytypes"].iter().any(|field| text.contains(field));
    text.split("kind").skip(1).any(is_kind) || (has_field && text.contains("metadata"))
}

fn is_of_another_api(policy: &Value) -> bool {
    let group = text(policy, "/apiVersion").split('/').next().unwrap_or_default();
    ["cilium.io", "projectcalico.org", "antrea.io", "policy.networking.k8s.io"]
        .iter()
        .any(|known| group.ends_with(known))
}

fn check_policy(policy: &Value) -> anyhow::Result<()> {
    let (version, kind) = (text(policy, "/apiVersion"), text(policy, "/kind"));
    let enforced = enforced_kind(policy);
    ensure!(
        enforced.is_some() || !is_of_another_api(policy),
        "Bootlace does not evaluate a {kind} of {version}; name the files without it"
    );
    ensure!(
        enforced.is_some(),
        "it has apiVersion {version:?} and kind {kind:?}; a policy needs networking.k8s.io/v1 and NetworkPolicy"
    );
    ensure!(!text(policy, "/metadata/name").is_empty(), "it has no metadata.name; give it one");
    let is_plain = enforced == Some(Kind::NetworkPolicy);
    // The other kinds hold free text too, and their lowering checks every field.
    let words = if is_plain {
        placeholder(&policy["spec"])
    } else {
        ["spec", "specs"].iter().find_map(|it| template_word(&policy[it]))
    };
    if let Some(word) = placeholder(&policy["metadata"]["namespace"]).or(words) {
        bail!("{word:?} is no valid value; correct it, or if this is a template, render it first");
    }
    let namespace = text(policy, "/metadata/namespace");
    ensure!(namespace == namespace.to_lowercase(), "its namespace {namespace:?} must be in lower case");
    if is_plain { check_fields(policy).context("it is no valid NetworkPolicy") } else { Ok(()) }
}

/// Or a label that no object can have.
fn template_word(value: &Value) -> Option<&str> {
    match value {
        Value::String(text) => ["${", "{{"].iter().any(|mark| text.contains(mark)).then_some(text),
        Value::Array(items) => items.iter().find_map(template_word),
        Value::Object(fields) => fields.iter().find_map(|(key, value)| match &**key {
            "matchLabels" | "matchExpressions" => placeholder(value),
            _ => template_word(value),
        }),
        _ => None,
    }
}

/// The API server would refuse a misspelt field. Passing over it here could turn a narrow rule into "anyone".
fn check_fields(policy: &Value) -> anyhow::Result<()> {
    fn first_lost(written: &Value, understood: &Value) -> Option<String> {
        match written {
            Value::Object(fields) => fields.iter().find_map(|(key, value)| match understood.get(key) {
                Some(kept) => Some(format!(".{key}{}", first_lost(value, kept)?)),
                None => (!value.is_null()).then(|| format!(".{key}")),
            }),
            Value::Array(items) => (items.iter().enumerate()).find_map(|(place, item)| {
                Some(format!("[{place}]{}", first_lost(item, &understood[place])?))
            }),
            _ => None,
        }
    }
    let mut written = policy.clone();
    // Kubernetes 1.24 to 1.27 gave policies one.
    written.as_object_mut().map(|fields| fields.remove("status"));
    let understood = serde_json::to_value(serde_json::from_value::<NetworkPolicy>(written.clone())?)?;
    match first_lost(&written, &understood) {
        Some(path) => bail!("it has no field {path}; check its spelling and indentation"),
        None => Ok(()),
    }
}
