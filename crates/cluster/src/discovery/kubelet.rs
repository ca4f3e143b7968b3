//! The address that the kubelet uses. This pod runs, so that way worked a moment ago.

use std::fs;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use kube::config::Kubeconfig;

const KNOWN_KUBECONFIGS: [&str; 7] = [
    "/var/lib/rancher/rke2/agent/kubelet.kubeconfig",
    "/var/lib/rancher/k3s/agent/kubelet.kubeconfig",
    "/etc/kubernetes/kubelet.conf",
    "/etc/kubernetes/kubeconfig-kubelet",
    "/run/k0s/nllb/kubeconfig.yaml",
    "/var/lib/k0s/kubelet.conf",
    "/var/snap/microk8s/current/credentials/kubelet.config",
];
const LARGEST_FILE: u64 = 1 << 20;

/// The `server` of each kubeconfig found. An agent uses nothing else in them.
pub fn servers(root: &Path) -> Vec<String> {
    kubeconfigs(root).iter().filter_map(|path| server_in(&read(path)?)).collect()
}

/// Those of running kubelets come first.
pub fn kubeconfigs(root: &Path) -> Vec<PathBuf> {
    let mut paths = of_running_kubelets(root);
    paths.extend(KNOWN_KUBECONFIGS.map(PathBuf::from));
    let under_root = |path: &PathBuf| root.join(path.strip_prefix("/").unwrap_or(path));
    paths.iter().map(under_root).filter(|path| path.is_file()).collect()
}

fn of_running_kubelets(root: &Path) -> Vec<PathBuf> {
    let proc = root.join("proc");
    let Ok(owner) = fs::metadata(&proc).map(|metadata| metadata.uid()) else { return Vec::new() };
    let processes = fs::read_dir(proc).into_iter().flatten().flatten().map(|entry| entry.path());
    processes
        // Reading `cmdline` can block on a stuck process, so `comm` picks the few worth reading.
        .filter(|process| read(&process.join("comm")).is_some_and(|name| runs_a_kubelet(name.trim())))
        .filter(|process| fs::metadata(process).is_ok_and(|metadata| metadata.uid() == owner))
        .flat_map(|process| {
            let cwd = fs::read_link(process.join("cwd")).unwrap_or_default();
            let paths = named_by(&read(&process.join("cmdline")).unwrap_or_default());
            paths.into_iter().map(move |path| cwd.join(path))
        })
        .collect()
}

fn runs_a_kubelet(name: &str) -> bool {
    ["kubelet", "k3s", "rke2"].iter().any(|known| name.starts_with(known))
}

/// Kubeconfigs that a command line leads to. k3s runs its kubelet in its own process, and hides its
/// arguments; it works in its data folder, or in `server` below that.
fn named_by(cmdline: &str) -> Vec<PathBuf> {
    let flag = |name: &str| {
        let mut words = cmdline.split('\0');
        while let Some(word) = words.next() {
            match word.strip_prefix(name) {
                Some("") => return words.next(),
                Some(rest) if rest.starts_with('=') => return Some(&rest[1..]),
                _ => {}
            }
        }
        None
    };
    if let Some(kubeconfig) = flag("--kubeconfig") {
        return vec![kubeconfig.into()];
    }
    let data_dirs = flag("--data-dir").or_else(|| flag("-d")).map_or(vec![".", ".."], |dir| vec![dir]);
    data_dirs.iter().map(|dir| Path::new(dir).join("agent/kubelet.kubeconfig")).collect()
}

fn server_in(text: &str) -> Option<String> {
    let config = Kubeconfig::from_yaml(text).ok()?;
    let context =
        config.contexts.iter().find(|context| Some(&context.name) == config.current_context.as_ref());
    let name = context.and_then(|context| Some(&context.context.as_ref()?.cluster));
    let cluster = config.clusters.iter().find(|cluster| Some(&cluster.name) == name);
    cluster.or(config.clusters.first())?.cluster.as_ref()?.server.clone()
}

/// Reads regular files only: opening a pipe would block the agent.
fn read(path: &Path) -> Option<String> {
    fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
    let mut text = String::new();
    fs::File::open(path).ok()?.take(LARGEST_FILE).read_to_string(&mut text).ok()?;
    Some(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(root: &Path, path: &str, text: &str) {
        let path = root.join(path.trim_start_matches('/'));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn kubeconfig(server: &str) -> String {
        format!(
            "current-context: here\ncontexts: [{{name: here, context: {{cluster: b, user: u}}}}]\n\
             clusters: [{{name: a, cluster: {{server: 'https://other'}}}}, {{name: b, cluster: {{server: '{server}'}}}}]"
        )
    }

    #[test]
    fn every_distributions_file_is_read() {
        for path in KNOWN_KUBECONFIGS {
            let root = tempfile::tempdir().unwrap();
            write(root.path(), path, &kubeconfig("https://127.0.0.1:6444"));
            assert_eq!(servers(root.path()), ["https://127.0.0.1:6444"], "{path}");
        }
    }

    #[test]
    fn a_running_kubelet_comes_before_leftovers() {
        for (name, cmdline) in [
            ("kubelet\n", "/usr/bin/kubelet\0--kubeconfig=/data/agent/kubelet.kubeconfig\0"),
            ("kubelet\n", "kubelet\0--kubeconfig-x=1\0--kubeconfig\0/data/agent/kubelet.kubeconfig\0"),
            ("k3s-agent\n", "k3s\0agent\0--data-dir\0/data\0"),
        ] {
            let root = tempfile::tempdir().unwrap();
            write(root.path(), "/proc/7/comm", name);
            write(root.path(), "/proc/7/cmdline", cmdline);
            write(root.path(), "/data/agent/kubelet.kubeconfig", &kubeconfig("https://new:6443"));
            write(root.path(), KNOWN_KUBECONFIGS[0], "{ not yaml");
            write(root.path(), KNOWN_KUBECONFIGS[2], &kubeconfig("https://old:6443"));
            assert_eq!(servers(root.path()), ["https://new:6443", "https://old:6443"], "{cmdline:?}");
        }
    }
}
