//! The first stage: everything that the agent holds open in the kernel.

use std::path::Path;

use anyhow::Context;
use bootlace_datapath::bpf::{
    Hooks, Maps, PIN_ROOT, PolicyMaps, Programs, ServiceMaps, WriteError, ensure_bpffs,
};
use bootlace_datapath::net::Network;
use bootlace_datapath::nft::Nftables;
use bootlace_model::reason::Reason;
use bootlace_model::report::Problem;
use bootlace_model::settings::Settings;

pub struct Kernel {
    pub maps: Maps,
    pub service_maps: ServiceMaps,
    pub policy_maps: PolicyMaps,
    pub hooks: Hooks,
    pub network: Network,
    pub nftables: Nftables,
    /// Whether this run's programs have replaced any earlier ones everywhere.
    pub has_taken_over: bool,
}

impl Kernel {
    /// Changes nothing about how packets flow.
    pub fn open(settings: &Settings) -> Result<Self, Problem> {
        let open = || {
            let root = Path::new(PIN_ROOT);
            ensure_bpffs()?;
            let programs = Programs::load(root, settings)?;
            let maps = Maps::open(root, &settings.bpf)?;
            maps.inherit_announcements()?;
            anyhow::Ok(Self {
                service_maps: ServiceMaps::open(&maps)?,
                policy_maps: PolicyMaps::open(&maps)?,
                maps,
                hooks: Hooks::new(programs, root)?,
                network: Network::open()?,
                nftables: Nftables::open().context("the kernel lacks nftables (CONFIG_NF_TABLES)")?,
                has_taken_over: false,
            })
        };
        let fix = "use Linux 5.10 or later with that feature; docs/limits.md lists all that Bootlace needs";
        open().map_err(|error| Problem::new(Reason::KernelUnsupported, format!("{error:#}"), fix))
    }
}

pub fn map_problem(error: &WriteError, about: &str) -> Problem {
    match error {
        WriteError::Full { map, .. } => {
            let value = match *map {
                "members" => "backends",
                "source_ranges" => "sourceRanges",
                "pod_namespaces" => "pods",
                "announcements" => "frontends",
                "policy_subjects" | "policy_identities" | "policy_grants" => "policy",
                same => same,
            };
            Problem::new(
                Reason::MapFull,
                format!("{about}: {error}"),
                format!("raise the chart's bpf.{value}"),
            )
        }
        WriteError::Failed { .. } => Problem::new(
            Reason::MapWriteFailed,
            format!("{about}: {error}"),
            "see whether the agent's memory limit is too low",
        ),
    }
}
