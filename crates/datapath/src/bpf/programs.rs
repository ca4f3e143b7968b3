//! Loads the embedded programs, and with them creates or reopens their pinned maps.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::{fs, panic, thread};

use anyhow::{Context, anyhow};
use aya::programs::{Program, ProgramError, SchedClassifier};
use aya::{Ebpf, EbpfLoader, VerifierLogLevel};
use bootlace_model::settings::Settings;
use nix::sys::resource::{RLIM_INFINITY, Resource, setrlimit};

use super::conntrack::pool_capacities;
use super::pins::{self, Pin};
use super::sys::RawMap;

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/hooks.o"));
static HANDOVER_OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/handover.o"));

pub struct Programs(Ebpf);

impl Programs {
    /// Attaches nothing. The programs work once [`super::Maps::open`] has followed.
    pub fn load(root: &Path, settings: &Settings) -> anyhow::Result<Self> {
        Self::load_object(OBJECT, EbpfLoader::new(), root, settings)
    }

    /// Loads the variant that also keeps connections in `old_table`.
    pub(super) fn load_for_handover(
        root: &Path,
        settings: &Settings,
        old_table: &Path,
    ) -> anyhow::Result<Self> {
        let entry_size = RawMap::open(old_table)?.value_size as u32;
        let mut loader = EbpfLoader::new();
        loader.map_pin_path("old_conntrack", old_table.to_owned());
        loader.override_global("old_ct_entry_size", &entry_size, true);
        Self::load_object(HANDOVER_OBJECT, loader, root, settings)
    }

    fn load_object(
        object: &[u8],
        loader: EbpfLoader,
        root: &Path,
        settings: &Settings,
    ) -> anyhow::Result<Self> {
        // Only Linux 5.10 charges maps to this limit. If raising it fails, creating the maps reports that.
        let _ = setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY);
        fs::create_dir_all(pins::directory(root)).with_context(|| format!("creating {}", root.display()))?;

        let (flows, http) = (u8::from(settings.hubble.enabled), u8::from(settings.hubble.http.enabled));
        let encrypts = u8::from(settings.encryption.enabled);
        let pools = pool_capacities(settings.bpf.flows);
        // Rebound, so that the loader may borrow the locals above.
        let mut loader = loader;
        // The programs use no kernel types, and parsing the kernel's would cost time and memory.
        loader.btf(None).verifier_log_level(VerifierLogLevel::DEBUG | VerifierLogLevel::STATS);
        loader.override_global("report_flows", &flows, true).override_global("report_http", &http, true);
        loader.override_global("encrypts", &encrypts, true);
        loader.override_global("short_lived_capacity", &pools.short_lived, true);
        loader.override_global("connection_capacity", &pools.connections, true);
        let pins = Pin::all(&settings.bpf);
        let at_load: Vec<_> = pins.iter().map(|pin| format!("{}_at_load", pin.symbol)).collect();
        for (pin, at_load) in pins.iter().zip(&at_load) {
            let capacity = pin.present_capacity(root)?;
            let mut symbol = pin.symbol;
            if let Some(slots) = pin.slots_path(root) {
                loader.map_pin_path(symbol, slots);
                symbol = at_load;
            }
            loader.map_max_entries(symbol, capacity).map_pin_path(symbol, pin.path(root, capacity));
        }
        let mut object = loader.load(object).context("the kernel refused Bootlace's BPF maps")?;
        // Or they would stay in memory after they have grown.
        at_load.iter().for_each(|symbol| drop(object.take_map(symbol)));
        // Verification takes time, so rarely needed programs load on demand: tunnels that are not configured,
        // uplinks without a link header, bridges, the DNS proxy, and the cleartext checks on other devices.
        let is_likely = |name: &str| match name.split_once('_').map(|(_, device)| device) {
            Some("tunnel") => settings.uses_vxlan(),
            Some("wireguard") => settings.encryption.enabled,
            device => matches!(device, None | Some("pod" | "uplink")),
        };
        thread::scope(|scope| {
            let likely = object.programs_mut().filter(|(name, _)| is_likely(name));
            let threads: Vec<_> =
                likely.map(|(name, program)| scope.spawn(|| verify(name, program))).collect();
            threads
                .into_iter()
                .try_for_each(|it| it.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
        })?;
        Ok(Self(object))
    }

    /// Loads a program that [`Self::load`] has left out.
    pub fn ensure(&mut self, name: &str) -> anyhow::Result<()> {
        let program = self.0.program_mut(name).with_context(|| format!("there is no program {name}"))?;
        if program.fd().is_ok() { Ok(()) } else { verify(name, program) }
    }

    pub fn fd(&self, name: &str) -> anyhow::Result<BorrowedFd<'_>> {
        Ok(self.0.program(name).with_context(|| format!("there is no program {name}"))?.fd()?.as_fd())
    }

    pub fn classifier(&mut self, name: &str) -> anyhow::Result<&mut SchedClassifier> {
        Ok(self.0.program_mut(name).with_context(|| format!("there is no program {name}"))?.try_into()?)
    }
}

fn verify(name: &str, program: &mut Program) -> anyhow::Result<()> {
    let loaded = match program {
        Program::SchedClassifier(program) => program.load(),
        Program::CgroupSockAddr(program) => program.load(),
        _ => Err(ProgramError::UnexpectedProgramType),
    };
    loaded.map_err(|error| anyhow!("the kernel refused the BPF program {name}: {}", missing_feature(&error)))
}

fn missing_feature(error: &ProgramError) -> String {
    match error {
        ProgramError::LoadError { io_error, verifier_log } => explain_log(&verifier_log.to_string())
            .unwrap_or_else(|| match io_error.raw_os_error() {
                Some(libc::EINVAL) => {
                    "it lacks this program type (CONFIG_NET_CLS_BPF, CONFIG_CGROUP_BPF)".into()
                }
                _ => io_error.to_string(),
            }),
        other => other.to_string(),
    }
}

/// The verifier's verdict is its last line before the statistics.
fn explain_log(log: &str) -> Option<String> {
    const STATISTICS: [&str; 3] = ["processed ", "verification time", "stack depth"];
    let reasoning = log.lines().take_while(|line| !STATISTICS.iter().any(|start| line.starts_with(start)));
    let verdict = reasoning.filter(|line| !line.is_empty()).last()?;
    let helper = verdict.rsplit_once('#').filter(|_| verdict.contains(" func ")).map(|(_, number)| number);
    Some(match helper {
        Some("152") => "it lacks bpf_redirect_neigh, which came with Linux 5.10".into(),
        Some("155") => "it lacks bpf_redirect_peer, which came with Linux 5.10".into(),
        Some("20" | "21") => "it lacks BPF tunnel keys (CONFIG_INET)".into(),
        _ => verdict.into(),
    })
}

#[test]
fn an_old_kernel_is_told_what_it_lacks() {
    let log = "812: (85) call unknown#155\ninvalid func unknown#155\nverification time 90 usec\nprocessed 41 insns\n";
    assert_eq!(explain_log(log).unwrap(), "it lacks bpf_redirect_peer, which came with Linux 5.10");
    assert_eq!(explain_log("processed 0 insns\n"), None);
}

#[test]
fn statistics_of_newer_kernels_are_no_verdict() {
    let log = "R1 invalid mem access\nverification time 90 usec\nsubprog 0 (connect4) stack 176\nprocessed 41 insns\n";
    assert_eq!(explain_log(log).unwrap(), "R1 invalid mem access");
}
