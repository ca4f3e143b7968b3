//! Which Debian packages each task needs.

use std::fs;

use Task::{Demo, Guest, Hosts, Image, Lab, Lint, Test};

use super::go::GoModule;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Task {
    /// `image` and `dist`.
    Image,
    Demo,
    /// `lab`, `bench` and `soak`.
    Lab,
    Test,
    Guest,
    Hosts,
    Lint,
}

impl Task {
    pub fn go_modules(self) -> &'static [GoModule] {
        if self == Hosts { &[GoModule::CONTAINERD_2, GoModule::ETCD, GoModule::COREDNS] } else { &[] }
    }

    /// Helm comes with it.
    pub fn needs_kubernetes(self) -> bool {
        self != Guest
    }
}

const EVERY_LAB: &[Task] = &[Demo, Lab, Test];
const FULL_LAB: &[Task] = &[Lab, Test];

/// Unpack a package unless it works only when installed. One that ships a service, or depends on one that does,
/// cannot be installed.
pub(super) const TOOLS: &[Tool] = &[
    Tool::unpacked("usr/bin/containerd", &["containerd", "runc"], EVERY_LAB),
    Tool::unpacked("usr/bin/etcd", &["etcd-server"], EVERY_LAB),
    Tool::unpacked("usr/sbin/nft", &["nftables"], EVERY_LAB),
    Tool::unpacked("usr/bin/busybox", &["busybox-static"], &[Demo, Lab, Test, Guest]),
    Tool::installed("usr/sbin/ip", &["iproute2"], &[Demo, Lab, Test, Guest]),
    Tool::unpacked("usr/lib/cni/ptp", &["containernetworking-plugins"], FULL_LAB),
    Tool::installed("usr/sbin/iptables", &["iptables"], FULL_LAB),
    Tool::installed("usr/sbin/conntrack", &["conntrack"], FULL_LAB),
    Tool::installed("usr/sbin/ethtool", &["ethtool"], &[Lab, Test, Guest]),
    Tool::unpacked("usr/sbin/bird", &["bird2"], FULL_LAB),
    Tool::unpacked("usr/bin/vtysh", &["frr"], &[Test]),
    Tool::unpacked("usr/bin/gobgpd", &["gobgpd"], &[Test]),
    Tool::unpacked("usr/bin/promtool", &["prometheus"], &[Test]),
    Tool::unpacked("usr/lib/chromium/chromium", &["chromium", "chromium-common"], &[Test]),
    Tool::unpacked("usr/bin/docker-registry", &["docker-registry"], &[Test]),
    Tool::unpacked("usr/sbin/dnsmasq", &["dnsmasq-base"], &[Test]),
    Tool::unpacked("usr/sbin/keepalived", &["keepalived"], &[Test]),
    Tool::installed("usr/bin/wireguard-go", &["wireguard-go"], &[Test]),
    // Its libgpgme would otherwise bring all of GnuPG, whose agents have units.
    Tool { install: &["gpg"], ..Tool::unpacked("usr/bin/skopeo", &["skopeo"], &[Image, Test]) },
    Tool::unpacked("usr/bin/qemu-system-x86_64", QEMU, &[Guest]),
    Tool::unpacked("usr/bin/wg", &["wireguard-tools"], &[Guest]),
    Tool::unpacked("usr/sbin/dockerd", &["docker.io"], &[Hosts]),
    Tool {
        install: &["python3", "python3-dbus", "python3-gi"],
        ..Tool::unpacked("usr/sbin/firewalld", FIREWALLD, &[Hosts])
    },
    Tool::unpacked("usr/sbin/ufw", &["ufw"], &[Hosts]),
    Tool::unpacked("usr/bin/ganesha.nfsd", &["nfs-ganesha", "nfs-ganesha-mem", "libnfs-utils"], &[Hosts]),
    Tool::unpacked("usr/bin/clang-22", &["clang-22", "libclang-common-22-dev"], &[Hosts]),
    Tool::installed("usr/bin/xz", &["xz-utils"], &[Hosts]),
    Tool::installed("usr/bin/npm", &["npm"], &[Lint]),
];
const FIREWALLD: &[&str] = &["firewalld", "python3-firewall", "python3-nftables", "dbus-daemon"];
const QEMU: &[&str] = &["qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios"];

pub(super) struct Tool {
    /// Where Debian has it, from the root.
    pub program: &'static str,
    /// Of their dependencies, only the shared libraries are installed.
    pub unpack: &'static [&'static str],
    pub install: &'static [&'static str],
    pub tasks: &'static [Task],
}

impl Tool {
    const fn unpacked(
        program: &'static str,
        unpack: &'static [&'static str],
        tasks: &'static [Task],
    ) -> Self {
        Self { program, unpack, install: &[], tasks }
    }

    const fn installed(
        program: &'static str,
        install: &'static [&'static str],
        tasks: &'static [Task],
    ) -> Self {
        Self { program, unpack: &[], install, tasks }
    }

    pub fn name(&self) -> &'static str {
        self.program.rsplit('/').next().unwrap_or(self.program)
    }
}

/// The oldest that the build accepts. Each version's code can meet other objections from the verifier.
pub(crate) const OLDEST_CLANG: &str = "clang-14";

/// The packages that build and format the eBPF programs. All are installed.
pub(super) fn compilers(task: Task) -> Vec<&'static str> {
    let (build, format, oldest) = match clang_suffix() {
        "" => (["clang", "libclang-dev", "libbpf-dev"], "clang-format", None),
        _ => (["clang-19", "libclang1-19", "libbpf-dev"], "clang-format-19", Some(OLDEST_CLANG)),
    };
    build.into_iter().chain((task == Lint).then_some(format)).chain(oldest.filter(|_| task == Test)).collect()
}

/// Debian 12's default clang is the oldest that will do. The benchmark's figures are from 19.
pub fn clang_suffix() -> &'static str {
    let release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    if release.contains("VERSION_CODENAME=bookworm") { "-19" } else { "" }
}
