//! Keeps the nftables table, and the rules that let pod traffic through iptables' FORWARD chain.

use std::fs;

use anyhow::Context as _;
use bootlace_datapath::nft::{Nftables, WrittenTable};
use bootlace_model::node::{Conditions, NodeState};
use bootlace_model::reason::Reason;
use bootlace_model::report::Problem;
use bootlace_model::versioned::Version;
use ipnet::IpNet;

use super::controller::{Context, Controller, required};
use crate::notifications::Notified;

pub struct Netfilter {
    nftables: Nftables,
    written: Option<WrittenTable>,
    has_legacy_filter: bool,
}

impl Netfilter {
    pub fn open() -> anyhow::Result<Self> {
        let nftables = Nftables::open().context("the kernel lacks nftables (CONFIG_NF_TABLES)")?;
        Ok(Self { nftables, written: None, has_legacy_filter: false })
    }

    fn ensure(&mut self, pod_cidrs: &[IpNet]) -> anyhow::Result<()> {
        if self.nftables.ensure_table(pod_cidrs, &mut self.written)? {
            tracing::info!("wrote the nftables table");
        }
        if self.nftables.open_forward_chains()? {
            tracing::info!("let pod traffic through iptables' FORWARD chain");
        }
        Ok(())
    }

    /// Names the firewalls whose rules Bootlace cannot extend. They may well be right, and the probes tell.
    fn warnings(&mut self) -> impl Iterator<Item = Problem> {
        self.has_legacy_filter = has_legacy_filter();
        let legacy = self.has_legacy_filter.then(|| {
            Problem::new(
                Reason::IptablesLegacy,
                "iptables-legacy has a filter table, to which Bootlace adds nothing",
                "if its FORWARD policy is DROP, accept `-i lace+`, `-o lace+` and `-m connmark --mark 0x1000/0x1000` there",
            )
        });
        let firewalld = self.nftables.has_firewalld().unwrap_or(false).then(|| {
            Problem::new(
                Reason::Firewalld,
                "firewalld is running, and rejects forwarded traffic that its zones do not allow",
                "run `firewall-cmd --permanent --zone=trusted --add-interface=lace+`, open the tunnel's UDP port, and reload",
            )
        });
        legacy.into_iter().chain(firewalld)
    }
}

fn has_legacy_filter() -> bool {
    let has_filter =
        |list| fs::read_to_string(list).is_ok_and(|tables| tables.lines().any(|table| table == "filter"));
    ["/proc/net/ip_tables_names", "/proc/net/ip6_tables_names"].into_iter().any(has_filter)
}

impl Controller for Netfilter {
    fn inputs(&self, node: &NodeState, notified: &Notified) -> Version {
        node.local().version() + notified.nftables
    }

    fn reconcile(&mut self, cx: &mut Context) -> Conditions {
        let progress = required(self.ensure(&cx.node.local().pod_cidrs)).progress;
        Conditions { progress, ..Conditions::with(self.warnings()) }
    }

    fn has_drifted(&mut self, _: &mut Context, _: usize) -> bool {
        has_legacy_filter() != self.has_legacy_filter
    }
}
