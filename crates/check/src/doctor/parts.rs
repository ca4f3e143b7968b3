//! Tells apart what people paste into one file.

use std::ops::Range;

#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Yaml,
    Json,
    Description,
    Log,
}

/// The outermost keys of Kubernetes objects whose values may have spaces, as a log line's do.
const PROSE_KEYS: [&str; 2] = ["message", "note"];

/// Cuts pasted output into its parts, by how their lines begin.
pub fn parts(text: &str) -> Vec<(Part, Range<usize>)> {
    let mut parts: Vec<(Part, Range<usize>)> = Vec::new();
    let (mut at, mut has_version) = (0, false);
    for line in text.split_inclusive('\n') {
        let current = parts.last().map_or(Part::Log, |(part, _)| *part);
        let key = line
            .split_once(':')
            .filter(|(_, rest)| rest.is_empty() || rest.starts_with([' ', '\n']))
            .map_or("", |(key, _)| key);
        let is_key = |first: fn(char) -> bool| {
            key.starts_with(first) && key.chars().all(|c| c.is_alphanumeric() || " -".contains(c))
        };
        // `cp: cannot create` is no field, though it parses as one.
        let rest = line.get(key.len() + 1..).unwrap_or("").trim();
        let is_value =
            !rest.contains(' ') || rest.starts_with(['{', '[', '"', '\'']) || PROSE_KEYS.contains(&key);
        let is_field = is_key(char::is_lowercase) && !key.contains(' ') && key != "error" && is_value;
        let is_inner = line.starts_with([' ', '\t', '\n', '#']);
        let is_json_object = line.starts_with("{\"apiVersion\"") || line.starts_with("{\"kind\"");
        let (part, begins) = match current {
            Part::Json
                if !text[..at].ends_with("\n}\n")
                    && !is_json_object
                    && (is_inner || line.starts_with('}')) =>
            {
                (Part::Json, false)
            }
            _ if line.trim_end() == "{" || is_json_object => (Part::Json, true),
            _ if line.starts_with("Name:  ") => (Part::Description, true),
            Part::Yaml if key == "apiVersion" => (Part::Yaml, has_version),
            Part::Yaml if line.starts_with("---") => (Part::Log, true),
            Part::Yaml if is_inner || line.starts_with("- ") || is_field => (Part::Yaml, false),
            _ if matches!(key, "apiVersion" | "kind" | "items" | "metadata") => (Part::Yaml, true),
            Part::Description if is_inner || is_key(char::is_uppercase) => (Part::Description, false),
            _ => (Part::Log, current != Part::Log),
        };
        has_version = key == "apiVersion" || (has_version && !begins);
        match parts.last_mut().filter(|_| !begins) {
            Some((_, range)) => range.end += line.len(),
            None => parts.push((part, at..at + line.len())),
        }
        at += line.len();
    }
    parts
}
