//! Building what runs in a lab: the lab's helper, and the product with its image.

use std::env::{self, consts};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow};
use serde_json::Value;

use crate::image::{Image, replace};
use crate::{Run, tools};

/// The image that the chart runs by default.
pub const IMAGE: &str = concat!("localhost/bootlace:", env!("CARGO_PKG_VERSION"));
/// The tag of [`Product::layout_drill`]'s image.
pub const DRILL_TAG: &str = "layout-drill";
/// Names the profile whose artifacts are already built. It keeps Cargo from running under sudo.
pub const PREBUILT: &str = "BOOTLACE_PREBUILT";

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap_or(Path::new("/"))
}

pub fn target_dir() -> PathBuf {
    workspace().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    // What Cargo tells a running program about its package would make some build scripts run again.
    for (name, _) in env::vars_os() {
        let name = name.to_string_lossy();
        if name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") || name == "OUT_DIR" {
            cargo.env_remove(&*name);
        }
    }
    cargo.current_dir(workspace());
    cargo
}

/// The static `bootlace` and its image.
#[derive(Clone)]
pub struct Product {
    pub binary: PathBuf,
    pub image: PathBuf,
}

impl Product {
    pub fn build(profile: &str) -> Result<Self> {
        Self::of(profile).make(IMAGE, &["--profile", profile])
    }

    /// A stand-in for a later release whose conntrack table has a larger entry: prebuilt, or made on first use.
    /// The oldest clang builds its programs where that is installed, so that the kernel sees those too.
    pub fn layout_drill() -> Result<Self> {
        static BUILT: OnceLock<Result<Product>> = OnceLock::new();
        let (product, image) = (Self::of(DRILL_TAG), format!("localhost/bootlace:{DRILL_TAG}"));
        let clang = format!("--config=env.CLANG='{}'", tools::OLDEST_CLANG);
        match env::var_os(PREBUILT) {
            Some(_) => Ok(product),
            None => {
                once(&BUILT, || product.make(&image, &["--features=bootlace-datapath/layout-drill", &clang]))
            }
        }
    }

    /// The product under test: the prebuilt one, else a dev build made on first use.
    pub fn current() -> Result<Self> {
        static BUILT: OnceLock<Result<Product>> = OnceLock::new();
        match env::var(PREBUILT) {
            Ok(profile) => Ok(Self::of(&profile)),
            Err(_) => once(&BUILT, || Self::build("dev")),
        }
    }

    pub(crate) fn make(self, name: &str, options: &[&str]) -> Result<Self> {
        build_static("bootlace", "bootlace", options, &self.binary)?;
        self.write_image(name, &self.image)?;
        Ok(self)
    }

    pub(crate) fn write_image(&self, name: &str, archive: &Path) -> Result<()> {
        let programs = [("bootlace", self.binary.as_path())];
        let entrypoint = ["/usr/bin/bootlace"];
        Image {
            name,
            programs: &programs,
            host_files: &[],
            links: &[],
            entrypoint: &entrypoint,
            command: &["agent"],
        }
        .write(archive)
    }

    pub(crate) fn of(profile: &str) -> Self {
        let dir = target_dir().join("lab").join(profile);
        Self { binary: dir.join("bootlace"), image: dir.join("bootlace-image.tar") }
    }
}

/// The static `lab-helper`: the prebuilt one, else one built on first use.
pub fn helper() -> Result<PathBuf> {
    static BUILT: OnceLock<Result<PathBuf>> = OnceLock::new();
    let file = target_dir().join("lab/lab-helper");
    if env::var_os(PREBUILT).is_some() {
        return Ok(file);
    }
    once(&BUILT, || build_static("bootlace-lab-helper", "lab-helper", &[], &file).map(|()| file))
}

fn once<T: Clone>(cell: &OnceLock<Result<T>>, build: impl FnOnce() -> Result<T>) -> Result<T> {
    cell.get_or_init(build).as_ref().cloned().map_err(|error| anyhow!("{error:#}"))
}

/// Links against musl if Rust has that target, else against static glibc. The latter changes only the last
/// step, so it shares every compiled dependency with ordinary builds.
fn build_static(package: &str, binary: &str, options: &[&str], destination: &Path) -> Result<()> {
    let mut build = cargo();
    build.args(["rustc", "--message-format=json-render-diagnostics", "--package", package, "--bin", binary]);
    build.args(options).args(musl_target().iter().flat_map(|target| ["--target", target]));
    let messages = build
        .args(["--", "-C", "target-feature=+crt-static", "-C", "strip=symbols"])
        .stderr(std::process::Stdio::inherit());
    let messages = messages.outcome()?;
    anyhow::ensure!(messages.code == Some(0), "{package} does not build");

    let mut messages = messages.stdout.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let built = messages.find_map(|message| message["executable"].as_str().map(PathBuf::from));
    let built = built.with_context(|| format!("Cargo did not say where {binary} is"))?;
    fs::create_dir_all(destination.parent().context("the destination has no directory")?)?;
    replace(destination, |partial| Ok(fs::copy(built, partial).map(drop)?))
}

fn musl_target() -> Option<String> {
    let target = format!("{}-unknown-linux-musl", consts::ARCH);
    let libraries =
        Command::new("rustc").args(["--print", "target-libdir", "--target", &target]).read().ok()?;
    // ring has C and assembly, so the target needs its C compiler too.
    (Path::new(libraries.trim()).exists() && tools::find("musl-gcc").is_ok()).then_some(target)
}
