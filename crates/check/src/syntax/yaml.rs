//! YAML and JSON, with anchors, merge keys and YAML 1.1's booleans, as Helm and Ansible read them.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use granit_parser::{Event, Parser, ScalarStyle, StructureStyle};

use crate::limits;
use crate::source::{Source, Span, SyntaxError};
use crate::value::{Data, Entry, Origin, Slot, Syntax, Value};

/// Where a stretch of the parsed text is in a file, and whether it is written there so that it can be edited.
pub type Locate<'a> = &'a dyn Fn(Range<usize>) -> (Span, bool);

/// The documents of a file.
pub fn parse(source: &Rc<Source>) -> Result<Vec<Value>, SyntaxError> {
    parse_text(&source.text, &|range| (source.span(range), true))
}

/// The documents in a part of a file. `budget` is what the aliases of all its parts may still expand to.
pub fn parse_part(part: &Span, budget: &mut usize) -> Result<Vec<Value>, SyntaxError> {
    parse_within(part.text(), &|range| (part.part(range), true), budget)
}

pub fn parse_text(text: &str, locate: Locate) -> Result<Vec<Value>, SyntaxError> {
    let mut budget = limits::EXPANSION;
    parse_within(text, locate, &mut budget)
}

fn parse_within(text: &str, locate: Locate, budget: &mut usize) -> Result<Vec<Value>, SyntaxError> {
    let mut builder =
        Builder { locate, open: Vec::new(), anchors: HashMap::new(), budget, documents: Vec::new() };
    for event in Parser::new_from_str(text) {
        let (event, span) = event.map_err(|error| {
            let at = error.marker().byte_offset().unwrap_or(0);
            let hint =
                if text.contains(":\u{a0}") { "; a colon is followed by a no-break space" } else { "" };
            SyntaxError { span: locate(at..at).0, cause: error.info() + hint }
        })?;
        let range = span.byte_range().unwrap_or(0..0);
        builder.take(event, range.clone()).map_err(|cause| SyntaxError { span: locate(range).0, cause })?;
    }
    Ok(builder.documents)
}

/// A finished value and the text that stands for it, which for an alias is not the value's own.
type Node = (Value, Range<usize>);

struct Collection {
    start: usize,
    anchor: usize,
    is_map: bool,
    flow: bool,
    nodes: Vec<Node>,
}

struct Builder<'a> {
    locate: Locate<'a>,
    open: Vec<Collection>,
    anchors: HashMap<usize, Value>,
    budget: &'a mut usize,
    documents: Vec<Value>,
}

