//! Notes on the files that look as if they configure the network, and of which nothing was read.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::found::Found;
use crate::files::Files;
use crate::finding::{Finding, Kind, Severity, count};
use crate::source::{Source, extension, is_yaml};
use crate::value::Origin;

/// Words that stand in a file only if it sets something that is judged.
const SIGNS: [&str; 17] = [
    "kubeProxyReplacement",
    "k8sServiceHost",
    "flannel-backend",
    "disable-kube-proxy",
    "--cluster-cidr",
    "--pod-network-cidr",
    "get.k3s.io",
    "talos_machine_configuration",
    "kind: IPAddressPool",
    "kind: BGPPeer",
    "kind: CiliumLoadBalancerIPPool",
    "kind: CiliumBGPClusterConfig",
    "kind: CiliumL2AnnouncementPolicy",
    "kind: CiliumNetworkPolicy",
    "kind: CiliumClusterwideNetworkPolicy",
    "vip_leaderelection",
    "\"https://helm.cilium.io",
];

/// Languages that can configure a cluster, and that are not evaluated.
pub const OTHER_LANGUAGES: [&str; 10] =
    ["nix", "jsonnet", "libsonnet", "cue", "hcl", "toml", "ts", "pkl", "k", "bu"];

const MOST: usize = 10;

pub fn has_sign(text: &str) -> bool {
    SIGNS.iter().any(|sign| text.contains(sign))
}

/// `used` holds the files that were understood without leaving a trace in `found`.
pub fn note(
    files: &Files,
    suspects: &[Rc<Source>],
    used: &HashSet<PathBuf>,
    retired: &BTreeSet<&Path>,
    found: &mut Found,
) {
    let of_releases = found
        .releases
        .iter()
        .flat_map(|release| release.values.trees().map(|tree| &tree.origin).chain([&release.origin]));
    let origins = found
        .objects
        .iter()
        .map(|object| &object.origin)
        .chain(found.fragments.iter().map(|fragment| &fragment.config.origin))
        .chain(found.node_configs.iter().map(|(_, tree)| &tree.origin));
    let mut read: HashSet<&Path> = origins.chain(of_releases).map(Origin::path).collect();
    read.extend(found.terraform.iter().map(|project| &*project.home));
    let is_read = |path: &Path| {
        read.contains(path)
            || used.contains(path)
            || files.is_claimed(path)
            || (extension(path) == "tf" && path.parent().is_some_and(|dir| read.contains(dir)))
    };
    let mut notes = Vec::new();
    for source in suspects.iter().filter(|source| !is_read(&source.path)) {
        let Some(line) =
            source.whole().lines().find(|line| !line.text().starts_with(['#', '/']) && has_sign(line.text()))
        else {
            continue;
        };
        let why = match &*extension(&source.path) {
            "tf" => "of Terraform, only calls of kube-hetzner and terraform-openstack-rke2 are",
            other if OTHER_LANGUAGES.contains(&other) => "its language is not evaluated",
            _ if is_yaml(&source.path) && !source.text.contains("{{") => {
                "it has settings of the network in a form that is not known"
            }
            _ => "what it comes to cannot be told without running it",
        };
        notes.push(Finding::not_read(&Origin::Written(line), why));
    }
    let note = |message: String| Finding::new(Kind::NotRead, Severity::Note, message);
    let more = notes.split_off(notes.len().min(MOST)).len();
    notes.extend(
        (more > 0).then(|| note(format!("{} more that may matter were not read", count(more, "file")))),
    );
    notes.extend(retired.iter().take(MOST).map(|dir| {
        note(format!(
            "{} was not read: it is named as an archive; give its path to have it read",
            files.name(dir)
        ))
    }));
    found.not_read.extend(notes);
}
