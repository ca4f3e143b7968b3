//! The policies and namespace labels that decide a verdict. If any of them is in doubt, there is none.

use std::collections::BTreeMap;

use anyhow::{Context, bail};
use bootlace_check::Manifest;
use bootlace_cluster::convert;
use bootlace_model::ipcache::AUDIT_LABEL;
use bootlace_model::labels::Labels;
use bootlace_model::objects::{Change, Name};
use bootlace_model::policy::verdict::Evaluator;
use bootlace_model::policy::{Attribute, Peer, PodSelector, Policies, Policy, PolicyName, Subjects};
use serde_json::Value;

use super::connection::Trace;
use super::left_out::{could_select_node, could_select_pod};
use super::network;
use super::objects::{
    NAME_LABEL, Objects, conflict, converted, enforced_kind, placeholder, text, why_unread,
};
use crate::text::some_of;

/// Also gives the trace its namespaces' labels.
pub fn read(objects: &Objects, trace: &mut Trace) -> anyhow::Result<Policies> {
    let (mut deciding, mut left_out) = (BTreeMap::<PolicyName, Vec<_>>::new(), Vec::new());
    for manifest in &objects.policies {
        match evaluable(manifest) {
            Ok((name, policy)) => deciding.entry(name).or_default().push((manifest, policy)),
            Err(cause) => {
                if let Some(end) = could_select(manifest, trace) {
                    bail!("{cause}. It could hold a policy for {end}, so there is no verdict");
                }
                left_out.push(&*manifest.place);
            }
        }
    }
    if !left_out.is_empty() {
        trace.notes.push(format!("these are not evaluated, and select neither end: {}", some_of(&left_out)));
    }

    let doubt = add_namespaces(objects, trace);
    let (mut policies, mut notes) = (Policies::default(), Vec::new());
    for (name, versions) in deciding {
        let is_relevant = |(_, policy): &&(_, Policy)| {
            selects_an_end(&name, policy, trace)
                || (doubt.is_some() && has_subjects_by_namespace_label(policy))
        };
        let Some((manifest, policy)) = versions.iter().find(is_relevant) else { continue };
        if let Some((other, _)) = versions.iter().find(|(_, other)| other != policy) {
            bail!("{}", conflict(&name.kind.to_string(), &name.name, manifest, other));
        }
        if let Some(doubt) = doubt.as_ref().filter(|_| needs_namespace_labels(policy)) {
            bail!("{doubt:#}");
        }
        notes.extend(
            policy.unsupported.iter().map(|part| format!("{name}: {part}; that part allows nothing")),
        );
        policies.apply(name.kind, Change::Applied(name.name, policy.clone()));
    }
    trace.notes.extend(notes);
    cidr_groups(objects, &mut policies)?;
    network::add_all_services(objects, &mut trace.network);
    Ok(policies)
}

/// Returns why the labels of one of them are in doubt.
fn add_namespaces(objects: &Objects, trace: &mut Trace) -> Option<anyhow::Error> {
    let mut doubt = None;
    for namespace in trace.namespaces() {
        let name = Name::new("", &namespace);
        let labels = namespace_labels(objects, &name).unwrap_or_else(|error| {
            doubt.get_or_insert(error);
            Some(Labels::default())
        });
        let labels = labels.unwrap_or_else(|| {
            trace
                .notes
                .push(format!("namespace {name} has no manifest, so it has only the label {NAME_LABEL}"));
            Labels::default()
        });
        if labels.iter().any(|label| label == (AUDIT_LABEL, "true")) {
            trace.notes.push(format!(
                "namespace {name} is in audit mode, so only the Admin tier stops its pods' traffic"
            ));
        }
        let labels = labels.iter().chain([(NAME_LABEL, &*namespace)]).collect();
        trace.network.ipcache.apply_namespace(Change::Applied(name, labels));
    }
    doubt
}

