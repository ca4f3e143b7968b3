//! A pod's veth: a lone address for each family, behind a gateway that exists only as a neighbour entry.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use anyhow::{Context, bail, ensure};
use bootlace_model::endpoints::{Bandwidth, PodLink};
use bootlace_model::host::{Device, Mac, NextHop, Route, pod_device_name};
use bootlace_model::net::Family;
use nix::sched::{CloneFlags, setns};
use nix::sys::stat::{fstat, stat};
use rtnetlink::LinkUnspec;
use rtnetlink::packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState,
};

use super::Network;
use super::devices::veth;
use super::routes::address_family;
use crate::layout::GATEWAY_MAC;

pub fn gateway(family: Family) -> IpAddr {
    match family {
        Family::V4 => Ipv4Addr::new(169, 254, 1, 1).into(),
        Family::V6 => Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1).into(),
    }
}

/// A pod's network namespace.
pub struct PodNetns {
    fd: OwnedFd,
    network: Network,
}

impl PodNetns {
    pub fn open(fd: OwnedFd) -> anyhow::Result<Self> {
        let (theirs, ours) = (fstat(&fd)?, stat("/proc/thread-self/ns/net")?);
        ensure!(
            (theirs.st_dev, theirs.st_ino) != (ours.st_dev, ours.st_ino),
            "CNI_NETNS is the host's own namespace"
        );
        // A socket stays in the namespace that it was made in, so only this short-lived thread moves.
        let enter = || {
            setns(&fd, CloneFlags::CLONE_NEWNET).context("CNI_NETNS is not a network namespace")?;
            anyhow::Ok(Network::open()?)
        };
        let Ok(network) = std::thread::scope(|scope| scope.spawn(enter).join()) else {
            bail!("the thread that enters the pod's namespace failed");
        };
        Ok(Self { fd, network: network? })
    }

    /// Gives the pod's side its addresses, routes and qdisc, and brings it up.
    pub fn configure(&mut self, ifname: &str, link: &PodLink) -> anyhow::Result<()> {
        let network = &mut self.network;
        let Device { index: device, mtu, .. } = network.require_device(ifname)?;
        link.bandwidth.egress.map_or(Ok(()), |rate| network.shape(device, rate, mtu))?;
        network.change(LinkUnspec::new_with_index(device).up())?;
        for &address in &link.addresses {
            let family = Family::of(address);
            network.add_address(device, address)?;
            network.add_neighbour(device, gateway(family), GATEWAY_MAC)?;
            if family == Family::V4 {
                network.add_route(&Route::own(gateway(family), Some(NextHop::on_link(device)), None))?;
            }
            let default = Some(NextHop { device, gateway: Some(gateway(family)) });
            network.add_route(&Route::own(family.everything(), default, None))?;
        }
        Ok(())
    }

    /// Fails with the first thing that [`Self::configure`] made and the pod no longer has.
    pub fn check(&mut self, ifname: &str, link: &PodLink) -> anyhow::Result<()> {
        let pod = self.network.read_host()?;
        let device = pod
            .devices
            .iter()
            .find(|device| device.name == ifname && device.up)
            .with_context(|| format!("{ifname} is down or gone"))?;
        for &address in &link.addresses {
            ensure!(
                device.addresses.iter().any(|held| held.net.addr() == address),
                "{ifname} has lost {address}"
            );
            let default = Family::of(address).everything();
            ensure!(
                pod.routes.iter().any(|route| route.destination == default),
                "the pod has lost its route to {default}"
            );
        }
        Ok(())
    }
}

impl Network {
    /// Creates the pair, with the pod's side down so that nothing passes yet.
    pub fn create_pod_link(
        &mut self,
        netns: &mut PodNetns,
        ifname: &str,
        digest: u64,
        addresses: Vec<IpAddr>,
        mtu: u32,
    ) -> anyhow::Result<PodLink> {
        ensure!(netns.network.find_device(ifname)?.is_none(), "the pod already has a device {ifname}");
        let device = pod_device_name(digest);
        let [a, b, c, d, e, ..] = digest.to_le_bytes();
        // Unicast, and locally administered.
        let mac = [0x0a, a, b, c, d, e];
        let peer = LinkUnspec::new_with_name(ifname).address(mac.into()).setns_by_fd(netns.fd.as_raw_fd());
        let index = self.create(&device, veth(&device, mtu, peer).up().build())?;
        let (netns_cookie, bandwidth) = (netns_cookie(&netns.network), Bandwidth::default());
        Ok(PodLink { device, index, mac, addresses, netns_cookie, bandwidth })
    }

    /// The entry is permanent, and goes when its device goes down.
    pub fn add_neighbour(&mut self, device: u32, address: IpAddr, mac: Mac) -> io::Result<()> {
        let mut message = NeighbourMessage::default();
        message.header.family = address_family(address);
        message.header.ifindex = device;
        message.header.state = NeighbourState::Permanent;
        let destination = match address {
            IpAddr::V4(v4) => NeighbourAddress::Inet(v4),
            IpAddr::V6(v6) => NeighbourAddress::Inet6(v6),
        };
        message.attributes = vec![
            NeighbourAttribute::Destination(destination),
            NeighbourAttribute::LinkLayerAddress(mac.into()),
        ];
        self.0.request(Message::NewNeighbour(message), NLM_F_CREATE | NLM_F_REPLACE).map(drop)
    }
}

/// The number by which socket hooks know a namespace. Linux tells it from 5.14 on.
#[expect(unsafe_code, reason = "neither nix nor socket2 has SO_NETNS_COOKIE")]
pub fn netns_cookie(network: &Network) -> Option<u64> {
    const SO_NETNS_COOKIE: libc::c_int = 71;
    let (mut cookie, mut length) = (0u64, size_of::<u64>() as libc::socklen_t);
    let socket = network.0.as_fd().as_raw_fd();
    // SAFETY: the kernel writes at most `length` bytes, which is the cookie's size.
    let result = unsafe {
        libc::getsockopt(socket, libc::SOL_SOCKET, SO_NETNS_COOKIE, (&raw mut cookie).cast(), &raw mut length)
    };
    (result == 0).then_some(cookie)
}
