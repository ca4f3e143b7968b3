//! Programs that Debian lacks or has too old, built from their makers' Go modules.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::{HOME, find};
use crate::Run;

#[derive(Clone, Copy)]
pub struct GoModule {
    name: &'static str,
    path: &'static str,
    version: &'static str,
    /// The main packages, below `path`.
    commands: &'static [&'static str],
}

impl GoModule {
    pub const CONTAINERD_2: Self = Self {
        name: "containerd",
        path: "github.com/containerd/containerd/v2",
        version: "v2.2.10",
        commands: &["/cmd/containerd", "/cmd/containerd-shim-runc-v2"],
    };
    /// The versions of these two are those that kubeadm's manifests are written for.
    pub const ETCD: Self =
        Self { name: "etcd", path: "go.etcd.io/etcd/server/v3", version: "v3.6.17", commands: &[""] };
    pub const COREDNS: Self =
        Self { name: "coredns", path: "github.com/coredns/coredns", version: "v1.12.1", commands: &[""] };

    pub const POLICY_CONFORMANCE: Self = Self {
        name: "network-policy-api",
        path: "sigs.k8s.io/network-policy-api",
        version: "v0.3.1",
        commands: &["/conformance"],
    };

    /// Holds its static programs, which the lab's machines see too.
    pub fn dir(self) -> PathBuf {
        Path::new(HOME).join(format!("{}-{}", self.name, self.version))
    }

    /// Needs root, unless it is built already.
    pub fn build(self) -> Result<()> {
        if self.dir().exists() {
            return Ok(());
        }
        let go = find("go").ok().context("building test tools needs Go: put `go` on PATH")?;
        eprintln!("Building {}@{} into {}", self.path, self.version, self.dir().display());
        // `go install` refuses a module that replaces others, but one that only depends on it may build it.
        let scratch = tempfile::tempdir_in(HOME)?;
        let run = |words: &[&str]| {
            Command::new(&go).args(words).current_dir(&scratch).env("CGO_ENABLED", "0").read()
        };
        run(&["mod", "init", "tools"])?;
        run(&["get", &format!("{}@{}", self.path, self.version)])?;
        for command in self.commands {
            let program = command.rsplit_once('/').map_or(self.name, |(_, last)| last);
            let (output, package) = (format!("bin/{program}"), format!("{}{command}", self.path));
            // A conformance suite is its package's tests.
            let verb: &[_] = if program == "conformance" { &["test", "-c", "-vet=off"] } else { &["build"] };
            run(&[verb, &["-mod=mod", "-o", &output, &package]].concat())?;
        }
        Ok(fs::rename(scratch.path().join("bin"), self.dir())?)
    }
}
