//! The controllers, in the order in which they run.
//!
//! Maps come before programs, and programs before routes, so that nothing sends a packet to a part that is not
//! ready. docs/architecture.md says how to add one.

mod announce;
mod checkpoint;
mod cni_config;
mod controller;
mod devices;
mod dns_proxy;
mod endpoints;
mod firewall;
mod health_checks;
mod hooks;
mod netfilter;
mod node_maps;
mod policy;
mod records;
mod routes;
mod run_dir;
mod runner;
mod services;
mod shortcut;
mod sysctls;
mod tunnels;
mod wireguard;

use std::path::Path;
use std::sync::Arc;

use bootlace_datapath::bpf::{Maps, PIN_ROOT, Programs, ensure_bpffs};
use bootlace_model::report::Stage;
use bootlace_model::settings::Settings;

pub use cni_config::CniConfig;
pub use controller::{Context, DRIFT_WINDOW, map_problem};
pub use run_dir::RunDir;
pub use runner::{Backoff, Runner};
pub use wireguard::WireGuard;

use crate::store::endpoints::EndpointStore;

/// Those that work on any kernel.
pub fn of_files(run_dir: RunDir, store: EndpointStore) -> Vec<Runner> {
    vec![
        Runner::new("run-dir", Stage::Kernel, run_dir),
        Runner::new("records", Stage::Kernel, records::Records::new(store)),
    ]
}

/// The controllers whose first work cannot wait for the verifier.
pub struct Early {
    pub wireguard: WireGuard,
    pub cni_config: CniConfig,
}

/// The controllers that a kernel can refuse.
pub struct Kernel {
    pub maps: Arc<Maps>,
    dns_proxy: dns_proxy::DnsProxy,
    policy: policy::Policy,
    services: services::Services,
    netfilter: netfilter::Netfilter,
    firewall: firewall::Firewall,
    shortcut: shortcut::Shortcut,
    hooks: hooks::Hooks,
}

impl Kernel {
    /// Loads the programs and opens the maps, which changes nothing about how packets flow.
    pub fn open(settings: &Settings) -> anyhow::Result<Self> {
        let root = Path::new(PIN_ROOT);
        ensure_bpffs()?;
        let programs = Programs::load(root, settings)?;
        let maps = Arc::new(Maps::open(root, &settings.bpf)?);
        maps.inherit_announcements()?;
        Ok(Self {
            dns_proxy: dns_proxy::DnsProxy::open(&maps)?,
            policy: policy::Policy::open(&maps)?,
            services: services::Services::open(&maps)?,
            netfilter: netfilter::Netfilter::open()?,
            firewall: firewall::Firewall::open()?,
            shortcut: shortcut::Shortcut::open(&maps)?,
            hooks: hooks::Hooks::open(&maps, programs)?,
            maps,
        })
    }

    pub fn into_runners(self, early: Early) -> Vec<Runner> {
        use Stage::{CniConfig, Datapath, Sync};
        let maps = &self.maps;
        vec![
            Runner::new("dns-proxy", Sync, self.dns_proxy),
            Runner::new("policy", Sync, self.policy),
            Runner::new("services", Sync, self.services),
            Runner::new("health-checks", Sync, health_checks::HealthChecks::new(maps)),
            Runner::new("netfilter", Datapath, self.netfilter),
            Runner::new("devices", Datapath, devices::Devices),
            Runner::new("sysctls", Datapath, sysctls::Sysctls::resume()),
            Runner::new("node-maps", Datapath, node_maps::NodeMaps::new(maps)),
            Runner::new("shortcut", Datapath, self.shortcut),
            Runner::new("endpoints", Datapath, endpoints::Endpoints::new(maps)),
            Runner::new("hooks", Datapath, self.hooks).after(&["node-maps", "endpoints"]),
            Runner::new("wireguard", Datapath, early.wireguard).after(&["hooks"]),
            Runner::new("tunnels", Datapath, tunnels::Tunnels).after(&["hooks"]),
            Runner::new("routes", Datapath, routes::Routes::default()).after(&["hooks"]),
            Runner::new("firewall", Datapath, self.firewall).after(&["netfilter"]),
            Runner::new("announce", Datapath, announce::Announce::new(maps)),
            Runner::new("cni-config", CniConfig, early.cni_config),
            Runner::new("checkpoint", CniConfig, checkpoint::Checkpoint::new(maps)),
        ]
    }
}
