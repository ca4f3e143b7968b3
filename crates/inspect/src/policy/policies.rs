//! The policies and namespace labels that decide a verdict. If any of them is in doubt, there is none.

use std::collections::BTreeMap;

use anyhow::{Context, bail};
use bootlace_check::Manifest;
use bootlace_cluster::convert;
use bootlace_model::labels::Labels;
use bootlace_model::objects::{Change, Name};
use bootlace_model::policy::{Namespaces, Peer, Policies, Policy};

use super::left_out::{could_select_node, could_select_pod};
use super::objects::{NAME_LABEL, Objects, conflict, converted, placeholder, text, why_unread};
use super::trace::Trace;
use crate::text::some_of;

/// Also gives the trace its namespaces' labels.
pub fn read(objects: &Objects, trace: &mut Trace) -> anyhow::Result<Policies> {
    let (mut deciding, mut left_out) = (BTreeMap::<Name, Vec<_>>::new(), Vec::new());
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

    let mut policies = Policies::default();
    for (name, versions) in deciding {
        let isolates = |policy: &Policy| {
            trace.subjects().any(|(resident, direction)| {
                resident.name.namespace == name.namespace
                    && policy.rules(direction).is_some()
                    && policy.pods.matches(&resident.pod.profile.labels)
            })
        };
        let Some((manifest, policy)) = versions.iter().find(|(_, policy)| isolates(policy)) else { continue };
        if let Some((other, _)) = versions.iter().find(|(_, other)| other != policy) {
            bail!("{}", conflict("NetworkPolicy", &name, manifest, other));
        }
        policies.apply(Change::Applied(name, policy.clone()));
    }

    let labels_decide = selects_namespaces_by_label(&policies, trace);
    for namespace in trace.namespaces() {
        let name = Name::new("", &namespace);
        let labels = match namespace_labels(objects, &name) {
            Err(doubt) if labels_decide => return Err(doubt),
            Ok(Some(labels)) => labels,
            Ok(None) => {
                trace
                    .notes
                    .push(format!("namespace {name} has no manifest, so it has only the label {NAME_LABEL}"));
                Labels::default()
            }
            Err(_) => Labels::default(),
        };
        let labels = labels.iter().chain([(NAME_LABEL, &*namespace)]).collect();
        trace.network.ipcache.apply_namespace(Change::Applied(name, labels));
    }
    Ok(policies)
}

fn evaluable(manifest: &Manifest) -> Result<(Name, Policy), String> {
    if let Some(cause) = why_unread(manifest) {
        return Err(cause);
    }
    let Manifest { place, object, .. } = manifest;
    let policy = converted(object, convert::policy).ok_or(format!("{place}: it cannot be read"))?;
    if let Some(flaw) = policy.flaws.first() {
        return Err(format!("{place}: {flaw}; correct it"));
    }
    let name = Name::new(text(object, "/metadata/namespace"), text(object, "/metadata/name"));
    Ok((name, Policy { uid: Box::default(), ..policy }))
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

fn selects_namespaces_by_label(policies: &Policies, trace: &Trace) -> bool {
    let needs_labels = |peer: &Peer| match peer {
        Peer::Pods { namespaces: Namespaces::Selected(selector), .. } => {
            selector.0.iter().any(|requirement| &*requirement.key != NAME_LABEL)
        }
        _ => false,
    };
    trace.subjects().any(|(resident, direction)| {
        let isolating = policies.isolating(&resident.pod.profile, direction);
        let rules = isolating.filter_map(|(_, policy)| policy.rules(direction)).flatten();
        rules.filter_map(|rule| rule.peers.as_deref()).flatten().any(needs_labels)
    })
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
