//! The benchmark still runs. How fast anything is, is not tested.

use std::fs;

use anyhow::Result;
use bootlace_lab::bench::{self, Options};
use clap::Parser;

/// The cold start ends only once the last of the Services that were copied in etcd answers.
#[test]
fn a_small_run_gives_a_table_its_json_and_a_chart() -> Result<()> {
    let out = tempfile::tempdir()?;
    let line = "bench cold-start memory rates --stacks bootlace --services 200 --samples 1 --starts 1 --profile dev --out";
    let results = bench::run(&Options::parse_from(line.split(' ').chain(out.path().to_str())))?;

    assert_eq!(results.measurements.len(), 12, "{}", results.table());
    for file in ["results.md", "results.json", "results.svg"] {
        let text = fs::read_to_string(out.path().join(file))?;
        assert!(text.contains(&results.setup), "{text}");
        assert!(
            text.contains("Connections/s as a share of bare hosts', across nodes, 200 Services"),
            "{text}"
        );
    }
    assert!(results.measurements.iter().all(|one| one.estimate.value > 0.0), "{}", results.table());
    Ok(())
}
