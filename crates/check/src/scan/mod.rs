//! Recognises files by their content. What belongs to no installer is left for [`crate::group`] to sort.

mod found;
mod indirect;
mod installers;
mod leftovers;
mod objects;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io::Read;
use std::path::Path;
use std::rc::Rc;

use crate::Error;
use crate::files::Files;
use crate::read::ansible::inventory::{self, Inventory};
use crate::read::ansible::{self, Installer, tasks};
use crate::read::rancher::config;
use crate::read::release::{Release, Standing};
use crate::read::{kustomize, talos, terraform};
use crate::source::{Source, extension, file_name, is_yaml, lower_name};
use crate::syntax::yaml;
use crate::value::{Origin, Value};
pub use found::{Found, Stretches};
use indirect::Indirect;
use installers::Installers;

/// Words of which a file must hold one to be worth parsing, unless its path speaks for it.
const SIGNS: &str = "ilium bootlace kube-vip alico tigera flannel canal weave antrea kube-router kube-ovn cloud-controller \
    vsphere-cpi kubeadm.k8s.io kubelet.config cattle.io clusters: ConfigMap configMapGenerator OCIRepository oadBalancer \
    hosts children rke2 ubespray kubeProxyReplacement k8sService apiServerURLs routingMode tunnel ipam cni hubble NodeRoutes \
    NativeRouting server cluster- service-cidr tls-san node- disable kubelet-arg write-kubeconfig \
    metallb multus istio ztunnel machine: cluster: /machine/ /cluster/ clusterName v1alpha1 k0sproject kind.x-k8s kubeproxy.config \
    postBuild components: patches: k3s kubeadm talosctl";

const TEMPLATES: [&str; 7] = ["j2", "jinja", "jinja2", "tpl", "tftpl", "tmpl", "gotmpl"];

/// Folders of what is no longer deployed.
const RETIRED: [&str; 5] = ["archive", "archived", "archives", "deprecated", "graveyard"];

/// Starts of lines by which a file that does not parse is known to matter.
const TELLING_LINES: [&str; 14] = [
    "apiVersion: kubeadm.k8s.io",
    "kubeProxyReplacement",
    "k8sServiceHost",
    "routingMode:",
    "clusterPoolIPv4",
    "chart: cilium",
    "chart: bootlace",
    "name: rke2-cilium",
    "image: ghcr.io/kube-vip/",
    "disable-kube-proxy",
    "flannel-backend",
    "cluster-cidr",
    "tls-san",
    "kube_control_plane:",
];

#[derive(Default)]
struct Scan {
    found: Found,
    /// Documents that are not Kubernetes objects, and those that need their neighbours to be understood.
    trees: Vec<Value>,
    talos: Vec<Value>,
    installers: Installers,
    indirect: Indirect,
    /// The files that must get a note if nothing is read from them.
    suspects: Vec<Rc<Source>>,
}

#[derive(Default)]
struct RootModule {
    code: Vec<Rc<Source>>,
    variables: Vec<Rc<Source>>,
}

pub fn scan(files: &Rc<Files>) -> Result<Found, Error> {
    let mut scan = Scan::default();
    let mut terraform: BTreeMap<&Path, RootModule> = BTreeMap::new();
    let (mut variable_dirs, mut retired) = (HashSet::new(), BTreeSet::new());
    let code_dirs: HashSet<&Path> =
        files.paths.iter().filter(|path| extension(path) == "tf").filter_map(|p| p.parent()).collect();
    let installers = installers_code(files);
    for path in &files.paths {
        let (name, dir) = (lower_name(path), path.parent().unwrap_or(path));
        let is_named = files.named.contains(path);
        if let Some(archive) = files.folder_among(path, &RETIRED) {
            retired.insert(archive);
        } else if name.ends_with(".tf") || (is_named && name.contains(".tf.")) {
            let source = load(files, path)?;
            scan.suspects.extend(source.clone());
            terraform.entry(dir).or_default().code.extend(source);
        } else if name.ends_with(".tfvars") || name.ends_with(".tfvars.json") {
            let module = dir.ancestors().take(3).find(|dir| code_dirs.contains(dir)).unwrap_or(dir);
            terraform.entry(module).or_default().variables.extend(load(files, path)?);
        } else if let Some(vars) =
            path.ancestors().take(5).find(|dir| matches!(file_name(dir), "group_vars" | "host_vars"))
        {
            variable_dirs.extend(vars.parent());
            if !path.ancestors().any(|dir| installers.contains(dir))
                && let Ok(source) = files.load(path)
            {
                scan.read_variables(&source);
            }
        } else if (is_named || is_candidate(path))
            && let Some(source) = load(files, path)?
        {
            scan.installers.read_version_hints(files, &source);
            scan.read(files, &source, path.ancestors().any(|dir| installers.contains(dir)));
        }
    }
    for (dir, RootModule { code, variables }) in terraform {
        match terraform::load(files, dir, &code, &variables) {
            Ok(projects) => scan.found.terraform.extend(projects),
            Err(error) => scan.found.broken.push(error),
        }
    }
    scan.installers.load(files, &mut scan.found, variable_dirs);
    let mut indirect = std::mem::take(&mut scan.indirect).read(files, &mut scan.found);
    indirect.documents.drain(..).for_each(|document| scan.sort_indirect(files, document));
    let mut found = scan.found;
    // Other roles borrow the names of Kubespray's groups.
    let homes: HashSet<&Path> = found.fragments.iter().map(|fragment| &*fragment.home).collect();
    found.ansible.retain(|project| {
        !project.is_by_group_names_alone() || !project.home.ancestors().any(|dir| homes.contains(dir))
    });
    found.talos = talos::clusters(files, &scan.talos);
    let mut used = objects::load(files, &scan.trees, &mut found);
    used.extend(
        indirect
            .unused
            .into_iter()
            .chain(scan.talos.iter().map(|document| document.origin.path().to_owned())),
    );

    // A file that another one reads is judged there, with the variables and the precedence that it has there.
    let is_free = |origin: &Origin| !files.is_claimed(origin.path());
    // A patched object's origin is its last patch, and that of its `kind` is still its own file.
    found.objects.retain(|object| {
        is_free(
            Some(&object.origin_at("kind")).filter(|kind| kind.span().is_some()).unwrap_or(&object.origin),
        )
    });
    found.releases.retain(|release| is_free(&release.origin));
    demote_templates(&mut found.releases);
    found.node_configs.retain(|(_, tree)| is_free(&tree.origin));
    found.fragments.retain(|fragment| found.ansible.is_empty() || is_free(&fragment.config.origin));
    found.broken.dedup_by(|a, b| a.span == b.span);
    leftovers::note(files, &scan.suspects, &used, &retired, &mut found);
    Ok(found)
}

