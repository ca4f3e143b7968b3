//! One setting as it takes effect: its value, where that came from, and where to write another.

use std::net::IpAddr;
use std::rc::Rc;

use ipnet::IpNet;

use crate::edit::{Edit, Place};
use crate::net::{self, Endpoint};
use crate::value::{Data, GAP, MORE_KEYS, Origin, Value};

#[derive(Clone, Debug, PartialEq)]
pub enum State<T> {
    Known(T),
    Unset,
    /// Set to something that cannot be evaluated, or that is invalid.
    Unknown,
}

#[derive(Clone, Debug)]
pub struct Setting<T> {
    /// What the user's own files call it.
    pub name: Rc<str>,
    pub state: State<T>,
    pub origin: Origin,
    pub place: Place,
}

impl<T> Setting<T> {
    pub fn new(name: &str, state: State<T>, origin: &Origin) -> Self {
        Self { name: name.into(), state, origin: origin.clone(), place: Place::Nowhere }
    }

    pub fn known(name: &str, value: T, origin: &Origin) -> Self {
        Self::new(name, State::Known(value), origin)
    }

    pub fn unknown(name: &str) -> Self {
        Self::new(name, State::Unknown, &Origin::default_of("the cluster"))
    }

    pub fn unset(name: &str) -> Self {
        Self { state: State::Unset, ..Self::unknown(name) }
    }

    pub fn get(&self) -> Option<&T> {
        match &self.state {
            State::Known(value) => Some(value),
            _ => None,
        }
    }

    pub fn is_unset(&self) -> bool {
        matches!(self.state, State::Unset)
    }

    pub fn is_unknown(&self) -> bool {
        matches!(self.state, State::Unknown)
    }

    /// Whether the user's files give it a value.
    pub fn is_written(&self) -> bool {
        !self.is_unset() && self.origin.span().is_some()
    }

    /// The same setting in another state.
    pub fn with<U>(&self, state: State<U>) -> Setting<U> {
        Setting { name: self.name.clone(), state, origin: self.origin.clone(), place: self.place.clone() }
    }

    /// A setting computed from this one; unknown where `derive` has no answer.
    pub fn derive<U>(&self, derive: impl FnOnce(&T) -> Option<U>) -> Setting<U> {
        self.with(match &self.state {
            State::Known(value) => derive(value).map_or(State::Unknown, State::Known),
            State::Unset => State::Unset,
            State::Unknown => State::Unknown,
        })
    }

    pub fn map<U>(&self, map: impl FnOnce(&T) -> U) -> Setting<U> {
        self.derive(|value| Some(map(value)))
    }

    /// Fills in a product's default.
    pub fn or(self, default: T, product: &str) -> Self {
        if self.is_unset() {
            Self { state: State::Known(default), origin: Origin::default_of(product), ..self }
        } else {
            self
        }
    }

    pub fn or_else(self, other: impl FnOnce() -> Self) -> Self {
        if !self.is_unset() {
            return self;
        }
        let other = other();
        if other.is_unset() { self } else { other }
    }

    /// The edit that gives it this value.
    pub fn set(&self, value: impl ToString) -> Edit {
        Edit::Set { place: self.place.clone(), value: value.to_string() }
    }

    /// The edit that renames its key.
    pub fn rename(&self, key: &str) -> Edit {
        Edit::Rename { place: self.place.clone(), key: key.to_owned() }
    }
}

impl Setting<bool> {
    pub fn is_true(&self) -> bool {
        self.get() == Some(&true)
    }

    pub fn is_false(&self) -> bool {
        self.get() == Some(&false)
    }

    /// False, or not set at all.
    pub fn is_off(&self) -> bool {
        self.is_false() || self.is_unset()
    }
}

impl Setting<String> {
    pub fn is(&self, text: &str) -> bool {
        self.get().is_some_and(|value| value == text)
    }
}

impl<T> Setting<Vec<T>> {
    /// The items that are known.
    pub fn all(&self) -> &[T] {
        self.get().map_or(&[], Vec::as_slice)
    }

