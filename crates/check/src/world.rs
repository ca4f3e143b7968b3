//! Judging under versions that the files do not tell.
//!
//! Readers and rules ask a [`World`] for a version and always get one. Where several are possible, the
//! cluster is judged again in a world for each, and a finding that only some worlds have becomes a warning.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, HashSet};

use crate::assume::{Assumed, Assumption};
use crate::fact::Fact;
use crate::finding::{Finding, Identity, Kind, Severity, quoted};
use crate::limits;
use crate::setting::{Lookup, Parse, Setting, State, why_unknown};
use crate::value::{Origin, Value};
use crate::version::{Product, Version, Versions};

#[derive(Clone)]
struct Choice {
    product: Product,
    options: Vec<Versions>,
    taken: usize,
}

pub struct World<'a> {
    assumptions: &'a [Assumption],
    /// Which option to take at each choice, in the order they arise; after those, the newest.
    script: Vec<usize>,
    choices: RefCell<Vec<Choice>>,
    facts: RefCell<Vec<Fact>>,
    seen: RefCell<BTreeMap<(Kind, Severity), HashSet<Identity>>>,
    findings: RefCell<Vec<Finding>>,
}

impl<'a> World<'a> {
    /// The world in which everything unknown is as new as it can be.
    pub fn newest(assumptions: &'a [Assumption]) -> Self {
        Self {
            assumptions,
            script: Vec::new(),
            choices: RefCell::default(),
            facts: RefCell::default(),
            seen: RefCell::default(),
            findings: RefCell::default(),
        }
    }

    pub(crate) fn assumed(&self) -> impl DoubleEndedIterator<Item = &Assumed> {
        self.assumptions.iter().map(|assumption| &assumption.0)
    }

    /// What `--assume` says of a product's version, or else what the files do.
    pub fn versions(&self, product: Product, in_files: Versions) -> Versions {
        let assumed = self.assumed().rev().find_map(|assumed| match assumed {
            Assumed::Version(of, versions) if *of == product => Some(*versions),
            _ => None,
        });
        assumed.unwrap_or(in_files)
    }

    /// A product's version in this world.
    pub fn version(&self, product: Product, in_files: Versions) -> Version {
        let mut options = product.stretches(self.versions(product, in_files));
        options.reverse();
        if let [only] = options[..] {
            return only.first;
        }
        let mut choices = self.choices.borrow_mut();
        if let Some(made) =
            choices.iter().find(|choice| choice.product == product && choice.options == options)
        {
            return options[made.taken].first;
        }
        let taken = self.script.get(choices.len()).copied().unwrap_or(0);
        let version = options[taken].first;
        choices.push(Choice { product, options, taken });
        version
    }

    /// The product with its version, if that is certain.
    pub fn name(&self, product: Product, in_files: Versions) -> String {
        match self.versions(product, in_files).exact() {
            Some(version) => format!("{} {version}", product.name()),
            None => product.name().to_owned(),
        }
    }

    /// For readers.
    pub fn observe(&self, fact: Fact) {
        self.facts.borrow_mut().push(fact);
    }

    pub fn take_facts(&self) -> Vec<Fact> {
        self.facts.take()
    }

    /// For rules. Past the limit on findings of one kind and severity, more tell nothing new.
    pub fn report(&self, finding: Finding) {
        let mut seen = self.seen.borrow_mut();
        let alike = seen.entry((finding.kind, finding.severity)).or_default();
        if alike.len() < limits::FINDINGS && alike.insert(finding.identity()) {
            self.findings.borrow_mut().push(finding);
        }
    }

    /// Gives a place to each finding so far that is about defaults alone.
    pub fn anchor(&self, origin: &Origin) {
        let placed = |finding: Finding| {
            if finding.labels.is_empty() { finding.label(origin, "in this cluster") } else { finding }
        };
        self.findings.replace(self.findings.take().into_iter().map(placed).collect());
    }

    /// Looks a setting up, and reports it if it is unknown or not a `T`. Empty text counts as not set.
    pub fn read<T: Parse>(&self, from: &(impl Lookup + ?Sized), path: &str) -> Setting<T> {
        self.parse(&from.lookup(path))
    }

