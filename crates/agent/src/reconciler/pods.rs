//! Connects and disconnects pods, for the CNI plugin.

use std::collections::HashSet;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use anyhow::{Context, anyhow, ensure};
use bootlace_cni::protocol::{Attachment, Connected, NewPod, PodAddress, Refusal, Reply};
use bootlace_datapath::bpf::Role;
use bootlace_datapath::net::{PodLink, PodNetns, gateway};
use bootlace_model::net::Family;
use bootlace_model::network::{RangeKind, gateway_ip_for};
use bootlace_model::objects::Name;
use bootlace_model::pod_ipam::Shortage;
use bootlace_model::policy::LocalEndpoint;

use super::Reconciler;
use super::kernel::Kernel;
use crate::event::Call;
use crate::leases::{self, Lease};

impl Reconciler {
    pub(super) fn serve(&mut self, call: Call) -> Reply<Option<Connected>> {
        let failed = |error: anyhow::Error| Refusal::for_good(format!("{error:#}"));
        match call {
            Call::Ready => self.require_datapath().map(|()| None),
            Call::Add(pod, netns) => {
                self.require_datapath()?;
                let name = Name::new(&pod.namespace, &pod.name);
                self.require_labels(&LocalEndpoint { name: &name, uid: pod.uid.as_deref(), addresses: &[] })?;
                // The plugin repeats an ADD whose answer was lost.
                self.disconnect(&leases::device_of(&pod.attachment)).map_err(failed)?;
                let addresses = self.choose_addresses(&name)?;
                self.connect(pod, name, addresses, netns).map(Some).map_err(failed)
            }
            Call::Check(attachment, netns) => self.check(&attachment, netns).map(Some).map_err(failed),
            Call::Release(attachment) => {
                self.release(&leases::device_of(&attachment));
                Ok(None)
            }
            Call::Keep(valid) => {
                let garbage = self.devices_where(|lease| !valid.contains(&lease.attachment));
                garbage
                    .iter()
                    .map(|device| self.disconnect(device))
                    .fold(Ok(()), Result::and)
                    .map(|()| None)
                    .map_err(failed)
            }
        }
    }

    /// Frees the addresses of pods whose DEL never came, or came while the agent was down.
    pub(super) fn release_lost_pods(&mut self) {
        let present: HashSet<_> =
            self.network.host.devices.iter().map(|device| (device.index, &device.name)).collect();
        let lost = self.devices_where(|lease| !present.contains(&(lease.link.index, &lease.link.device)));
        lost.iter().for_each(|device| self.release(device));
    }

    /// One pass over the table serves a whole batch of pods, well before their addresses have rested.
    pub(super) fn forget_freed_addresses(&mut self) {
        if !self.just_freed.is_empty()
            && self
                .kernel
                .as_ref()
                .is_ok_and(|kernel| kernel.maps.flush_conntrack_of(&self.just_freed).is_ok())
        {
            self.just_freed.clear();
        }
    }

    fn devices_where(&self, matches: impl Fn(&Lease) -> bool) -> Vec<String> {
        self.leases.all().filter(|lease| matches(lease)).map(|lease| lease.link.device.clone()).collect()
    }

    fn require_datapath(&self) -> Reply<()> {
        match self.stages().into_iter().find(|stage| !stage.done).filter(|_| !self.network.is_attached()) {
            None => Ok(()),
            Some(waiting) => {
                let why = waiting.problem.map(|problem| format!(": {problem}")).unwrap_or_default();
                Err(Refusal::for_now(format!("Bootlace is waiting for \"{}\"{why}", waiting.stage)))
            }
        }
    }

    fn choose_addresses(&self, pod: &Name) -> Reply<Vec<IpAddr>> {
        // After a reboot every Pod still lists its old address. Each may have its own back.
        let reserved = |address: IpAddr| {
            self.cluster.ipcache.holders(address).iter().any(|holder| holder.name != *pod)
                || self.network.plan.kind_of(address) != RangeKind::LocalBlock
        };
        let pick = |block| {
            self.leases.pick(block, reserved).map_err(|shortage| match shortage {
                Shortage::Resting => Refusal::for_now(format!("the only free addresses of {block} were in use a moment ago")),
                Shortage::Exhausted => Refusal::for_good(format!(
                    "pod block {block} has no free address; lower the kubelet's maxPods, or give nodes larger blocks"
                )),
            })
        };
        self.network.usable_blocks().iter().map(pick).collect()
    }

