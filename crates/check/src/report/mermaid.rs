//! `--graph mermaid`: the boot graph, with what is never reached in red.

use std::collections::BTreeSet;
use std::fmt::Write;

use crate::boot::graph::{Graph, Step};
use crate::redact::clean;

fn label(text: &str) -> String {
    let escape = |c: char| {
        if c.is_alphanumeric() || " .,:'/()-_".contains(c) {
            c.to_string()
        } else {
            format!("#{};", u32::from(c))
        }
    };
    clean(text).replace('`', "").chars().map(escape).collect()
}

/// An arrow leads from a step to one that it waits for; dotted where it is one of several ways.
pub fn render(graphs: &[(String, Graph)]) -> String {
    let mut out = "flowchart TD\n  classDef stuck fill:#fde2e1,stroke:#c0392b,color:#000\n".to_owned();
    for (c, (name, graph)) in graphs.iter().enumerate() {
        let reached = graph.reached();
        let id =
            |step: &Step| graph.steps.keys().position(|known| known == step).map(|n| format!("c{c}s{n}"));
        let mut lines = Vec::new();
        let mut edges = BTreeSet::new();
        for (n, (step, ways)) in graph.steps.iter().enumerate() {
            lines.push(format!(
                "c{c}s{n}[\"{}\"]{}",
                label(&ways.title),
                if reached.contains(step) { "" } else { ":::stuck" }
            ));
            let arrow = if ways.ways.len() > 1 { "-.->" } else { "-->" };
            for need in ways.ways.iter().flatten() {
                edges.insert(match (id(&need.on), &need.fault) {
                    (Some(to), _) => format!("c{c}s{n} {arrow}|\"{}\"| {to}", label(&need.because)),
                    (None, fault) => {
                        let why = fault.as_ref().map_or("never", |(_, finding)| &finding.message);
                        format!("c{c}s{n} {arrow} c{c}x{n}([\"{}\"]):::stuck", label(why))
                    }
                });
            }
        }
        let body: String = lines.into_iter().chain(edges).map(|line| format!("    {line}\n")).collect();
        let _ = write!(out, "  subgraph c{c}[\"{}\"]\n{body}  end\n", label(name));
    }
    out
}
