//! Upstream's conformance suite for ClusterNetworkPolicy. `cargo xtask conformance` runs it.

use anyhow::{Result, ensure};
use bootlace_lab::tools::GoModule;
use bootlace_lab::{Run, Spec};
use serde_json::json;

use crate::support::own_cluster;

#[test]
#[ignore = "cargo xtask conformance"]
fn the_network_policy_api_suite_passes_with_all_features() -> Result<()> {
    GoModule::POLICY_CONFORMANCE.build()?;
    own_cluster(Spec::default(), |lab| {
        lab.install(&json!({"crds": {"clusterNetworkPolicy": true}}))?;
        lab.await_healthy()?;
        lab.load_agnhost()?;
        let mut suite = lab.client(&GoModule::POLICY_CONFORMANCE.dir().join("conformance"))?;
        let outcome = suite.args(["-test.run=^TestConformance$", "-test.v", "-all-features"]).outcome()?;
        let report = outcome.text();
        ensure!(outcome.code == Some(0) && !report.contains("--- SKIP"), "{report}");
        let passed: Vec<_> = report.lines().filter(|line| line.starts_with("    --- PASS")).collect();
        println!("{}\n{} tests passed", passed.join("\n"), passed.len());
        ensure!(!passed.is_empty(), "{report}");
        Ok(())
    })
}
