//! Runs the datapath's tests again on Debian 12's Linux 6.1, under qemu's software emulation.
//!
//! That kernel has an older verifier, SCTP, WireGuard and no tcx. The guest has no disk and no network device: all it
//! needs is in its initramfs.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use bootlace_lab::{Run, artifacts, tools};
use serde_json::Value;

const QEMU: &str = "qemu-system-x86_64";
/// Names another unpacked kernel package, with `boot/vmlinuz-*` and `lib/modules`.
const KERNEL_VARIABLE: &str = "BOOTLACE_GUEST_KERNEL";
const KERNEL_PACKAGES: &str = r"^linux-image-6\.1\.0-[0-9]+-cloud-amd64$";

const MODULES: &str = "veth vxlan tun macvlan bridge sch_ingress cls_bpf sctp wireguard \
                       nft_chain_nat nft_nat nft_masq nft_ct nft_reject_inet";
/// The guest must report these as passed. They run nowhere else.
const REQUIRED: [&str; 4] = [
    "guest::clsact_filters_are_attached_replaced_and_removed",
    "guest::sctp_is_translated",
    "guest::socket_hooks_translate_at_connect",
    "guest::the_kernels_wireguard_carries_traffic",
];
/// Only a guest that hangs meets this limit.
const SECONDS: &str = "600";

pub fn test(filter: Option<&str>) -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "the tests on Linux 6.1 were not run: they need an amd64 machine");
    let dir = artifacts::target_dir().join("guest");
    let kernel = Kernel::find(&dir)?;
    let initramfs = pack(&dir, &kernel, &build()?, filter.unwrap_or_default())?;
    eprintln!("Running the datapath's tests on Linux {} under qemu", kernel.release);

    let mut qemu = Command::new("timeout");
    qemu.args(["--foreground", SECONDS]).arg(tools::find(QEMU)?);
    qemu.args(
        "-accel tcg -nic none -smp 2 -m 1024 -nodefaults -display none -serial stdio -no-reboot".split(' '),
    );
    qemu.arg("-kernel").arg(kernel.root.join(format!("boot/vmlinuz-{}", kernel.release)));
    qemu.arg("-initrd").arg(initramfs);
    qemu.args(["-append", "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests bootlace_guest"]);
    let mut guest = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let mut console = String::new();
    for line in BufReader::new(guest.stdout.take().context("qemu has no output")?).split(b'\n') {
        let line = format!("{}\n", String::from_utf8_lossy(&line?).trim_end());
        print!("{line}");
        console += &line;
    }
    ensure!(guest.wait()?.success(), "qemu failed, or the guest ran for more than {SECONDS} s");
    ensure_passed(&console, if filter.is_none() { &REQUIRED } else { &[] })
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

struct Kernel {
    root: PathBuf,
    release: String,
}

impl Kernel {
    fn find(dir: &Path) -> Result<Self> {
        let given = std::env::var_os(KERNEL_VARIABLE).map(PathBuf::from);
        let root = given.clone().unwrap_or(dir.join("kernel"));
        if given.is_none() && !root.exists() {
            download(dir, &root)?;
        }
        let releases = fs::read_dir(root.join("lib/modules"));
        let release =
            releases.ok().and_then(|mut releases| releases.next()?.ok()?.file_name().into_string().ok());
        Ok(Self { release: release.with_context(|| format!("{} has no lib/modules", root.display()))?, root })
    }

    /// The files of [`MODULES`] and of what they need, from the kernel's root.
    fn module_files(&self) -> Result<BTreeSet<String>> {
        busybox()?.args(["depmod", "-b"]).arg(&self.root).arg(&self.release).read()?;
        let dir = format!("lib/modules/{}", self.release);
        let index = fs::read_to_string(self.root.join(&dir).join("modules.dep"))?;
        let is_wanted = |line: &&str| {
            let module = line.split(':').next().unwrap_or_default();
            MODULES.split_whitespace().any(|name| module.contains(&format!("/{name}.ko")))
        };
        let files = index.lines().filter(is_wanted).flat_map(str::split_whitespace).chain(["modules.dep"]);
        Ok(files.map(|file| format!("{dir}/{}", file.trim_end_matches(':'))).collect())
    }
}

/// Unpacks the package. Installing it would change what this machine boots.
fn download(dir: &Path, root: &Path) -> Result<()> {
    let listed = Command::new("apt-cache").args(["search", "--names-only", KERNEL_PACKAGES]).read()?;
    let names = listed.lines().filter_map(|line| line.split(' ').next());
    let package = names.max_by_key(|name| (name.len(), *name)).with_context(|| {
        format!(
            "apt offers no Linux 6.1 of Debian 12 for amd64: run `apt-get update`, or unpack such a package \
             with `dpkg-deb -x` and set {KERNEL_VARIABLE} to that folder"
        )
    })?;
    eprintln!("Downloading {package} into {}", root.display());
    let partial = fresh(dir.join("download"))?;
    Command::new("apt-get").args(["download", package]).current_dir(&partial).read()?;
    let archive = fs::read_dir(&partial)?.next().context("apt-get downloaded nothing")??.path();
    Command::new("dpkg-deb").arg("-x").arg(archive).arg(partial.join("root")).read()?;
    fs::rename(partial.join("root"), root)?;
    Ok(fs::remove_dir_all(partial)?)
}

/// Writes the initramfs, and returns its path.
fn pack(dir: &Path, kernel: &Kernel, binary: &Path, filter: &str) -> Result<PathBuf> {
    let stage = fresh(dir.join("initramfs"))?;
    let add = |source: &Path, place: &str| -> Result<()> {
        let target = stage.join(place.trim_start_matches('/'));
        fs::create_dir_all(target.parent().context("a file has a folder")?)?;
        fs::copy(source, target).map(drop).with_context(|| format!("copying {}", source.display()))
    };
    add(&tools::find("busybox")?, "bin/busybox")?;
    for name in ["tests", "ip", "tc", "wg"] {
        let program = if name == "tests" { binary.into() } else { tools::find(name)? };
        add(&program, &format!("bin/{name}"))?;
        let libraries = Command::new("ldd").arg(&program).read()?;
        for library in libraries.split_whitespace().filter(|word| word.starts_with('/')) {
            add(library.as_ref(), library)?;
        }
    }
    kernel.module_files()?.iter().try_for_each(|file| add(&kernel.root.join(file), file))?;
    fs::write(stage.join("modules"), MODULES)?;
    fs::write(stage.join("filter"), filter)?;
    fs::write(stage.join("init"), include_str!("guest-init.sh"))?;
    fs::set_permissions(stage.join("init"), fs::Permissions::from_mode(0o755))?;

    busybox()?
        .args(["sh", "-c", "find . | cpio -o -H newc > ../initramfs.cpio"])
        .current_dir(stage)
        .read()?;
    Ok(dir.join("initramfs.cpio"))
}

fn busybox() -> Result<Command> {
    tools::find("busybox").map(Command::new)
}

fn fresh(dir: PathBuf) -> Result<PathBuf> {
    let _ = fs::remove_dir_all(&dir);
    fs::create_dir_all(&dir)?;
    Ok(dir)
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
