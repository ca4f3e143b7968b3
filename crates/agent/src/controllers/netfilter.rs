//! Keeps the nftables table.

use anyhow::Context as _;
use bootlace_datapath::nft::{Nftables, WrittenTable};
use bootlace_model::node::{Conditions, NodeState};
use bootlace_model::versioned::Version;

use super::controller::{Context, Controller, required};
use crate::notifications::Notified;

pub struct Netfilter {
    nftables: Nftables,
    written: Option<WrittenTable>,
}

impl Netfilter {
    pub fn open() -> anyhow::Result<Self> {
        let nftables = Nftables::open().context("the kernel lacks nftables (CONFIG_NF_TABLES)")?;
        Ok(Self { nftables, written: None })
    }
}

impl Controller for Netfilter {
    fn inputs(&self, node: &NodeState, notified: &Notified) -> Version {
        node.local().version() + notified.nftables
    }

    fn reconcile(&mut self, cx: &mut Context) -> Conditions {
        let has_written = self.nftables.ensure_table(&cx.node.local().pod_cidrs, &mut self.written);
        if matches!(has_written, Ok(true)) {
            tracing::info!("wrote the nftables table");
        }
        required(has_written.map(drop))
    }
}
