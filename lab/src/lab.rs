//! Booting and removing a lab, and access to its machines and clients.

use std::fs::{self, DirBuilder, File};
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{self, Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result, ensure};
use bootlace_lab_helper::janitor;

use crate::control_plane::{self, API_PORT};
use crate::network::Location;
use crate::wait::each;
use crate::{
    Api, Authority, Machine, Node, PORT, Spec, Wire, artifacts, cgroups, kubeadm, pki, pod, reference, tools,
    wait_for,
};

const SPEC: &str = "spec.json";
const AUTHORITY: &str = "authority.json";
const ADMIN: &str = "admin.pem";
const CA: &str = "ca.crt";

/// A running cluster. One that was booted here is removed on drop, or when this process dies.
pub struct Lab {
    pub spec: Spec,
    pub authority: Authority,
    pub(crate) dir: PathBuf,
    janitor: Option<Child>,
}

impl Lab {
    /// Boots a cluster, and waits until its nodes are registered and pods can be created.
    pub fn boot(spec: Spec) -> Result<Self> {
        Self::boot_as(&fresh_name(), spec)
    }

    /// Boots hosts that have containerd, kubeadm, a waiting kubelet and the images, and no cluster.
    pub fn boot_for_kubeadm(spec: Spec) -> Result<Self> {
        let lab = Self::create(&fresh_name(), spec)?;
        lab.start_surroundings()?;
        kubeadm::prepare(&lab)?;
        Ok(lab)
    }

    /// Boots a cluster that others can attach to by name.
    pub fn boot_as(name: &str, spec: Spec) -> Result<Self> {
        ensure!(spec.servers <= spec.nodes, "{} nodes cannot hold {} API servers", spec.nodes, spec.servers);
        let lab = Self::create(name, spec)?;
        lab.start().with_context(|| format!("the lab did not boot\n{}", lab.service_log_tails()))?;
        Ok(lab)
    }

    pub fn attach(name: &str) -> Result<Self> {
        let dir = dir_of(name)?;
        let spec = fs::read(dir.join(SPEC)).with_context(|| format!("no lab called {name} is up"))?;
        let authority = serde_json::from_slice(&fs::read(dir.join(AUTHORITY))?)?;
        Ok(Self { spec: serde_json::from_slice(&spec)?, authority, dir, janitor: None })
    }

    /// Lets the lab outlive this process.
    pub fn detach(&self) -> Result<()> {
        Ok(fs::write(self.dir.join(janitor::DETACHED), "")?)
    }

    /// Removes a lab in whatever state. Returns whether there was one.
    pub fn remove(name: &str) -> Result<bool> {
        let dir = dir_of(name)?;
        let existed = dir.exists();
        janitor::remove(&dir).map(|()| existed)
    }

