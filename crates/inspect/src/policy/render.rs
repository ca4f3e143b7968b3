//! The verdict in words.

use std::fmt;

use super::answer::{Answer, Party, Path};
use crate::text::{count, some_of};

/// A Service can have thousands of backends, and a cluster as many nodes to enter by.
const MOST_GROUPS: usize = 8;

impl Answer {
    pub fn lines(&self) -> Vec<String> {
        let Self { allowed, from, to, port, protocol, paths, notes, .. } = self;
        let denied = paths.iter().filter(|path| !path.allowed).count();
        let verdict = if (1..paths.len()).contains(&denied) { "partly denied" } else { word(*allowed) };
        let mut lines = vec![format!("{verdict}: {from} to {to} on {port}/{protocol}")];
        match &paths[..] {
            [path] if path.service.is_none() && !path.host_port => lines.extend(details(path, "  ")),
            _ => lines.extend(self.groups()),
        }
        if verdict == "partly denied" && paths[0].service.is_some() {
            lines.push(
                "note: each connection gets a backend at random, so some work and others time out".into(),
            );
        }
        lines.extend(notes.iter().map(|note| format!("note: {note}")));
        lines
    }

    /// Backends that fare alike are named together.
    fn groups(&self) -> Vec<String> {
        let mut groups: Vec<(&Path, Vec<String>)> = Vec::new();
        let mut others = 0;
        for path in &self.paths {
            match groups.iter().position(|(first, _)| is_alike(first, path)) {
                Some(place) => groups[place].1.push(path.server.to_string()),
                None if groups.len() < MOST_GROUPS => groups.push((path, vec![path.server.to_string()])),
                None => others += 1,
            }
        }
        let mut lines = Vec::new();
        for (path, servers) in groups {
            let servers = some_of(&Vec::from_iter(servers.iter().map(String::as_str)));
            let via = path.via.as_ref().map(|node| format!("by way of node {node} ")).unwrap_or_default();
            let through = match &path.service {
                Some(service) => format!("through Service {service} "),
                None if path.host_port => "through a hostPort ".into(),
                None => String::new(),
            };
            let (verdict, port, protocol) = (word(path.allowed), path.port, self.protocol);
            lines.push(format!("  {verdict}: {via}{through}to {servers} on {port}/{protocol}"));
            lines.extend(details(path, "    "));
        }
        lines
            .extend((others > 0).then(|| format!("  and {}; see --format json", count(others, "more path"))));
        lines
    }
}

fn is_alike(a: &Path, b: &Path) -> bool {
    (&a.via, a.port, &a.seen_as, &a.egress, &a.ingress) == (&b.via, b.port, &b.seen_as, &b.egress, &b.ingress)
}

fn details(Path { egress, seen_as, ingress, .. }: &Path, indent: &str) -> Vec<String> {
    let mut lines = vec![format!("{indent}egress:  {}: {}", word(egress.allowed), egress.reason)];
    lines.extend(seen_as.iter().map(|seen| format!("{indent}source:  {}", seen.reason)));
    lines.push(format!("{indent}ingress: {}: {}", word(ingress.allowed), ingress.reason));
    lines
}

fn word(allowed: bool) -> &'static str {
    if allowed { "allowed" } else { "denied" }
}

impl fmt::Display for Party {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address.filter(|address| address.to_string() != self.name) {
            Some(address) => write!(f, "{} ({address})", self.name),
            None => f.write_str(&self.name),
        }
    }
}
