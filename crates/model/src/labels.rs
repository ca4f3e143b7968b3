//! Labels, and the selectors that match them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Keys and values packed into one string, sorted by key, since an agent holds the labels of every pod.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Labels(Box<str>);

/// The API server allows this in no label.
const SEPARATOR: char = '\0';

impl Labels {
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        let mut words = self.0.split_terminator(SEPARATOR);
        std::iter::from_fn(move || words.next().zip(words.next()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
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
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "Value")]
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

/// Kubernetes' own form of a selector.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct LabelSelector {
    match_labels: Option<BTreeMap<Box<str>, Box<str>>>,
    match_expressions: Option<Vec<Expression>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Expression {
    key: Box<str>,
    operator: String,
    values: Option<Vec<Box<str>>>,
}

impl LabelSelector {
    pub const OPERATORS: &str = "In, NotIn, Exists or DoesNotExist";

    /// Fails with the operator that is unknown.
    pub fn compile(self) -> Result<Selector, String> {
        let labels = self.match_labels.into_iter().flatten();
        let equalities = labels.map(|(key, value)| Ok(Requirement { key, test: Test::In(vec![value]) }));
        let expressions =
            self.match_expressions.into_iter().flatten().map(|Expression { key, operator, values }| {
                let test = match &*operator {
                    "In" => Test::In(values.unwrap_or_default()),
                    "NotIn" => Test::NotIn(values.unwrap_or_default()),
                    "Exists" => Test::Exists,
                    "DoesNotExist" => Test::DoesNotExist,
                    _ => return Err(operator),
                };
                Ok(Requirement { key, test })
            });
        equalities.chain(expressions).collect::<Result<_, _>>().map(Selector)
    }
}

/// The chart's values take that form, or plain labels as in a pod's `nodeSelector`.
impl TryFrom<Value> for Selector {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let selector = match Deserialize::deserialize(&value) {
            Ok(match_labels) => LabelSelector { match_labels, match_expressions: None },
            Err(_) => LabelSelector::deserialize(&value).map_err(|error| {
                format!("{value} is no selector ({error}); give labels, matchLabels or matchExpressions")
            })?,
        };
        selector.compile().map_err(|operator| format!("{operator:?} is not {}", LabelSelector::OPERATORS))
    }
}

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|Requirement { key, test }| test.passes(labels.get(key)))
    }
}

impl Test {
    pub fn passes(&self, value: Option<&str>) -> bool {
        let is_among = |values: &[Box<str>]| values.iter().any(|other| value == Some(other));
        match self {
            Self::In(values) => is_among(values),
            Self::NotIn(values) => !is_among(values),
            Self::Exists => value.is_some(),
            Self::DoesNotExist => value.is_none(),
        }
    }

    pub fn negated(self) -> Self {
        match self {
            Self::In(values) => Self::NotIn(values),
            Self::NotIn(values) => Self::In(values),
            Self::Exists => Self::DoesNotExist,
            Self::DoesNotExist => Self::Exists,
        }
    }
}

#[test]
fn empty_values_and_odd_text_keep_their_keys() {
    let labels = Labels::from_iter([("z", ""), ("a", "x\0y"), ("m", "a")]);
    assert_eq!(Vec::from_iter(labels.iter()), [("a", "xy"), ("m", "a"), ("z", "")]);
    assert_eq!((labels.get("z"), labels.get("xy")), (Some(""), None));
}
