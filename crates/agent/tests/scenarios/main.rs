//! The node's logic, run on the `.txt` files in this folder. This needs neither root nor a cluster.
//!
//! A scenario is a transcript. Lines that begin with `>` are commands, which go on in lines that begin with `|`.
//! Those with `#` are comments. All others are what the command before them must print. `BOOTLACE_BLESS=1` writes
//! them, to be read in the diff. docs/testing.md lists the commands.

mod cluster;
mod host;
mod show;
mod world;

use std::path::Path;
use std::{env, fs};

use anyhow::Context;
use similar::TextDiff;

use world::World;

/// Returns the transcript with this run's output.
fn replay(transcript: &str) -> anyhow::Result<String> {
    let (mut world, mut replayed) = (World::new(), String::new());
    let mut lines =
        transcript.lines().filter(|line| line.is_empty() || line.starts_with(['>', '|', '#'])).peekable();
    while let Some(line) = lines.next() {
        replayed += &format!("{line}\n");
        let Some(mut command) = line.strip_prefix("> ").map(String::from) else { continue };
        while let Some(more) = lines.next_if(|line| line.starts_with('|')) {
            replayed += &format!("{more}\n");
            command += &format!("\n{}", &more[1..]);
        }
        replayed.extend(
            world.run(&command).with_context(|| format!("> {command}"))?.iter().map(|it| format!("{it}\n")),
        );
    }
    world.ensure_nothing_is_left()?;
    Ok(replayed)
}

#[test]
fn every_scenario_prints_what_it_says() -> anyhow::Result<()> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/scenarios");
    let paths = fs::read_dir(folder)?.flatten().map(|entry| entry.path());
    let paths: Vec<_> = paths.filter(|path| path.extension().is_some_and(|it| it == "txt")).collect();
    assert!(!paths.is_empty());
    let mut differences = String::new();
    for path in paths {
        let (name, expected) = (path.display().to_string(), fs::read_to_string(&path)?);
        let actual = replay(&expected).with_context(|| name.clone())?;
        if env::var_os("BOOTLACE_BLESS").is_some() {
            fs::write(&path, actual)?;
        } else {
            differences += &TextDiff::from_lines(&expected, &actual)
                .unified_diff()
                .header(&name, "this run")
                .to_string();
        }
    }
    assert!(differences.is_empty(), "\n{differences}");
    Ok(())
}
