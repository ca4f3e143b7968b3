//! Host shapes: the differential test on seeded mixes of them, and one that kube-proxy is no match for.

use anyhow::Result;
use bootlace_lab::{Families, Shape, Spec};
use serde_json::json;

use crate::services::differential::{compare_on_shapes, seed};
use crate::services::{every_path_works, installed, pair};
use crate::support::own_cluster;

const MIXES: u64 = 4;

#[test]
#[ignore = "`cargo xtask hosts` runs it"]
fn services_behave_as_under_kube_proxy_on_mixed_hosts() -> Result<()> {
    let first = seed()? + 1;
    (first..first + MIXES).try_for_each(compare_on_shapes)
}

#[test]
#[ignore = "`cargo xtask hosts` runs it"]
fn a_bridge_with_br_netfilter_carries_every_path() -> Result<()> {
    own_cluster(Spec { shapes: vec![Shape::Bridge], ..pair(Families::Dual) }, |lab| {
        for node in lab.nodes() {
            node.sh("ip link set br0 promisc on type bridge nf_call_iptables 1 nf_call_ip6tables 1")?;
        }
        every_path_works(&installed(lab, &json!({}))?)
    })
}
