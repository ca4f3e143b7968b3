//! Pods, and the image that test pods run.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::process::Command;
use std::{fs, slice};

use anyhow::{Context, Result, ensure};
use bootlace_lab_helper::cgroup;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::image::Image;
use crate::{Family, Lab, Netns, Node, Run, Transport, items, tools, wait_for};

/// Where the test server listens, for TCP, UDP and SCTP.
pub const PORT: u16 = 8080;

/// Holds busybox and `lab-helper`. It is also the image of every sandbox.
pub(crate) const IMAGE: &str = "localhost/lab:1";
/// In the lab's directory.
pub(crate) const IMAGE_FILE: &str = "lab-image.tar";
const SANDBOX_COMMAND: [&str; 3] = ["lab-helper", "serve", "sandbox"];

pub(crate) fn write_image(lab: &Lab) -> Result<()> {
    let (busybox, helper) = (tools::find("busybox")?, lab.helper());
    let applets = Command::new(&busybox).arg("--list").read()?;
    let links: Vec<_> =
        applets.lines().filter(|&applet| applet != "busybox").map(|applet| (applet, "busybox")).collect();
    let programs = [("busybox", busybox.as_path()), ("lab-helper", &helper)];
    Image {
        name: IMAGE,
        programs: &programs,
        host_files: &[],
        links: &links,
        entrypoint: &[],
        command: &SANDBOX_COMMAND,
    }
    .write(&lab.dir.join(IMAGE_FILE))
}

/// A running pod.
#[derive(Clone)]
pub struct Pod<'a> {
    pub node: Node<'a>,
    pub name: String,
    pub namespace: String,
    /// The primary family's comes first. A host-network pod on a node without addresses has none.
    pub ips: Vec<IpAddr>,
    uid: String,
}

impl Lab {
    /// Gives the nodes a stand-in for the image that Kubernetes' conformance suites run.
    pub fn load_agnhost(&self) -> Result<()> {
        let archive = self.dir.join("agnhost.tar");
        Image {
            name: "registry.k8s.io/e2e-test-images/agnhost:2.45",
            programs: &[("lab-helper", &self.helper())],
            host_files: &[],
            links: &[("/agnhost", "lab-helper"), ("/bin/bash", "lab-helper")],
            entrypoint: &["/agnhost"],
            command: &[],
        }
        .write(&archive)?;
        self.load_image(&archive)
    }

    /// Starts a pod that runs the test server on each of these nodes, named `<app>-<position>` from 0.
    pub fn servers_on<const N: usize>(&self, app: &str, nodes: [u8; N]) -> Result<[Pod<'_>; N]> {
        let manifest = |(position, node)| Pod::manifest(app, &format!("{app}-{position}"), node);
        let pods = self.start_pods(&nodes.into_iter().enumerate().map(manifest).collect::<Vec<_>>())?;
        pods.try_into().ok().context("a pod went missing")
    }

    pub fn start_pod(&self, manifest: &Value) -> Result<Pod<'_>> {
        Ok(self.start_pods(slice::from_ref(manifest))?.remove(0))
    }

    /// Starts pods concurrently, and waits until each runs and its test server, if it has one, listens.
    pub fn start_pods(&self, manifests: &[Value]) -> Result<Vec<Pod<'_>>> {
        let api = self.api()?;
        let created = manifests.iter().map(|manifest| api.apply(manifest)).collect::<Result<Vec<_>>>()?;
        let started = |created: &Value| {
            let path = crate::Api::path_of(created)?;
            wait_for(&format!("{path} to run"), || {
                let pod = self.pod_from(&api.get(&path)?)?;
                let command = items(&created["spec"]["containers"][0]["command"]);
                if let [_, verb, _, .., Value::String(port)] = command
                    && verb == "serve"
                {
                    pod.net()?.unhooked().ask(Transport::Tcp, ([127, 0, 0, 1], port.parse()?))?;
                }
                Ok(pod)
            })
        };
        created.iter().map(started).collect()
    }

    /// A running pod in `default`.
    pub fn pod(&self, name: &str) -> Result<Pod<'_>> {
        self.pod_from(&self.api()?.get(&format!("/api/v1/namespaces/default/pods/{name}"))?)
    }

    /// The pod that an API object describes, if all its containers run.
    pub fn pod_from(&self, object: &Value) -> Result<Pod<'_>> {
        let text = |pointer| {
            object.pointer(pointer).and_then(Value::as_str).with_context(|| format!("no {pointer}"))
        };
        let containers = items(&object["status"]["containerStatuses"]);
        let running =
            !containers.is_empty() && containers.iter().all(|one| one["state"]["running"].is_object());
        ensure!(
            running,
            "{} is not running: {}",
            text("/metadata/name")?,
            object["status"]["containerStatuses"]
        );
        let ips =
            items(&object["status"]["podIPs"]).iter().map(|ip| serde_json::from_value(ip["ip"].clone()));
        Ok(Pod {
            node: self.node(text("/spec/nodeName")?.trim_start_matches('n').parse()?),
            name: text("/metadata/name")?.into(),
            namespace: text("/metadata/namespace")?.into(),
            ips: ips.collect::<Result<_, _>>()?,
            uid: text("/metadata/uid")?.into(),
        })
    }
}