/// Beside a GitOps release that is written out, a template of one is for the first boot.
fn demote_templates(releases: &mut [Release]) {
    let (templates, written): (Vec<_>, Vec<_>) = releases
        .iter_mut()
        .filter(|release| release.standing == Standing::GitOps)
        .partition(|release| TEMPLATES.contains(&&*extension(release.origin.path())));
    let apps: HashSet<_> = written.iter().map(|release| release.app).collect();
    for release in templates.into_iter().filter(|release| apps.contains(&release.app)) {
        release.standing = Standing::Mentioned;
    }
}

/// Checkouts of Kubespray and copies of the RKE2 role, whose tasks and templates have readers of their own.
fn installers_code(files: &Files) -> HashSet<&Path> {
    let code = files.paths.iter().filter(|path| {
        path.parent().is_some_and(|dir| dir.ends_with("defaults") || dir.ends_with("defaults/main"))
    });
    code.filter_map(|path| {
        let role = path
            .ancestors()
            .skip(2)
            .take(2)
            .find(|role| file_name(role) != "rke2" && Installer::named(file_name(role)).is_some())?;
        if file_name(role).contains("kubespray") { role.ancestors().nth(2) } else { Some(role) }
    })
    .collect()
}

fn is_in_chart(files: &Files, path: &Path) -> bool {
    path.ancestors().take(4).any(|dir| {
        file_name(dir) == "templates"
            && files.paths.contains(&dir.with_file_name("Chart.yaml"))
            && !dir.with_file_name("tasks").is_dir()
    })
}

fn is_candidate(path: &Path) -> bool {
    let known = ["", "json", "ini", "cfg", "conf", "config", "kubeconfig"]
        .iter()
        .chain(&TEMPLATES)
        .chain(&leftovers::OTHER_LANGUAGES);
    is_yaml(path)
        || ((indirect::is_script(path) || known.into_iter().any(|known| extension(path) == *known))
            && !config::is_drop_in(path))
}

/// A file that is too large or cannot be opened is passed over, unless it was named or looks as if it matters.
fn load(files: &Files, path: &Path) -> Result<Option<Rc<Source>>, Error> {
    files.load(path).map(Some).or_else(|error| {
        let mut head = Vec::new();
        let _ = std::fs::File::open(path).and_then(|file| file.take(1 << 16).read_to_end(&mut head));
        if files.named.contains(path) || matters(path, &String::from_utf8_lossy(&head)) {
            Err(error)
        } else {
            Ok(None)
        }
    })
}

fn matters(path: &Path, text: &str) -> bool {
    let is_values = lower_name(path).contains("values")
        && path.iter().rev().take(2).any(|part| part.to_string_lossy().contains("cilium"));
    let telling = |line: &str| {
        TELLING_LINES.iter().any(|start| line.trim_start_matches([' ', '\t', '-']).starts_with(start))
    };
    config::is_config_path(path) || is_values || text.lines().any(telling)
}

impl Scan {
    fn read_variables(&mut self, source: &Rc<Source>) {
        let Some(weight) = tasks::weight(&source.path) else { return };
        yaml::parse(source)
            .iter()
            .flatten()
            .filter(|tree| tree.is_map())
            .for_each(|tree| self.indirect.pool.add(weight, tree));
    }