    /// The node `n<number>`.
    pub fn node(&self, number: u8) -> Node<'_> {
        Node { machine: self.machine_at(Location::Lan(number), &format!("n{number}")), number }
    }

    /// All nodes, on or off.
    pub fn nodes(&self) -> Vec<Node<'_>> {
        (1..100).map(|number| self.node(number)).take_while(|node| node.dir().exists()).collect()
    }

    pub fn servers(&self) -> Vec<Node<'_>> {
        (1..=self.spec.servers).map(|number| self.node(number)).collect()
    }

    /// Joins one more worker, with the images that the others were given.
    pub fn add_node(&self) -> Result<Node<'_>> {
        let node = self.node(u8::try_from(self.nodes().len())? + 1);
        node.provision()?;
        for image in fs::read_dir(self.dir.join("images"))? {
            node.load_image(&image?.path())?;
        }
        node.start_kubelet()?;
        node.await_registration()?;
        if self.spec.reference_cni {
            reference::install(self)?;
        }
        Ok(node)
    }

    /// The switch and gateway. kubectl, Helm and the `bootlace` command run in its network namespace.
    pub fn switch(&self) -> Machine<'_> {
        self.machine_at(Location::Switch, "switch")
    }

    /// Runs etcd, the controller manager and the scheduler.
    pub fn control(&self) -> Machine<'_> {
        self.machine_at(Location::Lan(250), "control")
    }

    /// A host on the nodes' network that is no part of the cluster. It runs the test server.
    pub fn outside(&self) -> Machine<'_> {
        self.machine_at(Location::Lan(200), "outside")
    }

    /// A host beyond the gateway. It runs the test server.
    pub fn internet(&self) -> Machine<'_> {
        self.machine_at(Location::Internet, "internet")
    }

    pub fn machines(&self) -> Vec<Machine<'_>> {
        let nodes = self.nodes().into_iter().map(|node| node.machine);
        nodes.chain([self.switch(), self.control(), self.outside(), self.internet()]).collect()
    }

    pub fn wire(&self) -> Wire<'_> {
        Wire { lab: self }
    }

    /// A client of the last API server that runs, as tests disturb the first.
    pub fn api(&self) -> Result<Api> {
        let identity = fs::read(self.dir.join(ADMIN))?;
        Api::new(self.switch().net()?, self.api_url(), &self.authority.certificate, &identity)
    }

    /// A program of the host, on the lab's network and with an administrator's `KUBECONFIG`.
    pub fn client(&self, program: &Path) -> Result<Command> {
        let (kubeconfig, ca, admin) = (self.dir.join("kubeconfig"), self.dir.join(CA), self.dir.join(ADMIN));
        let content = pki::kubeconfig(&self.api_url(), &ca.to_string_lossy(), &admin.to_string_lossy());
        if fs::read_to_string(&kubeconfig).ok().as_ref() != Some(&content) {
            fs::write(&kubeconfig, content)?;
            fs::set_permissions(&kubeconfig, std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
        }
        let mut command = self.switch().net()?.command(program);
        // With a home in the lab, their caches go when the lab does.
        command.env("KUBECONFIG", kubeconfig).env("HOME", &self.dir);
        Ok(command)
    }

    pub fn kubectl(&self) -> Result<Command> {
        self.client(&tools::kubernetes(&self.spec.kubernetes, "kubectl")?)
    }

    pub fn helm(&self) -> Result<Command> {
        self.client(&tools::kubernetes(&self.spec.kubernetes, "helm")?)
    }

    /// Imports an image archive on every node that is on, and on those added later.
    pub fn load_image(&self, archive: &Path) -> Result<()> {
        let link = self.dir.join("images").join(archive.file_name().context("an archive is a file")?);
        let _ = fs::remove_file(&link);
        std::os::unix::fs::symlink(
            archive.canonicalize().with_context(|| format!("opening {}", archive.display()))?,
            link,
        )?;
        each(&self.nodes(), |node| if node.is_on() { node.load_image(archive) } else { Ok(()) })
    }

    pub fn ensure_nodes_ready(&self) -> Result<()> {
        self.nodes().iter().try_for_each(Node::ensure_ready)
    }

    pub(crate) fn helper(&self) -> PathBuf {
        self.dir.join("lab-helper")
    }

    /// Makes the directory, the janitor and the cgroups, in an order that leaves nothing if we die midway.
    fn create(name: &str, spec: Spec) -> Result<Self> {
        let (dir, helper) = (dir_of(name)?, artifacts::helper()?);
        fs::create_dir_all(labs_dir())?;
        let one_at_a_time = File::open(labs_dir())?;
        one_at_a_time.lock()?;
        remove_abandoned()?;
        ensure!(!dir.exists(), "a lab called {name} is already up");
        DirBuilder::new().mode(0o700).create(&dir)?;
        let janitor = start_janitor(&helper, &dir)?;
        drop(one_at_a_time);

        let parents = cgroups::parents(janitor.id());
        let lab = Self { spec, authority: Authority::generate()?, dir, janitor: Some(janitor) };
        let cgroups: Vec<_> =
            parents?.iter().map(|parent| parent.child(&format!("bootlace-lab-{name}"))).collect();
        fs::write(lab.dir.join(janitor::CGROUPS), serde_json::to_vec(&cgroups)?)?;
        for cgroup in cgroups {
            cgroup.create()?;
            cgroups::weigh(&cgroup)?;
            if cgroup.is_v2() {
                cgroup.delegate()?;
            }
        }

        // Copied by another process: a file that this one had open for writing could not be run while any
        // other thread was between fork and exec.
        crate::Run::read(Command::new("cp").arg(helper).arg(lab.helper()))?;
        fs::create_dir(lab.dir.join("images"))?;
        fs::write(lab.dir.join(SPEC), serde_json::to_vec(&lab.spec)?)?;
        fs::write(lab.dir.join(AUTHORITY), serde_json::to_vec(&lab.authority)?)?;
        fs::write(lab.dir.join(CA), &lab.authority.certificate)?;
        fs::write(lab.dir.join(ADMIN), lab.authority.issue("admin", Some("system:masters"), &[])?)?;
        Ok(lab)
    }

    fn start_surroundings(&self) -> Result<()> {
        self.switch().power_on()?;
        pod::write_image(self)?;
        each(&[self.outside(), self.internet()], |host| {
            host.power_on()?;
            host.add_service("server", ["lab-helper", "serve", &host.name, &PORT.to_string()])
        })
    }

    fn start(&self) -> Result<()> {
        self.start_surroundings()?;
        self.control().power_on()?;
        control_plane::start_etcd(self)?;
        let nodes: Vec<_> = (1..=self.spec.nodes).map(|number| self.node(number)).collect();
        each(&nodes, Node::provision)?;

        let identity = fs::read(self.dir.join(ADMIN))?;
        for server in self.servers() {
            let api =
                Api::new(self.switch().net()?, url_of(&server), &self.authority.certificate, &identity)?;
            wait_for(&format!("the API server on {}", server.name), || api.get("/readyz"))?;
        }
        control_plane::start_controllers(self)?;
        each(&nodes, Node::start_kubelet)?;
        if self.spec.control_plane_endpoint.is_none() {
            each(&nodes, Node::await_registration)?;
        }
        if self.spec.reference_cni {
            reference::install(self)?;
        }
        self.namespace("default")
    }

    /// Makes a namespace, and waits until pods can start in it.
    pub fn namespace(&self, name: &str) -> Result<()> {
        let api = self.api()?;
        api.apply(&serde_json::json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}))?;
        for object in ["serviceaccounts/default", "configmaps/kube-root-ca.crt"] {
            wait_for("the controller manager", || api.get(&format!("/api/v1/namespaces/{name}/{object}")))?;
        }
        Ok(())
    }

    fn api_url(&self) -> String {
        let running = self.servers().into_iter().rfind(|server| server.runs("kube-apiserver"));
        url_of(&running.unwrap_or(self.node(1)))
    }

    fn machine_at(&self, location: Location, name: &str) -> Machine<'_> {
        Machine { lab: self, location, name: name.to_owned() }
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        // Waiting closes its standard input first, which tells it to remove the lab.
        if let Some(janitor) = &mut self.janitor {
            let _ = janitor.wait();
        }
    }
}

