//! Debian's kernels, unpacked and never installed: that would change what this machine boots.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{Run, artifacts, tools};

/// Names another unpacked kernel package, with `boot/vmlinuz-*` and `lib/modules`.
const KERNEL_VARIABLE: &str = "BOOTLACE_GUEST_KERNEL";

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Series {
    /// An older verifier, and no tcx.
    #[value(name = "6.1")]
    Oldest,
    #[value(name = "6.12")]
    Newest,
}

impl Series {
    fn folder_and_packages(self) -> (&'static str, &'static str) {
        match self {
            Self::Oldest => ("linux-6.1", r"^linux-image-6\.1\.0-[0-9]+-cloud-amd64$"),
            Self::Newest => ("linux-6.12", r"^linux-image-6\.12\.[0-9]+\+deb12-cloud-amd64(-unsigned)?$"),
        }
    }
}

pub struct Kernel {
    pub(super) root: PathBuf,
    pub release: String,
}

impl Kernel {
    /// Downloads it the first time.
    pub fn fetch(series: Series) -> Result<Self> {
        ensure!(cfg!(target_arch = "x86_64"), "the guest needs an amd64 machine");
        let (folder, packages) = series.folder_and_packages();
        let given = std::env::var_os(KERNEL_VARIABLE).map(PathBuf::from);
        let root = given.clone().unwrap_or(artifacts::target_dir().join("guest").join(folder));
        if given.is_none() && !root.exists() {
            download(packages, &root)?;
        }
        let releases = fs::read_dir(root.join("lib/modules"));
        let release =
            releases.ok().and_then(|mut releases| releases.next()?.ok()?.file_name().into_string().ok());
        let release = release.with_context(|| format!("{} has no lib/modules", root.display()))?;
        if !root.join("lib/modules").join(&release).join("modules.dep").exists() {
            Command::new(tools::find("busybox")?).args(["depmod", "-b"]).arg(&root).arg(&release).read()?;
        }
        Ok(Self { root, release })
    }

    /// The files of these modules and of what they need, from the kernel's root.
    pub(super) fn module_files(&self, modules: &str) -> Result<BTreeSet<String>> {
        let dir = format!("lib/modules/{}", self.release);
        let index = fs::read_to_string(self.root.join(&dir).join("modules.dep"))?;
        let is_wanted = |line: &&str| {
            let module = line.split(':').next().unwrap_or_default();
            modules.split_whitespace().any(|name| module.contains(&format!("/{name}.ko")))
        };
        let files = index.lines().filter(is_wanted).flat_map(str::split_whitespace).chain(["modules.dep"]);
        Ok(files.map(|file| format!("{dir}/{}", file.trim_end_matches(':'))).collect())
    }
}

fn download(packages: &str, root: &Path) -> Result<()> {
    let listed = Command::new("apt-cache").args(["search", "--names-only", packages]).read()?;
    let names = listed.lines().filter_map(|line| line.split(' ').next());
    let package = names.max_by_key(|name| (name.len(), *name)).with_context(|| {
        format!(
            "apt offers no {packages} of Debian 12: run `apt-get update`, or unpack such a package with \
             `dpkg-deb -x` and set {KERNEL_VARIABLE} to that folder"
        )
    })?;
    eprintln!("Downloading {package} into {}", root.display());
    let parent = root.parent().context("the kernel needs a folder")?;
    fs::create_dir_all(parent)?;
    let scratch = tempfile::tempdir_in(parent)?;
    let script = r#"apt-get download "$0"; dpkg-deb -x ./*.deb root; cd root
        if [ -d usr/lib/modules ]; then mv usr/lib .; fi
        find lib -name '*.ko.xz' -exec xz -d {} +"#;
    Command::new("sh").args(["-ec", script, package]).current_dir(&scratch).read()?;
    Ok(fs::rename(scratch.path().join("root"), root)?)
}
