//! Patterns of DNS names, in Cilium's syntax.
//!
//! A lone `*` is every name, and a leading `**.` is one or more labels. Any other `*` is a run of characters within
//! one label.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::hash;

pub const LONGEST_NAME: usize = 253;
const ANY_NAME: &str = "*";
const ANY_LABELS: &str = "**.";

/// In lower case, and without a final dot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Pattern(Box<str>);

impl Pattern {
    pub fn new(text: &str) -> Option<Self> {
        let text = canonical(text.trim());
        let is_valid = (1..=LONGEST_NAME).contains(&text.len())
            && text.bytes().all(|byte| is_in_a_label(byte) || b".*".contains(&byte));
        let text = match text.trim_start_matches('*') {
            "" => ANY_NAME.into(),
            rest if text.starts_with("**") && rest.starts_with('.') => format!("**{rest}"),
            _ => text,
        };
        is_valid.then(|| Self(text.into()))
    }

    fn matches(&self, name: &str) -> bool {
        let (is_open, pattern) = self.0.strip_prefix(ANY_LABELS).map_or((false, &*self.0), |it| (true, it));
        let mut labels = name.rsplit('.');
        let mut globs = pattern.rsplit('.');
        &*self.0 == ANY_NAME
            || (globs.all(|glob| labels.next().is_some_and(|label| matches_label(glob, label)))
                && labels.clone().next().is_some() == is_open
                && labels.all(|label| !label.is_empty() && label.bytes().all(is_in_a_label)))
    }
}

/// The form in which names are matched.
pub fn canonical(name: &str) -> String {
    name.strip_suffix('.').unwrap_or(name).to_ascii_lowercase()
}

/// Stands for a name in the BPF maps.
pub fn name_id(name: &str) -> u64 {
    hash::of_words([name])
}

fn is_in_a_label(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-_".contains(&byte)
}

fn matches_label(glob: &str, label: &str) -> bool {
    let Some((first, rest)) = glob.split_once('*') else { return glob == label };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = label.strip_prefix(first).and_then(|label| label.strip_suffix(last));
    let remainder = between.and_then(|between| {
        middle.split('*').try_fold(between, |text, piece| Some(text.split_once(piece)?.1))
    });
    remainder.is_some() && label.bytes().all(is_in_a_label)
}

/// Matches the names that any of its patterns does.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Patterns(Arc<BTreeSet<Pattern>>);

impl FromIterator<Pattern> for Patterns {
    fn from_iter<I: IntoIterator<Item = Pattern>>(patterns: I) -> Self {
        Self(Arc::new(patterns.into_iter().collect()))
    }
}

impl Patterns {
    pub fn any() -> Self {
        [Pattern(ANY_NAME.into())].into_iter().collect()
    }

    pub fn union<'a>(all: impl IntoIterator<Item = &'a Self>) -> Self {
        all.into_iter().flat_map(|patterns| patterns.0.iter().cloned()).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `name` must be [`canonical`].
    pub fn matches(&self, name: &str) -> bool {
        self.0.iter().any(|pattern| pattern.matches(name))
    }

    /// Stands for them in the BPF maps. It depends on nothing else, so entries outlive changes and restarts.
    pub fn id(&self) -> u64 {
        hash::of_words(self.0.iter().map(|pattern| &*pattern.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_stay_within_their_labels() {
        for (pattern, matching, others) in [
            ("Example.com.", "example.com", "www.example.com myexample.com example.com.evil com"),
            ("*.example.com", "www.example.com _x-1.example.com", "example.com a.b.example.com"),
            ("**.example.com", "a.example.com a.b.example.com", r"example.com aexample.com a\.example.com"),
            ("*example.com", "example.com myexample.com", "www.example.com"),
            ("s3*.*-a*t-1.aws", "s3.us-at-1.aws s3x.us-ast-1.aws", "s3.us-a-1.aws s4.us-at-1.aws"),
            ("a*a.io", "aa.io aba.io", "a.io"),
            ("**.", r"a.b.c localhost odd\032name", ""),
        ] {
            let pattern = Pattern::new(pattern).unwrap();
            assert!(matching.split(' ').all(|name| pattern.matches(name)), "{pattern:?}");
            assert!(!others.split_whitespace().any(|name| pattern.matches(name)), "{pattern:?}");
        }
        assert_eq!(["", ".", "a b", "https://a.io", &"a".repeat(256)].map(Pattern::new), [const { None }; 5]);
    }

    #[test]
    fn globs_agree_with_a_backtracking_matcher() {
        fn naive(glob: &[u8], label: &[u8]) -> bool {
            match glob.split_first() {
                None => label.is_empty(),
                Some((b'*', rest)) => (0..=label.len()).any(|skip| naive(rest, &label[skip..])),
                Some((byte, rest)) => label.first() == Some(byte) && naive(rest, &label[1..]),
            }
        }
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let [glob, label]: [String; 2] = ["ab*", "ab"]
                .map(|of| (0..rng.u8(..7)).filter_map(|_| rng.choice(of.bytes())).map(char::from).collect());
            assert_eq!(
                matches_label(&glob, &label),
                naive(glob.as_bytes(), label.as_bytes()),
                "{glob} {label}"
            );
        }
    }
}
