//! Releases of Kubernetes, and Helm.

use std::env::consts;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail, ensure};

use super::{HOME, apt, find};
use crate::Run;
use crate::image::{architecture, sha256};

/// The version of Kubernetes that a lab runs unless told otherwise.
pub const KUBERNETES: &str = "1.34";
/// The oldest version that Bootlace supports.
pub const OLDEST_KUBERNETES: &str = "1.25";

const HELM: &str = "v3.19.0";
pub(super) const KUBERNETES_PROGRAMS: [&str; 6] =
    ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kube-proxy", "kubectl"];

/// One of the programs of a Kubernetes release, or `helm`.
pub fn kubernetes(version: &str, program: &str) -> Result<PathBuf> {
    let downloaded = download_dir(version).join("bin").join(program);
    if downloaded.exists() {
        Ok(downloaded)
    } else if program == "helm" || is_on_path(version) {
        find(program)
    } else {
        bail!("Kubernetes {version} is not installed: run `cargo xtask setup --kubernetes {version}`")
    }
}

pub fn has_kubernetes(version: &str) -> bool {
    KUBERNETES_PROGRAMS.iter().chain(&["helm"]).all(|program| kubernetes(version, program).is_ok())
}

/// Installs a Kubernetes release and Helm, with micromamba if there is one, else from their makers.
pub fn install_kubernetes(version: &str) -> Result<()> {
    let dir = download_dir(version);
    let _ = fs::remove_dir_all(&dir);
    if let Ok(micromamba) = find("micromamba") {
        eprintln!("Installing Kubernetes {version} and Helm from conda-forge into {}", dir.display());
        let packages = ["server", "node", "client"].map(|part| format!("kubernetes-{part}={version}"));
        let mut create = Command::new(micromamba);
        create.args(["create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix"]).arg(&dir);
        return create.args(packages).arg("kubernetes-helm").read().map(drop);
    }

    eprintln!(
        "Downloading Kubernetes {version} from dl.k8s.io and Helm from get.helm.sh into {}",
        dir.display()
    );
    if find("curl").is_err() {
        apt::update()?;
        apt::install(&["curl", "ca-certificates"])?;
    }
    let (bin, platform) = (dir.join("bin"), format!("{}-{}", consts::OS, architecture()));
    fs::create_dir_all(&bin)?;
    let release = curl(&format!("https://dl.k8s.io/release/stable-{version}.txt")).read()?;
    for program in KUBERNETES_PROGRAMS.into_iter().chain(["kubeadm"]) {
        let url =
            format!("https://dl.k8s.io/release/{}/bin/linux/{}/{program}", release.trim(), architecture());
        download(&url, &format!("{url}.sha256"), &bin.join(program))?;
    }
    let (url, archive) =
        (format!("https://get.helm.sh/helm-{HELM}-{platform}.tar.gz"), dir.join("helm.tar.gz"));
    download(&url, &format!("{url}.sha256sum"), &archive)?;
    let mut unpack = Command::new("tar");
    unpack.args(["-x", "--no-same-owner", "--strip-components=1", "-f"]).arg(archive).arg("-C").arg(bin);
    unpack.arg(format!("{platform}/helm")).read().map(drop)
}

fn download(url: &str, checksum_url: &str, file: &Path) -> Result<()> {
    let partial = file.with_extension("partial");
    curl(url).arg("--output").arg(&partial).read()?;
    let (published, actual) = (curl(checksum_url).read()?, sha256(&fs::read(&partial)?));
    ensure!(published.split_whitespace().next() == Some(&actual), "{url} does not match its checksum");
    fs::set_permissions(&partial, fs::Permissions::from_mode(0o755))?;
    Ok(fs::rename(partial, file)?)
}

fn curl(url: &str) -> Command {
    let mut curl = Command::new("curl");
    curl.args(["--fail", "--silent", "--show-error", "--location", "--retry", "3", url]);
    curl
}

fn download_dir(version: &str) -> PathBuf {
    Path::new(HOME).join(format!("kubernetes-{version}"))
}

fn is_on_path(version: &str) -> bool {
    let reported = find("kubelet").and_then(|kubelet| Command::new(kubelet).arg("--version").read());
    reported.is_ok_and(|reported| reported.contains(&format!(" v{version}.")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_download_is_kept_only_if_its_checksum_matches() {
        let dir = tempfile::tempdir().unwrap();
        let url = |name, content: &str| {
            fs::write(dir.path().join(name), content).unwrap();
            format!("file://{}", dir.path().join(name).display())
        };
        let (source, target) = (url("source", "program"), dir.path().join("target"));

        let error = download(&source, &url("wrong", &sha256(b"another")), &target).unwrap_err();
        assert!(error.to_string().contains("checksum") && !target.exists(), "{error}");
        download(&source, &url("right", &format!("{}  source\n", sha256(b"program"))), &target).unwrap();
        assert_eq!(fs::read(target).unwrap(), b"program");
    }
}
