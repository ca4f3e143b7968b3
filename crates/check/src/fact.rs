//! What readers observe on their way that has no place in the plan. `rules::facts` says what follows from each.

use ipnet::IpNet;

use crate::edit::Edit;
use crate::setting::Setting;
use crate::source::SyntaxError;
use crate::value::{Origin, Value};
use crate::version::{Product, Version};

#[derive(Clone, Debug)]
pub enum Fact {
    ValuesUnparsable {
        chart: &'static str,
        error: SyntaxError,
    },
    /// Written for a chart, and delivered elsewhere or not at all.
    ValuesLost {
        chart: &'static str,
        origin: Origin,
        why: String,
        help: String,
        edits: Vec<Edit>,
    },
    ChartNeverCreated {
        chart: &'static str,
        origin: Origin,
        why: String,
        help: String,
    },
    /// The installer is asked for a CNI that it does not have.
    UnknownCni {
        installer: Product,
        plugin: Setting<String>,
    },
    Ansible(Ansible),
    Terraform(Terraform),
}

#[derive(Clone, Debug)]
pub enum Ansible {
    /// A variable file is named for a group that the inventory lacks.
    StrayFile {
        key: Origin,
        group: String,
        meant: Option<String>,
    },
    /// Two hosts, and what each sees of a variable that describes the whole cluster.
    Differs {
        name: &'static str,
        hosts: Box<[(String, Origin, Setting<Value>); 2]>,
    },
    /// The first etcd host takes the CNI to be Calico.
    EtcdHostUnaware {
        host: String,
        origin: Origin,
        plugin: Setting<String>,
    },
    CiliumTooOld {
        installer: String,
        pinned: Setting<String>,
    },
    /// Kubespray's templates call a script that this Cilium lacks.
    CiliumTooNew {
        pinned: Setting<String>,
        release: Origin,
    },
    /// The RKE2 role writes the same key after the user's option.
    OptionOverridden {
        option: Setting<Value>,
        variable: &'static str,
    },
    Misnamed {
        variable: Setting<Value>,
        meant: &'static str,
    },
    RangeNotReadYet(Setting<Value>),
    RangeNotAList(Setting<Value>),
}

#[derive(Clone, Debug)]
pub enum Terraform {
    FirstElementOnly {
        list: Setting<Value>,
        why: String,
    },
    SubnetsNotPowerOfTwo(Setting<usize>),
    TooFewSubnets {
        network: Setting<IpNet>,
        parts: usize,
        pools: usize,
    },
    /// A pool's nodes are numbered from `first_node`, past the end of its subnet.
    SubnetTooSmall {
        network: Setting<IpNet>,
        subnet: IpNet,
        first_node: u128,
    },
    PastNetworkLimit {
        what: &'static str,
        planned: usize,
        limit: usize,
        pools: Setting<Value>,
    },
    NoFounder {
        bootstrap: Setting<bool>,
        module: Origin,
    },
    ConfigUnparsable(SyntaxError),
    ConfigNotWritten(Setting<Value>),
}

/// Why Cilium will write no CNI config.
#[derive(Clone, Debug)]
pub enum NoConfig {
    NotInstalled(Setting<bool>),
    LeftToUser(Setting<bool>),
    /// `write-cni-conf-when-ready` is missing, or lies inside the container.
    NoTarget(Setting<String>),
    Kubespray(Box<OldKubespray>),
}

/// A Kubespray from before Cilium's agent wrote the config itself.
#[derive(Clone, Debug)]
pub struct OldKubespray {
    pub version: Version,
    /// Where that is pinned.
    pub release: Origin,
    pub cilium: Setting<String>,
    pub target: Setting<Value>,
    pub arguments: Setting<Value>,
}
