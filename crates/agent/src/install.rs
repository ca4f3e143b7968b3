//! The plugin and its config on the host.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bootlace_cni::spec::conflist;
use bootlace_model::reason::Reason;
use bootlace_model::report::Problem;
use bootlace_model::settings::{ChainingMode, Cni};
use serde_json::Value;

use crate::store::files::{self, entries};

const SET_ASIDE: &str = "bootlace_bak";
/// Beside a `loopback` that we installed, naming its inode, so that another's is never removed.
const LOOPBACK_RECEIPT: &str = ".loopback-by-bootlace";

fn copy_self(to: &Path) -> anyhow::Result<()> {
    files::replace(to, 0o755, File::open("/proc/self/exe")?)
}

#[derive(Default)]
pub struct Plugins {
    /// The fingerprint of the plugin that this run installed. Any other may be of another release.
    installed: Option<(u64, u64)>,
}

impl Plugins {
    pub fn ensure(&mut self, cni: &Cni) -> Result<(), Problem> {
        let folder = Path::new(&cni.bin_path);
        let (plugin, loopback) = (folder.join("bootlace"), folder.join("loopback"));
        let mut install = || {
            if self.installed.is_none() || fingerprint(&plugin) != self.installed {
                copy_self(&plugin)?;
                self.installed = fingerprint(&plugin);
            }
            // A copy, not a link: another installer may write its own `loopback` over this one in place.
            if !loopback.exists() {
                copy_self(&loopback)?;
                files::store(&folder.join(LOOPBACK_RECEIPT), &fingerprint(&loopback))?;
            }
            anyhow::Ok(())
        };
        install().map_err(|error| unwritable(&error, "cni.binPath"))
    }
}

fn fingerprint(path: &Path) -> Option<(u64, u64)> {
    fs::metadata(path).ok().map(|file| (file.ino(), file.size()))
}

pub fn ensure_config(cni: &Cni) -> Result<(), Problem> {
    let path = cni.config_file();
    let held = read_config(&path);
    let wanted = conflist(cni.chaining_mode, &held);
    if cni.chaining_mode == ChainingMode::Portmap && !Path::new(&cni.bin_path).join("portmap").exists() {
        return Err(Problem::new(
            Reason::PortmapMissing,
            format!("cni.chainingMode is portmap, but {} has no such plugin", cni.bin_path),
            "install the CNI reference plugins, or set cni.chainingMode: none, since Bootlace serves hostPort itself",
        ));
    }
    if held != wanted {
        files::replace(&path, 0o644, format!("{wanted:#}\n").as_bytes())
            .map_err(|error| unwritable(&error, "cni.confPath"))?;
        tracing::info!("wrote {}", path.display());
    }
    for rival in rivals(cni) {
        if !cni.exclusive {
            return Err(Problem::new(
                Reason::CniConfigShadowed,
                format!(
                    "the runtime will use {} instead of {}, because it sorts first",
                    rival.display(),
                    path.file_name().unwrap_or_default().display()
                ),
                "remove that file and what wrote it, or set cni.exclusive: true",
            ));
        }
        let aside = rival.with_added_extension(SET_ASIDE);
        fs::rename(&rival, &aside).map_err(|error| unwritable(&error.into(), "cni.confPath"))?;
        tracing::info!("set {} aside as {}", rival.display(), aside.display());
    }
    Ok(())
}

/// Null if it is missing or no JSON.
fn read_config(path: &Path) -> Value {
    fs::read(path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
}

pub fn withdraw_config(cni: &Cni) -> Result<(), Problem> {
    files::remove(&cni.config_file()).map_err(|error| unwritable(&error, "cni.confPath"))
}

/// The configs that a runtime would prefer to ours, the winner first. One that calls our plugin is none, nor is Multus.
fn rivals(cni: &Cni) -> Vec<PathBuf> {
    let ours = cni.config_file();
    let is_rival = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_config = [".conf", ".conflist", ".json"].iter().any(|ending| name.ends_with(ending));
        let calls_ours = || name.contains("multus") || read_config(path)["plugins"][0]["type"] == "bootlace";
        is_config && path.file_name() < ours.file_name() && !path.is_dir() && !calls_ours()
    };
    let mut rivals: Vec<_> = entries(Path::new(&cni.conf_path)).filter(is_rival).collect();
    rivals.sort();
    rivals
}

