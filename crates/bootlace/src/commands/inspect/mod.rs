//! Commands that look at a running Bootlace.

mod bgp;
mod connectivity;
mod policy;
mod probe;
mod status;
mod trace;
mod window;

use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Say whether every node's network works, and if not, why
    ///
    /// Exits with 0 if every node is healthy, and with 1 otherwise.
    Status(status::Args),
    /// Test pods and Services with real traffic
    ///
    /// Starts probe pods in a namespace of their own, and removes it afterwards. Exits with 0 if every
    /// check passes, and with 1 otherwise.
    Connectivity(connectivity::Args),
    /// Show each node's BGP sessions, and why any is down
    ///
    /// Exits with 0 if every session is established, and with 1 otherwise.
    Bgp(bgp::Args),
    /// Ask about network policies
    #[command(subcommand)]
    Policy(policy::Command),
    /// Say what the nodes' maps would do with one connection, step by step
    ///
    /// It sends no packet. Exits with 0 if the connection would be delivered, with 1 if it would be dropped on the way
    /// to any backend, and with 2 if it cannot tell.
    Trace(trace::Args),
    /// What the pods of `connectivity` run
    #[command(hide = true, subcommand)]
    Probe(probe::Command),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Status(args) => super::block_on(args.run()),
            Self::Connectivity(args) => super::block_on(args.run()),
            Self::Bgp(args) => super::block_on(args.run()),
            Self::Policy(command) => super::block_on(command.run()),
            Self::Trace(args) => super::block_on(args.run()),
            Self::Probe(command) => super::block_on(command.run()),
        }
    }
}
