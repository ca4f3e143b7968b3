//! A cluster as it would be built, whichever platform and installer describe it.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::balancer::Balancer;
use crate::edit::Edit;
use crate::fact::NoConfig;
use crate::finding::{Finding, Severity};
use crate::net::{self, Endpoint};
use crate::platform::Platform;
use crate::refusals::Subject;
use crate::setting::{Layers, Setting};
use crate::taint::{Placement, Taint};
use crate::value::{Origin, Value};
use crate::version::{Version, Versions};

#[derive(Clone, Debug)]
pub struct Plan {
    pub platform: Platform,
    /// Where to point when a finding is about no setting in particular.
    pub origin: Origin,
    pub kubernetes: Versions,
    /// The server that boots first comes first.
    pub nodes: Vec<Node>,
    /// Whether the files list every node, as an inventory does.
    pub all_nodes_known: bool,
    /// How many nodes `--assume` says there are.
    pub assumed_nodes: usize,
    /// Ranges that the machines use, beside their own addresses.
    pub networks: Vec<Network>,
    pub pods: Setting<Vec<IpNet>>,
    pub services: Setting<Vec<IpNet>>,
    /// The `kubernetes` Service's address, where it has been seen.
    pub api_service: Option<IpAddr>,
    pub dns: Setting<Vec<IpAddr>>,
    /// The prefix length of a node's IPv4 block.
    pub node_prefix: Setting<u8>,
    pub max_pods: Setting<usize>,
    /// Whether the installer refuses a block that is smaller than `max_pods`.
    pub enforces_max_pods: bool,
    pub kube_proxy: Setting<bool>,
    /// The edit that keeps kube-proxy, where one value does.
    pub keep_kube_proxy: Option<Edit>,
    /// Whether k3s's own load balancer runs.
    pub servicelb: Setting<bool>,
    /// Each machine's configuration on RKE2 and k3s, in the order of `nodes`.
    pub machines: Vec<Machine>,
    /// The settings that the tables of refusals are held against.
    pub components: Vec<Component>,
    pub balancer: Balancer,
    /// The Kubernetes objects that bear on the network.
    pub objects: Vec<Value>,
    pub cnis: Vec<Cni>,
    /// The setting that leaves the choice of a CNI to the user, if it is known that the platform installs none.
    pub without_cni: Option<Setting<String>>,

    pub vips: Vec<Vip>,
    pub cloud: Option<Cloud>,
    /// The provider's own network, which routes each pod block and must hold every range.
    pub routed_network: Option<RoutedNetwork>,
    /// The address that stands for all servers, if there is one.
    pub endpoint: Setting<Endpoint>,
    /// What kubeconfigs dial.
    pub clients: Vec<Setting<Endpoint>>,
    /// The installer that adds no node until the first is Ready.
    pub waits_for_first_node: Option<String>,
    /// Whether the cluster exists already, so that only what a reboot repeats can block it.
    pub built: bool,
}

impl Plan {
    pub fn new(platform: Platform, origin: &Origin) -> Self {
        Self {
            platform,
            origin: origin.clone(),
            kubernetes: Versions::ANY,
            nodes: Vec::new(),
            all_nodes_known: false,
            assumed_nodes: 0,
            networks: Vec::new(),
            pods: Setting::unknown("the pod range"),
            services: Setting::unknown("the Service range"),
            api_service: None,
            dns: Setting::unset("the DNS address"),
            node_prefix: Setting::unset("node-cidr-mask-size").or(24, "Kubernetes"),
            max_pods: Setting::unset("max-pods").or(110, "the kubelet"),
            enforces_max_pods: false,
            kube_proxy: Setting::unknown("kube-proxy"),
            cnis: Vec::new(),
            without_cni: None,
            keep_kube_proxy: None,
            servicelb: Setting::unset("servicelb"),
            machines: Vec::new(),
            components: Vec::new(),
            balancer: Balancer::default(),
            objects: Vec::new(),
            vips: Vec::new(),
            cloud: None,
            routed_network: None,
            endpoint: Setting::unset("the control-plane endpoint"),
            clients: Vec::new(),
            waits_for_first_node: None,
            built: false,
        }
    }

    pub fn add(&mut self, subject: Subject, values: Layers, origin: &Origin, versions: Versions) {
        self.components.push(Component { subject, values, origin: origin.clone(), versions });
    }