fn unwritable(error: &anyhow::Error, value: &str) -> Problem {
    Problem::new(
        Reason::CniInstallFailed,
        format!("{error:#}"),
        format!("make that folder writable, or set {value}"),
    )
}

/// Also brings back the configs that were set aside.
pub fn remove_config(cni: &Cni) -> anyhow::Result<()> {
    files::remove(&cni.config_file())?;
    let set_aside = |path: &PathBuf| path.extension().is_some_and(|extension| extension == SET_ASIDE);
    for aside in entries(Path::new(&cni.conf_path)).filter(set_aside) {
        let original = aside.with_extension("");
        if original.exists() { files::remove(&aside)? } else { fs::rename(&aside, original)? }
    }
    Ok(())
}

pub fn remove_plugins(cni: &Cni) -> anyhow::Result<()> {
    let folder = Path::new(&cni.bin_path);
    let receipt: Option<(u64, u64)> = files::load(&folder.join(LOOPBACK_RECEIPT))?;
    if receipt.is_some() && receipt == fingerprint(&folder.join("loopback")) {
        files::remove(&folder.join("loopback"))?;
    }
    files::remove(&folder.join(LOOPBACK_RECEIPT))?;
    files::remove(&folder.join("bootlace"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(folder: &Path) -> Vec<String> {
        let mut names: Vec<String> =
            entries(folder).map(|path| path.file_name().unwrap().to_string_lossy().into()).collect();
        names.sort();
        names
    }

    #[test]
    fn only_a_config_that_would_win_is_set_aside_and_uninstalling_undoes_everything() {
        let host = tempfile::tempdir().unwrap();
        let folder = host.path().to_str().unwrap();
        let before = ["00-multus.conf", "01-other.conflist", "02-notes.txt", "10-flannel.conflist"];
        before.iter().for_each(|name| fs::write(host.path().join(name), "{}").unwrap());
        let mut cni = Cni { bin_path: folder.into(), conf_path: folder.into(), ..Cni::default() };

        assert!(ensure_config(&cni).unwrap_err().message.contains("01-other.conflist"));
        cni.exclusive = true;
        ensure_config(&cni).unwrap();
        assert_eq!(names(host.path())[1], "01-other.conflist.bootlace_bak");

        Plugins::default().ensure(&cni).unwrap();
        remove_config(&cni).and(remove_plugins(&cni)).unwrap();
        assert_eq!(names(host.path()), before);
    }

    #[test]
    fn a_mesh_may_append_its_plugin_or_copy_the_config() {
        let host = tempfile::tempdir().unwrap();
        let folder = host.path().to_str().unwrap();
        let mut cni =
            Cni { bin_path: folder.into(), conf_path: folder.into(), exclusive: true, ..Cni::default() };
        ensure_config(&cni).unwrap();
        let mut config = read_config(&cni.config_file());
        config["plugins"].as_array_mut().unwrap().push(serde_json::json!({"type": "istio-cni"}));
        let text = config.to_string();
        let files = [cni.config_file(), host.path().join("02-istio-cni.conflist")];
        files.iter().for_each(|file| fs::write(file, &text).unwrap());

        ensure_config(&cni).unwrap();
        assert!(files.iter().all(|file| fs::read_to_string(file).unwrap() == text));

        fs::write(host.path().join("portmap"), "").unwrap();
        cni.chaining_mode = ChainingMode::Portmap;
        ensure_config(&cni).unwrap();
        let plugins = read_config(&cni.config_file())["plugins"].take();
        assert_eq!(
            [0, 1, 2].map(|it| plugins[it]["type"].as_str()),
            ["bootlace", "portmap", "istio-cni"].map(Some)
        );
    }

    #[test]
    fn a_loopback_plugin_that_replaced_ours_is_left_alone() {
        let host = tempfile::tempdir().unwrap();
        let folder = host.path().to_str().unwrap();
        let cni = Cni { bin_path: folder.into(), conf_path: folder.into(), ..Cni::default() };
        Plugins::default().ensure(&cni).unwrap();
        fs::write(host.path().join("loopback"), "theirs").unwrap();
        remove_plugins(&cni).unwrap();
        assert_eq!(names(host.path()), ["loopback"]);
    }
}
