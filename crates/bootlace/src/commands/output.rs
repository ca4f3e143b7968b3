//! Output for terminals and scripts.

use std::io::{self, Write};
use std::process::ExitCode;

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

impl Format {
    /// Prints a command's result, and gives the exit code for its verdict.
    pub fn conclude(
        self,
        lines: &[String],
        data: &impl serde::Serialize,
        passed: bool,
    ) -> anyhow::Result<ExitCode> {
        let text = match self {
            Self::Text => lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n"),
            Self::Json => serde_json::to_string_pretty(data)?,
        };
        match writeln!(io::stdout(), "{text}") {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }),
        }
    }
}

/// Shows progress. A terminal that has gone must not stop a command from cleaning up.
pub fn note(line: &str) {
    let _ = writeln!(io::stderr(), "{}", printable(line));
}

/// Escapes control characters, so that text from the cluster cannot drive the terminal.
pub fn printable(line: &str) -> String {
    let escape = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.to_string() };
    line.chars().map(escape).collect()
}

#[test]
fn control_characters_are_escaped() {
    assert_eq!(printable("a\x1b[2J\nb"), "a\\u{1b}[2J\\nb");
}
