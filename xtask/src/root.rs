//! Becoming root. Cargo itself never runs under sudo, so the build stays the user's.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Result;
use bootlace_lab::artifacts::PREBUILT;
use bootlace_lab::tools;

pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

/// The words to put before a program so that it runs as root, with the variables that the lab reads.
pub fn sudo() -> Vec<String> {
    let kept = format!(
        "--preserve-env={PREBUILT},BOOTLACE_LAB,BOOTLACE_LAB_PATIENCE,BOOTLACE_CHECK,BOOTLACE_SEED,\
         BOOTLACE_SOAK_MINUTES,CARGO_TARGET_DIR,CARGO_MANIFEST_DIR,RUST_BACKTRACE,RUST_TEST_THREADS,CI,\
         GOMAXPROCS,http_proxy,https_proxy,no_proxy,HTTP_PROXY,HTTPS_PROXY,NO_PROXY"
    );
    [vec!["sudo".into(), kept], with_tools()].concat()
}

/// The words to put before a program so that it has the lab's tools on its `PATH`.
pub fn with_tools() -> Vec<String> {
    vec!["env".into(), format!("PATH={}", tools::path().display())]
}

/// This program, to run as root.
pub fn myself() -> Result<Command> {
    let sudo = sudo();
    let mut command = Command::new(&sudo[0]);
    command.args(&sudo[1..]).arg(env::current_exe()?);
    Ok(command)
}

/// Runs the same command line again as root, with these variables, now that everything is built.
pub fn again(variables: &[(&str, &str)]) -> Result<()> {
    let mut command = if is_root() { Command::new(env::current_exe()?) } else { myself()? };
    Err(command.args(env::args_os().skip(1)).envs(variables.iter().copied()).exec().into())
}
