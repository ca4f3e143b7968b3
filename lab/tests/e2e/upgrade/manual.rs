//! The last release's manual, read from its own pages, still describes the working tree's chart and commands.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use bootlace_lab::artifacts::Product;
use bootlace_lab::{Run, product, released, tools};
use serde_json::{Value, json};

use super::old_chart;
use crate::services::fixture::merged;

/// Each with words of its upgrade step in the changelog.
const BROKEN_ON_PURPOSE: [(&str, &str); 1] =
    [("bootlace migrate [PATH]...: default .", "`migrate` without a path")];

fn page(name: &str) -> Result<String> {
    let file = released::source().join("docs").join(name);
    fs::read_to_string(&file).with_context(|| format!("reading {}", file.display()))
}

/// The cells of each table row that begins with code.
fn rows(page: &str) -> impl Iterator<Item = Vec<&str>> {
    let rows = page.lines().filter(|line| line.starts_with("| `"));
    rows.map(|row| row.split('|').skip(1).map(|cell| cell.trim().trim_matches('`')).collect())
}

/// The names in the first column of the metrics page's tables that begin with `prefix`.
fn names_in_metrics_page(prefix: &str) -> Result<Vec<String>> {
    let page = page("metrics.md")?;
    let names = rows(&page).flat_map(|row| row[0].split("`, `")).filter(|name| name.starts_with(prefix));
    let names: Vec<_> = names.map(String::from).collect();
    ensure!(!names.is_empty(), "metrics.md names no {prefix}*");
    Ok(names)
}

pub fn metrics() -> Result<Vec<String>> {
    names_in_metrics_page("bootlace_")
}

/// The manifests, or `None` if the chart refuses the values.
fn render(chart: &Path, values: &Value) -> Result<Option<String>> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, values.to_string())?;
    let mut helm = Command::new(tools::kubernetes(tools::KUBERNETES, "helm")?);
    helm.args(["template", "--kube-version", tools::KUBERNETES, "bootlace"]).arg(chart);
    let outcome = helm.arg("--values").arg(file.path()).outcome()?;
    Ok((outcome.code == Some(0)).then_some(outcome.stdout))
}

/// `a.b.example.com/c` is `c` below `b`: only a last key with a slash has dots of its own.
fn nested(name: &str, value: Value) -> Value {
    let count = name.split('.').count() - usize::from(name.contains('/'));
    let keys: Vec<_> = name.splitn(count, '.').collect();
    keys.into_iter().rfold(value, |inner, key| json!({key: inner}))
}

/// Other settings of the same type, of which the old chart accepts at least one.
fn alternatives(default: &Value) -> Vec<Value> {
    let all = match default {
        Value::Bool(value) => json!([!value, value]),
        Value::Number(number) => json!([number.as_u64().unwrap_or(0) + 1, 1400]),
        Value::Array(_) => json!([["192.0.2.0/24"], ["192.0.2.1"], [{"name": "other"}], ["dns"]]),
        Value::Object(_) => json!([{"example": "other"}]),
        _ => json!([
            "other",
            "/other",
            "192.0.2.9",
            "192.0.2.0/24",
            "2001:db8::/64",
            "6444",
            "30s",
            "tunnel",
            "portmap",
            "Never",
            "OnDelete",
        ]),
    };
    bootlace_lab::items(&all).to_vec()
}

#[test]
#[ignore = "`cargo xtask upgrade` runs it"]
fn every_value_is_accepted_and_changes_the_manifests() -> Result<()> {
    let (page, old, new) = (page("values.md")?, old_chart(), product::chart());
    let values: Vec<(&str, Value)> = rows(&page)
        .filter(|row| !row[1].is_empty())
        .map(|row| (row[0], serde_json::from_str(row[1]).unwrap_or(json!(row[1]))))
        .collect();
    ensure!(values.len() > 50, "values.md has only {} values", values.len());
    let defaults =
        values.iter().fold(json!({}), |all, (name, value)| merged(all, nested(name, value.clone())));
    // Some values count only beside others.
    let all_features = merged(
        defaults.clone(),
        json!({
            "routingMode": "native",
            "vip": {"address": "192.0.2.100"},
            "prometheus": {"serviceMonitor": {"enabled": true}, "rules": {"enabled": true}},
            "hubble": {"metrics": {"enabled": ["drop"], "serviceMonitor": {"enabled": true}}},
        }),
    );
    let mut bases = Vec::new();
    for base in [all_features, defaults] {
        let rendered =
            |chart: &Path| render(chart, &base)?.with_context(|| format!("{chart:?} refuses {base}"));
        bases.push(([rendered(&old)?, rendered(&new)?], base));
    }

    let still_works = |name: &str, default: &Value| {
        for ([old_manifests, new_manifests], base) in &bases {
            for alternative in alternatives(default) {
                let values = merged(base.clone(), nested(name, alternative));
                let changes =
                    |chart, from: &str| anyhow::Ok(render(chart, &values)?.is_some_and(|to| to != from));
                if changes(&old, old_manifests)? && changes(&new, new_manifests)? {
                    return Ok(true);
                }
            }
        }
        anyhow::Ok(false)
    };
    for (name, default) in &values {
        ensure!(still_works(name, default)?, "no setting of {name} takes effect in both charts");
    }

    for alert in names_in_metrics_page("Bootlace")? {
        ensure!(bases[0].0[1].contains(&format!("alert: {alert}\n")), "the alert {alert} is gone");
    }
    Ok(())
}