impl Builder<'_> {
    fn take(&mut self, event: Event, range: Range<usize>) -> Result<(), String> {
        let is_map = matches!(event, Event::MappingStart { .. });
        match event {
            Event::Scalar { value, style, anchor_id, tag, .. } => {
                let data = match tag.as_deref().map(|tag| tag.suffix()) {
                    Some("str" | "unsafe") => Data::Text(value.into()),
                    Some("vault") => {
                        Data::Unknown { why: "it is encrypted with Ansible Vault".into(), partial: None }
                    }
                    _ if matches!(style, ScalarStyle::Plain { .. }) => plain(&value),
                    _ => Data::Text(value.into()),
                };
                self.finish(data, range, anchor_id);
            }
            Event::MappingStart { style, anchor_id, .. } | Event::SequenceStart { style, anchor_id, .. } => {
                if self.open.len() >= limits::DEPTH {
                    return Err(format!("it nests deeper than the limit of {} levels", limits::DEPTH));
                }
                let flow = style == StructureStyle::Flow;
                self.open.push(Collection {
                    start: range.start,
                    anchor: anchor_id,
                    is_map,
                    flow,
                    nodes: Vec::new(),
                });
            }
            Event::MappingEnd { .. } | Event::SequenceEnd { .. } => {
                let Some(Collection { start, anchor, is_map, flow, nodes }) = self.open.pop() else {
                    return Ok(());
                };
                let end = if flow { range.end } else { nodes.last().map_or(start, |(_, last)| last.end) };
                let data = if is_map {
                    self.map(&nodes, flow)
                } else {
                    Data::List(nodes.into_iter().map(|n| n.0).collect())
                };
                self.finish(data, start..end, anchor);
            }
            Event::Alias { anchor_id, .. } => {
                let value =
                    self.anchors.get(&anchor_id).ok_or("an alias refers to the value that holds it")?;
                if !value.fits(self.budget, limits::DEPTH + 1 - self.open.len()) {
                    let (values, levels) = (limits::EXPANSION, limits::DEPTH);
                    return Err(format!(
                        "its aliases expand past the limit of {values} values or {levels} levels"
                    ));
                }
                self.attach((value.clone(), range));
            }
            _ => {}
        }
        Ok(())
    }

    fn finish(&mut self, data: Data, range: Range<usize>, anchor: usize) {
        let value = Value { data, origin: Origin::Written((self.locate)(range.clone()).0) };
        if anchor != 0 {
            self.anchors.insert(anchor, value.clone());
        }
        self.attach((value, range));
    }

    fn attach(&mut self, node: Node) {
        match self.open.last_mut() {
            Some(parent) => parent.nodes.push(node),
            None if node.0.is_null() => {}
            None => self.documents.push(node.0),
        }
    }

    fn map(&self, nodes: &[Node], flow: bool) -> Data {
        let (mut merged, mut own) = (Vec::new(), Vec::new());
        for [(key, key_range), (value, value_range)] in nodes.as_chunks().0 {
            // `{{ name }}` without quotes parses as a map whose key is a map.
            let Some(name) = key.text() else {
                return Data::Unknown { why: "it is filled in by a template".into(), partial: None };
            };
            if name == "<<" {
                // Merged entries are shared with other maps, so they are not edited through this one.
                let entries = value.one_or_many().iter().rev().flat_map(Value::entries);
                merged.extend(entries.map(|entry| Entry { slot: None, ..entry.clone() }));
                continue;
            }
            let (key_span, editable) = (self.locate)(key_range.clone());
            let syntax = if flow { Syntax::YamlFlow } else { Syntax::Yaml };
            let slot =
                editable.then(|| Slot { key: key_span, value: (self.locate)(value_range.clone()).0, syntax });
            own.push(Entry { key: name.into(), value: value.clone(), slot });
        }
        Data::Map(merged.into_iter().chain(own).collect())
    }
}

/// The meaning of a scalar without quotes.
pub fn plain(text: &str) -> Data {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Data::Null,
        "true" | "True" | "TRUE" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" => Data::Bool(true),
        "false" | "False" | "FALSE" | "no" | "No" | "NO" | "off" | "Off" | "OFF" => Data::Bool(false),
        _ if text.ends_with(|c: char| c.is_ascii_digit()) && text.parse::<f64>().is_ok() => {
            Data::Number(text.into())
        }
        _ => Data::Text(text.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Vec<Value>, SyntaxError> {
        parse(&Source::virtual_file("test.yaml", text))
    }

    #[test]
    fn own_keys_beat_merged_ones_and_earlier_merges_beat_later() {
        let documents = read("a: &a {x: 1, y: 1}\nb: &b {x: 2, z: 2}\nc:\n  y: 3\n  <<: [*a, *b]\n").unwrap();
        assert_eq!(["c.x", "c.y", "c.z"].map(|path| documents[0].text_at(path)), ["1", "3", "2"]);
    }

    #[test]
    fn bombs_are_refused() {
        let aliases: String =
            (1..30).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1)).collect();
        assert!(read(&format!("a0: &a0 x\n{aliases}")).unwrap_err().cause.contains("aliases expand"));
        assert!(
            read(&format!("{}{}", "[".repeat(100), "]".repeat(100)))
                .unwrap_err()
                .cause
                .contains("nests deeper")
        );
    }
}
