//! Labels, and the selectors that match them.

use std::collections::BTreeMap;

/// Keys and values packed into one string, sorted by key, since an agent holds the labels of every pod.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Labels(Box<str>);

/// The API server allows this in no label.
const SEPARATOR: char = '\0';

impl Labels {
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        let mut words = self.0.split_terminator(SEPARATOR);
        std::iter::from_fn(move || words.next().zip(words.next()))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.iter().find_map(|(other, value)| (other == key).then_some(value))
    }
}

impl<K: AsRef<str> + Ord, V: AsRef<str>> FromIterator<(K, V)> for Labels {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        let mut text = String::new();
        for (key, value) in BTreeMap::from_iter(pairs) {
            for word in [key.as_ref(), value.as_ref()] {
                text.extend(word.split(SEPARATOR));
                text.push(SEPARATOR);
            }
        }
        Self(text.into())
    }
}

/// Matches the labels that meet all of its requirements. With none, it matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Selector(pub Vec<Requirement>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Requirement {
    pub key: Box<str>,
    pub test: Test,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Test {
    In(Vec<Box<str>>),
    NotIn(Vec<Box<str>>),
    Exists,
    DoesNotExist,
}

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|Requirement { key, test }| {
            let value = labels.get(key);
            let is_among = |values: &[Box<str>]| values.iter().any(|other| value == Some(other));
            match test {
                Test::In(values) => is_among(values),
                Test::NotIn(values) => !is_among(values),
                Test::Exists => value.is_some(),
                Test::DoesNotExist => value.is_none(),
            }
        })
    }
}

#[test]
fn empty_values_and_odd_text_keep_their_keys() {
    let labels = Labels::from_iter([("z", ""), ("a", "x\0y"), ("m", "a")]);
    assert_eq!(Vec::from_iter(labels.iter()), [("a", "xy"), ("m", "a"), ("z", "")]);
    assert_eq!((labels.get("z"), labels.get("xy")), (Some(""), None));
}
