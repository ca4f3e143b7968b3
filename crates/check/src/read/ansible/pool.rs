//! The variables of Ansible projects whose roles are the user's own, as a server would see them.
//!
//! Which host gets which value is not worked out. A variable with two values of equal weight is unknown.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::vars;
use crate::read::nearest::Nearest;
use crate::syntax::{jinja, template};
use crate::value::{Origin, Value};
use crate::{limits, redact};

/// Names that Ansible, a loop or a vault may define.
const DEFINED_ELSEWHERE: [&str; 8] =
    ["hostvars", "group", "inventory_", "vault_", "lookup", "query", "role_", "item"];

/// Weakest first.
#[derive(Clone, Copy, PartialEq)]
pub enum Weight {
    RoleDefault,
    Inventory,
    Play,
}

#[derive(Default)]
pub struct Pool {
    pub trees: Vec<(Weight, Value)>,
    by_weight: [Nearest; 3],
    /// The inventories' groups of servers.
    pub server_groups: Vec<String>,
    evaluated: RefCell<HashMap<(PathBuf, String), Option<Value>>>,
    nesting: Cell<usize>,
    /// How many values templates have been handed.
    spent: Cell<usize>,
}

impl Pool {
    pub fn add(&mut self, weight: Weight, tree: &Value) {
        tree.entries().iter().for_each(|entry| self.by_weight[weight as usize].add(&entry.key, &entry.value));
        self.trees.push((weight, tree.clone()));
    }

    pub fn is_overridden(&self, name: &str, from: &Path) -> bool {
        self.by_weight[1..].iter().any(|index| !index.all(name, from).is_empty())
    }

    /// A variable as a template in the file `from` sees it.
    pub fn variable(&self, name: &str, from: &Path) -> Option<Value> {
        let key = (from.to_owned(), name.to_owned());
        if let Some(known) = self.evaluated.borrow().get(&key) {
            return known.clone();
        }
        let raw = self.by_weight.iter().rev().find_map(|index| index.agreed(name, from))?;
        self.evaluated
            .borrow_mut()
            .insert(key.clone(), Some(Value::unknown("it is defined by itself", &raw.origin)));
        let value = Some(self.render_from(&raw, from)).filter(|value| !value.is_null());
        self.evaluated.borrow_mut().insert(key, value.clone());
        value
    }

    pub fn render(&self, value: &Value) -> Value {
        self.render_from(value, value.origin.path())
    }

    fn render_from(&self, value: &Value, from: &Path) -> Value {
        vars::render(value, &self.nesting, &|text, origin| {
            // A variable by itself keeps the places of what it holds.
            let name = text
                .trim()
                .strip_prefix("{{")
                .and_then(|rest| rest.strip_suffix("}}"))
                .map(str::trim)
                .filter(|name| !redact::is_secret(name) && !name.starts_with("ansible_"));
            name.and_then(|name| self.variable(name, from))
                .and_then(|value| self.charge(value))
                .unwrap_or_else(|| self.evaluate(text, origin, from))
        })
    }

    fn evaluate(&self, text: &str, origin: &Origin, from: &Path) -> Value {
        let unknown = |why| Some(Value::unknown(why, origin));
        jinja::evaluate(text, origin, &|name| {
            let value = match name {
                _ if self.trees.is_empty() => return unknown("a template fills it in"),
                _ if redact::is_secret(name) => return unknown("it is a secret"),
                "group_names" if !self.server_groups.is_empty() => {
                    Value::list(self.server_groups.iter().map(|group| Value::string(group, origin)), origin)
                }
                _ if name.starts_with("ansible_") => return unknown("that differs from host to host"),
                _ if DEFINED_ELSEWHERE.iter().any(|prefix| name.starts_with(prefix)) => {
                    return self
                        .variable(name, from)
                        .or_else(|| unknown("that is known only when Ansible runs"));
                }
                _ => self.variable(name, from)?,
            };
            self.charge(value).or_else(|| unknown("it is past the limits on evaluation"))
        })
    }

    /// Counts a value against what templates may be handed in all.
    fn charge(&self, value: Value) -> Option<Value> {
        let allowed = (limits::EXPANSION * 20).saturating_sub(self.spent.get());
        let mut left = allowed;
        let fits = value.fits(&mut left, limits::DEPTH);
        self.spent.set(self.spent.get() + allowed - left);
        fits.then_some(value)
    }

    /// Whether a task's `when` holds, if the files settle that.
    pub fn holds(&self, when: &Value) -> Option<bool> {
        let test = |condition: &Value| {
            let expression = format!("{{{{ true if ({}) else false }}}}", condition.text()?);
            self.evaluate(&expression, &condition.origin, condition.origin.path()).flag()
        };
        let outcomes: Vec<Option<bool>> = when.one_or_many().iter().map(test).collect();
        if outcomes.contains(&Some(false)) {
            Some(false)
        } else {
            outcomes.into_iter().try_fold(true, |_, one| one)
        }
    }

    /// What a template comes to: all of it if that can be told, else its outline.
    pub fn text(&self, template: &Value, blur: fn(&str) -> String) -> String {
        let (text, origin) = (template.text().unwrap_or(""), &template.origin);
        if !jinja::is_template(text) {
            return text.to_owned();
        }
        let evaluate = |text: &str| self.evaluate(text, origin, origin.path());
        match evaluate(text).known_part().text() {
            Some(whole) => whole.to_owned(),
            None => template::outline(
                text,
                false,
                &|inside| Some(evaluate(&format!("{{{{ {inside} }}}}")).known_part().clone()),
                blur,
            ),
        }
    }
}
