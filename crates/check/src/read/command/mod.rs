//! Command lines that set a cluster or its network up, in scripts and tasks.

mod flags;
pub mod rancher;

use std::collections::HashMap;

use super::kubeadm::INIT_FLAGS;
use super::rancher::fragments::Fragment;
use super::release::{self, Release, Standing};
use crate::files::{Files, normalize};
use crate::plan::{App, Install};
use crate::platform::Platform;
use crate::setting::Layers;
use crate::source::Span;
use crate::syntax::{embedded, patch, shell, template};
use crate::taint::Tolerations;
use crate::value::{GAP, MORE_KEYS, Origin, Value};
use crate::version::Versions;
use flags::Flags;

/// Text with none of these holds no command that is read.
pub const SIGNS: [&str; 9] =
    ["k3s", "rke2", "kubeadm", "helm ", "cilium", "kube-vip", "kubectl ", "talosctl", "metallb"];

/// Programs whose arguments are text for people.
const TALKERS: [&str; 11] =
    ["echo", "printf", "log", "info", "warn", "error", "die", "fail", "grep", "pgrep", "pkill"];

#[derive(Default)]
pub struct Effects {
    pub nodes: Vec<Fragment>,
    pub releases: Vec<Release>,
    /// What here-documents hold, and the documents that say the same as some flags.
    pub documents: Vec<Value>,
    /// The commands that stand under a condition.
    pub conditional: Vec<Span>,
}

pub fn read(files: &Files, text: &str, span: &Span, effects: &mut Effects) {
    read_nested(files, text, span, effects, 0);
}

fn read_nested(files: &Files, text: &str, span: &Span, effects: &mut Effects, depth: usize) {
    let script = shell::parse(text, span);
    for (text, span) in &script.documents {
        if text.contains(": ") {
            effects.documents.extend(template::documents(text, span));
        }
    }
    let mut exported = HashMap::new();
    for shell::Command { words, is_conditional } in &script.commands {
        let texts: Vec<&str> = words.iter().map(|word| word.text().unwrap_or("")).collect();
        let program = texts.iter().find(|word| !matches!(**word, "then" | "else" | "do" | "sudo" | "{"));
        if program.is_some_and(|program| {
            TALKERS.contains(&program.trim_start_matches('@').trim_start_matches("log_"))
        }) {
            continue;
        }
        let assigned = words.iter().filter_map(|word| {
            shell::assignment(word.text()?).map(|(name, value)| (name, Value::string(value, &word.origin)))
        });
        let assigned: HashMap<&str, Value> = assigned.collect();
        if program == Some(&"export") {
            exported.extend(assigned);
            continue;
        }
        let variable = |name: &str| assigned.get(name).or(exported.get(name)).cloned();
        let is_read = Line { files, words, texts: &texts, variable: &variable }.read(effects).is_some();
        if let (true, Some(first), Some(last)) =
            (*is_conditional, words[0].origin.span(), words[words.len() - 1].origin.span())
        {
            effects.conditional.push(first.source.span(first.start..last.end));
        }
        // `ssh host "..."` and `sh -c "..."` hold a script in one word.
        if !is_read && depth < 2 && texts.iter().any(|word| matches!(*word, "ssh" | "-c" | "-lc")) {
            for (text, span) in words
                .iter()
                .filter_map(|word| word.text().zip(word.origin.span()))
                .filter(|(text, _)| text.contains(' '))
            {
                read_nested(files, text, span, effects, depth + 1);
            }
        }
    }
}

struct Line<'a> {
    files: &'a Files,
    words: &'a [Value],
    texts: &'a [&'a str],
    variable: &'a dyn Fn(&str) -> Option<Value>,
}