/// Each command's words, with its help.
fn commands() -> Result<Vec<(String, String)>> {
    let page = page("commands.md")?;
    let sections = page.split("\n## `bootlace").skip(1).filter_map(|section| section.split_once('`'));
    Ok(sections.map(|(words, help)| (words.trim().into(), help.replace('`', ""))).collect())
}

pub fn commands_with_json() -> Result<Vec<String>> {
    let has_json = |help: &str| options(help).get("--format").is_some_and(|text| text.contains("json"));
    Ok(commands()?.into_iter().filter(|(_, help)| has_json(help)).map(|(words, _)| words).collect())
}

/// Each long flag and positional argument in a help text, with all that is said about it.
fn options(help: &str) -> BTreeMap<String, String> {
    let (mut options, mut current) = (BTreeMap::<String, String>::new(), None);
    for line in help.lines() {
        let (text, indent) = (line.trim_start(), line.len() - line.trim_start().len());
        if (2..=6).contains(&indent) && text.starts_with(['-', '<', '[']) {
            current = text.split_whitespace().find(|word| !word.ends_with(','));
        } else if indent == 0 && !text.is_empty() {
            current = None;
        }
        if let Some(name) = current {
            let entry = options.entry(name.into()).or_default();
            text.split_whitespace().for_each(|word| *entry += &format!("{word} "));
        }
    }
    options
}

/// What a script may rely on: the short flag, whether it takes a value, its variable, default and choices.
fn promises(text: &str) -> Vec<String> {
    let note = |label| Some(text.split_once(label)?.1.split_once(']')?.0);
    let words: Vec<_> = text.split(' ').take(3).collect();
    let short = words.first().filter(|word| word.ends_with(',')).map(|word| format!("short {word}"));
    let takes_value = words.get(1 + usize::from(short.is_some())).is_some_and(|word| word.starts_with('<'));
    // A default with spaces is prose, and the image's follows the version.
    let default = note("[default: ").filter(|value| !value.contains(' ') && !value.starts_with("localhost/"));
    let choices = note("[possible values: ").into_iter().flat_map(|values| values.split(", "));
    (short.into_iter().chain([format!("takes a value: {takes_value}")]))
        .chain(note("[env: ").map(|name| format!("variable {name}")))
        .chain(default.map(|value| format!("default {value}")))
        .chain(choices.map(|value| format!("choice {value}")))
        .collect()
}

fn required_flags(help: &str) -> Vec<&str> {
    let usage = help.lines().find(|line| line.starts_with("Usage:")).unwrap_or_default();
    usage.split(' ').filter(|word| word.starts_with("--")).collect()
}

#[test]
#[ignore = "`cargo xtask upgrade` runs it"]
fn every_command_keeps_its_flags() -> Result<()> {
    let (binary, mut lost, mut compared) = (Product::current()?.binary, Vec::new(), 0);
    for (words, old_help) in commands()? {
        let mut command = Command::new(&binary);
        let new_help = command.env_clear().args(words.split_whitespace()).arg("--help").read()?;
        let new_options = options(&new_help);
        for (name, text) in options(&old_help) {
            let kept = new_options.get(&name).map(|text| promises(text)).unwrap_or_default();
            let broken = promises(&text).into_iter().filter(|promise| !kept.contains(promise));
            lost.extend(broken.map(|promise| format!("bootlace {words} {name}: {promise}")));
            compared += 1;
        }
        let was_required = required_flags(&old_help);
        let added = required_flags(&new_help).into_iter().filter(|flag| !was_required.contains(flag));
        lost.extend(added.map(|flag| format!("bootlace {words} without {flag}")));
    }
    ensure!(compared > 100, "commands.md has only {compared} flags");
    ensure!(lost == BROKEN_ON_PURPOSE.map(|(promise, _)| promise), "these no longer hold: {lost:#?}");
    let changelog = fs::read_to_string(bootlace_lab::artifacts::workspace().join("CHANGELOG.md"))?;
    ensure!(BROKEN_ON_PURPOSE.iter().all(|(_, step)| changelog.contains(step)), "an upgrade step is missing");
    Ok(())
}
