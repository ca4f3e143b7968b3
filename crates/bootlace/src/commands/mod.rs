//! The command line, one module for each family of commands.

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
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init();
}