impl Pod<'_> {
    /// A pod in `default`, labelled `app`, that runs the test server on node `n<node>`. Change it at will.
    pub fn manifest(app: &str, name: &str, node: u8) -> Value {
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name, "namespace": "default", "labels": {"app": app}},
            "spec": {
                "nodeName": format!("n{node}"),
                "tolerations": [{"operator": "Exists"}],
                "enableServiceLinks": false,
                "automountServiceAccountToken": false,
                "terminationGracePeriodSeconds": 2,
                "containers": [{
                    "name": "main",
                    "image": IMAGE,
                    "imagePullPolicy": "Never",
                    "command": ["lab-helper", "serve", name, PORT.to_string()],
                }],
            },
        })
    }

    pub fn api_path(&self) -> String {
        format!("/api/v1/namespaces/{}/pods/{}", self.namespace, self.name)
    }

    /// Its address in the primary family.
    pub fn ip(&self) -> IpAddr {
        self.ips[0]
    }

    pub fn ip_in(&self, family: Family) -> Result<IpAddr> {
        let found = self.ips.iter().copied().find(|&ip| Family::of(ip) == family);
        found.with_context(|| format!("{} has no {family:?} address", self.name))
    }

    /// Where its test server listens.
    pub fn address(&self) -> SocketAddr {
        SocketAddr::new(self.ip(), PORT)
    }

    pub fn net(&self) -> Result<Netns> {
        Ok(Netns::new(self.processes(true)?[0], self.node.dir()))
    }

    /// Reads a file of its first container, such as its token.
    pub fn read(&self, file: &str) -> Result<String> {
        let path = format!("/proc/{}/root{file}", self.processes(false)?[0]);
        fs::read_to_string(path).with_context(|| format!("reading {file} in {}", self.name))
    }

    /// `kubectl exec`, to be given the command.
    pub fn exec(&self) -> Result<Command> {
        let mut kubectl = self.node.lab.kubectl()?;
        kubectl.args(["exec", "--namespace", &self.namespace, &self.name, "--"]);
        Ok(kubectl)
    }

    /// The folder in `/proc` of its first container's process.
    pub fn proc_dir(&self) -> Result<PathBuf> {
        Ok(format!("/proc/{}", self.processes(false)?[0]).into())
    }

    /// Signals the processes of its containers. The sandbox stays.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        self.processes(false)?.into_iter().try_for_each(|pid| Ok(kill(pid, signal)?))
    }

    /// Deletes the pod, and waits until the kubelet has removed it.
    pub fn delete(&self) -> Result<()> {
        let api = self.node.lab.api()?;
        api.delete(&self.api_path())?;
        let same_name =
            format!("/api/v1/namespaces/{}/pods?fieldSelector=metadata.name={}", self.namespace, self.name);
        wait_for(&format!("{} to go", self.name), || {
            ensure!(
                api.list(&same_name)?.iter().all(|pod| pod["metadata"]["uid"] != *self.uid),
                "it is still there"
            );
            Ok(())
        })
    }

    /// The sandbox's process, or those of the containers. Never empty.
    fn processes(&self, sandbox: bool) -> Result<Vec<Pid>> {
        let cgroups = self.node.cgroups()?;
        let hierarchy = cgroups.iter().find(|one| one.controllers == "pids").or(cgroups.last());
        let tree = cgroup::tree(&hierarchy.context("the node has no cgroup")?.dir);
        let own = tree.iter().filter(|dir| dir.ends_with(format!("pod{}", self.uid)));
        let is_sandbox = |pid: &Pid| {
            let command = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
            command.split_terminator('\0').eq(SANDBOX_COMMAND)
        };
        let found: Vec<_> =
            own.flat_map(|dir| cgroup::processes(dir)).filter(|pid| is_sandbox(pid) == sandbox).collect();
        ensure!(!found.is_empty(), "{} has no process", self.name);
        Ok(found)
    }
}