    pub fn parse<T: Parse>(&self, raw: &Setting<Value>) -> Setting<T> {
        let Some(value) = raw.get() else { return raw.derive(|_| None) };
        let items: usize = value
            .one_or_many()
            .iter()
            .map(|item| item.text().map_or(1, |text| text.split(',').count()))
            .sum();
        if let Some(why) =
            why_unknown(value).or((items > limits::ITEMS).then_some("it has more items than the limit"))
        {
            self.say_unknown(raw, why);
            return raw.with(State::Unknown);
        }
        if value.text().is_some_and(|text| text.trim().is_empty()) {
            return raw.with(State::Unset);
        }
        let parsed = raw.derive(T::parse);
        if parsed.is_unknown() {
            let texts: Vec<&str> = value.one_or_many().iter().filter_map(Value::text).collect();
            let shown = if texts.is_empty() { "this".to_owned() } else { quoted(&texts.join(", ")) };
            let message = format!("`{}` cannot be {shown}", raw.name);
            self.report(
                Finding::error(Kind::InvalidValue, message).at(raw, format!("expected {}", T::EXPECTED)),
            );
        }
        parsed
    }

    pub fn say_unknown<T>(&self, setting: &Setting<T>, why: &str) {
        let message = format!("`{}` is not known, so nothing that depends on it is judged", setting.name);
        self.report(
            Finding::new(Kind::UnknownValue, Severity::Note, message).topic("unknown").at(setting, why),
        );
    }
}

/// Runs `judge` in every possible world, and merges what it reports.
pub fn explore(assumptions: &[Assumption], judge: impl Fn(&World)) -> Vec<Finding> {
    let mut worlds: Vec<Vec<Choice>> = Vec::new();
    // Each distinct finding, with the worlds that have it and its severity there.
    let mut merged: Vec<(Finding, Vec<(usize, Severity)>)> = Vec::new();
    let mut positions = HashMap::new();
    let mut script = Some(Vec::new());
    while let Some(current) = script {
        let world = World { script: current, ..World::newest(assumptions) };
        judge(&world);
        for finding in world.findings.take() {
            let sighting = (worlds.len(), finding.severity);
            let at = *positions.entry(finding.identity()).or_insert(merged.len());
            match merged.get_mut(at) {
                None => merged.push((finding, vec![sighting])),
                Some((kept, seen)) => {
                    // A fix is safe only if it is the same everywhere.
                    let agreed = kept.edits == finding.edits;
                    if finding.severity > kept.severity {
                        *kept = finding;
                    }
                    kept.automatic &= agreed;
                    seen.push(sighting);
                }
            }
        }
        let choices = world.choices.take();
        let open = choices.iter().rposition(|choice| choice.taken + 1 < choice.options.len());
        script = open
            .map(|n| choices[..n].iter().map(|choice| choice.taken).chain([choices[n].taken + 1]).collect());
        worlds.push(choices);
    }
    merged.into_iter().map(|(finding, seen)| qualify(finding, &seen, &worlds)).collect()
}

/// Names the versions that a finding depends on, if it does not hold in every world.
fn qualify(mut finding: Finding, seen: &[(usize, Severity)], worlds: &[Vec<Choice>]) -> Finding {
    let mut affected: Vec<usize> =
        seen.iter().filter(|(_, s)| *s == finding.severity).map(|(n, _)| *n).collect();
    affected.dedup();
    if affected.len() == worlds.len() || finding.severity == Severity::Note {
        return finding;
    }
    let stretches = |product: Product, among: &mut dyn Iterator<Item = &Vec<Choice>>| {
        let choices = among.flatten().filter(|choice| choice.product == product);
        join(choices.map(|choice| choice.options[choice.taken]).collect())
    };
    let (mut conditions, mut keys) = (Vec::new(), Vec::new());
    for product in Product::ALL {
        let hit = stretches(product, &mut affected.iter().map(|&n| &worlds[n]));
        if !hit.is_empty() && hit != stretches(product, &mut worlds.iter()) {
            let ranges: Vec<String> = hit.iter().map(Versions::to_string).collect();
            conditions.push(format!("{} {}", product.name(), ranges.join(" or ")));
            keys.push(format!("`--assume {}=VERSION`", product.key()));
        }
    }
    finding.severity = Severity::Warning;
    finding.automatic = false;
    if conditions.is_empty() {
        return finding
            .note("this depends on several versions that the files do not tell; give them with `--assume`");
    }
    finding.message = format!("with {}, {}", conditions.join(" and "), finding.message);
    finding
        .note(format!("the files do not tell which version is in use; give it with {}", keys.join(" and ")))
}

/// Joins ranges that touch.
fn join(mut ranges: Vec<Versions>) -> Vec<Versions> {
    ranges.sort_by_key(|range| range.first);
    ranges.dedup_by(|next, kept| {
        let touches = next.first <= kept.end;
        if touches {
            kept.end = kept.end.max(next.end);
        }
        touches
    });
    ranges
}
