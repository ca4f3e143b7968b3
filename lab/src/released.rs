//! The last release, built from the repository's history so that upgrades from it can be tested.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::Run;
use crate::artifacts::{self, Product};

/// Release 0.1.0. It is also the tag of its image, since the working tree may have the same version.
pub const COMMIT: &str = "8579d60";

pub fn product() -> Product {
    Product::of(COMMIT)
}

/// Its source tree, with its chart and its manual.
pub fn source() -> PathBuf {
    artifacts::target_dir().join("lab").join(COMMIT).join("source")
}

/// Makes [`source`] and [`product`], unless an earlier run has.
pub fn build() -> Result<()> {
    let (product, source) = (product(), source());
    // The image is written last.
    if product.image.exists() {
        return Ok(());
    }
    export(artifacts::workspace(), &source)?;
    eprintln!("Building release {COMMIT} in {}", source.display());

    let mut options = vec![
        format!("--manifest-path={}", source.join("Cargo.toml").display()),
        format!("--target-dir={}", artifacts::target_dir().display()),
        "--locked".into(),
    ];
    // Sharing the target directory shares compiled dependencies. But Cargo names a workspace member's artifacts
    // by its relative path, and would take one tree's for the other's. A profile of their own keeps them apart.
    for member in fs::read_dir(source.join("crates"))? {
        let name = match member?.file_name().to_string_lossy().as_ref() {
            "bootlace" => "bootlace".to_owned(),
            folder => format!("bootlace-{folder}"),
        };
        options.push(format!("--config=profile.dev.package.{name}.codegen-units=15"));
    }
    let options: Vec<_> = options.iter().map(String::as_str).collect();
    product.make(&format!("localhost/bootlace:{COMMIT}"), &options).map(drop)
}

fn export(repository: &Path, destination: &Path) -> Result<()> {
    let git = || {
        let mut git = Command::new("git");
        git.current_dir(repository);
        git
    };
    let found = git().args(["cat-file", "-e", &format!("{COMMIT}^{{commit}}")]).outcome()?;
    ensure!(
        found.code == Some(0),
        "the history in {} lacks release {COMMIT}: in a shallow clone run `git fetch --unshallow`, and in place of \
         a source archive use a clone",
        repository.display()
    );
    let archive = git().args(["archive", COMMIT]).output()?;
    ensure!(archive.status.success(), "git archive failed: {}", String::from_utf8_lossy(&archive.stderr));
    let _ = fs::remove_dir_all(destination);
    tar::Archive::new(&archive.stdout[..])
        .unpack(destination)
        .with_context(|| format!("unpacking into {}", destination.display()))
}

#[test]
fn a_history_without_the_release_is_named_with_the_fix() -> Result<()> {
    let clone = tempfile::tempdir()?;
    Command::new("git").arg("init").arg(clone.path()).read()?;
    let error = export(clone.path(), &clone.path().join("source")).unwrap_err().to_string();
    assert!(error.contains(COMMIT) && error.contains("git fetch --unshallow"), "{error}");
    Ok(())
}
