//! Finding and fetching the programs that the lab and the build need.

mod apt;
mod go;
mod kubernetes;
mod packages;
mod table;

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub use self::go::GoModule;
use self::kubernetes::KUBERNETES_PROGRAMS;
pub use self::kubernetes::{KUBERNETES, OLDEST_KUBERNETES, has_kubernetes, install_kubernetes, kubernetes};
pub use self::packages::Missing;
pub(crate) use self::table::OLDEST_CLANG;
pub use self::table::{Task, clang_suffix};

/// Downloaded programs and running labs. Nodes see this directory, unlike `/var/lib` and `/opt`.
pub(crate) const HOME: &str = "/var/cache/bootlace-lab";
/// The files of the packages that are unpacked. The lab's machines see its `usr` and `etc` over the host's.
pub(crate) const UNPACKED: &str = "/var/cache/bootlace-lab/unpacked";
/// On a machine.
pub(crate) const CNI_PLUGINS: &str = "/usr/lib/cni";

/// Prefers what is unpacked to the host's own.
pub fn find(program: &str) -> Result<PathBuf> {
    let listed = table::TOOLS.iter().find(|tool| tool.name() == program);
    let under = |root: &str| listed.map(|tool| Path::new(root).join(tool.program));
    let path = path();
    let on_path = env::split_paths(&path).map(|dir| dir.join(program));
    let found = under(UNPACKED).into_iter().chain(on_path).chain(under("/")).find(|file| file.is_file());
    found.with_context(|| format!("{program} is not installed: run `cargo xtask setup`"))
}

/// Where a file of an unpacked package is.
pub fn unpacked(file: &str) -> PathBuf {
    Path::new(UNPACKED).join(file.trim_start_matches('/'))
}

/// `PATH`, after the unpacked programs and before the places that only root's leads to.
pub fn path() -> OsString {
    let mut path = OsString::from(format!("{UNPACKED}/usr/sbin:{UNPACKED}/usr/bin:"));
    path.push(env::var_os("PATH").unwrap_or("/usr/bin:/bin".into()));
    path.push(":/usr/local/sbin:/usr/sbin:/sbin");
    path
}

/// What goes first on a machine's `PATH`.
pub(crate) fn for_machines(version: &str) -> Result<Vec<(String, PathBuf)>> {
    let system = ["containerd", "ctr", "runc", "etcd"].into_iter().map(|name| (name, find(name)));
    let release = KUBERNETES_PROGRAMS.iter().map(|&name| (name, kubernetes(version, name)));
    system.chain(release).map(|(name, path)| Ok((name.to_owned(), path?))).collect()
}
