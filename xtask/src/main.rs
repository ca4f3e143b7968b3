//! The project's chores: `cargo xtask --help`.

mod bench;
mod chores;
mod guest;
mod lab;
mod linters;
mod reference;
mod root;

use std::process::ExitCode;

use anyhow::Result;
use bootlace_lab::dist::ImageName;
use bootlace_lab::guest::Series;
use bootlace_lab::{artifacts, tools};
use clap::Parser;

/// Builds, tests and demonstrates Bootlace.
#[derive(Parser)]
#[command(name = "cargo xtask")]
enum Task {
    /// Boots a three-node cluster on this machine, installs Bootlace and shows it working.
    Demo,
    /// Runs the tests, the end-to-end ones included.
    Test {
        /// Passed to `cargo test`: a filter, `--test e2e`, `-- --nocapture` and so on.
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<String>,
    },
    /// Repeats the longest end-to-end suites with native routing and with IPv6 alone.
    Variants,
    /// Runs the datapath's tests on a kernel of Debian's under qemu. `test` with no arguments runs a part of them on 6.1.
    Guest {
        #[arg(long, default_value = "6.1")]
        linux: Series,
        /// Only the tests whose names contain this.
        filter: Option<String>,
    },
    /// Runs Bootlace beside real firewalls, Docker, containerd 2 and an NFS server, under kubeadm, and on Linux 6.12.
    Hosts {
        /// Only the tests whose names start with this, after `hosts::`.
        filter: Option<String>,
    },
    /// Runs upstream's conformance suite for ClusterNetworkPolicy, with its experimental features.
    Conformance,
    /// Measures Bootlace beside `ptp` with kube-proxy. The machine should be idle.
    Bench(bootlace_lab::bench::Options),
    /// Churns pods, Services and policies while it kills agents, API servers and nodes, and checks what is left.
    Soak {
        #[arg(long, default_value_t = 20)]
        minutes: u32,
        #[arg(long, default_value_t = 1)]
        seed: u64,
    },
    /// Upgrades clusters from the last release to the working tree under traffic, and holds it to that release's manual.
    Upgrade {
        /// Only the tests whose names start with this, after `upgrade::`.
        #[arg(default_value = "")]
        filter: String,
    },
    /// Runs `lint` and `test`, with clippy in the time that the tests leave idle.
    Ci,
    /// Runs rustfmt, clang-format, `helm lint`, the web page's linters, actionlint, `cargo deny` and clippy.
    Lint,
    /// Writes target/bootlace-image.tar.
    Image {
        /// The Cargo profile: `dev` builds faster.
        #[arg(long, default_value = "release")]
        profile: String,
        /// Also push it there, with skopeo. The tag defaults to the version.
        #[arg(long, value_name = "REGISTRY/REPOSITORY[:TAG]")]
        push: Option<ImageName>,
    },
    /// Writes all that a release consists of to target/dist.
    Dist {
        /// The Cargo profile: `dev` builds faster.
        #[arg(long, default_value = "release")]
        profile: String,
        /// The image's name in its archive, the chart and the manifests. The tag defaults to the version.
        #[arg(long, value_name = "REGISTRY/REPOSITORY[:TAG]", default_value = artifacts::IMAGE)]
        image: ImageName,
    },
    /// Writes docs/values.md and docs/commands.md, from the chart and from `bootlace --help`.
    Docs,
    /// Fetches what the build and the lab need. The tasks that boot a lab or lint do this by themselves.
    Setup {
        /// Only what these tasks need.
        #[arg(long = "for", value_name = "TASK", value_delimiter = ',', default_value = "test,guest")]
        tasks: Vec<tools::Task>,
        /// The minor version of Kubernetes.
        #[arg(long, default_value = tools::KUBERNETES)]
        kubernetes: String,
    },
    /// Drives a lab by hand.
    Lab(lab::Args),
}

impl Task {
    fn run(self) -> Result<()> {
        match self {
            Self::Demo => lab::demo(),
            Self::Test { args } => chores::test(&args),
            Self::Variants => chores::variants(),
            Self::Guest { linux, filter } => chores::guest(linux, filter.as_deref()),
            Self::Hosts { filter } => chores::hosts(filter.as_deref()),
            Self::Conformance => chores::conformance(),
            Self::Bench(options) => bench::run(&options),
            Self::Soak { minutes, seed } => chores::soak(minutes, seed),
            Self::Upgrade { filter } => chores::upgrade(&filter),
            Self::Ci => chores::ci(),
            Self::Lint => chores::lint(),
            Self::Image { profile, push } => chores::image(&profile, push.as_ref()),
            Self::Dist { profile, image } => chores::dist(&profile, &image),
            Self::Docs => reference::write(),
            Self::Setup { tasks, kubernetes } => chores::setup(&tasks, &kubernetes),
            Self::Lab(args) => args.run(),
        }
    }
}

fn main() -> ExitCode {
    match Task::parse().run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
