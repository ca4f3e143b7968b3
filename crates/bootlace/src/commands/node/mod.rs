//! Commands that run on a node.

mod services;
pub mod state;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use bootlace_agent::{HostNamespace, Identity};
use bootlace_datapath::bpf::{PIN_ROOT, readings};
use bootlace_model::objects::Name;
use bootlace_model::settings::Cni;

use super::output::Format;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the Services that this node's BPF maps hold
    Services(services::Args),
    /// Remove everything that Bootlace put on this node, and with it the network of its pods
    ///
    /// Uninstall the chart first: this refuses while an agent runs.
    Cleanup {
        /// The chart's cni.binPath
        #[arg(long, value_name = "DIR", default_value_t = Cni::default().bin_path)]
        cni_bin_path: String,
        /// The chart's cni.confPath
        #[arg(long, value_name = "DIR", default_value_t = Cni::default().conf_path)]
        cni_conf_path: String,
    },
    /// Run this node's agent; the chart's DaemonSet does this
    Agent {
        #[arg(long, env = "NODE_NAME")]
        node_name: String,
        #[arg(long, env = "POD_NAME")]
        pod_name: String,
        #[arg(long, env = "POD_NAMESPACE")]
        pod_namespace: String,
        /// The chart's values that concern the agent, as JSON
        #[arg(long, env = "BOOTLACE_SETTINGS", default_value = "{}", hide_env_values = true)]
        settings: String,
    },
    /// Print this node's part of a bundle, as JSON
    #[command(hide = true)]
    NodeState,
    /// Answer a question of `trace` from this node's maps, as JSON
    #[command(hide = true)]
    ReadMaps { question: String },
    /// Run the DNS proxy; the agent does this
    #[command(hide = true)]
    DnsProxy { policy: PathBuf },
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Services(args) => services::run(&args),
            Self::Cleanup { cni_bin_path, cni_conf_path } => {
                clean_up(&Cni { bin_path: cni_bin_path, conf_path: cni_conf_path, ..Cni::default() })
            }
            Self::NodeState => {
                state::enter_host().and_then(|()| Format::Json.conclude(&[], &state::gather(), true))
            }
            Self::ReadMaps { question } => {
                state::enter_host()?;
                let reading = readings::answer(Path::new(PIN_ROOT), &serde_json::from_str(&question)?)?;
                Format::Json.conclude(&[], &reading, true)
            }
            Self::DnsProxy { policy } => bootlace_dns::run(&policy).map(|()| ExitCode::SUCCESS),
            Self::Agent { node_name, pod_name, pod_namespace, settings } => {
                let identity =
                    Identity { node: Name::new("", &node_name), pod: Name::new(&pod_namespace, &pod_name) };
                bootlace_agent::start_logging(super::wants_json_logs());
                HostNamespace::run_in(|host| {
                    super::block_on(bootlace_agent::run(host, identity, &settings))
                })?;
                Ok(ExitCode::SUCCESS)
            }
        }
    }
}

const WITHDRAW: &str = r#"kubectl patch node NAME --subresource status -p '{"status":{"conditions":[{"type":"NetworkUnavailable","$patch":"delete"}]}}'"#;

fn clean_up(cni: &Cni) -> anyhow::Result<ExitCode> {
    let mut code = ExitCode::SUCCESS;
    for (step, outcome) in bootlace_agent::cleanup::run(cni)? {
        match outcome {
            Ok(()) => eprintln!("cleaned up: {step}"),
            Err(error) => {
                eprintln!("FAILED: {step}: {error:#}");
                code = ExitCode::FAILURE;
            }
        }
    }
    // The node itself is clean either way, and may have left its cluster.
    match super::block_on(bootlace_cluster::withdraw_condition()) {
        Ok(()) => eprintln!("cleaned up: the Node's condition"),
        Err(error) => eprintln!(
            "not cleaned up: the Node's condition: {error:#}\nIf the Node still exists, run:\n  {WITHDRAW}"
        ),
    }
    Ok(code)
}
