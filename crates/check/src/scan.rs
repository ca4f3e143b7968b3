//! Recognises files by their content. What belongs to no installer is left for [`crate::group`] to sort.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use crate::Error;
use crate::files::Files;
use crate::read::ansible::inventory::{self, Inventory};
use crate::read::ansible::{self, Installer, Surroundings};
use crate::read::rancher::config;
use crate::read::{Release, release, terraform, workload};
use crate::source::{Source, SyntaxError, file_name};
use crate::syntax::yaml;
use crate::value::{Origin, Value};

/// Words of which a file must hold one to be worth parsing, unless its path speaks for it.
const SIGNS: &str = "ilium bootlace kube-vip alico tigera flannel canal weave antrea kube-router kube-ovn cloud-controller \
    vsphere-cpi kubeadm.k8s.io kubelet.config cattle.io clusters: ConfigMap configMapGenerator OCIRepository oadBalancer \
    hosts children rke2 ubespray kubeProxyReplacement k8sService apiServerURLs routingMode tunnel ipam cni hubble NodeRoutes \
    NativeRouting server cluster- service-cidr tls-san node- disable kubelet-arg write-kubeconfig";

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
pub struct Found {
    pub node_configs: Vec<(PathBuf, Value)>,
    pub releases: Vec<Release>,
    pub objects: Vec<Value>,
    pub ansible: Vec<ansible::Project>,
    pub terraform: Vec<terraform::Project>,
    /// Files that matter and cannot be read.
    pub broken: Vec<SyntaxError>,
}

#[derive(Default)]
struct Scan {
    found: Found,
    /// Documents that are not Kubernetes objects, and those that need their neighbours to be understood.
    trees: Vec<Value>,
    inventories: Vec<(PathBuf, Result<Inventory, SyntaxError>)>,
    around: Surroundings,
}

#[derive(Default)]
struct RootModule {
    code: Vec<Rc<Source>>,
    variables: Vec<Rc<Source>>,
}

pub fn scan(files: &Rc<Files>) -> Result<Found, Error> {
    let mut scan = Scan::default();
    let mut terraform: BTreeMap<&Path, RootModule> = BTreeMap::new();
    let mut variable_dirs = HashSet::new();
    let code_dirs: HashSet<&Path> = files
        .paths
        .iter()
        .filter(|path| file_name(path).ends_with(".tf"))
        .filter_map(|p| p.parent())
        .collect();
    for path in &files.paths {
        let (name, dir) = (file_name(path), path.parent().unwrap_or(path));
        let is_named = files.named.contains(path);
        if name.ends_with(".tf") || (is_named && name.contains(".tf.")) {
            terraform.entry(dir).or_default().code.extend(load(files, path)?);
        } else if name.ends_with(".tfvars") || name.ends_with(".tfvars.json") {
            let module = dir.ancestors().take(3).find(|dir| code_dirs.contains(dir)).unwrap_or(dir);
            terraform.entry(module).or_default().variables.extend(load(files, path)?);
        } else if let Some(vars) =
            path.ancestors().take(5).find(|dir| matches!(file_name(dir), "group_vars" | "host_vars"))
        {
            variable_dirs.extend(vars.parent());
        } else if (is_named || is_candidate(files, path))
            && let Some(source) = load(files, path)?
        {
            scan.read(files, &source, is_named);
        }
    }
    for (dir, RootModule { code, variables }) in terraform {
        match terraform::load(files, dir, &code, &variables) {
            Ok(projects) => scan.found.terraform.extend(projects),
            Err(error) => scan.found.broken.push(error),
        }
    }
    scan.load_ansible(files, variable_dirs);
    scan.load_releases(files);

    // A file that another one reads is judged there, with the variables and the precedence that it has there.
    let mut found = scan.found;
    let is_free = |origin: &Origin| origin.span().is_none_or(|at| !files.is_claimed(&at.source.path));
    found.objects.retain(|object| is_free(&object.origin));
    found.releases.retain(|release| is_free(&release.origin));
    found.node_configs.retain(|(_, tree)| is_free(&tree.origin));
    found.broken.dedup_by(|a, b| a.span == b.span);
    Ok(found)
}

