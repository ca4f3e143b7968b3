//! Hears when anyone changes the nftables ruleset.

use std::convert::Infallible;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use bootlace_netlink::Subscription;
use rtnetlink::packet_core::{NetlinkDeserializable, NetlinkHeader};
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

pub struct RulesetChanges(Subscription<Unparsed>);

struct Unparsed;

impl NetlinkDeserializable for Unparsed {
    type Error = Infallible;

    fn deserialize(_: &NetlinkHeader, _: &[u8]) -> Result<Self, Infallible> {
        Ok(Self)
    }
}

impl RulesetChanges {
    pub fn subscribe() -> io::Result<Self> {
        Subscription::open(NETLINK_NETFILTER, &[libc::NFNLGRP_NFTABLES.cast_unsigned()]).map(Self)
    }

    /// Whether there has been one since the last call.
    pub fn take(&mut self) -> bool {
        let mut changed = false;
        self.0.drain(|Unparsed, _| changed = true).is_err() || changed
    }
}

impl AsFd for RulesetChanges {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
