//! Runs the datapath's tests again in a guest, whose kernel has another verifier, SCTP, WireGuard, bonds and VLANs.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use bootlace_lab::guest::{Initramfs, Kernel, Series};
use bootlace_lab::{Run, artifacts};
use serde_json::Value;

/// The guest must report these as passed. They run nowhere else.
const REQUIRED: [&str; 5] = [
    "guest::bonds_and_vlans_carry_every_path",
    "guest::sctp_is_translated",
    "guest::socket_hooks_translate_at_connect",
    "guest::the_kernels_wireguard_carries_traffic",
    WITHOUT_TCX,
];
const WITHOUT_TCX: &str = "guest::clsact_filters_are_attached_replaced_and_removed";
/// The tests that depend most on the kernel's version. Emulation is too slow for all of them on every change.
const ESSENTIAL: &str = "guest:: object:: packets::services packets::policy packets::fragments packets::icmp packets::snat \
                         vxlan:: growth::flows traffic::connections_outlive";
/// Only a guest that hangs meets this limit.
const SECONDS: &str = "1500";

pub fn test(series: Series, filter: Option<&str>) -> Result<()> {
    run(series, filter.unwrap_or_default(), filter.is_none())
}

pub fn test_essentials() -> Result<()> {
    run(Series::Oldest, ESSENTIAL, true)
}

fn run(series: Series, filters: &str, has_required: bool) -> Result<()> {
    let kernel = Kernel::fetch(series)?;
    let files = Initramfs::new(&kernel, artifacts::target_dir().join("guest/initramfs"))?;
    files.add_program("tests", &build()?)?;
    // Emulation makes the fallback's tests slow, and the kernel's WireGuard has its own.
    let mut script =
        "tests --include-ignored --skip encryption:: --skip firewalls:: --color never".to_owned();
    let mut required = &REQUIRED[..];
    if series == Series::Newest {
        // Constant blinding, which Talos turns on, makes the programs longer.
        script = format!("echo 2 > /proc/sys/net/core/bpf_jit_harden; {script} --skip {WITHOUT_TCX}");
        required = &REQUIRED[..REQUIRED.len() - 1];
    }
    let command = files.into_command(&format!("{script} {filters}"), "none")?;
    eprintln!("Running the datapath's tests on Linux {} under qemu", kernel.release);

    let mut qemu = Command::new("timeout");
    qemu.args(["--foreground", SECONDS]).args(command);
    let mut guest = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let mut console = String::new();
    for line in BufReader::new(guest.stdout.take().context("qemu has no output")?).split(b'\n') {
        let line = format!("{}\n", String::from_utf8_lossy(&line?).trim_end());
        print!("{line}");
        console += &line;
    }
    ensure!(guest.wait()?.success(), "qemu failed, or the guest ran for more than {SECONDS} s");
    ensure_passed(&console, if has_required { required } else { &[] })
}

/// For the whole workspace, like the other tests, so that their build serves.
fn build() -> Result<PathBuf> {
    let mut cargo = artifacts::cargo();
    cargo.args(["test", "--no-run", "--test", "kernel", "--message-format=json-render-diagnostics"]);
    let messages = cargo.arg("--workspace").stderr(Stdio::inherit()).read()?;
    let built =
        messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()).find_map(|message| {
            let is_ours = message["target"]["src_path"].as_str()?.ends_with("datapath/tests/kernel/main.rs");
            message["executable"].as_str().filter(|_| is_ours).map(PathBuf::from)
        });
    built.context("Cargo did not say where the datapath's tests are")
}

fn ensure_passed(console: &str, required: &[&str]) -> Result<()> {
    ensure!(console.contains("\ntest result: ok."), "the tests failed in the guest");
    match required.iter().find(|name| !console.contains(&format!("test {name} ... ok\n"))) {
        Some(name) => bail!("the guest did not run {name}"),
        None => Ok(()),
    }
}

#[test]
fn a_guest_passes_only_if_it_ran_what_is_required() {
    let console =
        |line: &str, result: &str| format!("running\ntest {line}\n\ntest result: {result}. 1 passed\n");
    assert!(ensure_passed(&console("sctp ... ok", "ok"), &["sctp"]).is_ok());
    assert!(ensure_passed(&console("sctp ... ignored", "ok"), &["sctp"]).is_err());
    assert!(ensure_passed(&console("other ... ok", "ok"), &["sctp"]).is_err());
    assert!(ensure_passed(&console("sctp ... ok", "FAILED"), &["sctp"]).is_err());
    assert!(ensure_passed("Kernel panic\n", &[]).is_err());
}