    pub fn unset_if_empty(self) -> Self {
        if self.get().is_some_and(Vec::is_empty) { self.with(State::Unset) } else { self }
    }
}

impl Setting<Value> {
    /// The setting as a value for another product's configuration.
    pub fn translate(&self, to: impl FnOnce(&Value) -> Option<String>) -> Self {
        match self.get() {
            Some(value) if value.why_unknown().is_none() => self.with(
                to(value).map_or(State::Unset, |text| State::Known(Value::string(&text, &self.origin))),
            ),
            _ => self.clone(),
        }
    }
}

/// Anything that settings can be looked up in, by dotted path.
pub trait Lookup {
    fn lookup(&self, path: &str) -> Setting<Value>;
}

impl Lookup for Value {
    fn lookup(&self, path: &str) -> Setting<Value> {
        let mut setting = Setting::unset(path);
        let (mut map, mut rest) = (self, path);
        loop {
            if map.why_unknown().is_some() {
                return Setting::known(path, map.clone(), &map.origin);
            }
            let (key, deeper) =
                rest.split_once('.').map_or((rest, None), |(key, deeper)| (key, Some(deeper)));
            let Some(entry) = map.entry(key) else {
                if let Some(more) = map.entry(MORE_KEYS) {
                    return Setting::known(
                        path,
                        Value::unknown("a template or a variable may set it", &more.value.origin),
                        &more.value.origin,
                    );
                }

                // New keys go after the last one-line entry, where they split no comment from its key.
                let one_line =
                    map.entries().iter().filter(|e| e.value.text().is_some_and(|t| !t.contains('\n')));
                let sibling = one_line.rev().chain(map.entries()).find_map(|entry| entry.slot.clone());
                setting.place =
                    sibling.map_or(Place::Nowhere, |sibling| Place::Beside { sibling, path: rest.into() });
                return setting;
            };
            let Some(deeper) = deeper else {
                if !entry.value.is_null() {
                    setting = Setting::known(path, entry.value.clone(), &entry.value.origin);
                }
                setting.place = entry.slot.clone().map_or(Place::Nowhere, Place::At);
                return setting;
            };
            (map, rest) = (&entry.value, deeper);
        }
    }
}

#[derive(Clone, Debug)]
enum Layer {
    Tree(Value),
    /// An installer's own setting, which it passes on under this path.
    Passed(&'static str, Setting<Value>),
}

/// Values that override one another, as Helm's do. The weakest is added first.
#[derive(Clone, Debug, Default)]
pub struct Layers(Vec<Layer>);

impl Layers {
    pub fn of(tree: Value) -> Self {
        Self(vec![Layer::Tree(tree)])
    }

    pub fn defaults(product: &str, pairs: &[(&str, &str)]) -> Self {
        let mut layers = Self::default();
        layers.supply(product, pairs);
        layers
    }

    /// Adds values that a product supplies by itself.
    pub fn supply(&mut self, product: &str, pairs: &[(&str, &str)]) {
        let origin = Origin::default_of(product);
        self.0
            .extend(pairs.iter().map(|(path, text)| Layer::Tree(Value::string(text, &origin).nested(path))));
    }

    pub fn push(&mut self, tree: Value) {
        self.0.push(Layer::Tree(tree));
    }

    pub fn pass(&mut self, path: &'static str, setting: Setting<Value>) {
        self.0.push(Layer::Passed(path, setting));
    }

    pub fn extend(&mut self, stronger: &Layers) {
        self.0.extend(stronger.0.iter().cloned());
    }

    /// The same values over ones that are not known, so that nothing is taken to be at its default.
    pub fn incomplete(&self, origin: &Origin) -> Self {
        let mut layers = Self::of(Value::unknown("it is not among the values that were read", origin));
        layers.extend(self);
        layers
    }

    /// The trees, weakest first.
    pub fn trees(&self) -> impl Iterator<Item = &Value> {
        self.0.iter().filter_map(|layer| if let Layer::Tree(tree) = layer { Some(tree) } else { None })
    }

