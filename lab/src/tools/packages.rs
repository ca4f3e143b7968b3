//! Works out which of a task's packages are missing, and fetches them.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::table::{TOOLS, Task, Tool, compilers};
use super::{HOME, UNPACKED, apt, find};

const RECEIPTS: &str = "receipts";

pub struct Missing {
    tools: Vec<&'static Tool>,
    compilers: BTreeSet<&'static str>,
}

impl Missing {
    pub fn for_tasks(tasks: &[Task]) -> Self {
        let installed = apt::installed();
        let mut missing = Self::everything(tasks);
        missing.tools.retain(|tool| match &installed {
            Some(installed) if !tool.unpack.is_empty() => !fs::read_to_string(receipt(tool))
                .is_ok_and(|receipt| receipt.lines().all(|package| installed.contains(package))),
            _ => find(tool.name()).is_err(),
        });
        // Without dpkg there is no telling, and the build will name what it lacks.
        missing.compilers.retain(|package| installed.as_ref().is_some_and(|all| !all.contains(*package)));
        missing
    }

    fn everything(tasks: &[Task]) -> Self {
        Self {
            tools: TOOLS.iter().filter(|tool| tool.tasks.iter().any(|task| tasks.contains(task))).collect(),
            compilers: tasks.iter().flat_map(|task| compilers(*task)).collect(),
        }
    }

    pub fn packages(&self) -> Vec<&'static str> {
        [self.to_unpack(), self.to_install()].concat()
    }

    fn to_unpack(&self) -> Vec<&'static str> {
        self.tools.iter().flat_map(|tool| tool.unpack).copied().collect()
    }

    fn to_install(&self) -> Vec<&'static str> {
        self.tools.iter().flat_map(|tool| tool.install).chain(&self.compilers).copied().collect()
    }

    /// Needs root.
    pub fn fetch(&self) -> Result<()> {
        let (to_unpack, mut to_install) = (self.to_unpack(), self.to_install());
        if !to_install.is_empty() {
            eprintln!("Installing with apt-get: {}", to_install.join(" "));
        }
        if !to_unpack.is_empty() {
            eprintln!("Unpacking into {UNPACKED}, and installing their libraries: {}", to_unpack.join(" "));
        }
        fs::create_dir_all(Path::new(UNPACKED).join(RECEIPTS))?;
        let lock = File::open(HOME)?;
        lock.lock()?;
        apt::update()?;
        let libraries = apt::libraries(&to_unpack)?;
        to_install.extend(libraries.values().flatten().map(String::as_str));
        if !to_install.is_empty() {
            apt::install(&to_install)?;
        }
        if !libraries.is_empty() {
            apt::unpack(&Vec::from_iter(libraries.keys().map(String::as_str)), UNPACKED.as_ref())?;
        }
        for tool in self.tools.iter().filter(|tool| !tool.unpack.is_empty()) {
            let name = tool.name();
            find(name)
                .ok()
                .with_context(|| format!("apt has no package with {name}: put it on PATH yourself"))?;
            let relations = tool.unpack.iter().filter_map(|package| libraries.get(*package)).flatten();
            let needs = relations
                .filter_map(|relation| relation.split(' ').next())
                .chain(tool.install.iter().copied());
            fs::write(receipt(tool), Vec::from_iter(needs).join("\n"))?;
        }
        Ok(())
    }
}

/// Written once a tool is whole. It lists the installed packages that the tool needs, since apt does not know
/// of that need and may remove them.
fn receipt(tool: &Tool) -> PathBuf {
    Path::new(UNPACKED).join(RECEIPTS).join(tool.unpack.join("+"))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;
    use crate::Run;

    #[test]
    fn the_demo_takes_only_what_a_cluster_needs() {
        let demo = Missing { compilers: BTreeSet::new(), ..Missing::everything(&[Task::Demo]) };
        assert_eq!(
            demo.packages(),
            ["containerd", "runc", "etcd-server", "nftables", "busybox-static", "iproute2"]
        );
    }

    /// Asks apt what a host with no packages at all would get. Set-up has put the same on this one, so dpkg
    /// knows their files.
    #[test]
    fn nothing_that_would_be_installed_ships_a_service() -> Result<()> {
        let all = Missing::everything(&[Task::Test, Task::Guest]);
        let (libraries, mut relations) = (apt::libraries(&all.to_unpack())?, all.to_install());
        relations.extend(libraries.values().flatten().map(String::as_str));
        let no_archives = tempfile::tempdir()?;
        let mut bare_host = apt::satisfy(&relations, no_archives.path());
        let plan = bare_host
            .args(["--print-uris", "-oDir::State::status=/dev/null", "-oDir::Cache::pkgcache="])
            .read()?;
        let files = plan.lines().filter_map(|line| line.split_once("' "));
        let planned: BTreeSet<_> = files.filter_map(|(_, file)| file.split('_').next()).collect();
        assert!(planned.contains("iproute2") && planned.contains("libnftables1"), "{plan}");

        let format = r"--showformat=\n\n${Priority} ${Package}\n${db-fsys:Files}";
        let files = Command::new("dpkg-query").args(["--show", format]).args(planned).outcome()?.stdout;
        assert!(files.contains("/bin/ss\n"), "dpkg lists no files");
        // Every real host has those that are required.
        for package in files.split("\n\n").map(str::trim).filter(|package| !package.starts_with("required "))
        {
            assert_eq!(apt::service_among(package), None, "{:?}", package.lines().next());
        }
        Ok(())
    }
}
