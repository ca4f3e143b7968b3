//! The tunnel between a node of the lab and a guest, whose virtio card segments and sums as a real one does.

use anyhow::{Context, Result, ensure};
use bootlace_lab::guest::{GuestNode, Kernel, Series};
use bootlace_lab::{Families, Spec};
use serde_json::json;

use crate::support::*;

fn large_transfers_are_whole(series: Series) -> Result<()> {
    own_cluster(Spec { nodes: 1, families: Families::Dual, ..Spec::default() }, |lab| {
        lab.install(&json!({"routingMode": "tunnel"}))?;
        lab.await_healthy()?;
        let [near] = lab.servers_on("near", [1])?;
        let guest = GuestNode::join(lab, &Kernel::fetch(series)?)?;
        guest.start_agent_and_await(|_| true)?;
        let far = guest.start_pod("far")?;
        ensure!(far.len() == 2, "{far:?}");

        for offloads in ["tx on gro on", "tx off gro on", "tx off gro off", "tx on gro off"] {
            guest.sh(&format!("ethtool -K eth0 {offloads}"))?;
            for target in &far {
                ensure_bulk_bypasses_device(lab, &near.net()?, *target, guest.ip())
                    .with_context(|| format!("to {target} with {offloads}"))?;
            }
        }
        Ok(())
    })
}

#[test]
#[ignore = "`cargo xtask hosts` runs it"]
fn large_transfers_are_whole_on_the_oldest_kernel() -> Result<()> {
    large_transfers_are_whole(Series::Oldest)
}

#[test]
#[ignore = "`cargo xtask hosts` runs it"]
fn large_transfers_are_whole_on_the_newest_kernel() -> Result<()> {
    large_transfers_are_whole(Series::Newest)
}
