//! Merge patches and JSON patches, as kustomize and Talos apply them.

use std::collections::HashMap;

use crate::limits;
use crate::value::{Data, Entry, Value};

/// What a merge does where both sides have a list.
pub type MergeLists = fn(key: &str, base: &[Value], patch: &[Value]) -> Option<Vec<Value>>;

/// Applies a list of operations, or merges a map. The result's origin is the patch's.
pub fn apply(base: &Value, patch: &Value, lists: MergeLists) -> Value {
    let patched = match &patch.data {
        Data::List(operations) => {
            operations.iter().take(limits::PATCHES).fold(base.clone(), |value, operation| {
                let path = operation.text_at("path").split('/').skip(1).take(limits::DEPTH);
                let path: Vec<String> = path.map(|key| key.replace("~1", "/").replace("~0", "~")).collect();
                operate(&value, &path, operation.text_at("op"), operation.get("value"))
            })
        }
        _ => merge(base, patch, "", lists),
    };
    let mut budget = usize::MAX;
    if patched.fits(&mut budget, limits::DEPTH) {
        Value::new(patched.data, &patch.origin)
    } else {
        base.clone()
    }
}

pub fn replace_lists(_: &str, _: &[Value], _: &[Value]) -> Option<Vec<Value>> {
    None
}

/// As for containers, variables and volumes in Kubernetes' own kinds.
pub fn merge_lists_by_name(_: &str, base: &[Value], patch: &[Value]) -> Option<Vec<Value>> {
    let by_name = |items: &[Value]| {
        let pairs = items.iter().map(|item| Some((item.at("name")?.text()?, item.clone())));
        Some(Value::map(pairs.collect::<Option<Vec<_>>>()?, &items.first()?.origin))
    };
    let merged = merge(&by_name(base)?, &by_name(patch)?, "", merge_lists_by_name);
    Some(merged.entries().iter().map(|entry| entry.value.clone()).collect())
}

fn merge(base: &Value, patch: &Value, key: &str, lists: MergeLists) -> Value {
    match (&base.data, &patch.data) {
        (Data::List(old), Data::List(new)) => {
            lists(key, old, new).map_or(patch.clone(), |items| Value::list(items, &patch.origin))
        }
        (_, Data::Map(changes)) => {
            let old = if patch.text_at("$patch") == "replace" { &[] } else { base.entries() };
            let mut entries: Vec<Option<Entry>> = old.iter().cloned().map(Some).collect();
            let mut positions: HashMap<&str, usize> =
                old.iter().enumerate().map(|(n, entry)| (&*entry.key, n)).collect();
            // Of a repeated key the last counts, as in any map.
            let last: HashMap<&str, usize> =
                changes.iter().enumerate().map(|(n, entry)| (&*entry.key, n)).collect();
            for (_, change) in changes
                .iter()
                .enumerate()
                .filter(|(n, change)| last[&*change.key] == *n && &*change.key != "$patch")
            {
                let at = *positions.entry(&change.key).or_insert(entries.len());
                entries.resize(entries.len().max(at + 1), None);
                let deletes = change.value.is_null()
                    || ["$patch", "$$patch"].iter().any(|mark| change.value.text_at(mark) == "delete");
                let old = entries[at].take().map_or(Value::new(Data::Null, &patch.origin), |old| old.value);
                entries[at] = (!deletes).then(|| Entry {
                    value: merge(&old, &change.value, &change.key, lists),
                    ..change.clone()
                });
            }
            Value::new(Data::Map(entries.into_iter().flatten().collect()), &patch.origin)
        }
        _ => patch.clone(),
    }
}

/// Missing parents are made, since the base may be one that a tool generates.
fn operate(value: &Value, path: &[String], operation: &str, new: Option<&Value>) -> Value {
    let (Some((key, rest)), "add" | "replace" | "remove") = (path.split_first(), operation) else {
        return value.clone();
    };
    let changed = |old: Option<&Value>| match (rest, old) {
        ([], _) => new.filter(|_| operation != "remove").cloned(),
        (_, None) if operation == "remove" => None,
        (_, old) => Some(operate(
            old.unwrap_or(&Value::new(Data::Null, &new.unwrap_or(value).origin)),
            rest,
            operation,
            new,
        )),
    };
    if !value.is_map() && (key == "-" || key.parse::<usize>().is_ok()) {
        let mut items = value.items().to_vec();
        let at = key.parse().unwrap_or(usize::MAX).min(items.len());
        let replaces = at < items.len() && (operation != "add" || !rest.is_empty());
        let item = changed(items.get(at));
        items.splice(at..at + usize::from(replaces), item);
        return Value::list(items, &value.origin);
    }
    let added = changed(value.get(key)).map(|value| Entry { key: key.as_str().into(), value, slot: None });
    let kept = value.entries().iter().filter(|entry| *entry.key != **key).cloned();
    Value::new(Data::Map(kept.chain(added).collect()), &value.origin)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::source::Source;
    use crate::syntax::yaml;

    #[test]
    fn both_kinds_of_patch_apply() {
        let read = |text: &str| yaml::parse(&Source::virtual_file("", text)).unwrap().remove(0);
        let base = read("{a: {b: 1, c: 2}, env: [{name: x, value: 1}, {name: y}]}");
        let patched = |patch: &str| apply(&base, &read(patch), merge_lists_by_name).to_json().unwrap();
        assert_eq!(
            patched("{a: {b: null, d: 3}, env: [{name: x, value: 2}, {name: y, $patch: delete}]}"),
            json!({"a": {"c": 2, "d": 3}, "env": [{"name": "x", "value": 2}]})
        );
        assert_eq!(
            patched(
                "[{op: remove, path: /a}, {op: add, path: /n/p~1q, value: 1}, {op: replace, path: /env/0, value: 5}, {op: add, path: /env/-, value: 6}]"
            ),
            json!({"n": {"p/q": 1}, "env": [5, {"name": "y"}, 6]})
        );
    }
}