    /// Has the pod and Service ranges judged, with the size that is given for a node's IPv6 block.
    pub fn add_ranges(&mut self, ipv6_prefix: Setting<Value>) {
        let mut values = Layers::default();
        values.pass("node-cidr-mask-size-ipv6", ipv6_prefix);
        self.add(Subject::Ranges, values, &self.origin.clone(), Versions::ANY);
    }

    pub fn component(&self, subject: Subject) -> Option<&Component> {
        self.components.iter().find(|component| component.subject == subject)
    }

    pub fn servers(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| node.role == Role::Server)
    }

    /// The nodes that are known to be planned; at least one.
    pub fn node_count(&self) -> usize {
        self.nodes.iter().map(|node| node.count).sum::<usize>().max(self.assumed_nodes).max(1)
    }

    /// The address of the `kubernetes` Service.
    pub fn cluster_ip(&self) -> Option<IpAddr> {
        self.api_service.or_else(|| net::host(*self.services.all().first()?, 1))
    }

    pub fn is_service_address(&self, endpoint: &Endpoint) -> bool {
        let is_a_machine =
            self.node_at(endpoint).is_some() || self.vips.iter().any(|vip| vip.holds(endpoint));
        let in_range = |address| {
            self.api_service == Some(address)
                || self.services.all().iter().any(|range| range.contains(&address))
        };
        !is_a_machine && endpoint.address().is_some_and(in_range)
    }

    pub fn node_at(&self, endpoint: &Endpoint) -> Option<&Node> {
        let address = endpoint.address()?;
        self.nodes.iter().find(|node| node.addresses.all().contains(&address))
    }

    /// An address of the API server that needs nothing else to work, on every node.
    pub fn safe_api_address(&self) -> Option<Endpoint> {
        let ports_of = |role| self.nodes.iter().find(|node| node.role == role)?.loopback_ports.as_ref();
        match self.platform {
            Platform::Rke2 | Platform::K3s => {
                let port =
                    ports_of(Role::Agent).or(ports_of(Role::Server)).and_then(|ports| ports.last().copied());
                Some(Endpoint::new(
                    "127.0.0.1",
                    port.unwrap_or(if self.platform == Platform::K3s { 6444 } else { 6443 }),
                ))
            }
            Platform::Talos if ports_of(Role::Server).is_none_or(|ports| ports.len() > 1) => {
                Some(Endpoint::new("127.0.0.1", ports_of(Role::Server).map_or(7445, |ports| ports[1])))
            }
            _ if !self.endpoint.is_unset() => {
                self.endpoint.get().map(|e| Endpoint::new(&e.host, e.port.unwrap_or(6443)))
            }
            _ => {
                let first = self.servers().next()?;
                let port = first.loopback_ports.iter().flatten().next().unwrap_or(&6443);
                Some(Endpoint::new(first.addresses.all().first()?, *port))
            }
        }
    }
}

#[derive(Clone, Debug)]
pub struct Component {
    pub subject: Subject,
    pub values: Layers,
    pub origin: Origin,
    pub versions: Versions,
}

/// One machine of RKE2 or k3s, or a pool of like ones, and its `config.yaml`.
#[derive(Clone, Debug)]
pub struct Machine {
    pub name: String,
    pub role: Role,
    pub count: usize,
    pub origin: Origin,
    pub config: Layers,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Server,
    Agent,
}

/// One machine, or a pool of like ones.
#[derive(Clone, Debug)]
pub struct Node {
    pub name: String,
    pub role: Role,
    pub count: usize,
    pub addresses: Setting<Vec<IpAddr>>,
    pub taints: Vec<Taint>,
    /// What it dials to join the cluster.
    pub joins: Setting<Endpoint>,
    /// Where the API answers on its loopback, the server's own port first. `None` if that is not known.
    pub loopback_ports: Option<Vec<u16>>,
    /// The names that the user adds to a server's certificate.
    pub certificate_names: Setting<Vec<String>>,
    /// Names that were added, and then discarded by a later file.
    pub discarded_names: Vec<Value>,
    /// Its pod block, once it has one.
    pub block: Setting<IpNet>,
}

