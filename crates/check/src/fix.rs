//! Turns a finding's edits into changes of text that keep comments and layout.

use std::path::PathBuf;
use std::rc::Rc;

use crate::edit::{Edit, Place};
use crate::finding::Finding;
use crate::redact;
use crate::source::{Source, Span};
use crate::value::{Slot, Syntax};

#[derive(Clone, Debug, PartialEq)]
pub struct Patch {
    pub span: Span,
    pub text: String,
}

/// The text changes for all of a finding's edits; none unless each can be made safely.
pub fn patches(finding: &Finding) -> Vec<Patch> {
    let patches: Option<Vec<Patch>> = finding.edits.iter().map(patch).collect();
    let patches = patches.filter(|patches| patches.iter().all(|patch| !patch.span.source.is_lossy));
    patches.unwrap_or_default().into_iter().filter(|patch| patch.span.text() != patch.text).collect()
}

fn patch(edit: &Edit) -> Option<Patch> {
    match edit {
        Edit::Rename { place: Place::At(slot), key } => {
            Some(Patch { span: slot.key.clone(), text: quoted_like(slot.key.text(), key) })
        }
        Edit::Set { place: Place::At(slot), value } => replace(slot, value),
        Edit::Set { place: Place::Beside { sibling, path }, value } => insert(sibling, path, value),
        _ => None,
    }
}

fn quoted_like(old: &str, new: &str) -> String {
    match old.chars().next() {
        Some(quote @ ('"' | '\'')) if !new.starts_with('[') => format!("{quote}{new}{quote}"),
        _ => new.to_owned(),
    }
}

/// A value as HCL and JSON write it. Edits give lists as `[item]`.
fn literal(value: &str) -> String {
    match value.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(item) => format!("[\"{item}\"]"),
        None if matches!(value, "true" | "false") || value.parse::<u32>().is_ok() => value.to_owned(),
        None => format!("\"{value}\""),
    }
}

fn replace(slot: &Slot, value: &str) -> Option<Patch> {
    let old = slot.value.text();
    let between = slot.key.source.text.get(slot.key.end..slot.value.start)?;
    // An anchor's value is used elsewhere too, and a value on other lines may hold comments.
    if old.is_empty() || old.contains('\n') || !matches!(between.trim_matches([' ', '\t']), ":" | "=") {
        return None;
    }
    let text = if slot.syntax == Syntax::Hcl { literal(value) } else { quoted_like(old, value) };
    Some(Patch { span: slot.value.clone(), text })
}

fn insert(sibling: &Slot, path: &str, value: &str) -> Option<Patch> {
    let Slot { key, syntax, .. } = sibling;
    let source = &key.source;
    let keys: Vec<&str> = path.split('.').collect();
    if *syntax == Syntax::YamlFlow {
        let opening: Vec<String> =
            keys.iter().map(|new| format!("{}: ", quoted_like(key.text(), new))).collect();
        let text = format!("{}{}{}, ", opening.join("{"), literal(value), "}".repeat(keys.len() - 1));
        return Some(Patch { span: key.part(0..0), text });
    }
    let indent = key.before();
    if !indent.trim().is_empty() {
        return None;
    }
    let text = match (syntax, keys.as_slice()) {
        (Syntax::Hcl, [name]) => format!("{indent}{name} = {}\n", literal(value)),
        (Syntax::Yaml, _) => {
            let lines: Vec<String> = keys
                .iter()
                .enumerate()
                .map(|(n, name)| format!("{indent}{}{name}:", "  ".repeat(n)))
                .collect();
            format!("{} {value}\n", lines.join("\n"))
        }
        _ => return None,
    };
    let line = source.line_range(key.line());
    let ends_here = sibling.value.end <= line.end && !sibling.value.text().starts_with(['|', '>', '[', '{']);
    let (at, text) = match (ends_here && !sibling.value.text().is_empty(), line.end < source.text.len()) {
        (true, true) => (line.end + 1, text),
        (true, false) => (line.end, format!("\n{}", text.trim_end())),
        (false, _) => (line.start, text),
    };
    Some(Patch { span: source.span(at..at), text })
}

/// One file, as it is after the fixes.
pub struct FixedFile {
    source: Rc<Source>,
    patches: Vec<Patch>,
}

impl FixedFile {
    pub fn name(&self) -> &str {
        &self.source.name
    }

    pub fn path(&self) -> &PathBuf {
        &self.source.path
    }

    pub fn bytes(&self) -> Vec<u8> {
        let patches: Vec<_> =
            self.patches.iter().map(|p| (p.span.start..p.span.end, p.text.as_str())).collect();
        self.source.patched(&patches)
    }

    /// A unified diff. It has no context lines, since those could hold secrets.
    pub fn diff(&self) -> String {
        let after = Source::new("", "", &self.bytes());
        let diff = similar::TextDiff::from_lines(&self.source.text, &after.text);
        let name = self.name();
        let text = diff
            .unified_diff()
            .context_radius(0)
            .header(&format!("a/{name}"), &format!("b/{name}"))
            .to_string();
        text.lines().map(|line| redact::clean(line) + "\n").collect()
    }
}

/// The files that the unambiguous fixes change. Of two fixes that collide, the first is made.
pub fn fixed_files(findings: &[Finding]) -> Vec<FixedFile> {
    let mut files: Vec<FixedFile> = Vec::new();
    for finding in findings.iter().filter(|finding| finding.automatic) {
        let patches = patches(finding);
        let collides = |new: &Patch| {
            let mut made =
                files.iter().filter(|f| Rc::ptr_eq(&f.source, &new.span.source)).flat_map(|f| &f.patches);
            made.any(|old| old != new && old.span.start < new.span.end && new.span.start < old.span.end)
        };
        if patches.iter().any(collides) {
            continue;
        }
        for patch in patches {
            match files.iter_mut().find(|file| Rc::ptr_eq(&file.source, &patch.span.source)) {
                Some(file) if file.patches.contains(&patch) => {}
                Some(file) => file.patches.push(patch),
                None => files.push(FixedFile { source: patch.span.source.clone(), patches: vec![patch] }),
            }
        }
    }
    for file in &mut files {
        file.patches.sort_by_key(|patch| (patch.span.start, patch.span.end));
    }
    files
}
