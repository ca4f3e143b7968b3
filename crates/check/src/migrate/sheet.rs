//! The account of a move: the values so far, and what became of each setting.

use std::collections::{BTreeMap, HashSet};

use serde_json::Value as Json;

use crate::finding::{count, some_of};
use crate::redact::clean;
use crate::schema;
use crate::setting::{Layers, Lookup, Setting, why_unknown};
use crate::syntax::emit;
use crate::value::{GAP, MORE_KEYS, Origin, Value};

pub type Convert = fn(&Value) -> Option<Json>;

/// What becomes of a setting, and of everything below it.
#[derive(Clone, Copy)]
pub enum Fate {
    /// Keeps its name.
    Same(Convert),
    Becomes(&'static str, Convert),
    /// Has no meaning here, or asks for what Bootlace does anyway.
    Needless,
    /// If it is on, this is lost.
    Loses(&'static str),
    /// If it is off, this changes.
    LosesIfOff(&'static str),
    /// If it is on, the cluster cannot move.
    Blocks(&'static str),
}

/// What a move to Bootlace takes.
#[derive(Default)]
pub struct Migration {
    pub(super) cluster: String,
    pub(super) values: Json,
    pub(super) blockers: Vec<String>,
    pub(super) losses: Vec<String>,
    /// What the user must do for the values to work.
    pub(super) steps: Vec<String>,
    pub(super) carried: Vec<String>,
    /// Settings that are off, at their defaults, or without meaning here.
    pub(super) counted: usize,
    /// The names of the current component's settings that have been dealt with.
    settled: HashSet<String>,
}

/// ` (file:line)`, or nothing.
pub fn place(origin: &Origin) -> String {
    origin.span().map_or(String::new(), |at| format!(" ({at:?})"))
}

impl Migration {
    pub(super) fn new(cluster: String) -> Self {
        Self { cluster, values: serde_json::json!({}), ..Self::default() }
    }

    /// What must not be overlooked when the values go straight into a file.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.blockers.iter().chain(&self.losses).chain(&self.steps).map(|line| clean(line))
    }

    pub fn verdict(&self) -> String {
        match (self.blockers.len(), self.losses.len()) {
            (0, 0) => "can move, and loses nothing that was read".into(),
            (0, losses) => format!("can move, with {} in behaviour", count(losses, "change")),
            _ => "cannot move as it is".into(),
        }
    }

    /// The chart's values, after the account of them in comments.
    pub fn to_yaml(&self) -> String {
        let mut out =
            format!("# Verdict: this cluster {}.\n# Read from {}.\n", self.verdict(), clean(&self.cluster));
        for (title, lines) in [
            ("In the way", &self.blockers),
            ("Lost or changed", &self.losses),
            ("To do", &self.steps),
            ("Carried over", &self.carried),
        ] {
            if !lines.is_empty() {
                out += &format!("#\n# {title}:\n");
            }
            out.extend(lines.iter().map(|line| format!("#   - {}\n", clean(line))));
        }
        if self.counted > 0 {
            out += &format!(
                "#\n# Off, at their defaults or without meaning here: {}.\n",
                count(self.counted, "setting")
            );
        }
        out + "\n" + &emit::to_yaml(&self.values)
    }

    pub(super) fn slot(&mut self, path: &str) -> &mut Json {
        path.split('.').fold(&mut self.values, |map, key| &mut map[key])
    }

    /// Takes a value out again, with any map that this leaves empty.
    pub(super) fn remove(&mut self, path: &str) {
        let (parent, key) = path.rsplit_once('.').unwrap_or(("", path));
        let pointer =
            if parent.is_empty() { String::new() } else { format!("/{}", parent.replace('.', "/")) };
        let Some(map) = self.values.pointer_mut(&pointer).and_then(Json::as_object_mut) else { return };
        map.remove(key);
        if map.is_empty() && !parent.is_empty() {
            self.remove(parent);
        }
    }

    /// Marks settings as dealt with by the caller.
    pub(super) fn settle(&mut self, values: &Layers, paths: &[&str]) {
        for setting in paths.iter().map(|path| values.lookup(path)) {
            self.counted +=
                usize::from(setting.is_written() && self.settled.insert(setting.name.to_string()));
        }
    }

    fn is_settled(&self, name: &str) -> bool {
        name.match_indices('.')
            .map(|(dot, _)| &name[..dot])
            .chain([name])
            .any(|path| self.settled.contains(path))
    }

    /// Deals with all of a component's settings that are left. `is_inert` knows further names that mean nothing here.
    pub(super) fn translate(
        &mut self,
        component: &str,
        values: &Layers,
        table: &[(&str, Fate)],
        is_inert: fn(&str, &Value) -> bool,
    ) {
        let mut carried = Vec::new();
        for (path, fate) in table {
            let (target, convert) = match *fate {
                Fate::Same(convert) => (*path, convert),
                Fate::Becomes(target, convert) => (target, convert),
                _ => continue,
            };
            let setting = values.lookup(path);
            let is_own = &*setting.name != *path
                || values.trees().any(|tree| {
                    path.split('.').try_fold(tree, |map, key| Some(&map.entry(key)?.value)).is_some()
                });
            carried.extend(self.carry(&setting, is_own, target, convert).then_some(target));
        }
        carried.dedup();
        self.carried
            .extend((!carried.is_empty()).then(|| format!("From {component}: {}", carried.join(", "))));

        // The strongest comes first, and settles the name for the weaker.
        let passed = values
            .passed()
            .filter_map(|(path, setting)| Some((path.to_owned(), setting.name.to_string(), setting.get()?)));
        let (passed, mentioned): (Vec<_>, Vec<_>) = passed.partition(|(path, ..)| !path.is_empty());
        let trees: Vec<&Value> = values.trees().collect();
        let leaves =
            trees.into_iter().rev().flat_map(Value::leaves).map(|(path, value)| (path.clone(), path, value));
        let mut unmatched: BTreeMap<String, (Vec<String>, &Origin)> = BTreeMap::new();
        for (path, name, value) in leaves.chain(passed.into_iter().rev()).chain(mentioned) {
            if value.origin.span().is_none() || self.is_settled(&name) {
                continue;
            }
            if name.is_empty() || name.ends_with(MORE_KEYS) {
                self.steps.push(format!(
                    "Look through the settings of {component} that could not be read{}: {}.",
                    place(&value.origin),
                    value.why_unknown().unwrap_or("a template adds them")
                ));
                continue;
            }
            self.settled.insert(name.clone());
            let below = |prefix: &str| {
                path.strip_prefix(prefix).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
            };
            let is_on = value.is_on() && !matches!(value.text(), Some("disabled" | "none"));
            let said = |what: &str| {
                format!(
                    "{what}: `{name}`{}{}.",
                    place(&value.origin),
                    if why_unknown(value).is_some() { ", whose value is not known" } else { "" }
                )
            };
            match table.iter().find(|(prefix, _)| below(prefix)).map(|(_, fate)| *fate) {
                Some(Fate::Loses(what)) if is_on => self.losses.push(said(what)),
                Some(Fate::LosesIfOff(what)) if !is_on => self.losses.push(said(what)),
                Some(Fate::Blocks(what)) if is_on && why_unknown(value).is_none() => {
                    self.blockers.push(said(what))
                }
                Some(Fate::Blocks(what)) if is_on => self.losses.push(said(what)),
                None if is_on && !is_inert(&name, value) && !is_inert(&path, value) => {
                    let group = name.split('.').next().unwrap_or("").to_owned();
                    unmatched.entry(group).or_insert((Vec::new(), &value.origin)).0.push(format!("`{name}`"));
                }
                _ => self.counted += 1,
            }
        }
        self.losses.extend(unmatched.values().map(|(names, origin)| {
            format!("No equivalent of {component}'s {}{}.", some_of(names), place(origin))
        }));
        self.settled.clear();
    }

    /// Whether the setting is in the values now. `is_own` says that it is written, and not just inside something unknown.
    fn carry(&mut self, setting: &Setting<Value>, is_own: bool, target: &str, convert: Convert) -> bool {
        // Cilium's own defaults are not choices; an installer's are, on the user's behalf.
        let is_chosen = !matches!(&setting.origin, Origin::Default(product) if &**product == "Cilium");
        let is_given = |value: &&Value| value.text() != Some("") && (value.text().is_some() || value.is_on());
        let Some(value) =
            setting.get().filter(|value| is_chosen && is_given(value) && !self.is_settled(&setting.name))
        else {
            return false;
        };
        // Values that could not be read at all are named once, and not for each path.
        if value.why_unknown().is_some() && !is_own {
            return false;
        }
        self.settled.insert(setting.name.to_string());
        let (name, at) = (&setting.name, place(&setting.origin));
        let has_gap = value.to_json().is_none_or(|json| json.to_string().contains(GAP));
        if let Some(why) = why_unknown(value).or(has_gap.then_some("a part of it is filled in later")) {
            self.steps.push(format!("Set `{target}` yourself, from `{name}`{at}: {why}."));
            return false;
        }
        let Some(json) = convert(value)
            .filter(|json| schema::of(target).is_some_and(|schema| schema::accepts(schema, json)))
        else {
            self.losses.push(format!("Bootlace's `{target}` does not take the value of `{name}`{at}."));
            return false;
        };
        match (self.slot(target), json) {
            (Json::Array(known), Json::Array(more)) => known.extend(more),
            (slot, json) => *slot = json,
        }
        true
    }
}

pub fn text(value: &Value) -> Option<Json> {
    value.text().map(Json::from)
}

pub fn flag(value: &Value) -> Option<Json> {
    value.flag().map(Json::from)
}

pub fn number(value: &Value) -> Option<Json> {
    value.text()?.trim().parse::<u64>().ok().map(Json::from)
}