fn is_candidate(files: &Files, path: &Path) -> bool {
    let in_chart = || {
        path.ancestors().take(4).any(|dir| {
            file_name(dir) == "templates" && files.paths.contains(&dir.with_file_name("Chart.yaml"))
        })
    };
    let extension = path.extension().and_then(|extension| extension.to_str()).map(str::to_ascii_lowercase);
    let is_text = match extension.as_deref() {
        None => !config::is_drop_in(path),
        Some("yaml" | "yml") => true,
        Some(other) => {
            ["sh", "json", "ini", "cfg", "conf", "config", "kubeconfig", "j2", "tpl", "tftpl"]
                .contains(&other)
                && !config::is_drop_in(path)
        }
    };
    is_text && !in_chart()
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
    let is_values = file_name(path).contains("values")
        && path.iter().rev().take(2).any(|part| part.to_string_lossy().contains("cilium"));
    let telling = |line: &str| {
        TELLING_LINES.iter().any(|start| line.trim_start_matches([' ', '\t', '-']).starts_with(start))
    };
    config::is_config_path(path) || is_values || text.lines().any(telling)
}

fn is_ini_inventory(source: &Source) -> bool {
    let is_header = |line: &str| {
        let name = line
            .split('#')
            .next()
            .unwrap_or("")
            .trim()
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'));
        name.is_some_and(|name| {
            name.starts_with(char::is_alphabetic)
                && name.chars().all(|c| c.is_alphanumeric() || "_-:".contains(c))
        })
    };
    let is_ini = source
        .path
        .extension()
        .is_none_or(|extension| extension == "ini" || extension == "cfg" || extension == "txt");
    is_ini && source.file_name() != "ansible.cfg" && source.text.lines().any(is_header)
}

impl Scan {
    fn read(&mut self, files: &Files, source: &Rc<Source>, is_named: bool) {
        let (path, text) = (&source.path, &source.text);
        self.read_version_hints(files, source);
        if is_ini_inventory(source) {
            let mut inventory = Inventory::default();
            let outcome = inventory.read_ini(source);
            let is_ours = ["[kube_control_plane", "[kube-master", "[masters", "[k8s_cluster"]
                .iter()
                .any(|sign| text.contains(sign));
            if outcome.is_ok() || is_ours {
                self.inventories.push((path.clone(), outcome.map(|()| inventory)));
            }
            return;
        }
        if path.extension().is_some_and(|extension| extension == "sh") {
            return;
        }
        let speaks = is_named
            || config::is_config_path(path)
            || config::is_drop_in(path)
            || source.file_name().contains("values");
        if !speaks
            && !source.name.contains("bootlace")
            && !source.file_name().starts_with(".galaxy")
            && !SIGNS.split(' ').any(|sign| !sign.is_empty() && text.contains(sign))
        {
            return;
        }
        let is_template_file = path
            .extension()
            .is_some_and(|extension| extension == "j2" || extension == "tpl" || extension == "tftpl");
        let is_yaml_file =
            path.extension().is_some_and(|extension| extension == "yaml" || extension == "yml");
        let documents = match yaml::parse(source) {
            Ok(documents) if !is_template_file => documents,
            Err(error) if !is_template_file && !["{{", "{%", "%{"].iter().any(|mark| text.contains(mark)) => {
                if is_named || (is_yaml_file && matters(path, text)) {
                    self.found.broken.push(error);
                }
                return;
            }
            // Passing over the values for RKE2's Cilium would leave its defaults to be judged in their place.
            _ if text.contains("HelmChartConfig") && text.contains("name: rke2-cilium") => {
                let origin = Origin::Written(source.whole());
                return self
                    .found
                    .objects
                    .push(ansible::unreadable_config("this file is a template", &origin));
            }
            _ => return,
        };
        for document in documents {
            self.sort(source, document);
        }
    }

