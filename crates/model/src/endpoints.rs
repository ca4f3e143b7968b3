//! The pods that CNI ADD has connected on this node.

use std::net::IpAddr;
use std::num::NonZeroU64;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::host::{Device, Host, Mac, NextHop, Route};
use crate::objects::Name;
use crate::pod_ipam::{Freed, Shortage};
use crate::policy::LocalEndpoint;
use crate::report::Subject;
use crate::services::HostPort;
use crate::versioned::{Table, Version, Versioned};

/// A pod's interface, as the runtime names it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Attachment {
    #[serde(rename = "containerID")]
    pub container_id: String,
    pub ifname: String,
}

/// It is stored, so that a restarted agent knows its pods.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Endpoint {
    pub attachment: Attachment,
    pub pod: Name,
    #[serde(default)]
    pub pod_uid: Option<String>,
    pub link: PodLink,
    pub host_ports: Vec<HostPort>,
}

/// The host's side of a pod's veth.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodLink {
    pub device: String,
    pub index: u32,
    /// Of the pod's side.
    pub mac: Mac,
    pub addresses: Vec<IpAddr>,
    pub netns_cookie: Option<u64>,
    #[serde(default)]
    pub bandwidth: Bandwidth,
}

/// From a Pod's `kubernetes.io/ingress-bandwidth` and `egress-bandwidth`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Bandwidth {
    pub ingress: Option<Rate>,
    pub egress: Option<Rate>,
}

/// In bits a second.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rate(pub NonZeroU64);

impl Rate {
    pub fn bytes_per_second(self) -> u64 {
        self.0.get().div_ceil(8)
    }
}

impl Endpoint {
    pub fn for_policy(&self) -> LocalEndpoint<'_> {
        let PodLink { addresses, index, .. } = &self.link;
        LocalEndpoint { name: &self.pod, uid: self.pod_uid.as_deref(), addresses, device: *index }
    }

    pub fn subject(&self) -> Subject {
        Subject::core("Pod", &self.pod, self.pod_uid.as_deref().unwrap_or_default())
    }
}

impl PodLink {
    /// `None` once the veth is gone.
    pub fn device_on<'a>(&self, host: &'a Host) -> Option<&'a Device> {
        host.devices.get(&self.index).filter(|device| device.name == self.device)
    }

    pub fn route(&self, address: IpAddr, gateway_ip: Option<IpAddr>) -> Route {
        Route::own(address, Some(NextHop::on_link(self.index)), gateway_ip)
    }
}

#[derive(Default)]
pub struct Endpoints {
    /// By their veths' indices.
    pub all: Table<u32, Endpoint>,
    pub by_address: Table<IpAddr, u32>,
    pub freed: Versioned<Freed>,
}

impl Endpoints {
    pub fn version(&self) -> Version {
        self.all.version()
    }

    pub fn at(&self, address: IpAddr) -> Option<&Endpoint> {
        self.all.get(self.by_address.get(&address)?)
    }

    pub fn on_device(&self, name: &str) -> Option<&Endpoint> {
        self.all.values().find(|endpoint| endpoint.link.device == name)
    }

    pub fn insert(&mut self, endpoint: Endpoint) {
        let index = endpoint.link.index;
        endpoint.link.addresses.iter().for_each(|address| self.by_address.set(*address, Some(index)));
        self.all.set(index, Some(endpoint));
    }

    /// `now` is in seconds of the boot-time clock.
    pub fn remove(&mut self, index: u32, now: u64) -> Option<Endpoint> {
        let (endpoint, mut freed) = (self.all.get(&index)?.clone(), self.freed.clone());
        self.all.set(index, None);
        for address in &endpoint.link.addresses {
            if self.by_address.get(address) == Some(&index) {
                self.by_address.set(*address, None);
                freed.insert(*address, now);
            }
        }
        self.freed.set(freed);
        Some(endpoint)
    }

    /// A free address of `cidr` that is not `reserved` either.
    pub fn pick(
        &self,
        cidr: &IpNet,
        now: u64,
        reserved: impl Fn(IpAddr) -> bool,
    ) -> Result<IpAddr, Shortage> {
        self.freed.pick(cidr, now, |address| self.by_address.contains_key(&address) || reserved(address))
    }
}
