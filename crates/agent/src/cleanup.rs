//! Removes everything that Bootlace put on this node.

use std::path::Path;

use anyhow::ensure;
use bootlace_datapath::bpf::{PIN_ROOT, detach_all};
use bootlace_datapath::net::{Network, sysctl};
use bootlace_datapath::nft::{Nftables, iptables_legacy};
use bootlace_model::host::{DNS_DEVICE, HOST_DEVICE, Host, VXLAN_DEVICE, WIREGUARD_DEVICE};
use bootlace_model::settings::Cni;
use bootlace_vip::relay;
use bootlace_vip::report::{self, Process};

use crate::install;
use crate::store::{RUN_DIR, STATE_DIR, files, sysctls_path};

/// Presses on past a failure. Returns each step's name with its outcome.
pub fn run(cni: &Cni) -> anyhow::Result<Vec<(&'static str, anyhow::Result<()>)>> {
    ensure!(nix::unistd::geteuid().is_root(), "cleanup needs root; run it with sudo");
    let _no_agent = files::lock(Path::new(RUN_DIR))?;
    let mut network = Network::open()?;
    let host = Host::from(network.read_host()?);
    let devices: Vec<_> = host.devices.values().cloned().collect();
    let mut own = devices.iter().filter(|it| {
        it.is_pod() || [DNS_DEVICE, HOST_DEVICE, VXLAN_DEVICE, WIREGUARD_DEVICE].contains(&&*it.name)
    });

    let mut steps = vec![
        ("CNI config", install::remove_config(cni)),
        ("routes", host.own_routes.keys().try_for_each(|to| network.remove_route(*to))),
        ("multicast groups", network.ensure_solicitation_groups(&host, &Default::default())),
        ("devices", own.try_for_each(|device| network.delete_device(&device.name))),
        ("DNS proxy", bootlace_dns::remove_cgroup().map_err(Into::into)),
        ("BPF programs and maps", detach_all(Path::new(PIN_ROOT), &devices).map_err(Into::into)),
        (
            "nftables rules",
            Nftables::open().and_then(|mut nftables| nftables.remove_all()).map_err(Into::into),
        ),
        ("iptables-legacy rules", iptables_legacy::close_forward_chains()),
        ("sysctls", restore_sysctls()),
    ];
    // A second try needs the record of the sysctls, and this program, which is the plugin.
    let last_steps: [(_, &dyn Fn() -> _); 2] =
        [("stored state", &remove_state), ("CNI plugins", &|| install::remove_plugins(cni))];
    for (name, step) in last_steps {
        if steps.iter().all(|(_, outcome)| outcome.is_ok()) {
            steps.push((name, step()));
        }
    }
    Ok(steps)
}

fn restore_sysctls() -> anyhow::Result<()> {
    let originals: sysctl::Values = files::load(&sysctls_path())?.unwrap_or_default();
    originals.iter().try_for_each(|(setting, value)| sysctl::write(setting, value))
}

/// A VIP's static pod outlives the agent, and goes on writing its report.
fn remove_state() -> anyhow::Result<()> {
    files::remove(Path::new(STATE_DIR))?;
    let reports = Path::new(report::DIRECTORY);
    if report::read(reports).iter().flatten().all(|reading| reading.process == Process::Gone) {
        return files::remove(Path::new(RUN_DIR));
    }
    files::remove(&reports.join(relay::FILE))?;
    files::entries(Path::new(RUN_DIR))
        .filter(|path| path != reports)
        .try_for_each(|path| files::remove(&path))
}
