//! The rules of [`super::forward`], for iptables-legacy. Its tables can only be replaced whole, under a lock that
//! its programs share, so this leaves the work to the host's own program.

use std::fs;
use std::process::Command;

use anyhow::{Context, ensure};
use bootlace_model::host::DEVICE_PREFIX;
use bootlace_model::net::Family;

use super::forward::{COMMENT_PREFIX, COMMENTS};
use crate::layout::MARK_MASQUERADE;

/// The image's own `PATH` means nothing on the host.
const PATH: &str = "/usr/sbin:/sbin:/usr/local/sbin:/usr/bin:/bin";

/// One name a line. The list is missing until the kernel loads the module.
fn tables(family: Family) -> String {
    let list = if family == Family::V4 { "ip_tables_names" } else { "ip6_tables_names" };
    fs::read_to_string(format!("/proc/thread-self/net/{list}")).unwrap_or_default()
}

pub fn is_in_use() -> bool {
    Family::BOTH.into_iter().any(|family| !tables(family).is_empty())
}

/// `None` unless the kernel has such a filter table. Running the program would make one.
pub(super) fn program(family: Family) -> Option<&'static str> {
    let program = if family == Family::V4 { "iptables-legacy" } else { "ip6tables-legacy" };
    tables(family).lines().any(|table| table == "filter").then_some(program)
}

/// Returns whether it changed anything.
pub fn open_forward_chain(family: Family) -> anyhow::Result<bool> {
    let Some(program) = program(family) else { return Ok(false) };
    let listing = run(program, &["-S", "FORWARD"])?;
    if free_position(&listing).is_none() {
        return Ok(false);
    }
    close(program)?;
    let position =
        free_position(&run(program, &["-S", "FORWARD"])?).context("the chain changed meanwhile")?;
    let (devices, mark) = (format!("{DEVICE_PREFIX}+"), format!("{MARK_MASQUERADE:#x}/{MARK_MASQUERADE:#x}"));
    let conditions: [&[&str]; 3] = [&["-i", &devices], &["-o", &devices], &["-m", "mark", "--mark", &mark]];
    for (position, (comment, condition)) in (position..).zip(COMMENTS.into_iter().zip(conditions)) {
        let action = ["-m", "comment", "--comment", comment, "-j", "ACCEPT"];
        run(program, &[&["-I", "FORWARD", &position.to_string()], condition, &action].concat())?;
    }
    Ok(true)
}

/// A host without the program has no rules of ours.
pub fn close_forward_chains() -> anyhow::Result<()> {
    let programs = Family::BOTH.into_iter().filter_map(program);
    programs.filter(|program| run(program, &["--version"]).is_ok()).try_for_each(close)
}

fn close(program: &str) -> anyhow::Result<()> {
    // The listing begins with the policy, so a line's index is its rule's number.
    let listing = run(program, &["-S", "FORWARD"])?;
    let ours: Vec<_> =
        listing.lines().enumerate().filter(|(_, rule)| rule.contains(COMMENT_PREFIX)).collect();
    ours.iter()
        .rev()
        .try_for_each(|(number, _)| run(program, &["-D", "FORWARD", &number.to_string()]).map(drop))
}

/// The number of the rule that ours must come before. `None` if they do, or the chain refuses nothing.
fn free_position(listing: &str) -> Option<usize> {
    let lines: Vec<_> = listing.lines().collect();
    let closing = lines.iter().position(|rule| refuses_everything(rule));
    let position = closing.or((lines.first() == Some(&"-P FORWARD DROP")).then_some(lines.len()))?;
    let is_reached = |comment: &&str| lines[..position].iter().any(|rule| rule.contains(comment));
    (!COMMENTS.iter().all(is_reached)).then_some(position)
}

fn refuses_everything(rule: &str) -> bool {
    let Some((conditions, target)) = rule.rsplit_once(" -j ") else { return false };
    let has_none = conditions == "-A FORWARD"
        || conditions.starts_with("-A FORWARD -m comment ") && conditions.matches(" -m ").count() == 1;
    has_none && (target == "DROP" || target.starts_with("REJECT"))
}

fn run(program: &str, arguments: &[&str]) -> anyhow::Result<String> {
    let output = Command::new(program).env("PATH", PATH).args(["--wait", "1"]).args(arguments).output();
    let output = output.with_context(|| format!("running {program}"))?;
    ensure!(output.status.success(), "{program} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