impl Line<'_> {
    fn read(&self, effects: &mut Effects) -> Option<()> {
        let name = |n: usize| self.texts[n].rsplit(['/', '@']).next().unwrap_or("");
        let installs_k3s =
            self.texts.iter().any(|word| word.contains("get.k3s.io") || word.starts_with("INSTALL_K3S_"));
        let verb = |n: usize| self.texts.get(n + 1).copied().unwrap_or("");
        (0..self.words.len()).find_map(|n| {
            let (origin, after) = (&self.words[n].origin, &self.words[n + 1..]);
            let rest = after.get(1..).unwrap_or_default();
            match (name(n), verb(n)) {
                ("k3s" | "rke2", _)
                    if self.texts.contains(&"--cluster-reset") || self.texts.contains(&"--help") => {}
                ("k3s", "server" | "agent") => {
                    effects.nodes.push(rancher::node(Platform::K3s, after, self.variable, origin))
                }
                ("rke2", "server" | "agent") => {
                    effects.nodes.push(rancher::node(Platform::Rke2, after, self.variable, origin))
                }
                ("sh" | "bash", _) if installs_k3s && verb(n) != "-c" => {
                    effects.nodes.push(rancher::node(Platform::K3s, after, self.variable, origin))
                }
                ("k3sup", verb @ ("install" | "join")) => {
                    effects.nodes.push(rancher::k3sup(verb == "join", rest, origin))
                }
                ("kubeadm", "init") if verb(n + 1) != "phase" => {
                    effects.documents.push(kubeadm(rest, origin))
                }
                ("helm", "install" | "upgrade" | "template") => effects.releases.extend(self.helm(rest)),
                ("cilium", verb @ ("install" | "upgrade")) => {
                    effects.releases.push(self.cilium(rest, origin, verb == "upgrade"))
                }
                ("kube-vip", "manifest") => effects.releases.push(kube_vip(rest, origin)),
                ("kubectl", "apply" | "create") => Flags::parse(rest, |_| false)
                    .all(&["f", "filename"])
                    .for_each(|url| published_manifest(url, effects)),
                ("talosctl", "gen" | "apply-config") => {
                    let flags = Flags::parse(rest, |_| false);
                    let inline = flags
                        .all(&["config-patch", "config-patch-control-plane"])
                        .filter(|patch| patch.text().is_some_and(|text| text.starts_with(['[', '{'])));
                    effects.documents.extend(inline.filter_map(|patch| embedded::document(patch).ok()));
                }
                _ => return None,
            }
            Some(())
        })
    }

    fn helm(&self, arguments: &[Value]) -> Option<Release> {
        let flags = Flags::parse(arguments, is_helm_switch);
        let chart = flags
            .plain
            .get(1)
            .filter(|chart| chart.text().is_some_and(|text| !text.contains(GAP)))
            .or(flags.plain.first())?;
        // A chart in a folder is read from its Chart.yaml.
        if chart.text()?.starts_with('.') && !chart.text()?.ends_with(".tgz") {
            return None;
        }
        let release =
            release::start(chart, Install::ByHand, flags.get("version").and_then(Value::text).unwrap_or(""))?;
        Some(self.with_values(release, &flags, flags.get("reuse-values").or(flags.gap(2))))
    }

    fn cilium(&self, arguments: &[Value], origin: &Origin, upgrades: bool) -> Release {
        let flags = Flags::parse(arguments, is_helm_switch);
        let mut release = Release::new(App::Cilium, origin, Install::ByHand);
        release.versions = Versions::parse(flags.get("version").and_then(Value::text).unwrap_or(""));
        // The command looks at the cluster, and fills these in by itself.
        let found = Value::unknown("`cilium install` works it out from the cluster", origin);
        release.values = Layers::of(Value::map(
            ["k8sServiceHost", "k8sServicePort", "kubeProxyReplacement"].map(|key| (key, found.clone())),
            origin,
        ));
        let more = upgrades.then_some(&found).or(flags.gap(0));
        self.with_values(release, &flags, more)
    }

    /// `more` is where the command gets values that are not known.
    fn with_values(&self, mut release: Release, flags: &Flags, more: Option<&Value>) -> Release {
        let given = release.values.trees().count();
        for file in flags.all(&["f", "values", "helm-values"]) {
            // Where the script runs is not known, and a leading variable is most often its own folder.
            let name = file.text().unwrap_or("").rsplit(GAP).next().unwrap_or("").trim_start_matches('/');
            let mut places =
                file.origin.path().ancestors().skip(1).take(4).map(|dir| normalize(&dir.join(name)));
            release.add_file(
                self.files,
                &places.find(|path| self.files.paths.contains(path)).unwrap_or_default(),
                file,
            );
        }
        flags
            .all(&["set", "set-string", "set-json", "helm-set", "helm-set-string"])
            .take(crate::limits::PATCHES)
            .for_each(|pairs| release.add_assignments(pairs));
        let is_known =
            release.values.trees().skip(given).any(Value::is_map) && flags.get("reuse-values").is_none();
        release.standing = if is_known { Standing::Command } else { Standing::Opaque };
        if let Some(more) = more {
            release.values = release.values.incomplete(&more.origin);
        }
        release
    }
}

fn is_helm_switch(name: &str) -> bool {
    "i install wait wait-for-jobs atomic debug force devel create-namespace reuse-values reset-values reset-then-reuse-values include-crds skip-crds no-hooks cleanup-on-fail dry-run dependency-update take-ownership".split(' ').any(|switch| switch == name)
}