pub fn cidr_groups(objects: &Objects, policies: &mut Policies) -> anyhow::Result<()> {
    for (name, _) in objects.of_kind("CiliumCIDRGroup") {
        if let Some((_, group)) =
            objects.agreed("CiliumCIDRGroup", name, |it| converted(it, convert::cidr_group))?
        {
            policies.apply_cidr_group(Change::Applied(name.clone(), group));
        }
    }
    Ok(())
}

/// As the agent has it, flaws and all.
pub fn lowered(object: &Value) -> Option<(PolicyName, Policy)> {
    let kind = enforced_kind(object)?;
    let namespace = if kind.is_namespaced() { text(object, "/metadata/namespace") } else { "" };
    let name = PolicyName { name: Name::new(namespace, text(object, "/metadata/name")), kind };
    Some((name, Policy { uid: Box::default(), ..converted(object, convert::policy(kind))? }))
}

pub fn evaluable(manifest: &Manifest) -> Result<(PolicyName, Policy), String> {
    if let Some(cause) = why_unread(manifest) {
        return Err(cause);
    }
    let Manifest { place, object, .. } = manifest;
    let (name, policy) = lowered(object).ok_or(format!("{place}: it cannot be read"))?;
    match policy.flaws.first() {
        Some(flaw) => Err(format!("{place}: {flaw}; correct it")),
        None => Ok((name, policy)),
    }
}

fn selects_an_end(name: &PolicyName, policy: &Policy, trace: &Trace) -> bool {
    let mut alone = Policies::default();
    alone.apply(name.kind, Change::Applied(name.name.clone(), policy.clone()));
    let evaluator = Evaluator::new(&alone, &trace.network);
    trace.ends().any(|(party, direction)| evaluator.selecting(party, direction).next().is_some())
}

fn could_select(policy: &Manifest, trace: &Trace) -> Option<String> {
    let is_selected = |pod: &Name| {
        let resident = trace.network.ipcache.pod(pod);
        resident.is_some_and(|resident| could_select_pod(&policy.object, &resident.pod.profile))
    };
    let end = trace.ends().find(|(party, _)| match &party.pod {
        Some(pod) => is_selected(pod),
        None => party.node.is_some() && could_select_node(&policy.object),
    });
    end.map(|(party, _)| trace.label(party))
}

fn goes_by_namespace_label(pods: &PodSelector) -> bool {
    pods.0
        .iter()
        .any(|(attribute, _)| matches!(attribute, Attribute::NamespaceLabel(key) if **key != *NAME_LABEL))
}

fn has_subjects_by_namespace_label(policy: &Policy) -> bool {
    policy
        .specs
        .iter()
        .any(|spec| matches!(&spec.subjects, Subjects::Pods(pods) if goes_by_namespace_label(pods)))
}

fn needs_namespace_labels(policy: &Policy) -> bool {
    let rules = policy.specs.iter().flat_map(|spec| &spec.rules);
    let mut peers = rules.filter_map(|rule| rule.peers.as_deref()).flatten();
    has_subjects_by_namespace_label(policy)
        || peers.any(|it| matches!(it, Peer::Pods(pods) if goes_by_namespace_label(pods)))
}

fn namespace_labels(objects: &Objects, name: &Name) -> anyhow::Result<Option<Labels>> {
    let read = |namespace: &_| {
        let labels = converted(namespace, convert::namespace);
        Some(labels.map(|labels| labels.iter().filter(|(key, _)| *key != NAME_LABEL).collect::<Labels>()))
    };
    let Some((Manifest { place, object, .. }, labels)) = objects.agreed("Namespace", name, read)? else {
        return match objects.unread_like(&["Namespace"], &name.name) {
            Some(cause) => {
                bail!("{cause}. It could hold the labels of namespace {name}, so there is no verdict")
            }
            None => Ok(None),
        };
    };
    if let Some(word) = placeholder(&object["metadata"]["labels"]) {
        bail!("{place}: {word:?} is no valid label; correct it, or if this is a template, render it first");
    }
    labels.with_context(|| format!("{place}: label values must be quoted text")).map(Some)
}
