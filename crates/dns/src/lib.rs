//! The DNS proxy behind policy rules by name.
//!
//! It is a process beside the agent, so lookups go on while that restarts. The programs send it only the lookups of
//! pods with such rules. It refuses forbidden names, and grants an answer's addresses before the pod sees them.
#![cfg(target_os = "linux")]

mod detach;
mod exchange;
mod grants;
mod limits;
mod message;
mod policy;
mod sockets;
mod tcp;
mod udp;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Context;
use bootlace_datapath::bpf::{DnsMaps, PIN_ROOT};
use bootlace_datapath::net::DNS_INNER_DEVICE;
use bootlace_model::net::Family;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{AbortHandle, LocalSet, spawn_local};

pub use detach::remove_cgroup;

/// What it writes to standard output once it listens.
pub const READY: &str = "ready";
/// How long it waits for a resolver, and so for the last answers when it is told to stop.
const PATIENCE: Duration = Duration::from_secs(10);
const DEVICE_CHECK_INTERVAL: Duration = Duration::from_secs(2);

struct Proxy {
    maps: DnsMaps,
    policy: RefCell<policy::PolicyFile>,
    learnt: RefCell<grants::Learnt>,
    datagram_flows: limits::PerPod,
    connections: limits::PerPod,
}

/// Standard input is the network namespace to serve in. SIGHUP says that the policy has changed.
pub fn run(policy_file: &Path) -> anyhow::Result<()> {
    detach::leave_agent()?;
    let maps = DnsMaps::find(Path::new(PIN_ROOT))?;
    let proxy = Proxy {
        policy: policy::PolicyFile::new(policy_file).into(),
        learnt: grants::Learnt::from_iter(maps.records()?).into(),
        datagram_flows: limits::PerPod::new(udp::MAX_FLOWS_PER_POD),
        connections: limits::PerPod::new(tcp::MAX_CONNECTIONS_PER_POD),
        maps,
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    LocalSet::new().block_on(&runtime, serve(proxy.into()))
}

async fn serve(proxy: Rc<Proxy>) -> anyhow::Result<()> {
    let (mut changed, mut stop) = (signal(SignalKind::hangup())?, signal(SignalKind::terminate())?);
    let mut listeners = Listeners::default();
    listeners.update(&proxy)?;
    writeln!(std::io::stdout(), "{READY}")?;
    while nix::net::if_::if_nametoindex(DNS_INNER_DEVICE).is_ok() {
        tokio::select! {
            _ = changed.recv() => {}
            () = tokio::time::sleep(DEVICE_CHECK_INTERVAL) => {}
            _ = stop.recv() => {
                // Its successor's datagram sockets have taken over, while TCP listeners would share the load.
                listeners.0.values().flatten().for_each(|port| port.tcp.abort());
                tokio::time::sleep(PATIENCE).await;
                break;
            }
        }
        // A port that cannot be opened now is tried again.
        let _ = listeners.update(&proxy);
    }
    Ok(())
}

#[derive(Default)]
struct Listeners(BTreeMap<u16, Vec<Listener>>);

struct Listener {
    udp: AbortHandle,
    tcp: AbortHandle,
}

impl Listeners {
    fn update(&mut self, proxy: &Rc<Proxy>) -> anyhow::Result<()> {
        let policy = proxy.policy.borrow_mut().current();
        proxy.learnt.borrow_mut().keep_pods_of(&policy);
        let mut ports = policy.ports.clone();
        ports.insert(53);
        self.0.retain(|port, _| ports.contains(port));
        for port in ports {
            if let std::collections::btree_map::Entry::Vacant(slot) = self.0.entry(port) {
                let v4 = Listener::open(proxy, Family::V4, port)
                    .with_context(|| format!("opening port {port}"))?;
                // The host may lack IPv6.
                slot.insert([v4].into_iter().chain(Listener::open(proxy, Family::V6, port)).collect());
            }
        }
        Ok(())
    }
}

impl Listener {
    fn open(proxy: &Rc<Proxy>, family: Family, port: u16) -> std::io::Result<Self> {
        let address = (family.unspecified(), port).into();
        let (udp, tcp) = (sockets::AnyAddress::bind(address)?, sockets::listen(address)?);
        Ok(Self {
            udp: spawn_local(udp::serve(proxy.clone(), udp)).abort_handle(),
            tcp: spawn_local(tcp::serve(proxy.clone(), tcp)).abort_handle(),
        })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.udp.abort();
        self.tcp.abort();
    }
}
