//! One host's variables, by Ansible's order of precedence, with Jinja evaluated on demand.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use crate::edit::Place;
use crate::limits;
use crate::redact;
use crate::setting::{Layers, Lookup, Setting, State};
use crate::syntax::jinja;
use crate::value::{Data, Entry, Origin, Value};

/// Names that facts, the installer or Ansible itself may define, so that not seeing one tells nothing.
const DEFINED_ELSEWHERE: [&str; 12] = [
    "ansible_",
    "hostvars",
    "inventory_",
    "rke2_",
    "kube",
    "cilium_",
    "vault_",
    "lookup",
    "query",
    "vars",
    "role_",
    "play",
];

/// What the hosts that are in the same groups have in common. An inventory has many hosts and few of these.
pub struct Shared {
    groups: Vec<String>,
    /// The trees that a host's own override, and those that override a host's own. Weakest first.
    weaker: Vec<Value>,
    stronger: Vec<Value>,
    /// Where a new variable is written: the user's file that applies to the whole cluster.
    home: Option<Value>,
    all_groups: Rc<Value>,
    written: RefCell<HashMap<String, Setting<Value>>>,
}

impl Shared {
    pub fn new(
        groups: Vec<String>,
        weaker: Vec<Value>,
        stronger: Vec<Value>,
        home: Option<Value>,
        all_groups: Rc<Value>,
    ) -> Self {
        Self { groups, weaker, stronger, home, all_groups, written: RefCell::default() }
    }

    /// A variable as it is written, for a host that does not set it itself.
    fn written(&self, name: &str) -> Setting<Value> {
        if let Some(known) = self.written.borrow().get(name) {
            return known.clone();
        }
        let mut raw = strongest(self.weaker.iter().chain(&self.stronger), name)
            .map_or_else(|| Setting::unset(name), |tree| tree.lookup(name));
        if !raw.is_written() {
            raw.place = self.home.as_ref().map_or(Place::Nowhere, |home| home.lookup(name).place);
        }
        self.written.borrow_mut().insert(name.to_owned(), raw.clone());
        raw
    }
}

/// The last tree that sets a variable. It replaces the others' value whole: Ansible does not merge maps.
fn strongest<'a>(trees: impl DoubleEndedIterator<Item = &'a Value>, name: &str) -> Option<&'a Value> {
    trees.rev().find(|tree| tree.at(name).is_some())
}

pub struct Vars {
    pub host: String,
    pub origin: Origin,
    /// From its lines in the inventory and from `host_vars`, weakest first.
    own: Vec<Value>,
    shared: Rc<Shared>,
    /// Only what may hold a template, since nothing else can come out differently for each host.
    evaluated: RefCell<HashMap<String, Setting<Value>>>,
    depth: Cell<usize>,
}

impl Vars {
    pub fn new(host: &str, origin: &Origin, own: Vec<Value>, shared: Rc<Shared>) -> Self {
        let (host, origin) = (host.to_owned(), origin.clone());
        Self { host, origin, own, shared, evaluated: RefCell::default(), depth: Cell::new(0) }
    }

    pub fn is_in(&self, group: &str) -> bool {
        self.shared.groups.iter().any(|own| own == group)
    }

    /// Some variables, evaluated, as settings of their own.
    pub fn select(&self, names: &[&'static str]) -> Layers {
        let mut layers = Layers::default();
        names.iter().for_each(|name| layers.pass(name, self.lookup(name)));
        layers
    }

    /// The variables of one family, such as `cilium_`, as they are written.
    pub fn family(&self, prefix: &str) -> Vec<Setting<Value>> {
        let trees = self.shared.weaker.iter().chain(&self.own).chain(&self.shared.stronger);
        let names = trees.flat_map(Value::entries).filter(|entry| entry.key.starts_with(prefix));
        names.map(|entry| Setting::known(&entry.key, entry.value.clone(), &entry.value.origin)).collect()
    }

    fn written(&self, name: &str) -> Setting<Value> {
        match strongest(self.own.iter(), name) {
            Some(own) if strongest(self.shared.stronger.iter(), name).is_none() => own.lookup(name),
            _ => self.shared.written(name),
        }
    }

    /// A variable, evaluated.
    fn variable(&self, name: &str) -> Setting<Value> {
        if let Some(known) = self.evaluated.borrow().get(name) {
            return known.clone();
        }
        let raw = self.written(name);
        let is_literal = |value: &Value| value.text().is_some_and(|text| !jinja::is_template(text));
        let Some(value) = raw.get().filter(|value| !is_literal(value)) else { return raw };
        let looping = raw.map(|_| Value::unknown("it is defined by itself", &raw.origin));
        self.evaluated.borrow_mut().insert(name.to_owned(), looping);
        let value = self.render(value);
        let setting = raw.with(if value.is_null() { State::Unset } else { State::Known(value) });
        self.evaluated.borrow_mut().insert(name.to_owned(), setting.clone());
        setting
    }

    /// A value with every template in it evaluated.
    pub fn render(&self, value: &Value) -> Value {
        render(value, &self.depth, &|text, origin| {
            jinja::evaluate(text, origin, &|name| self.referenced(name, origin))
        })
    }

    fn referenced(&self, name: &str, origin: &Origin) -> Option<Value> {
        match name {
            "inventory_hostname" => Some(Value::string(&self.host, origin)),
            "group_names" => {
                Some(Value::list(self.shared.groups.iter().map(|group| Value::string(group, origin)), origin))
            }
            "groups" => Some((*self.shared.all_groups).clone()),
            // Manifests are looked for from the playbook's folder upwards, which covers both.
            "playbook_dir" | "inventory_dir" => Some(Value::string(".", origin)),
            _ if redact::is_secret(name) => Some(Value::unknown("it is a secret", origin)),
            _ => self.variable(name).get().cloned().or_else(|| {
                let elsewhere = DEFINED_ELSEWHERE.iter().any(|prefix| name.starts_with(prefix));
                elsewhere.then(|| Value::unknown("that is known only when Ansible runs", origin))
            }),
        }
    }
}

impl Lookup for Vars {
    fn lookup(&self, path: &str) -> Setting<Value> {
        let Some((name, inner)) = path.split_once('.') else { return self.variable(path) };
        let found = self.variable(name).get().map_or(Setting::unset(path), |value| value.lookup(inner));
        Setting { name: path.into(), ..found }
    }
}

/// Evaluates every template in a value. `nesting` is how deep the evaluation that asks for it already is.
pub fn render(value: &Value, nesting: &Cell<usize>, evaluate: &dyn Fn(&str, &Origin) -> Value) -> Value {
    let origin = &value.origin;
    // Each level of Jinja takes far more stack than a level of YAML.
    let depth = nesting.get();
    if depth > limits::DEPTH {
        return Value::unknown("it is past the limits on evaluation", origin);
    }
    nesting.set(depth + if value.text().is_some() { 4 } else { 1 });
    let rendered = match &value.data {
        Data::Text(text) if jinja::is_template(text) => evaluate(text, origin),
        Data::List(items) => Value::list(items.iter().map(|item| render(item, nesting, evaluate)), origin),
        Data::Map(entries) => {
            let entries = entries
                .iter()
                .map(|entry| Entry { value: render(&entry.value, nesting, evaluate), ..entry.clone() });
            Value::new(Data::Map(entries.collect()), origin)
        }
        _ => value.clone(),
    };
    nesting.set(depth);
    let mut budget = limits::EXPANSION;
    if rendered.fits(&mut budget, limits::DEPTH) {
        rendered
    } else {
        Value::unknown("it is past the limits on evaluation", origin)
    }
}
