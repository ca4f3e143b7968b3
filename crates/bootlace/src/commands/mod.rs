//! The command line, one module for each family of commands.

mod bundle;
mod diagnose;
mod duration;
mod inspect;
mod manual;
#[cfg(target_os = "linux")]
mod node;
mod observe;
mod output;
mod ui;
mod vip;

use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub enum Command {
    #[command(flatten)]
    Inspect(inspect::Command),
    #[command(flatten)]
    Observe(observe::Command),
    /// Serve a live map of the cluster's traffic, for a browser on this machine
    Ui(ui::Args),
    /// Write one archive for a bug report, with no key, token or password in it
    ///
    /// It names what it could not get, and exits with 0 all the same. Without the API server, run it as root on a node.
    Bundle(bundle::Args),
    #[command(flatten)]
    Diagnose(diagnose::Command),
    #[cfg(target_os = "linux")]
    #[command(flatten)]
    Node(node::Command),
    #[command(flatten)]
    Vip(vip::Command),
    #[command(flatten)]
    Manual(manual::Command),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Inspect(command) => command.run(),
            Self::Observe(command) => command.run(),
            Self::Ui(args) => block_on(args.run()),
            Self::Bundle(args) => block_on(args.run()),
            Self::Diagnose(command) => command.run(),
            #[cfg(target_os = "linux")]
            Self::Node(command) => command.run(),
            Self::Vip(command) => command.run(),
            Self::Manual(command) => command.run(),
        }
    }
}

/// Runs a command's future on this thread.
fn block_on<T>(future: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(future);
    // A name lookup that hangs must not keep the process alive.
    runtime.shutdown_background();
    result
}

/// Sends the log of a long-running command to standard error.
fn start_logging() {
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false);
    if wants_json_logs() { log.json().flatten_event(true).init() } else { log.init() }
}

/// The chart sets this from `logFormat`.
fn wants_json_logs() -> bool {
    std::env::var_os("BOOTLACE_LOG_FORMAT").is_some_and(|format| format == "json")
}