    fn sort(&mut self, source: &Rc<Source>, document: Value) {
        let path = &source.path;
        match document.text_at("kind") {
            "List" => document.items_at("items").iter().for_each(|item| self.sort(source, item.clone())),
            "" if document.why_unknown().is_some() => {}
            "" if !document.is_map() => self.read_ansible_list(source, document.items()),
            "" if config::is_drop_in(path)
                || config::is_config(&document, path)
                || path.with_file_name(format!("{}.d", source.file_name())).is_dir() =>
            {
                self.found.node_configs.push((path.clone(), document));
            }
            "" if inventory::is_inventory(&document) => {
                let mut inventory = Inventory::default();
                self.inventories.push((path.clone(), inventory.read_yaml(&document).map(|()| inventory)));
            }
            _ => {
                ["roles", "collections"]
                    .iter()
                    .for_each(|key| self.read_ansible_list(source, document.items_at(key)));
                self.read_installed_version(source, &document);
                self.trees.push(document);
            }
        }
    }

    /// Plays, tasks, or the entries of a `requirements.yml`.
    fn read_ansible_list(&mut self, source: &Source, items: &[Value]) {
        self.around.copies_manifests |= !items.is_empty()
            && source.text.contains("server/manifests")
            && !source.text.contains("rke2_custom_manifests");
        for item in items {
            let installer =
                ["name", "src", "source"].iter().find_map(|key| Installer::named(item.text_at(key)));
            match installer.zip(item.at("version")) {
                Some((installer, version)) => {
                    self.around.pins.push((source.path.clone(), installer, version.clone()))
                }
                None if item.at("hosts").is_some() && ansible::is_installer_play(item) => {
                    self.around.plays.push(item.clone())
                }
                None => {}
            }
        }
    }

    /// The version of a Kubespray checkout or image, or of a role that Galaxy installed.
    fn read_installed_version(&mut self, source: &Source, document: &Value) {
        let installer = match source.file_name() {
            "galaxy.yml" => Installer::named(document.text_at("name")),
            ".galaxy_install_info" => {
                source.path.ancestors().nth(2).and_then(|role| Installer::named(file_name(role)))
            }
            _ => None,
        };
        if let Some((installer, version)) = installer.zip(document.at("version")) {
            self.around.pins.push((source.path.clone(), installer, version.clone()));
        }
    }

    /// The tag of Kubespray's image, wherever it is run from, and what a copy of the RKE2 role shows of its age.
    fn read_version_hints(&mut self, files: &Files, source: &Rc<Source>) {
        const IMAGE: &str = "kubespray/kubespray:v";
        let text = &source.text;
        if let Some(start) = text.find(IMAGE).map(|at| at + IMAGE.len()) {
            let tag = source.span(
                start
                    ..start
                        + text[start..]
                            .find(|c: char| !c.is_ascii_digit() && c != '.')
                            .unwrap_or(text.len() - start),
            );
            self.around.pins.push((
                source.path.clone(),
                Installer::Kubespray,
                Value::string(tag.text(), &Origin::Written(tag.clone())),
            ));
        }
        if source.path.ends_with("templates/kube-vip/kube-vip.yml.j2") && text.contains("rke2_api_ip") {
            let tasks =
                source.path.ancestors().nth(3).and_then(|role| files.claim(&role.join("tasks/main.yml")));
            let tasks = tasks.as_ref().map_or("", |tasks| &tasks.text);
            let versions = match tasks.find("kubevip.yml").zip(tasks.find("first_server.yml")) {
                _ if text.contains("admin.conf") => ">=1.32",
                Some((vip, server)) if vip < server => ">=1.26, <1.32",
                _ => ">=1.22.2, <1.26",
            };
            self.around.pins.push((
                source.path.clone(),
                Installer::Rke2Role,
                Value::string(versions, &Origin::Written(source.whole())),
            ));
        }
    }

