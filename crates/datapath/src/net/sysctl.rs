//! The kernel settings that the datapath relies on.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use anyhow::Context;
use bootlace_model::host::{Device, HOST_DEVICE, Host};
use bootlace_model::net::Family;

/// Settings by their path below `/proc/sys`, with their values.
pub type Values = BTreeMap<String, String>;

/// A setting that differs from what the datapath needs.
#[derive(Debug, PartialEq)]
pub struct Change {
    pub setting: String,
    pub from: String,
    pub to: &'static str,
}

/// In the order in which they must be made. Settings that this kernel lacks are left out.
pub fn changes(host: &Host, families: &[Family]) -> Vec<Change> {
    // Without it, one segment outside the window escapes NAT and draws a reset.
    let mut wanted = vec![("net/netfilter/nf_conntrack_tcp_be_liberal".to_owned(), "1")];
    // After the kernel's 60 s, a client that has closed its sending side would lose its NAT and the answer.
    let close_wait = "net/netfilter/nf_conntrack_tcp_timeout_close_wait";
    if read(close_wait).and_then(|seconds| seconds.parse::<u32>().ok()).is_some_and(|seconds| seconds < 3600)
    {
        wanted.push((close_wait.into(), "3600"));
    }
    if families.contains(&Family::V4) {
        wanted.extend([
            ("net/ipv4/ip_forward".into(), "1"),
            // The stricter of `all` and the device applies, and 2, the loose mode, counts as the greater.
            (format!("net/ipv4/conf/{HOST_DEVICE}/rp_filter"), "2"),
            (format!("net/ipv4/conf/{HOST_DEVICE}/accept_local"), "1"),
        ]);
    }
    if families.contains(&Family::V6) {
        // A router ignores advertisements unless told otherwise, and forgets the default route they gave it.
        let accept_ra = host.uplinks().map(|device| format!("net/ipv6/conf/{}/accept_ra", device.name));
        let is_listening = |setting: &String| {
            read(setting).as_deref() == Some("1")
                && read(&setting.replace("accept_ra", "forwarding")).as_deref() == Some("0")
        };
        wanted.extend(accept_ra.filter(is_listening).map(|setting| (setting, "2")));
        wanted.push(("net/ipv6/conf/all/forwarding".into(), "1"));
    }
    wanted.into_iter().filter_map(|(setting, to)| differing(setting, to)).collect()
}

/// IPv4 forwards only what arrives on a device that has it on. IPv6 goes by `all` alone.
pub fn forwarding_on(device: &Device) -> Option<Change> {
    differing(format!("net/ipv4/conf/{}/forwarding", device.name), "1")
}

fn differing(setting: String, to: &'static str) -> Option<Change> {
    read(&setting).filter(|from| from != to).map(|from| Change { setting, from, to })
}

fn read(setting: &str) -> Option<String> {
    fs::read_to_string(Path::new("/proc/sys").join(setting)).ok().map(|value| value.trim().into())
}

/// A setting that has gone with its device is no error.
pub fn write(setting: &str, value: &str) -> anyhow::Result<()> {
    match fs::write(Path::new("/proc/sys").join(setting), value) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        written => written.with_context(|| format!("setting {setting} to {value}")),
    }
}