fn fresh_name() -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    format!("{}-{}", process::id(), COUNT.fetch_add(1, Ordering::Relaxed))
}

fn url_of(server: &Node) -> String {
    format!("https://{}", SocketAddr::new(server.ip(), API_PORT))
}

fn labs_dir() -> PathBuf {
    Path::new(tools::HOME).join("labs")
}

fn dir_of(name: &str) -> Result<PathBuf> {
    ensure!(nix::unistd::geteuid().is_root(), "the lab needs root: use `cargo xtask test`, which calls sudo");
    let allowed = |character: char| character.is_ascii_alphanumeric() || character == '-';
    ensure!(
        (1..=40).contains(&name.len()) && name.chars().all(allowed),
        "a lab's name is 1 to 40 letters, digits and dashes"
    );
    Ok(labs_dir().join(name))
}

/// Its standard error is a locked file, so the lock says whether the janitor lives.
fn start_janitor(helper: &Path, dir: &Path) -> Result<Child> {
    let log = File::create(dir.join("janitor.log"))?;
    log.lock()?;
    let mut command = Command::new(helper);
    if cgroups::need_systemd_scope() {
        command = Command::new("systemd-run");
        command.args(["--quiet", "--scope", "--collect", "--property=Delegate=yes", "--"]).arg(helper);
    }
    command.arg("janitor").arg(dir).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log);
    let mut janitor = command.spawn().with_context(|| format!("starting {}", helper.display()))?;
    let said = BufReader::new(janitor.stdout.take().context("no pipe")?).lines().next();
    ensure!(said.is_some(), "the janitor did not start: {}", fs::read_to_string(dir.join("janitor.log"))?);
    Ok(janitor)
}

/// Removes the labs whose janitor was killed along with their owner.
fn remove_abandoned() -> Result<()> {
    for lab in fs::read_dir(labs_dir())? {
        let lab = lab?.path();
        let guarded = File::open(lab.join("janitor.log")).is_ok_and(|log| log.try_lock().is_err());
        if !guarded && !lab.join(janitor::DETACHED).exists() {
            janitor::remove(&lab)?;
        }
    }
    Ok(())
}
