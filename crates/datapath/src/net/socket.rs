//! The connection to rtnetlink, and reading through it.

use std::io;

use bootlace_model::host::{Address, Device, Snapshot};
use bootlace_netlink::Netlink;
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::link::{LinkAttribute, LinkMessage};
use rtnetlink::sys::protocols::NETLINK_ROUTE;

use super::decode;

/// The network of the namespace in which it was opened.
pub struct Network(pub(super) Netlink<Message>);

impl Network {
    pub fn open() -> io::Result<Self> {
        Netlink::open(NETLINK_ROUTE).map(Self)
    }

    pub fn read_host(&mut self) -> io::Result<Snapshot> {
        let mut snapshot = Snapshot::default();
        let mut addresses: Vec<(u32, Address)> = Vec::new();
        let dumps = [
            Message::GetLink(Default::default()),
            Message::GetAddress(Default::default()),
            Message::GetRoute(Default::default()),
            Message::GetNeighbour(Default::default()),
            Message::GetRule(Default::default()),
        ];
        for request in dumps {
            let is_optional = matches!(request, Message::GetRule(_));
            let answers = match self.0.dump(request) {
                // A kernel without policy routing.
                Err(error) if is_optional && error.raw_os_error() == Some(libc::EOPNOTSUPP) => Vec::new(),
                answers => answers?,
            };
            for answer in answers {
                match answer {
                    Message::NewLink(link) => snapshot.devices.extend(decode::device(&link)),
                    Message::NewAddress(address) => addresses.extend(decode::address(&address)),
                    Message::NewRoute(route) => snapshot.routes.extend(decode::route(&route)),
                    Message::NewRule(rule) => snapshot.rules.extend(decode::rule(&rule)),
                    Message::NewNeighbour(entry) => {
                        let permanent =
                            decode::neighbour(&entry).and_then(|(neighbour, mac)| Some((neighbour, mac?)));
                        snapshot.permanent_neighbours.extend(permanent);
                    }
                    _ => {}
                }
            }
        }
        snapshot.devices.sort_by_key(|device| device.index);
        for (index, address) in addresses {
            if let Ok(position) = snapshot.devices.binary_search_by_key(&index, |device| device.index) {
                snapshot.devices[position].addresses.push(address);
            }
        }
        Ok(snapshot)
    }

    /// Tells a failure from a device that went meanwhile, whose notification is on its way.
    pub fn is_gone(&mut self, name: &str) -> bool {
        matches!(self.find_device(name), Ok(None))
    }

    /// Without its addresses.
    pub fn find_device(&mut self, name: &str) -> io::Result<Option<Device>> {
        let mut query = LinkMessage::default();
        query.attributes.push(LinkAttribute::IfName(name.into()));
        let answers = match self.0.request(Message::GetLink(query), 0) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => return Ok(None),
            answers => answers?,
        };
        Ok(answers
            .iter()
            .find_map(|answer| if let Message::NewLink(link) = answer { decode::device(link) } else { None }))
    }
}
