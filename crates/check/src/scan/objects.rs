//! Releases and Kubernetes objects, after kustomize and Flux have had their say.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use super::found::Found;
use crate::files::Files;
use crate::finding::Finding;
use crate::read::kustomize::{self, Build, Substitutions};
use crate::read::nearest::Nearest;
use crate::read::release::{self, Release, Standing};
use crate::read::{k0s, kind, kubeadm, workload};
use crate::setting::Lookup;
use crate::source::{is_yaml, lower_name};
use crate::value::{Origin, Value};

/// API groups of which every kind bears on a move to Bootlace.
const GROUPS: [&str; 4] = ["cilium.io/", "metallb.io/", "projectcalico.org/", "policy.networking.k8s.io/"];

pub fn is_add_on(object: &Value) -> bool {
    GROUPS.iter().any(|group| object.text_at("apiVersion").contains(group))
}

fn is_relevant(object: &Value) -> bool {
    let (group, name) = (object.text_at("apiVersion"), object.text_at("metadata.name"));
    match object.text_at("kind") {
        "ClusterConfiguration" | "InitConfiguration" | "JoinConfiguration" | kubeadm::INIT_FLAGS => {
            group.starts_with("kubeadm.k8s.io")
        }
        "KubeletConfiguration" | "KubeProxyConfiguration" | "HelmChartConfig" | "IstioOperator" => true,
        "Config" => object.at("clusters").is_some(),
        "Plan" => group.starts_with("upgrade.cattle.io"),
        "Installation" => group.contains("tigera"),
        "ConfigMap" => {
            matches!(
                name,
                "bootlace-settings"
                    | "cilium-config"
                    | "kubernetes-services-endpoint"
                    | "kubevip"
                    | "kube-flannel-cfg"
            ) || workload::is_metallb_config(object)
        }
        "Service" => object.text_at("spec.type") == "LoadBalancer",
        "Gateway" => object.text_at("spec.gatewayClassName") == "cilium",
        "Ingress" => object.text_at("spec.ingressClassName") == "cilium",
        _ => {
            is_add_on(object)
                || k0s::is_config(object)
                || kind::is_config(object)
                || name == "cilium-operator"
                || workload::app(object).is_some()
        }
    }
}

/// Whether a kustomization's changes to an object could matter.
fn matters(object: &Value) -> bool {
    matches!(
        object.text_at("kind"),
        "HelmChart" | "HelmRelease" | "OCIRepository" | "ConfigMap" | "Application" | "ApplicationSet"
    ) || is_relevant(object)
}

/// The key of an object that others refer to by name.
fn reference(object: &Value) -> Option<String> {
    let kind = object.text_at("kind");
    matches!(kind, "ConfigMap" | "OCIRepository")
        .then(|| format!("{kind}/{}", object.text_at("metadata.name")))
}

/// Returns the files that some kustomization includes.
pub fn load(files: &Files, trees: &[Value], found: &mut Found) -> HashSet<PathBuf> {
    let mut built = kustomize::build(files, trees, matters);
    found.not_read.extend(built.not_read.iter().map(|(origin, why)| Finding::not_read(origin, why)));
    let loose = trees.iter().filter(|tree| matters(tree) && !built.included.contains(tree.origin.path()));
    built.builds.push(Build { origin: Origin::Assumed, objects: loose.cloned().collect() });
    let all = built.builds.iter().flat_map(|build| &build.objects);
    let substitutions = Substitutions::of(
        trees.iter().chain(all.clone().filter(|object| !built.included.contains(object.origin.path()))),
    );
    let mut everywhere = Nearest::default();
    all.filter_map(|object| Some((reference(object)?, object)))
        .for_each(|(key, object)| everywhere.add(&key, object));

    // An object that several kustomizations include unchanged is still one object.
    let (mut seen_objects, mut seen_releases, mut releases) = (HashSet::new(), HashSet::new(), Vec::new());
    for build in &built.builds {
        let mut own = Nearest::default();
        build
            .objects
            .iter()
            .filter_map(|object| Some((reference(object)?, object)))
            .for_each(|(key, object)| own.add(&key, object));
        let nearest = |from: &Value, kind: &str, name: &str| {
            let all =
                [&own, &everywhere].map(|index| index.all(&format!("{kind}/{name}"), from.origin.path()));
            Some(substitutions.apply(all.iter().flatten().next()?))
        };
        for written in &build.objects {
            let object = || substitutions.apply(written);
            let release = match written.text_at("kind") {
                "HelmChart" => release::from_helm_chart(&object()),
                "HelmRelease" => release::from_flux(&object(), files, &nearest),
                "Application" | "ApplicationSet" => release::from_argo(written, files),
                _ if is_relevant(written) && seen_objects.insert(written.entries().as_ptr()) => {
                    found.objects.push(object());
                    None
                }
                _ => None,
            };
            let release = release.filter(|release| seen_releases.insert(fingerprint(release)));
            releases.extend(release.map(|release| Release {
                overlay: Some(build.origin.clone()).filter(|origin| origin.span().is_some()),
                ..release
            }));
        }
    }
    let mut copies: HashMap<String, usize> = HashMap::new();
    releases.iter().for_each(|release| *copies.entry(place(&release.origin)).or_default() += 1);
    releases
        .iter_mut()
        .filter(|release| copies[&place(&release.origin)] == 1)
        .for_each(|release| release.overlay = None);
    found.releases.extend(releases);
    load_other_releases(files, trees, found);
    // Cilium's pre-flight check is the same chart without the agent.
    found.releases.retain(|release| {
        release.values.lookup("preflight.enabled").get().and_then(Value::flag) != Some(true)
    });
    built.included
}

fn place(origin: &Origin) -> String {
    origin.span().map_or(String::new(), |at| format!("{}:{}", at.source.name, at.start))
}

/// Equal for releases of one object with the same values.
fn fingerprint(release: &Release) -> Vec<String> {
    let values = release
        .values
        .trees()
        .map(|tree| tree.to_json().map_or(place(&tree.origin), |json| json.to_string()));
    [place(&release.origin), release.versions.to_string()].into_iter().chain(values).collect()
}

/// Those of kustomizations, helmfiles, umbrella charts, and values in a file of their own.
fn load_other_releases(files: &Files, trees: &[Value], found: &mut Found) {
    let mut bare = Vec::new();
    for tree in trees {
        let listed = ["helmCharts", "releases"].iter().flat_map(|key| tree.items_at(key));
        for entry in listed {
            let Some(mut release) = release::from_list_entry(entry, files) else { continue };
            let inherited = entry.at("inherit").or(tree.at("defaultInherit")).or(entry.at("valuesTemplate"));
            inherited.into_iter().for_each(|from| release.values = release.values.incomplete(&from.origin));
            found.releases.push(release);
        }
        let path = tree.origin.path();
        match tree.text_at("kind") {
            "" if lower_name(path) == "chart.yaml" => match release::from_chart(tree, files) {
                Ok(releases) => found.releases.extend(releases),
                Err(error) => found.broken.push(error),
            },
            "" if tree.at("apiVersion").is_none() => {
                let standing =
                    if is_yaml(path) || files.named.contains(path) || lower_name(path).ends_with(".json") {
                        Standing::Bare
                    } else {
                        Standing::Mentioned
                    };
                bare.extend(release::from_bare_values(tree).map(|release| Release { standing, ..release }));
            }
            _ => {}
        }
    }
    found.releases.extend(release::stack_bare_values(bare));
}
