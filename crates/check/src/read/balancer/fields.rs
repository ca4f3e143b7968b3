//! What the readers of pools and peers share.

use serde_json::{Value as Json, json};

use crate::balancer::{Balancer, Fields};
use crate::limits;
use crate::value::Value;

pub const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";

/// The objects of one kind in one API group.
pub fn objects_of<'a>(objects: &'a [Value], group: &str, kind: &str) -> Vec<&'a Value> {
    let own = objects
        .iter()
        .filter(|object| object.text_at("kind") == kind && object.text_at("apiVersion").contains(group));
    own.take(limits::ADD_ONS).collect()
}

pub fn title(object: &Value) -> String {
    format!("{} {}", object.text_at("kind"), object.text_at("metadata.name"))
}

/// A number where the text is one, since templates and environments give every value as text.
pub fn scalar(value: &Value) -> Json {
    let text = value.text().unwrap_or(crate::value::GAP);
    text.parse::<u64>().map_or_else(|_| text.into(), Json::from)
}

/// The fields at these paths, under other names.
pub fn renamed(from: &Value, names: &[(&str, &str)]) -> Fields {
    names.iter().filter_map(|(path, name)| Some(((*name).to_owned(), scalar(from.at(path)?)))).collect()
}

/// A label selector; `None` if it selects everything.
pub fn selector(value: Option<&Value>) -> Option<Json> {
    let value = value?;
    let text = |value: &Value| Json::from(value.text().unwrap_or(crate::value::GAP));
    let labels =
        ["matchLabels", "match-labels"].iter().filter_map(|key| value.at(key)).flat_map(Value::entries);
    let labels: Fields = labels.map(|entry| (entry.key.to_string(), text(&entry.value))).collect();
    // Cilium's manual selects everything by excluding a value that nothing has.
    let is_idiom = |term: &&Value| {
        term.text_at("operator") == "NotIn"
            && term
                .items_at("values")
                .iter()
                .filter_map(Value::text)
                .any(|value| value.contains("never") || value.contains("match"))
    };
    let terms = ["matchExpressions", "match-expressions"]
        .iter()
        .flat_map(|key| value.items_at(key))
        .filter(|term| !is_idiom(term));
    let term = |term: &Value| {
        let mut json = json!({"key": term.text_at("key"), "operator": term.text_at("operator")});
        if let Some(values) = term.at("values") {
            json["values"] = values.items().iter().map(text).collect();
        }
        json
    };
    let parts = [("matchLabels", Json::from(labels)), ("matchExpressions", terms.map(term).collect())];
    let parts: Fields = parts
        .into_iter()
        .filter(|(_, part)| *part != json!({}) && *part != json!([]))
        .map(|(key, part)| (key.to_owned(), part))
        .collect();
    (!parts.is_empty()).then(|| parts.into())
}

pub fn in_namespaces<'a>(names: impl Iterator<Item = &'a str>) -> Json {
    json!({"matchExpressions": [{"key": NAMESPACE_NAME, "operator": "In", "values": names.collect::<Vec<_>>()}]})
}

/// Whether a selector picks an object.
pub fn selects(selector: &Value, object: &Value) -> bool {
    let label = |key: &str| object.at("metadata.labels").and_then(|labels| labels.get(key)?.text());
    let holds = |term: &Value| {
        let own = label(term.text_at("key"));
        let is_listed = own.is_some() && term.items_at("values").iter().any(|value| value.text() == own);
        match term.text_at("operator") {
            "In" => is_listed,
            "NotIn" => !is_listed,
            "Exists" => own.is_some(),
            _ => own.is_none(),
        }
    };
    let labels = selector.at("matchLabels").map_or(&[][..], Value::entries);
    labels.iter().take(limits::ADD_ONS).all(|entry| label(&entry.key) == entry.value.text())
        && selector.items_at("matchExpressions").iter().take(limits::DEPTH).all(holds)
}

/// What all of some announcers have in common. `Err` if they differ.
pub fn agreed(mut all: impl Iterator<Item = Option<Json>>) -> Result<Option<Json>, ()> {
    let first = all.next().flatten();
    if all.all(|other| other == first) { Ok(first) } else { Err(()) }
}

/// Records every setting of `part` that is on and lies under none of the keys that were `read`.
pub fn note_unread(balancer: &mut Balancer, owner: &str, part: &Value, read: &str) {
    for entry in part
        .entries()
        .iter()
        .filter(|entry| entry.value.is_on() && !read.split(' ').any(|key| key == &*entry.key))
    {
        balancer.leftovers.push((format!("`{}` of {owner}", entry.key), entry.value.origin.clone()));
    }
}
