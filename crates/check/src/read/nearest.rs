//! Things that files refer to by name alone, found by how near they are in the folder tree.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::value::Value;

/// More definitions than this of one name in one folder are not compared.
const COMPARED: usize = 16;

#[derive(Default)]
pub struct Nearest(BTreeMap<(String, PathBuf), Vec<Value>>);

impl Nearest {
    pub fn add(&mut self, name: &str, value: &Value) {
        self.0.entry((name.to_owned(), value.origin.path().to_owned())).or_default().push(value.clone());
    }

    /// The definitions in the deepest folder around `from` that has any.
    pub fn all(&self, name: &str, from: &Path) -> Vec<&Value> {
        let within = |dir: &Path| -> Vec<&Value> {
            let found = self.0.range((name.to_owned(), dir.to_owned())..);
            let found = found.take_while(|((own, path), _)| own == name && path.starts_with(dir));
            found.flat_map(|(_, values)| values).take(COMPARED).collect()
        };
        from.ancestors().map(within).find(|found| !found.is_empty()).unwrap_or_default()
    }

    /// The nearest definition; unknown if equally near ones differ.
    pub fn agreed(&self, name: &str, from: &Path) -> Option<Value> {
        let all = self.all(name, from);
        let (first, others) = all.split_first()?;
        let agrees = others.iter().all(|other| other.text().is_some() && other.text() == first.text());
        Some(if agrees {
            (*first).clone()
        } else {
            Value::unknown("the files give it several values", &first.origin)
        })
    }
}