    fn load_ansible(&mut self, files: &Files, variable_dirs: HashSet<&Path>) {
        let mut load = |home: &Path, inventory: Result<Inventory, SyntaxError>| {
            match inventory.and_then(|inventory| ansible::Project::load(files, home, inventory, &self.around))
            {
                Ok(project) => self.found.ansible.extend(project),
                Err(error) => self.found.broken.push(error),
            }
            self.found.ansible.len() + self.found.broken.len()
        };
        let mut loaded = 0;
        for (home, inventory) in std::mem::take(&mut self.inventories) {
            loaded = load(&home, inventory);
        }
        // Variables that no inventory claimed belong to one that is generated or kept elsewhere.
        let mut homes: Vec<&Path> = variable_dirs.into_iter().collect();
        homes.retain(|dir| files.below(&dir.join("group_vars")).any(|path| !files.is_claimed(path)));
        homes.sort_unstable();
        if homes.is_empty() && loaded == 0 {
            // Other roles are called `rke2` too, so a playbook alone must name this one or its variables.
            let is_ours = |play: &&Value| {
                play.origin.span().is_some_and(|at| {
                    ["lablabs", "rke2_cni", "rke2_ha_mode"].iter().any(|word| at.text().contains(word))
                })
            };
            homes.extend(
                self.around
                    .plays
                    .iter()
                    .filter(is_ours)
                    .filter_map(|play| Some(play.origin.span()?.source.path.as_path())),
            );
        }
        for home in homes {
            load(home, Ok(Inventory::default()));
        }
    }

    fn load_releases(&mut self, files: &Files) {
        // Objects that others refer to by name, under each folder above them.
        let mut index: HashMap<(&Path, &str, &str), &Value> = HashMap::new();
        for tree in &self.trees {
            let generated = tree
                .items_at("configMapGenerator")
                .iter()
                .map(|entry| ("Generated", entry.text_at("name"), entry));
            let own = (tree.text_at("kind"), tree.text_at("metadata.name"), tree);
            for (kind, name, object) in
                generated.chain(matches!(own.0, "ConfigMap" | "OCIRepository").then_some(own))
            {
                for dir in object.origin.span().into_iter().flat_map(|at| at.source.path.ancestors()) {
                    index.entry((dir, kind, name)).or_insert(object);
                }
            }
        }
        let nearest = |from: &Value, kind: &str, name: &str| {
            from.origin
                .span()?
                .source
                .path
                .ancestors()
                .find_map(|dir| index.get(&(dir, kind, name)).map(|found| (*found).clone()))
        };
        let mut bare = Vec::new();
        for tree in &self.trees {
            let is_named = |name: &str| tree.origin.span().is_some_and(|at| at.source.file_name() == name);
            let listed = ["helmCharts", "releases"].iter().flat_map(|key| tree.items_at(key));
            self.found.releases.extend(listed.filter_map(|entry| release::from_list_entry(entry, files)));
            match tree.text_at("kind") {
                "HelmChart" => self.found.releases.extend(release::from_helm_chart(tree)),
                "HelmRelease" => self.found.releases.extend(release::from_flux(tree, files, &nearest)),
                "Application" | "ApplicationSet" => {
                    self.found.releases.extend(release::from_argo(tree, files))
                }
                "" if is_named("Chart.yaml") => match release::from_chart(tree, files) {
                    Ok(releases) => self.found.releases.extend(releases),
                    Err(error) => self.found.broken.push(error),
                },
                "" if tree.at("apiVersion").is_none() => bare.extend(release::from_bare_values(tree)),
                _ if is_relevant(tree) => self.found.objects.push(tree.clone()),
                _ => {}
            }
        }
        self.found.releases.extend(release::stack_bare_values(bare));
    }
}

fn is_relevant(object: &Value) -> bool {
    let (group, name) = (object.text_at("apiVersion"), object.text_at("metadata.name"));
    match object.text_at("kind") {
        "ClusterConfiguration" | "InitConfiguration" | "JoinConfiguration" => {
            group.starts_with("kubeadm.k8s.io")
        }
        "KubeletConfiguration" | "HelmChartConfig" => true,
        "Config" => object.at("clusters").is_some(),
        "Plan" => group.starts_with("upgrade.cattle.io"),
        "Installation" => group.contains("tigera"),
        "ConfigMap" => {
            matches!(name, "bootlace-settings" | "cilium-config" | "kubernetes-services-endpoint" | "kubevip")
        }
        "CiliumLoadBalancerIPPool" => true,
        "Service" => object.text_at("spec.type") == "LoadBalancer",
        _ => name == "cilium-operator" || workload::app(object).is_some(),
    }
}