    fn read(&mut self, files: &Files, source: &Rc<Source>, is_installers: bool) {
        let (path, text, name) = (&source.path, &source.text, lower_name(&source.path));
        let (is_named, is_template_file) =
            (files.named.contains(path), TEMPLATES.contains(&&*extension(path)));
        let in_chart = !is_named && is_in_chart(files, path);
        if is_installers && !name.contains("galaxy") && !name.contains("inventory") && !name.contains("hosts")
        {
            return;
        }
        // Of a chart's templates only the user's own objects count, and not the workloads of a copy of a CNI's chart.
        if in_chart {
            let is_users = leftovers::has_sign(text)
                && text.lines().any(|line| {
                    ["apiVersion: cilium.io/", "apiVersion: metallb.io/"]
                        .iter()
                        .any(|start| line.starts_with(start))
                });
            return self.indirect.templates.extend(is_users.then(|| source.clone()));
        }
        self.suspects.extend(leftovers::has_sign(text).then(|| source.clone()));
        if indirect::is_script(path) || text.starts_with("#!") {
            return self.indirect.scripts.push(source.clone());
        }
        if leftovers::OTHER_LANGUAGES.contains(&&*extension(path)) {
            return;
        }
        if installers::is_ini_inventory(source) {
            let mut inventory = Inventory::default();
            let outcome = inventory.read_ini(source);
            let is_ours = ["[kube_control_plane", "[kube-master", "[masters", "[k8s_cluster"]
                .iter()
                .any(|sign| text.contains(sign));
            if outcome.is_ok() || is_ours {
                self.indirect.add_inventory(&inventory);
                self.installers.inventories.push((path.clone(), outcome.map(|()| inventory)));
            }
            return;
        }
        if is_yaml(path) {
            self.read_variables(source);
        }
        let speaks = is_named
            || config::is_config_path(path)
            || config::is_drop_in(path)
            || name.contains("values")
            || kustomize::is_kustomization(path)
            || source.dir().ends_with("tasks");
        if !speaks
            && !source.name.contains("bootlace")
            && !name.starts_with(".galaxy")
            && !SIGNS.split(' ').any(|sign| !sign.is_empty() && text.contains(sign))
        {
            return;
        }
        let has_tags = ["{{", "{%", "%{"].iter().any(|mark| text.contains(mark));
        match yaml::parse(source) {
            Ok(documents) if !is_template_file => {
                documents.into_iter().for_each(|document| self.sort(source, document))
            }
            Err(error) if !is_template_file && !has_tags => self
                .found
                .broken
                .extend((is_named || (is_yaml(path) && matters(path, text))).then_some(error)),
            // Passing over the values for RKE2's Cilium would leave its defaults to be judged in their place.
            _ if text.contains("HelmChartConfig") && text.contains("name: rke2-cilium") => {
                self.found.objects.push(ansible::unreadable_config(
                    "this file is a template",
                    &Origin::Written(source.whole()),
                ))
            }
            // makejinja's statements look like comments, so both sides of each `if` would be read.
            _ if text.contains("#%") || text.contains("#{") => {}
            _ if text.len() <= crate::limits::TEXT_BYTES => self.indirect.templates.push(source.clone()),
            _ => {}
        }
    }

    fn sort(&mut self, source: &Rc<Source>, document: Value) {
        let (path, name) = (&source.path, lower_name(&source.path));
        let is_taskfile = document.at("tasks").is_some_and(Value::is_map) && document.at("version").is_some();
        match document.text_at("kind") {
            "List" => document.items_at("items").iter().for_each(|item| self.sort(source, item.clone())),
            _ if talos::is_document(&document) => self.talos.push(document),
            "" if document.why_unknown().is_some() => {}
            "" if !document.is_map() => {
                self.installers.read_list(source, document.items());
                self.indirect.task_lists.push(document);
            }
            "" if is_taskfile || document.at("runcmd").is_some() => {
                self.indirect.command_lists.push(document)
            }
            "" if config::is_drop_in(path)
                || config::is_config(&document, path)
                || path.with_file_name(format!("{}.d", source.file_name())).is_dir()
                    && !name.starts_with("helmfile") =>
            {
                self.found.node_configs.push((path.clone(), document));
            }
            "" if inventory::is_inventory(&document) => {
                let mut inventory = Inventory::default();
                let outcome = inventory.read_yaml(&document);
                self.indirect.add_inventory(&inventory);
                self.installers.inventories.push((path.clone(), outcome.map(|()| inventory)));
            }
            _ => {
                ["roles", "collections"]
                    .iter()
                    .for_each(|key| self.installers.read_list(source, document.items_at(key)));
                self.installers.read_installed_version(source, &document);
                self.trees.push(document);
            }
        }
    }

    /// What a template, a here-document or a command line came to.
    fn sort_indirect(&mut self, files: &Files, document: Value) {
        if talos::is_document(&document) {
            self.talos.push(document);
        } else if document.is_map()
            && (objects::is_add_on(&document) || !is_in_chart(files, document.origin.path()))
        {
            self.trees.push(document);
        }
    }
}
