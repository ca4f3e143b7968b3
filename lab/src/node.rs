//! A node: a machine with containerd and a kubelet, and perhaps an API server.

use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::Deref;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use serde_json::{Value, json};

use crate::control_plane::{self, API_PORT, CA};
use crate::shell::commas;
use crate::{Layout, Machine, Run, items, pod, wait_for};

const CONTAINERD_SOCKET: &str = "/run/containerd/containerd.sock";

#[derive(Clone)]
pub struct Node<'a> {
    pub(crate) machine: Machine<'a>,
    pub number: u8,
}

impl<'a> Deref for Node<'a> {
    type Target = Machine<'a>;

    fn deref(&self) -> &Self::Target {
        &self.machine
    }
}

impl Node<'_> {
    /// Where the kubelet looks for static pods.
    pub const MANIFESTS: &'static str = "/etc/kubernetes/manifests";

    pub fn is_server(&self) -> bool {
        self.number <= self.lab.spec.servers
    }

    /// The `server:` of its kubelet.
    pub fn api_url(&self) -> String {
        let (spec, loopback) = (&self.lab.spec, IpAddr::from(Ipv4Addr::LOCALHOST));
        let address = match (spec.control_plane_endpoint, spec.layout.balancer_port(), self.is_server()) {
            (Some(endpoint), ..) => (endpoint, API_PORT),
            (None, None, true) => (self.ip(), API_PORT),
            (None, None, false) => (self.lab.node(1).ip(), API_PORT),
            (None, Some(_), true) if spec.layout != Layout::Talos => (loopback, API_PORT),
            (None, Some(port), _) => (loopback, port),
        };
        format!("https://{}", SocketAddr::from(address))
    }

    pub fn api_path(&self) -> String {
        format!("/api/v1/nodes/{}", self.name)
    }

    /// Its Node object.
    pub fn object(&self) -> Result<Value> {
        self.lab.api()?.get(&self.api_path())
    }

    /// One of its conditions, such as `Ready`.
    pub fn condition(&self, kind: &str) -> Result<Value> {
        let object = self.object()?;
        let found = items(&object["status"]["conditions"]).iter().find(|condition| condition["type"] == kind);
        found.cloned().with_context(|| format!("{} has no condition {kind}", self.name))
    }

    pub fn ensure_ready(&self) -> Result<()> {
        let ready = self.condition("Ready")?;
        ensure!(ready["status"] == "True", "{} is not Ready: {}", self.name, ready["message"]);
        Ok(())
    }

    /// Its `podCIDRs`.
    pub fn pod_cidrs(&self) -> Result<Vec<IpNet>> {
        serde_json::from_value(self.object()?["spec"]["podCIDRs"].take())
            .with_context(|| format!("{} has no podCIDRs", self.name))
    }

    pub fn reboot(&self) -> Result<()> {
        self.power_off()?;
        self.power_on()
    }

    /// Turns off the kubelet's crash-loop back-off, which grows to five minutes.
    pub fn restart_containers_without_delay(&self) -> Result<()> {
        const CONFIG: &str = "/var/lib/kubelet/config.yaml";
        let mut config: Value = serde_json::from_str(&self.read(CONFIG)?)?;
        config["featureGates"]["KubeletCrashLoopBackOffMax"] = true.into();
        config["crashLoopBackOff"]["maxContainerRestartPeriod"] = "1s".into();
        self.write(CONFIG, config.to_string())?;
        self.stop("kubelet")?;
        self.start("kubelet")
    }

    /// Restarts the kubelet with another host in its kubeconfig.
    pub fn point_kubelet_at(&self, host: &str) -> Result<()> {
        let kubeconfig = self.lab.spec.layout.kubelet_kubeconfig();
        let url = format!("https://{host}:{API_PORT}");
        self.stop("kubelet")?;
        self.write_kubeconfig(kubeconfig, &url, &format!("system:node:{}", self.name), Some("system:nodes"))?;
        self.start("kubelet")
    }

    pub fn load_image(&self, archive: &Path) -> Result<()> {
        wait_for("containerd", || Ok(fs::metadata(self.path(CONTAINERD_SOCKET)?)?))?;
        let archive = File::open(archive).with_context(|| format!("opening {}", archive.display()))?;
        self.command("ctr")?
            .args(["--namespace=k8s.io", "images", "import", "-"])
            .stdin(archive)
            .read()
            .map(drop)
    }

    /// The first boot: all but the kubelet, which would back off if it started before an API server.
    pub(crate) fn provision(&self) -> Result<()> {
        let spec = &self.lab.spec;
        self.install_system()?;
        let (kubeconfig, user) = (spec.layout.kubelet_kubeconfig(), format!("system:node:{}", self.name));
        self.write_kubeconfig(kubeconfig, &self.api_url(), &user, Some("system:nodes"))?;
        if self.is_server() {
            control_plane::start_api_server(self)?;
        }
        if let Some(port) = spec.layout.balancer_port().filter(|&port| !self.is_server() || port != API_PORT)
        {
            self.start_balancer(port)?;
        }
        self.load_image(&self.lab.dir.join(pod::IMAGE_FILE))
    }

    /// What a host has before Kubernetes comes: its names, and containerd.
    pub(crate) fn install_system(&self) -> Result<()> {
        let spec = &self.lab.spec;
        self.power_on()?;
        // A real node has a name server, but none that knows the cluster's names.
        self.write("/etc/resolv.conf", "nameserver 127.0.0.1\n")?;
        self.write(
            "/etc/hosts",
            format!("127.0.0.1 localhost\n::1 localhost\n{} {}\n", self.ip(), self.name),
        )?;
        self.write("/etc/machine-id", format!("{:032x}\n", self.number))?;
        for dir in [&spec.cni_conf_dir, &spec.cni_bin_dir, Self::MANIFESTS] {
            fs::create_dir_all(self.path(dir)?)?;
        }
        self.write("/etc/containerd/config.toml", self.containerd_config())?;
        let limits = ["setpriv", "--bounding-set=-sys_module,-sys_boot"];
        let limits = limits.into_iter().filter(|_| spec.layout == Layout::Talos);
        self.add_service("containerd", limits.chain(["containerd"]))
    }

    pub(crate) fn start_kubelet(&self) -> Result<()> {
        let spec = &self.lab.spec;
        let addresses: Vec<_> =
            spec.families.all().iter().map(|&family| self.ip_in(family).to_string()).collect();
        let (serving, config) = ("/etc/lab/kubelet-server.pem", "/var/lib/kubelet/config.yaml");
        let hosts = [&addresses[..], std::slice::from_ref(&self.name)].concat();
        self.write(serving, self.lab.authority.issue(&self.name, None, &hosts)?)?;
        let mut settings = kubelet_configuration();
        settings["authentication"] = json!({"x509": {"clientCAFile": CA}});
        (settings["tlsCertFile"], settings["tlsPrivateKeyFile"]) = (serving.into(), serving.into());
        settings["staticPodPath"] = Self::MANIFESTS.into();
        settings["clusterDomain"] = "cluster.local".into();
        settings["clusterDNS"] = json!([spec.families.primary().cluster_ip(10)]);
        self.write(config, settings.to_string())?;
        if spec.layout == Layout::Talos {
            self.command("lab-helper")?.arg("seal").read()?;
        }

        let mut command = format!(
            "kubelet --config={config} --kubeconfig={} --container-runtime-endpoint=unix://{CONTAINERD_SOCKET}",
            spec.layout.kubelet_kubeconfig()
        );
        command += &match spec.external_cloud {
            true => " --cloud-provider=external".to_owned(),
            false => format!(" --node-ip={}", commas(addresses)),
        };
        if self.is_server() {
            command += &format!(" --register-with-taints={}", spec.layout.server_taint());
        }
        self.add_service("kubelet", command.split_whitespace())?;
        // By default it syncs at most once a second, which tests would wait out after every change.
        let flags = ["--iptables-min-sync-period=1ms"];
        spec.kube_proxy.map_or(Ok(()), |mode| self.start_kube_proxy(mode, &flags))
    }

    /// Waits for the kubelet to register, then adds the label that a kubelet may not give itself.
    pub fn await_registration(&self) -> Result<()> {
        wait_for(&format!("{} to register", self.name), || self.object())?;
        if self.is_server() {
            let value = if self.lab.spec.layout == Layout::Kubeadm { "" } else { "true" };
            let label = json!({"metadata": {"labels": {"node-role.kubernetes.io/control-plane": value}}});
            self.lab.api()?.patch(&self.api_path(), &label)?;
        }
        Ok(())
    }

    fn containerd_config(&self) -> String {
        format!(
            r#"version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{}"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
[plugins."io.containerd.grpc.v1.cri".cni]
conf_dir = "{}"
bin_dir = "{}"
"#,
            pod::IMAGE,
            self.lab.spec.cni_conf_dir,
            self.lab.spec.cni_bin_dir,
        )
    }
}

/// What a kubelet needs in the lab, which keeps the host's init system, swap, disk and /usr out of the picture.
pub(crate) fn kubelet_configuration() -> Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "cgroupDriver": "cgroupfs",
        "failSwapOn": false,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"nodefs.available": "0%", "imagefs.available": "0%"},
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
    })
}
