//! The manual's generated pages: the chart's values and the commands.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use bootlace_lab::artifacts::{self, Product};
use bootlace_lab::{Run, product};

const NOTICE: &str = "`cargo xtask docs` writes this page";

pub fn write() -> Result<()> {
    Product::build("dev")
        .and_then(|product| pages(&product))?
        .into_iter()
        .try_for_each(|(page, text)| Ok(fs::write(artifacts::workspace().join(page), text)?))
}

pub fn ensure_current(product: &Product) -> Result<()> {
    for (page, text) in pages(product)? {
        let written = fs::read_to_string(artifacts::workspace().join(page)).unwrap_or_default();
        ensure!(written == text, "{page} is out of date: run `cargo xtask docs`");
    }
    Ok(())
}

fn pages(product: &Product) -> Result<[(&'static str, String); 2]> {
    let values = fs::read_to_string(product::chart().join("values.yaml"))?;
    let values = format!(
        "# Chart values\n\nBootlace needs none of these to come up. Where a value means what Cilium's does, it has \
         Cilium's name.\n[Some values](operations.md#changing-values) restart no agent.\n{NOTICE} from [values.yaml](../charts/bootlace/values.yaml).\n\n\
         | Value | Default | Meaning |\n|---|---|---|\n{}",
        value_rows(&values)
    );
    let commands = format!("# Commands\n\n{NOTICE} from `bootlace --help`.\n{}", help(&product.binary, &[])?);
    Ok([("docs/values.md", values), ("docs/commands.md", commands)])
}

/// A row for each key that has a value or a comment. The file is all maps, with its lists on one line.
fn value_rows(values: &str) -> String {
    let (mut rows, mut path, mut comment) = (String::new(), Vec::new(), Vec::new());
    for line in values.lines() {
        let text = line.trim_start();
        if let Some(words) = text.strip_prefix('#') {
            comment.push(words.trim());
            continue;
        }
        let meaning = std::mem::take(&mut comment).join(" ").replace('<', "&lt;");
        let Some((key, default)) = text.split_once(':') else { continue };
        path.truncate((line.len() - text.len()) / 2);
        path.push(key);
        let default = if default.is_empty() { String::new() } else { format!("`{}`", default.trim()) };
        if !default.is_empty() || !meaning.is_empty() {
            let cells =
                [format!("`{}`", path.join(".")), default, meaning].map(|cell| cell.replace('|', "\\|"));
            rows += &format!("| {} |\n", cells.join(" | "));
        }
    }
    rows
}

/// The help of a command, and then of each that it lists.
fn help(binary: &Path, words: &[&str]) -> Result<String> {
    // Help shows the variables that options read, and follows the terminal's width.
    let mut command = Command::new(binary);
    command.env_clear().env("COLUMNS", "100").stdin(Stdio::null()).args(words);
    let text = command.arg("--help").read()?;
    let lines: Vec<&str> = text.lines().map(str::trim_end).collect();
    let title = [&["bootlace"], words].concat().join(" ");
    let mut page = format!("\n## `{title}`\n\n```text\n{}\n```\n", lines.join("\n"));

    let listed =
        lines.iter().skip_while(|line| **line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let names = listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    for name in names.filter(|name| !["", "help"].contains(name)) {
        page += &help(binary, &[words, &[name]].concat())?;
    }
    Ok(page)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comment_belongs_to_the_key_below_it() {
        let values = "# The file.\n\na:\n  # One\n  # or | two.\n  b: \"x:y\"\n# Own.\nc:\n  d: []\n";
        let expected = "| `a.b` | `\"x:y\"` | One or \\| two. |\n| `c` |  | Own. |\n| `c.d` | `[]` |  |\n";
        assert_eq!(value_rows(values), expected);
    }
}
