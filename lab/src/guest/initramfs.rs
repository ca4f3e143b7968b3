//! The guest's files, and the command that boots it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::kernel::Kernel;
use crate::{Run, tools};

const MODULES: &str = "veth vxlan tun macvlan bridge bonding 8021q sch_ingress sch_tbf cls_bpf sctp wireguard \
                       nft_chain_nat nft_nat nft_masq nft_ct nft_reject_inet virtio_pci virtio_net";

pub struct Initramfs<'a> {
    kernel: &'a Kernel,
    stage: PathBuf,
}

impl<'a> Initramfs<'a> {
    /// With busybox, iproute2, `wg`, ethtool and the kernel's modules. `stage` is emptied first.
    pub fn new(kernel: &'a Kernel, stage: PathBuf) -> Result<Self> {
        let _ = fs::remove_dir_all(&stage);
        let files = Self { kernel, stage };
        for name in ["busybox", "ip", "tc", "wg", "ethtool"] {
            files.add_program(name, &tools::find(name)?)?;
        }
        kernel
            .module_files(MODULES)?
            .iter()
            .try_for_each(|file| files.copy(&kernel.root.join(file), file))?;
        files.write("modules", MODULES)?;
        files.write("init", include_str!("init.sh"))?;
        fs::set_permissions(files.stage.join("init"), fs::Permissions::from_mode(0o755))?;
        Ok(files)
    }

    /// Puts it in `/bin`, with its shared libraries.
    pub fn add_program(&self, name: &str, program: &Path) -> Result<()> {
        self.copy(program, &format!("bin/{name}"))?;
        let libraries = Command::new("ldd").arg(program).outcome()?.stdout;
        let mut libraries = libraries.split_whitespace().filter(|word| word.starts_with('/'));
        libraries.try_for_each(|library| self.copy(library.as_ref(), library))
    }

    pub fn write(&self, file: &str, content: &str) -> Result<()> {
        Ok(fs::write(self.place(file)?, content)?)
    }

    /// The command line of a guest that runs `script` and then ends. `network` is qemu's `-nic`.
    pub fn into_command(self, script: &str, network: &str) -> Result<Vec<String>> {
        self.write("script", script)?;
        let archive = self.stage.with_extension("cpio");
        let pack = r#"find . | cpio -o -H newc > "$0""#;
        Command::new(tools::find("busybox")?)
            .args(["sh", "-c", pack])
            .arg(&archive)
            .current_dir(&self.stage)
            .read()?;

        let text = |path: PathBuf| path.to_string_lossy().into_owned();
        let (qemu, archive) = (text(tools::find("qemu-system-x86_64")?), text(archive));
        let kernel = text(self.kernel.root.join(format!("boot/vmlinuz-{}", self.kernel.release)));
        let fixed = "-accel tcg -smp 2 -m 1024 -nodefaults -display none -serial stdio -no-reboot \
                     -global virtio-net-pci.romfile="
            .split(' ');
        let options = "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests bootlace_guest";
        let given = ["-nic", network, "-kernel", &kernel, "-initrd", &archive, "-append", options];
        Ok([&*qemu].into_iter().chain(fixed).chain(given).map(String::from).collect())
    }

    fn copy(&self, source: &Path, file: &str) -> Result<()> {
        fs::copy(source, self.place(file)?).map(drop).with_context(|| format!("copying {}", source.display()))
    }

    fn place(&self, file: &str) -> Result<PathBuf> {
        let target = self.stage.join(file.trim_start_matches('/'));
        fs::create_dir_all(target.parent().context("a file has a folder")?)?;
        Ok(target)
    }
}
