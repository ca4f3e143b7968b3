//! `bootlace probe`.

use std::fs::File;
use std::io::Write;
use std::process::ExitCode;

use anyhow::Context;
use bootlace_inspect::probe::{self, Probe};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Answer on TCP and UDP
    Serve { name: String },
    /// Run the probes of a JSON list
    Run { probes: String },
}

impl Command {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Serve { name } => probe::run_server(&name).await?,
            Self::Run { probes } => {
                let probes: Vec<Probe> = serde_json::from_str(&probes).context("cannot read the probes")?;
                let results = serde_json::to_string(&probe::run_client(&probes).await)?;
                println!("{results}");
                let log = File::options().write(true).open("/dev/termination-log");
                log.context("this runs only in a pod")?.write_all(results.as_bytes())?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