    /// Records an installer's setting that belongs to these values, and whose effect is not modelled.
    pub fn mention(&mut self, setting: Setting<Value>) {
        self.pass("", setting);
    }

    /// An installer's own settings, each with the path that it is passed on as.
    pub fn passed(&self) -> impl Iterator<Item = (&'static str, &Setting<Value>)> {
        self.0.iter().filter_map(|layer| {
            if let Layer::Passed(path, setting) = layer { Some((*path, setting)) } else { None }
        })
    }
}

impl Lookup for Layers {
    fn lookup(&self, path: &str) -> Setting<Value> {
        let mut found = self.0.iter().rev().filter_map(|layer| match layer {
            Layer::Tree(tree) => Some(tree.lookup(path)),
            Layer::Passed(passed, setting) => (*passed == path).then(|| setting.clone()),
        });
        // The strongest layer that the user can write to is where a default is overridden.
        let mut writable: Option<Setting<Value>> = None;
        let effective = found.find(|setting| {
            if writable.is_none() && (setting.place != Place::Nowhere || &*setting.name != path) {
                writable = Some(setting.clone());
            }
            !setting.is_unset()
        });
        match (effective, writable) {
            (Some(set), Some(Setting { name, place, .. })) if !set.is_written() => {
                Setting { name, place, ..set }
            }
            (Some(set), _) => set,
            (None, writable) => writable.unwrap_or_else(|| Setting::unset(path)),
        }
    }
}

/// A type that a setting can be read as.
pub trait Parse: Sized {
    /// Completes "... is not": what the value should have been.
    const EXPECTED: &str;

    fn parse(value: &Value) -> Option<Self>;
}

macro_rules! parse_text {
    ($($type:ty, $expected:literal, $parse:expr;)*) => {$(
        impl Parse for $type {
            const EXPECTED: &str = $expected;

            fn parse(value: &Value) -> Option<Self> {
                $parse(value.text()?.trim())
            }
        }
    )*};
}

parse_text! {
    String, "a single value", |text: &str| Some(text.to_owned());
    u8, "a prefix length", |text: &str| text.parse().ok().filter(|&bits| bits <= 128);
    u16, "a port number", |text: &str| text.parse().ok();
    usize, "a whole number", |text: &str| text.parse().ok();
    IpAddr, "an IP address", |text: &str| text.parse().ok();
    IpNet, "a range such as 10.42.0.0/16", net::parse_range;
    Endpoint, "a host or URL", Endpoint::parse;
}

impl Parse for bool {
    const EXPECTED: &str = "true or false";

    fn parse(value: &Value) -> Option<Self> {
        value.flag()
    }
}

/// A list, or one string that holds its items between commas or spaces.
impl<T: Parse> Parse for Vec<T> {
    const EXPECTED: &str = T::EXPECTED;

    fn parse(value: &Value) -> Option<Self> {
        let texts = value.one_or_many().iter().filter(|item| !item.is_null()).map(Value::text);
        let texts: Vec<&str> = texts.collect::<Option<_>>()?;
        let words =
            texts.iter().flat_map(|text| text.split([',', ' ', '\n'])).filter(|word| !word.is_empty());
        words.map(|word| T::parse(&Value::string(word, &value.origin))).collect()
    }
}

/// Why a scalar or a list has no value that can be judged, if so.
pub fn why_unknown(value: &Value) -> Option<&str> {
    let placeholder = |text: &str| {
        [GAP, "{{", "{%", "$", "#{", "<"].iter().any(|mark| text.contains(mark)) || text.starts_with("ENC[")
    };
    match &value.data {
        Data::List(items) => items.iter().find_map(why_unknown),
        Data::Map(entries) if !entries.is_empty() && entries.iter().all(|entry| &*entry.key == MORE_KEYS) => {
            Some("a template fills it in")
        }
        Data::Text(text) if placeholder(text) => Some("it is filled in or decrypted later"),
        _ => value.why_unknown(),
    }
}