impl Node {
    pub fn new(name: &str, role: Role) -> Self {
        Self {
            name: name.to_owned(),
            role,
            count: 1,
            addresses: Setting::unknown("the node's address"),
            taints: Vec::new(),
            joins: Setting::unset("server"),
            loopback_ports: None,
            certificate_names: Setting::unknown("the certificate's names"),
            discarded_names: Vec::new(),
            block: Setting::unset("podCIDR"),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Network {
    /// Such as "the subnet of agent pool 0".
    pub name: String,
    pub range: Setting<IpNet>,
}

#[derive(Clone, Debug)]
pub struct RoutedNetwork {
    pub range: Setting<IpNet>,
    /// Parts that are free today, but that the installer takes as the cluster grows.
    pub reserved: Vec<IpNet>,
}

/// What a chart or a workload is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum App {
    Cilium,
    Bootlace,
    Calico,
    /// A CNI whose settings are not read.
    OtherCni(&'static str),
    KubeVip,
    /// kube-vip's cloud provider, which holds its address pools.
    KubeVipProvider,
    BootlaceVip,
    CloudController,
    MetalLb,
    Multus,
    Istio,
    IstioCni,
}

impl App {
    /// By the name of a chart, an image or an installer's option.
    pub fn named(name: &str) -> Option<Self> {
        if name.ends_with("istio/cni") || name.contains("istio/install-cni") {
            return Some(Self::IstioCni);
        }
        let name = name.trim_end_matches('/').rsplit('/').next()?.split([':', '@']).next()?;
        Some(match name.trim_start_matches("rke2-").trim_start_matches("mirrored-cilium-") {
            "cilium" => Self::Cilium,
            "bootlace" => Self::Bootlace,
            "bootlace-vip" => Self::BootlaceVip,
            "calico" | "calico-node" | "tigera-operator" => Self::Calico,
            "canal" => Self::OtherCni("Canal"),
            "flannel" | "kube-flannel" | "kube-flannel-ds" => Self::OtherCni("Flannel"),
            "weave" | "weave-net" => Self::OtherCni("Weave Net"),
            "antrea" | "antrea-agent" => Self::OtherCni("Antrea"),
            "kube-router" => Self::OtherCni("kube-router"),
            "kube-ovn" | "kube-ovn-cni" => Self::OtherCni("Kube-OVN"),
            "macvlan" => Self::OtherCni("macvlan"),
            "kube-vip" | "kube-vip-iptables" => Self::KubeVip,
            "kube-vip-cloud-provider" => Self::KubeVipProvider,
            "metallb" | "metallb-speaker" => Self::MetalLb,
            "multus" | "multus-cni" | "kube-multus-ds" => Self::Multus,
            "istiod" | "ztunnel" => Self::Istio,
            "istio-cni" | "istio-cni-node" => Self::IstioCni,
            name if name.ends_with("cloud-controller-manager") || name == "vsphere-cpi" => {
                Self::CloudController
            }
            _ => return None,
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Cilium => "Cilium",
            Self::Bootlace => "Bootlace",
            Self::Calico => "Calico",
            Self::OtherCni(name) => name,
            Self::KubeVip => "kube-vip",
            Self::KubeVipProvider => "kube-vip's cloud provider",
            Self::MetalLb => "MetalLB",
            Self::Multus => "Multus",
            Self::Istio => "Istio",
            Self::IstioCni => "Istio's CNI plugin",
            Self::BootlaceVip => "Bootlace's VIP",
            Self::CloudController => "the cloud controller",
        }
    }

    pub fn is_cni(self) -> bool {
        matches!(self, Self::Cilium | Self::Bootlace | Self::Calico | Self::OtherCni(_))
    }
}

/// How something gets into the cluster.
#[derive(Clone, Debug)]
pub enum Install {
    /// By the distribution or installer itself.
    Bundled,
    /// From outside, with `helm` or `kubectl`.
    ByHand,
    /// By a HelmChart's job, which runs before there is a pod network only with `bootstrap`.
    Job { bootstrap: Setting<bool> },
    /// By Flux or Argo CD.
    GitOps(&'static str),
}

/// What to do, in the terms of the user's own installer.
#[derive(Clone, Debug)]
pub struct Advice {
    pub help: String,
    pub edits: Vec<Edit>,
}

/// Values that were written for a chart and do not reach it.
#[derive(Clone, Debug)]
pub struct LostValues {
    pub origin: Origin,
    pub why: String,
    pub help: String,
    pub certain: bool,
}

#[derive(Clone, Debug)]
pub struct Cni {
    pub app: App,
    /// The version that it is judged at; only Cilium's matters.
    pub version: Version,
    /// Its name, with the version where that is certain.
    pub title: String,
    pub origin: Origin,
    pub install: Install,
    pub values: Layers,
    /// Whether `values` are given to the chart, or were read back from what a chart rendered.
    pub rendered: bool,
    pub lost_values: Option<LostValues>,
    /// Unset: the ClusterIP. Unknown also where the CNI finds the API by itself.
    pub api_host: Setting<Endpoint>,
    pub api_port: Setting<u16>,
    /// Whether it makes Services work without kube-proxy.
    pub serves: Setting<bool>,
    /// How to make it replace kube-proxy, where the user does not write its values.
    pub replacement_advice: Option<Advice>,
    /// Why it will write no CNI config.
    pub no_config: Option<NoConfig>,
    /// Whether it is meant to run on top of another CNI.
    pub chained: bool,
    /// Where pod addresses come from. Unset: each node's `podCIDR`.
    pub pool: Setting<Vec<IpNet>>,
    pub pool_prefix: Setting<u8>,
    pub routing: Option<Routing>,
    pub agent: Placement,
    pub operator: Option<Placement>,
}

impl Cni {
    /// Where its values are lost, that is the cause of a finding, and mending it the cure.
    pub fn blame_lost_values(&self, finding: Finding) -> Finding {
        let Some(lost) = &self.lost_values else { return finding };
        let mut finding =
            finding.label(&lost.origin, &lost.why).help(&lost.help).at_most(Severity::error_if(lost.certain));
        if lost.origin.span().is_some() && !finding.labels.is_empty() {
            finding.labels.rotate_right(1);
        }
        finding.layout.clear();
        finding
    }
}

#[derive(Clone, Debug)]
pub struct Routing {
    pub native: Setting<bool>,
    /// The destinations that are not masqueraded.
    pub native_range: Setting<IpNet>,
    pub needs_native_range: bool,
    pub direct_routes: Setting<bool>,
    /// Whether BGP or a cloud's own network may carry the pod routes.
    pub routed_otherwise: bool,
}

/// Something that can hold a virtual address.
#[derive(Clone, Debug)]
pub struct Vip {
    pub holder: &'static str,
    pub address: Setting<Endpoint>,
    pub runs: Runs,
    pub install: Install,
    /// How the holder reaches the API, to elect a leader.
    pub api: VipApi,
    /// The host path of its kubeconfig, if that is kubeadm's `admin.conf`.
    pub admin_conf: Option<Setting<String>>,
    /// The installer that deploys it only once the first node is Ready.
    pub installed_late_by: Option<String>,
    /// The installer's own remedy, such as a newer version.
    pub remedy: Option<String>,
    pub values: Layers,
    pub versions: Versions,
}

impl Vip {
    pub fn new(holder: &'static str, address: Setting<Endpoint>, runs: Runs) -> Self {
        Self {
            holder,
            address,
            runs,
            install: Install::Bundled,
            api: VipApi::Local,
            admin_conf: None,
            installed_late_by: None,
            remedy: None,
            versions: Versions::ANY,
            values: Layers::default(),
        }
    }

    pub fn holds(&self, endpoint: &Endpoint) -> bool {
        self.address.get().is_some_and(|address| address.host == endpoint.host)
    }
}

#[derive(Clone, Debug)]
pub enum Runs {
    /// As a host service or a static pod, which needs no cluster.
    OnHost,
    Pod(Placement),
    /// As the address of a LoadBalancer Service.
    AsService,
}

#[derive(Clone, Debug)]
pub enum VipApi {
    /// On the node's own API server, or not at all.
    Local,
    ClusterIp(Origin),
    Dials(Setting<Endpoint>),
    /// By the name `kubernetes`, which no host alias gives an address.
    MissingAlias(Origin),
}

/// A cloud controller outside the distribution. Until it runs, every node is tainted.
#[derive(Clone, Debug)]
pub struct Cloud {
    pub origin: Origin,
    pub install: Install,
    pub placement: Placement,
    /// Whether the files show how it is scheduled.
    pub certain: bool,
}
