//! The tree that YAML, INI and Terraform are all read into. Each value remembers where it came from.

use std::path::Path;
use std::rc::Rc;

use crate::source::Span;

/// Stands, in the text of a template, for a part that could not be evaluated.
pub const GAP: &str = "__not_evaluated__";
/// The key that marks a map to which a template or a command line may add others.
pub const MORE_KEYS: &str = "__more_keys__";

#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    Written(Span),
    /// Supplied by this product, such as "RKE2".
    Default(Rc<str>),
    Assumed,
    /// Concluded from a live cluster, in this way.
    Seen(&'static str),
}

impl Origin {
    pub fn default_of(product: &str) -> Self {
        Self::Default(product.into())
    }

    /// The file that it is written in; empty if there is none.
    pub fn path(&self) -> &Path {
        self.span().map_or(Path::new(""), |at| &at.source.path)
    }

    pub fn span(&self) -> Option<&Span> {
        match self {
            Self::Written(span) => Some(span),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Syntax {
    Yaml,
    /// Inside `{ }`, which includes JSON.
    YamlFlow,
    Hcl,
    Ini,
}

/// Where a key and its value are written. A value's origin may lie elsewhere, behind a variable.
#[derive(Clone, Debug, PartialEq)]
pub struct Slot {
    pub key: Span,
    pub value: Span,
    pub syntax: Syntax,
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub key: Rc<str>,
    pub value: Value,
    pub slot: Option<Slot>,
}

#[derive(Clone, Debug)]
pub enum Data {
    Null,
    Bool(bool),
    /// As written, since version 1.30 is not 1.3.
    Number(Rc<str>),
    Text(Rc<str>),
    List(Rc<[Value]>),
    /// In order. Of repeated keys the last counts.
    Map(Rc<[Entry]>),
    /// `partial` is what is known all the same: text with gaps, or the first items of a list.
    Unknown {
        why: Rc<str>,
        partial: Option<Rc<Value>>,
    },
}

#[derive(Clone, Debug)]
pub struct Value {
    pub data: Data,
    pub origin: Origin,
}

impl Value {
    pub fn new(data: Data, origin: &Origin) -> Self {
        Self { data, origin: origin.clone() }
    }

    pub fn string(text: &str, origin: &Origin) -> Self {
        Self::new(Data::Text(text.into()), origin)
    }

    pub fn list(items: impl IntoIterator<Item = Value>, origin: &Origin) -> Self {
        Self::new(Data::List(items.into_iter().collect()), origin)
    }

    pub fn map<K: Into<Rc<str>>>(pairs: impl IntoIterator<Item = (K, Value)>, origin: &Origin) -> Self {
        let entries = pairs.into_iter().map(|(key, value)| Entry { key: key.into(), value, slot: None });
        Self::new(Data::Map(entries.collect()), origin)
    }

    pub fn unknown(why: &str, origin: &Origin) -> Self {
        Self::new(Data::Unknown { why: why.into(), partial: None }, origin)
    }

    pub fn partly_known(why: &str, partial: Value) -> Self {
        let origin = partial.origin.clone();
        Self { data: Data::Unknown { why: why.into(), partial: Some(Rc::new(partial)) }, origin }
    }

    pub fn why_unknown(&self) -> Option<&str> {
        match &self.data {
            Data::Unknown { why, .. } => Some(why),
            _ => None,
        }
    }

    /// The value, or as much of it as is known.
    pub fn known_part(&self) -> &Value {
        match &self.data {
            Data::Unknown { partial: Some(partial), .. } => partial,
            _ => self,
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(self.data, Data::Null)
    }

    pub fn is_map(&self) -> bool {
        matches!(self.data, Data::Map(_))
    }

    /// The text of any scalar.
    pub fn text(&self) -> Option<&str> {
        match &self.data {
            Data::Text(text) | Data::Number(text) => Some(text),
            Data::Bool(flag) => Some(if *flag { "true" } else { "false" }),
            _ => None,
        }
    }

    pub fn flag(&self) -> Option<bool> {
        match self.text()?.trim().to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "y" | "1" => Some(true),
            "false" | "no" | "off" | "n" | "0" => Some(false),
            _ => None,
        }
    }

    /// Neither false nor empty, as a chart's `if` has it.
    pub fn is_on(&self) -> bool {
        match self.text() {
            Some(text) => !text.is_empty() && self.flag() != Some(false),
            None => !self.items().is_empty() || !self.entries().is_empty() || self.why_unknown().is_some(),
        }
    }

    pub fn items(&self) -> &[Value] {
        match &self.data {
            Data::List(items) => items,
            _ => &[],
        }
    }

    /// The items of a list; any other value but null is a list of one.
    pub fn one_or_many(&self) -> &[Value] {
        match &self.data {
            Data::List(items) => items,
            Data::Null => &[],
            _ => std::slice::from_ref(self),
        }
    }

    pub fn entries(&self) -> &[Entry] {
        match &self.data {
            Data::Map(entries) => entries,
            _ => &[],
        }
    }

    pub fn entry(&self, key: &str) -> Option<&Entry> {
        self.entries().iter().rfind(|entry| &*entry.key == key)
    }

    /// The value under a key. Whatever lies inside an unknown value is unknown.
    pub fn get(&self, key: &str) -> Option<&Value> {
        if self.why_unknown().is_some() { Some(self) } else { self.entry(key).map(|entry| &entry.value) }
    }

    /// The value at a dotted path, unless it is null.
    pub fn at(&self, path: &str) -> Option<&Value> {
        path.split('.').try_fold(self, Self::get).filter(|value| !value.is_null())
    }

    /// The text at a dotted path, or nothing.
    pub fn text_at(&self, path: &str) -> &str {
        self.at(path).and_then(Self::text).unwrap_or("")
    }

    pub fn items_at(&self, path: &str) -> &[Value] {
        self.at(path).map_or(&[], Self::items)
    }

    /// The origin of the value at a path, or else of this one.
    pub fn origin_at(&self, path: &str) -> Origin {
        self.at(path).unwrap_or(self).origin.clone()
    }

    /// This value as the only one in a tree, at a dotted path.
    pub fn nested(self, path: &str) -> Value {
        let origin = self.origin.clone();
        path.rsplitn(crate::limits::DEPTH, '.').fold(self, |inner, key| Self::map([(key, inner)], &origin))
    }

    /// The value as JSON, unless a part of it is unknown.
    pub fn to_json(&self) -> Option<serde_json::Value> {
        Some(match &self.data {
            Data::Null => serde_json::Value::Null,
            Data::Bool(flag) => (*flag).into(),
            Data::Number(text) => serde_json::from_str(text).unwrap_or_else(|_| (**text).into()),
            Data::Text(text) => (**text).into(),
            Data::List(items) => items.iter().map(Self::to_json).collect::<Option<_>>()?,
            Data::Map(entries) => serde_json::Value::Object(
                entries
                    .iter()
                    .map(|e| Some((e.key.to_string(), e.value.to_json()?)))
                    .collect::<Option<_>>()?,
            ),
            Data::Unknown { .. } => return None,
        })
    }

    /// A copy in which `change` has replaced some strings. Those can no longer be edited where they are written.
    pub fn map_text(&self, change: &impl Fn(&str) -> Option<String>) -> Value {
        let entry = |entry: &Entry| {
            let value = entry.value.map_text(change);
            Entry {
                key: entry.key.clone(),
                slot: entry.slot.clone().filter(|_| value.text() == entry.value.text()),
                value,
            }
        };
        let data = match &self.data {
            Data::Text(text) => change(text).map_or(self.data.clone(), |new| Data::Text(new.into())),
            Data::List(items) => Data::List(items.iter().map(|item| item.map_text(change)).collect()),
            Data::Map(entries) => Data::Map(entries.iter().map(entry).collect()),
            other => other.clone(),
        };
        Self::new(data, &self.origin)
    }

    /// Every value that is not a map with entries, by its dotted path.
    pub fn leaves(&self) -> Vec<(String, &Value)> {
        let (mut leaves, mut pending) = (Vec::new(), vec![(String::new(), self)]);
        while let Some((path, value)) = pending.pop() {
            let below = |key: &str| {
                let path = &path[..path.floor_char_boundary(crate::limits::DEPTH * 4)];
                if path.is_empty() { key.to_owned() } else { format!("{path}.{key}") }
            };
            pending.extend(value.entries().iter().rev().map(|entry| (below(&entry.key), &entry.value)));
            if !value.is_map() && !value.is_null() {
                leaves.push((path, value));
            }
        }
        leaves
    }

    /// Whether the tree has at most `budget` values and `depth` levels. Stops counting as soon as it has not.
    pub fn fits(&self, budget: &mut usize, depth: usize) -> bool {
        let weight = 1 + self.text().map_or(0, |text| text.len() / 64);
        if *budget < weight || depth == 0 {
            return false;
        }
        *budget -= weight;
        let known = self.known_part();
        let mut children = known.items().iter().chain(known.entries().iter().map(|entry| &entry.value));
        children.all(|child| child.fits(budget, depth - 1))
    }
}
