//! A machine: a PID 1 in namespaces of its own, with a disk, services and a power switch.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use bootlace_lab_helper::cgroup::{self, Cgroup};
use bootlace_lab_helper::init::{self, Hardware};
use bootlace_lab_helper::{janitor, supervisor};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::image::replace;
use crate::network::Location;
use crate::{Family, Lab, Netns, Run, tools, wait_for};

/// A node, or one of the lab's other hosts.
#[derive(Clone)]
pub struct Machine<'a> {
    pub(crate) lab: &'a Lab,
    pub(crate) location: Location,
    pub name: String,
}

impl Machine<'_> {
    /// Its address in the cluster's primary family.
    pub fn ip(&self) -> IpAddr {
        self.ip_in(self.lab.spec.families.primary())
    }

    pub fn ip_in(&self, family: Family) -> IpAddr {
        self.location.address(family)
    }

    pub fn net(&self) -> Result<Netns> {
        Ok(Netns::new(self.pid()?, self.dir()))
    }

    /// A program to run in all of the machine's namespaces, and in its cgroup.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Result<Command> {
        let mut command = Command::new(self.lab.helper());
        command.arg("enter").arg(self.dir()).arg(self.pid()?.to_string()).arg(program);
        Ok(command)
    }

    /// Runs a shell script on the machine, and returns what it printed.
    pub fn sh(&self, script: &str) -> Result<String> {
        self.command("sh")?.args(["-ec", script]).read()
    }

    /// Where the test process finds one of the machine's files. A link to an absolute path leads out of the
    /// machine, so say `/run` and not `/var/run`.
    pub fn path(&self, file: &str) -> Result<PathBuf> {
        Ok(format!("/proc/{}/root/{}", self.pid()?, file.trim_start_matches('/')).into())
    }

    pub fn read(&self, file: &str) -> Result<String> {
        fs::read_to_string(self.path(file)?).with_context(|| format!("reading {file} on {}", self.name))
    }

    /// Writes a file in one step, making its directory.
    pub fn write(&self, file: &str, content: impl AsRef<[u8]>) -> Result<()> {
        let path = self.path(file)?;
        fs::create_dir_all(path.parent().context("a file needs a directory")?)?;
        replace(&path, |partial| Ok(fs::write(partial, content)?))
    }

    pub fn is_on(&self) -> bool {
        self.pid().is_ok()
    }

    /// Cuts the power: nothing shuts down, and peers hear nothing. The disk stays.
    pub fn power_off(&self) -> Result<()> {
        let init = self.pid()?;
        self.lab.wire().disconnect(self)?;
        kill(init, Signal::SIGKILL)?;
        cgroup::destroy(&self.cgroups()?)
    }

    /// Boots with new namespaces, and starts the services that it has.
    pub fn power_on(&self) -> Result<()> {
        ensure!(!self.is_on(), "{} is already on", self.name);
        let dir = self.dir();
        fs::create_dir_all(dir.join(supervisor::SERVICES))?;
        let mut programs = tools::for_machines(&self.lab.spec.kubernetes)?;
        programs.push(("lab-helper".into(), self.lab.helper()));
        let bpffs = self.lab.spec.layout.mounts_bpffs();
        let hardware = Hardware {
            hostname: self.name.clone(),
            cgroups: self.cgroups()?,
            programs,
            packages: tools::UNPACKED.into(),
            bpffs,
        };
        hardware.cgroups.iter().try_for_each(Cgroup::create)?;
        fs::write(dir.join(init::HARDWARE), serde_json::to_vec(&hardware)?)?;

        let console = dir.join("console.log");
        let mut boot = Command::new(self.lab.helper());
        boot.arg("boot")
            .arg(&dir)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(&console)?);
        let mut boot = boot.spawn()?;
        let hold_services = boot.stdin.take();
        let said = BufReader::new(boot.stdout.take().context("no pipe")?).lines().next();
        boot.wait()?;
        ensure!(said.is_some(), "{} did not boot: {}", self.name, fs::read_to_string(console)?);

        self.lab.wire().connect(self)?;
        drop(hold_services);
        Ok(())
    }

    /// Runs a command from now on: again whenever it ends, and after every boot.
    pub fn add_service(
        &self,
        name: &str,
        command: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<()> {
        let words: Vec<String> = command.into_iter().map(Into::into).collect();
        replace(&self.service_file(name, "json"), |partial| {
            Ok(fs::write(partial, serde_json::to_vec(&words)?)?)
        })
    }

    /// Kills a service, such as `kubelet` or `kube-apiserver`. It stays off until started, even over a reboot.
    pub fn stop(&self, service: &str) -> Result<()> {
        fs::rename(self.service_file(service, "json"), self.service_file(service, "off"))
            .with_context(|| format!("{} runs no {service}", self.name))?;
        wait_for(&format!("{service} to stop"), || {
            ensure!(!self.runs(service), "it still runs");
            Ok(())
        })
    }

    pub fn start(&self, service: &str) -> Result<()> {
        fs::rename(self.service_file(service, "off"), self.service_file(service, "json"))
            .with_context(|| format!("{} has no stopped {service}", self.name))
    }

    pub fn runs(&self, service: &str) -> bool {
        self.path(&supervisor::pid_file(service)).is_ok_and(|file| file.exists())
    }

    /// Signals a service. SIGSTOP makes a hung server, whose kernel still acknowledges what it is sent.
    pub fn signal(&self, service: &str, signal: Signal) -> Result<()> {
        self.sh(&format!("kill -{} $(cat {})", signal as i32, supervisor::pid_file(service))).map(drop)
    }

    pub(crate) fn dir(&self) -> PathBuf {
        self.lab.dir.join(&self.name)
    }

    /// Readable with the power off too.
    pub(crate) fn log_dir(&self) -> PathBuf {
        self.dir().join(init::DISK).join("var/log")
    }

    pub(crate) fn cgroups(&self) -> Result<Vec<Cgroup>> {
        Ok(janitor::cgroups(&self.lab.dir)?.iter().map(|lab| lab.child(&self.name)).collect())
    }

    /// The one to which socket hooks attach.
    pub(crate) fn unified_cgroup(&self) -> Result<Cgroup> {
        self.cgroups()?.into_iter().find(Cgroup::is_v2).context("the lab has no cgroup v2")
    }

    pub(crate) fn pid(&self) -> Result<Pid> {
        let dir = self.dir();
        let pid = fs::read_to_string(dir.join(init::PID)).ok().and_then(|pid| pid.parse().ok());
        pid.filter(|&pid| is_init_of(pid, &dir))
            .map(Pid::from_raw)
            .with_context(|| format!("{} is off", self.name))
    }

    fn service_file(&self, service: &str, extension: &str) -> PathBuf {
        self.dir().join(supervisor::SERVICES).join(format!("{service}.{extension}"))
    }
}

/// After a power cut the number may belong to any process of the host.
fn is_init_of(pid: i32, machine: &Path) -> bool {
    let command = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    command.ends_with(&format!("\0init\0{}\0", machine.display()))
}
