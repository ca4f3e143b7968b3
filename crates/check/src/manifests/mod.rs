//! Kubernetes objects from files, for commands that need the objects themselves.
//!
//! A repository holds templates and broken files too. They are no error here: the caller knows which matter.

mod outline;

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use crate::files::Files;
use crate::source::{Source, Span};
use crate::syntax::yaml;
use crate::value::Value;
use crate::{Error, limits};

const EXTENSIONS: [&str; 10] =
    ["yaml", "yml", "json", "j2", "jinja", "jinja2", "gotmpl", "tmpl", "tpl", "tftpl"];
/// Text with none of these holds no object, not even a misspelt one.
const KEYS: [&str; 3] = ["apiVersion", "kind", "podSelector"];

pub struct Manifest {
    /// `FILE:LINE`, or a file or folder.
    pub place: String,
    /// Of an unread one, only the fields that are plain to see: its kind, name, namespace and selector.
    pub object: serde_json::Value,
    pub unread: Option<Unread>,
}

pub struct Unread {
    pub cause: String,
    /// `None` if not even that could be read.
    pub text: Option<String>,
}

/// Every object in the YAML and JSON files at `paths`, with lists replaced by their items.
pub fn manifests(working_dir: &Path, paths: &[PathBuf]) -> Result<Vec<Manifest>, Error> {
    let files = Files::find(working_dir, paths)?;
    let is_manifest = |path: &Path| {
        let extension = path.extension().unwrap_or_default();
        EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known)) || files.named.contains(path)
    };
    let unseen = |path: &Path, cause| Manifest {
        place: files.name(path),
        object: serde_json::Value::Null,
        unread: Some(Unread { cause, text: None }),
    };

    let mut found = Vec::new();
    for path in files.paths.iter().filter(|path| is_manifest(path)) {
        match load(files.name(path), path) {
            Ok(Some(source)) => read(&source, &mut found),
            Ok(None) => {}
            Err(cause) => found.push(unseen(path, cause.to_string())),
        }
    }
    for (path, cause) in &files.passed_over {
        let is_read_anyway = path.canonicalize().is_ok_and(|real| files.paths.contains(&real));
        if path.is_dir() || (is_manifest(path) && !files.paths.contains(path) && !is_read_anyway) {
            found.push(unseen(path, cause.clone()));
        }
    }
    Ok(found)
}

/// A dump of a cluster's objects can be as large as a snapshot. `None` is a file of something else.
fn load(name: String, path: &Path) -> io::Result<Option<Rc<Source>>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(limits::SNAPSHOT_BYTES + 1).read_to_end(&mut bytes)?;
    let source = Source::new(name, path, &bytes);
    if bytes.len() as u64 <= limits::SNAPSHOT_BYTES {
        return Ok(Some(source));
    }
    match source.text.contains("apiVersion") {
        true => Err(io::Error::other(format!(
            "it is larger than the limit of {} MiB; split it",
            limits::SNAPSHOT_BYTES >> 20
        ))),
        false => Ok(None),
    }
}

fn read(source: &Rc<Source>, found: &mut Vec<Manifest>) {
    let mut budget = limits::EXPANSION;
    for document in documents(source).filter(|part| KEYS.iter().any(|key| part.text().contains(key))) {
        match yaml::parse_part(&document, &mut budget) {
            Ok(values) => values.iter().for_each(|value| add(value, &ItemType::default(), &document, found)),
            Err(error) => found.push(unread(&error.span, &document, &error.cause)),
        }
    }
}

/// Cuts a file at each `---`, and between JSON objects, so that a broken document costs only itself.
fn documents(source: &Rc<Source>) -> impl Iterator<Item = Span> {
    let (mut starts, mut offset, mut after_json) = (vec![0], 0, false);
    let is_json = source.text.trim_start().starts_with('{');
    for line in source.text.split_inclusive('\n') {
        let is_marker = line.strip_prefix("---").is_some_and(|rest| rest.starts_with(char::is_whitespace));
        if is_marker || (after_json && line.starts_with('{') && !line.starts_with("{{")) {
            starts.push(offset);
        }
        if !line.trim().is_empty() {
            after_json = is_json && line.trim_end().ends_with('}');
        }
        offset += line.len();
    }
    starts.push(offset);
    (1..starts.len()).map(move |n| source.span(starts[n - 1]..starts[n]))
}

/// What the items of a list are. The API leaves it out of each.
#[derive(Default)]
struct ItemType<'a> {
    api_version: &'a str,
    kind: &'a str,
}

fn add(value: &Value, listed_as: &ItemType, document: &Span, found: &mut Vec<Manifest>) {
    let span = value.origin.span().unwrap_or(document);
    // The last of a repeated key counts, so the first object would vanish.
    if value.entries().iter().filter(|entry| &*entry.key == "kind").count() > 1 {
        return found.push(unread(span, span, "it has `kind` twice; put `---` between objects"));
    }
    if !value.is_map() && value.why_unknown().is_none() {
        return value.items().iter().for_each(|item| add(item, listed_as, document, found));
    }
    if let Some(items) = value.get("items").filter(|_| value.get("spec").is_none()) {
        let item_type = match value.text_at("kind").strip_suffix("List") {
            Some("") | None => ItemType::default(),
            Some(kind) => ItemType { api_version: value.text_at("apiVersion"), kind },
        };
        return add(items, &item_type, document, found);
    }

    let mut manifest = match value.to_json() {
        Some(object) => Manifest { place: place(span), object, unread: None },
        None => Manifest { object: outline::of_value(value), ..unread(span, span, "a value is encrypted") },
    };
    for (key, inherited) in [("apiVersion", listed_as.api_version), ("kind", listed_as.kind)] {
        if !inherited.is_empty() && value.text_at(key).is_empty() {
            manifest.object[key] = inherited.into();
        }
    }
    found.push(manifest);
}

fn unread(at: &Span, object: &Span, cause: &str) -> Manifest {
    let text = object.text();
    let cause = match outline::is_template(text) {
        true => "it is a template; render it first, as with `helm template`",
        false => cause,
    };
    let unread = Unread { cause: cause.into(), text: Some(text.into()) };
    Manifest { place: place(at), object: outline::of_text(text), unread: Some(unread) }
}

fn place(span: &Span) -> String {
    format!("{}:{}", span.source.name, span.line())
}
