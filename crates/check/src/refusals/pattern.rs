//! Log lines with `*` for what varies, and the search for all of them at once.

use std::collections::BTreeSet;

use aho_corasick::AhoCorasick;
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(untagged)]
pub enum Patterns {
    One(String),
    Many(Vec<String>),
}

impl Default for Patterns {
    fn default() -> Self {
        Self::Many(Vec::new())
    }
}

impl Patterns {
    fn all(&self) -> &[String] {
        match self {
            Self::One(pattern) => std::slice::from_ref(pattern),
            Self::Many(patterns) => patterns,
        }
    }

    pub fn example(&self) -> Option<String> {
        Some(self.all().first()?.replace('*', "…"))
    }

    pub fn matches(&self, line: &str) -> bool {
        self.all().iter().any(|pattern| find(pattern, &line.to_ascii_lowercase()).is_some())
    }
}

/// Where a pattern starts in a line of lower case.
fn find(pattern: &str, line: &str) -> Option<usize> {
    let (mut start, mut done) = (None, 0);
    for piece in pattern.to_ascii_lowercase().split('*') {
        let at = done + line[done..].find(piece)?;
        (start, done) = (start.or(Some(at)), at + piece.len());
    }
    start
}

pub struct Index<T> {
    /// The longest piece of each pattern.
    pieces: AhoCorasick,
    patterns: Vec<(&'static str, T)>,
}

pub struct Hit<T> {
    pub item: T,
    pub start: usize,
    /// Of the pattern: the longer, the more telling.
    pub length: usize,
}

impl<T: Copy> Index<T> {
    pub fn new(items: impl Iterator<Item = (&'static Patterns, T)>) -> Self {
        let patterns: Vec<(&str, T)> = items
            .flat_map(|(patterns, item)| patterns.all().iter().map(move |text| (&**text, item)))
            .collect();
        let longest = patterns.iter().filter_map(|(text, _)| text.split('*').max_by_key(|piece| piece.len()));
        let pieces = AhoCorasick::builder().ascii_case_insensitive(true).build(longest);
        Self { pieces: pieces.expect("a few hundred patterns fit"), patterns }
    }

    pub fn search(&self, line: &str) -> Vec<Hit<T>> {
        let candidates: BTreeSet<usize> =
            self.pieces.find_overlapping_iter(line).map(|found| found.pattern().as_usize()).collect();
        let hit = |n: usize| {
            let (pattern, item) = self.patterns[n];
            Some(Hit { item, start: find(pattern, &line.to_ascii_lowercase())?, length: pattern.len() })
        };
        candidates.into_iter().filter_map(hit).collect()
    }
}
