//! Debian's package tools, used so that no service is ever started or enabled.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};

use super::find;
use crate::Run;

const SERVICE_DIRS: [&str; 4] =
    ["/lib/systemd/system/", "/lib/systemd/user/", "/etc/init.d/", "/dbus-1/system-services/"];

/// `None` on a host without dpkg.
pub fn installed() -> Option<BTreeSet<String>> {
    let listed =
        Command::new("dpkg-query").args(["--show", r"--showformat=${db:Status-Status} ${Package}\n"]).read();
    Some(listed.ok()?.lines().filter_map(|line| line.strip_prefix("installed ")).map(String::from).collect())
}

pub fn update() -> Result<()> {
    find("apt-get").ok().context("this is not Debian or Ubuntu: install their equivalents yourself")?;
    Command::new("apt-get").args(["update", "-qq"]).read().map(drop)
}

/// For each of these packages that apt offers, the shared libraries that it needs, such as `libc6 (>= 2.34)`.
pub fn libraries(packages: &[&str]) -> Result<BTreeMap<String, Vec<String>>> {
    let shown = Command::new("apt-cache").args(["show", "--no-all-versions"]).args(packages).outcome()?;
    Ok(shown.stdout.split("\n\n").filter_map(libraries_in).collect())
}

fn libraries_in(stanza: &str) -> Option<(String, Vec<String>)> {
    let field = |name| stanza.lines().find_map(|line| line.strip_prefix(name));
    // What the linker needs never has an alternative.
    let is_library = |it: &&str| it.starts_with("lib") && !it.starts_with("libjs-") && !it.contains('|');
    let relations = field("Depends: ").unwrap_or_default().split(", ");
    Some((field("Package: ")?.into(), relations.filter(is_library).map(String::from).collect()))
}

/// Installs what these relations lack. It installs nothing if any new package would bring a service.
pub fn install(relations: &[&str]) -> Result<()> {
    let archives = tempfile::tempdir()?;
    fs::create_dir(archives.path().join("partial"))?;
    satisfy(relations, archives.path()).arg("--download-only").read()?;
    refuse_services(archives.path(), &installed().unwrap_or_default())?;
    satisfy(relations, archives.path()).read().map(drop)
}

/// Unlike `apt-get install`, this does not upgrade what is new enough.
pub fn satisfy(relations: &[&str], archives: &Path) -> Command {
    let mut apt = Command::new("apt-get");
    apt.args([
        "satisfy",
        "--yes",
        "--quiet",
        "--no-install-recommends",
        "--no-remove",
        &relations.join(", "),
    ]);
    apt.arg(format!("-oDir::Cache::archives={}", archives.display()));
    apt.env("DEBIAN_FRONTEND", "noninteractive");
    apt
}

fn refuse_services(archives: &Path, installed: &BTreeSet<String>) -> Result<()> {
    for (package, archive) in archives_in(archives)?.iter().filter(|(name, _)| !installed.contains(name)) {
        if let Some(service) = service_among(&Command::new("dpkg-deb").arg("--contents").arg(archive).read()?)
        {
            bail!(
                "nothing was installed, since {package} would have brought the service {service}: unpack it by \
                 the table in lab/src/tools/table.rs, or install it yourself"
            );
        }
    }
    Ok(())
}

/// The first unit or init script in a listing of a package's files.
pub fn service_among(listing: &str) -> Option<&str> {
    let mut files = listing.split_whitespace().filter(|word| !word.ends_with('/'));
    files.find(|file| SERVICE_DIRS.iter().any(|dir| file.contains(dir)))
}

/// Puts the packages' files below `root`, and runs none of their scripts.
pub fn unpack(packages: &[&str], root: &Path) -> Result<()> {
    // A package may name these, where the host has links into /usr.
    for dir in ["bin", "sbin", "lib"] {
        fs::create_dir_all(root.join("usr").join(dir))?;
        if !root.join(dir).exists() {
            symlink(format!("usr/{dir}"), root.join(dir))?;
        }
    }
    let archives = tempfile::tempdir()?;
    Command::new("apt-get").arg("download").args(packages).current_dir(&archives).read()?;
    let script = r#"set -o pipefail; dpkg-deb --fsys-tarfile "$0" | tar -x --keep-directory-symlink -C "$1""#;
    for (_, archive) in archives_in(archives.path())? {
        Command::new("bash").args(["-c", script]).arg(archive).arg(root).read()?;
    }
    Ok(())
}

/// Each with its package's name.
fn archives_in(dir: &Path) -> Result<Vec<(String, PathBuf)>> {
    let entries = fs::read_dir(dir)?.collect::<Result<Vec<_>, _>>()?;
    let named = |entry: &fs::DirEntry| {
        Some((entry.file_name().to_str()?.strip_suffix(".deb")?.split('_').next()?.into(), entry.path()))
    };
    Ok(entries.iter().filter_map(named).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_shared_libraries_are_taken_from_the_dependencies() {
        let stanza =
            "Package: a\nPre-Depends: libx\nDepends: dbus, libc6 (>= 2.34), libjs-d3, libgtk-3-0 | b, libz1";
        assert_eq!(libraries_in(stanza), Some(("a".into(), vec!["libc6 (>= 2.34)".into(), "libz1".into()])));
        assert_eq!(libraries_in("Package: a"), Some(("a".into(), Vec::new())));
    }

    #[test]
    fn a_new_package_with_a_service_is_refused() -> Result<()> {
        for (file, is_service) in [
            ("usr/lib/systemd/system/a.service", true),
            ("lib/systemd/system/a.timer", true),
            ("etc/init.d/a", true),
            ("usr/share/doc/a/a.service", false),
        ] {
            let dir = tempfile::tempdir()?;
            let script = r#"umask 22; mkdir -p a/DEBIAN a/etc/init.d "a/${0%/*}"; touch "a/$0"
                printf 'Package: a\nVersion: 1\nArchitecture: all\n' > a/DEBIAN/control; dpkg-deb --build a ."#;
            Command::new("sh").args(["-ec", script, file]).current_dir(&dir).read()?;
            let refusal = refuse_services(dir.path(), &BTreeSet::new()).err();
            assert_eq!(refusal.is_some_and(|error| error.to_string().contains(file)), is_service, "{file}");
            refuse_services(dir.path(), &["a".into()].into())?;
        }
        Ok(())
    }
}