    fn connect(
        &mut self,
        pod: NewPod,
        name: Name,
        addresses: Vec<IpAddr>,
        netns: OwnedFd,
    ) -> anyhow::Result<Connected> {
        let mut netns = PodNetns::open(netns)?;
        let (digest, mtu) = (leases::digest(&pod.attachment), self.network.plan.pod_mtu);
        let link = self.kernel()?.network.create_pod_link(
            &mut netns,
            &pod.attachment.ifname,
            digest,
            addresses,
            mtu,
        )?;
        let lease = Lease {
            attachment: pod.attachment,
            pod: name,
            pod_uid: pod.uid,
            link,
            host_ports: pod.host_ports,
        };
        if let Err(error) = self.wire(&lease, &mut netns) {
            self.disconnect(&lease.link.device).with_context(|| format!("{error:#}; then, undoing that"))?;
            return Err(error);
        }
        tracing::info!(
            "connected pod {:?} at {:?} on {}",
            lease.pod.to_string(),
            lease.link.addresses,
            lease.link.device
        );
        Ok(describe(&lease.link))
    }

    /// The pod's side comes up last, so that its first packet finds everything in place.
    fn wire(&mut self, lease: &Lease, netns: &mut PodNetns) -> anyhow::Result<()> {
        let (link, pod_cidrs) = (&lease.link, self.network.usable_blocks().to_vec());
        self.leases.insert(lease.clone())?;
        self.policy.stale = true;
        self.program_policy();
        let sockets = !self.settings.socket_lb.host_namespace_only;
        let kernel = self.kernel()?;
        kernel.hooks.attach(link.index, &link.device, Role::Pod)?;
        kernel.maps.add_pod(link, sockets)?;
        kernel.network.route_to_pod(link, |address| gateway_ip_for(&pod_cidrs, address))?;
        netns.configure(&lease.attachment.ifname, link)?;
        self.cluster.services.set_host_ports(&lease.pod, &link.device, &link.addresses, &lease.host_ports);
        self.program_services();
        Ok(())
    }

    fn check(&mut self, attachment: &Attachment, netns: OwnedFd) -> anyhow::Result<Connected> {
        let lease = self
            .leases
            .get(&leases::device_of(attachment))
            .context("Bootlace did not connect this container")?;
        let link = lease.link.clone();
        let device = self.kernel()?.network.find_device(&link.device)?;
        ensure!(device.is_some_and(|device| device.up), "{} is down or gone", link.device);
        PodNetns::open(netns)?.check(&attachment.ifname, &link)?;
        Ok(describe(&link))
    }

    fn disconnect(&mut self, device: &str) -> anyhow::Result<()> {
        self.kernel()?.network.delete_device(device)?;
        self.release(device);
        Ok(())
    }

    fn release(&mut self, device: &str) {
        let Some(lease) = self.leases.remove(device) else { return };
        if let Ok(kernel) = &self.kernel {
            kernel.maps.remove_pod(&lease.link);
        }
        self.policy.stale = true;
        self.just_freed.extend(&lease.link.addresses);
        self.cluster.services.set_host_ports(&lease.pod, device, &[], &[]);
        tracing::info!("freed {:?} of pod {:?}", lease.link.addresses, lease.pod.to_string());
    }

    fn kernel(&mut self) -> anyhow::Result<&mut Kernel> {
        self.kernel.as_mut().map_err(|problem| anyhow!("{problem}"))
    }
}

fn describe(link: &PodLink) -> Connected {
    let assigned =
        |address: &IpAddr| PodAddress { address: *address, gateway: gateway(Family::of(*address)) };
    Connected {
        host_device: link.device.clone(),
        pod_mac: link.mac,
        addresses: link.addresses.iter().map(assigned).collect(),
    }
}