/// The configuration that says the same as the flags of `kubeadm init`.
fn kubeadm(arguments: &[Value], origin: &Origin) -> Value {
    let flags =
        Flags::parse(arguments, |name| matches!(name, "upload-certs" | "dry-run" | "skip-token-print"));
    let kind = if flags.get("config").is_some() { INIT_FLAGS } else { "ClusterConfiguration" };
    let text = |text: &str| Value::string(text, origin);
    let mut config = Value::map([("apiVersion", text("kubeadm.k8s.io")), ("kind", text(kind))], origin);
    let paths = [
        ("pod-network-cidr", "networking.podSubnet"),
        ("service-cidr", "networking.serviceSubnet"),
        ("control-plane-endpoint", "controlPlaneEndpoint"),
        ("kubernetes-version", "kubernetesVersion"),
        ("apiserver-advertise-address", "localAPIEndpoint.advertiseAddress"),
        ("apiserver-bind-port", "localAPIEndpoint.bindPort"),
        ("apiserver-cert-extra-sans", "apiServer.certSANs"),
    ];
    let settings = paths.iter().filter_map(|(flag, path)| Some(flags.get(flag)?.clone().nested(path)));
    let phases = flags.all(&["skip-phases"]).flat_map(|list| {
        list.text().unwrap_or("").split(',').map(|phase| Value::string(phase, &list.origin))
    });
    let more = flags
        .gap(0)
        .into_iter()
        .flat_map(|gap| [gap.clone().nested(MORE_KEYS), gap.clone().nested(MORE_KEYS).nested("networking")]);
    for setting in settings.chain([Value::list(phases, origin).nested("skipPhases")]).chain(more) {
        config = patch::apply(&config, &setting, patch::replace_lists);
    }
    Value::new(config.data, origin)
}

/// `kube-vip manifest pod` or `daemonset`, as the environment that it writes.
fn kube_vip(arguments: &[Value], origin: &Origin) -> Release {
    const FLAGS: [(&str, &str); 13] = [
        ("address", "address"),
        ("vip", "vip_address"),
        ("interface", "vip_interface"),
        ("controlplane", "cp_enable"),
        ("services", "svc_enable"),
        ("arp", "vip_arp"),
        ("bgp", "bgp_enable"),
        ("localAS", "bgp_as"),
        ("bgppeers", "bgp_peers"),
        ("peerAddress", "bgp_peeraddress"),
        ("peerAS", "bgp_peeras"),
        ("enableLoadBalancer", "lb_enable"),
        ("port", "port"),
    ];
    let flags = Flags::parse(arguments, |name| {
        matches!(
            name,
            "controlplane"
                | "services"
                | "arp"
                | "bgp"
                | "leaderElection"
                | "enableLoadBalancer"
                | "inCluster"
                | "taint"
        )
    });
    let is_static = flags.plain.first().and_then(Value::text) == Some("pod");
    let mut release =
        Release::new(App::KubeVip, origin, if is_static { Install::Bundled } else { Install::ByHand });
    let env = FLAGS
        .iter()
        .filter_map(|(flag, name)| Some((*name, flags.get(flag)?.clone())))
        .chain(flags.gap(1).map(|gap| (MORE_KEYS, gap.clone())));
    release.values.push(Value::map(
        [("env", Value::map(env, origin)), ("tolerations", Tolerations::everything(origin))],
        origin,
    ));
    Release { rendered: true, standing: Standing::Command, ..release }
}

/// The manifests that projects publish for `kubectl apply -f URL`.
pub fn published_manifest(url: &Value, effects: &mut Effects) {
    let Some(text) = url.text().filter(|text| text.starts_with("http")) else { return };
    let file = text.rsplit('/').next().unwrap_or("");
    let app = match file {
        "kube-flannel.yml" => App::OtherCni("Flannel"),
        "canal.yaml" => App::OtherCni("Canal"),
        "calico.yaml" | "tigera-operator.yaml" => App::Calico,
        "custom-resources.yaml" if text.contains("calico") => {
            let field = |text: &str| Value::string(text, &url.origin);
            let pools = Value::list([field("192.168.0.0/16").nested("cidr")], &url.origin)
                .nested("calicoNetwork.ipPools");
            return effects.documents.push(Value::map(
                [
                    ("apiVersion", field("operator.tigera.io/v1")),
                    ("kind", field("Installation")),
                    ("spec", pools),
                ],
                &url.origin,
            ));
        }
        _ if file.starts_with("metallb") => App::MetalLb,
        _ if file.starts_with("multus-daemonset") => App::Multus,
        _ if file.starts_with("weave-daemonset") => App::OtherCni("Weave Net"),
        _ => return,
    };
    let versions = text
        .split('/')
        .map(Versions::of_tag)
        .find(|versions| *versions != Versions::ANY)
        .unwrap_or(Versions::ANY);
    effects.releases.push(Release {
        versions,
        standing: Standing::Opaque,
        ..Release::new(app, &url.origin, Install::ByHand)
    });
}
