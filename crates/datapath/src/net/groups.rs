//! Joins the multicast groups to which neighbours send their solicitations for an announced IPv6 address.
//!
//! Without that a network card, or a switch that snoops, keeps them from the node. The group is added as an
//! address, because a socket's membership would end with the agent.

use std::collections::{BTreeSet, HashSet};
use std::net::{IpAddr, Ipv6Addr};

use bootlace_model::host::Host;
use bootlace_netlink::tolerate;
use rtnetlink::packet_route::RouteNetlinkMessage as Message;

use super::Network;
use super::devices::address_message;

const SOLICITED_NODE: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);

fn group_of(address: IpAddr) -> Option<IpAddr> {
    let IpAddr::V6(address) = address else { return None };
    Some(Ipv6Addr::from_bits(SOLICITED_NODE.to_bits() | address.to_bits() & 0xff_ffff).into())
}

impl Network {
    pub fn ensure_solicitation_groups(
        &mut self,
        host: &Host,
        announced: &BTreeSet<(IpAddr, u32)>,
    ) -> anyhow::Result<()> {
        let wanted: HashSet<_> = announced
            .iter()
            .filter(|(_, device)| host.devices.contains_key(device))
            .filter_map(|(address, device)| Some((*device, group_of(*address)?)))
            .collect();
        let addresses = host
            .devices
            .values()
            .flat_map(|device| device.addresses.iter().map(|held| (device.index, held.net.addr())));
        let held: HashSet<_> =
            addresses.filter(|(_, address)| group_of(*address) == Some(*address)).collect();
        for &(device, group) in held.difference(&wanted) {
            tolerate(
                self.0.request(Message::DelAddress(address_message(device, group)), 0),
                &[libc::EADDRNOTAVAIL, libc::ENODEV],
            )?;
        }
        wanted.difference(&held).try_for_each(|&(device, group)| self.add_address(device, group))
    }
}
