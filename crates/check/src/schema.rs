//! The values that Bootlace's chart takes, from the chart's own schema.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::LazyLock;

use regex_lite::Regex;
use serde_json::Value as Json;

static SCHEMA: LazyLock<Json> = LazyLock::new(|| {
    serde_json::from_str(include_str!("../../../charts/bootlace/values.schema.json")).unwrap_or_default()
});

thread_local! { static PATTERNS: RefCell<HashMap<String, Option<Regex>>> = RefCell::default(); }

fn resolve(schema: &'static Json) -> &'static Json {
    schema["$ref"]
        .as_str()
        .and_then(|reference| SCHEMA.pointer(reference.trim_start_matches('#')))
        .unwrap_or(schema)
}

/// The schema of the value at a dotted path, if the chart has it.
pub fn of(path: &str) -> Option<&'static Json> {
    path.split('.').try_fold(&*SCHEMA, |schema, key| schema["properties"].get(key).map(resolve))
}

/// The schema of one of the chart's `definitions`.
pub fn definition(name: &str) -> &'static Json {
    &SCHEMA["definitions"][name]
}

/// Checks a value against the keywords that the chart's schema uses.
pub fn accepts(schema: &'static Json, value: &Json) -> bool {
    let schema = resolve(schema);
    let kind = match value {
        Json::Null => "null",
        Json::Bool(_) => "boolean",
        Json::Number(_) => "integer",
        Json::String(_) => "string",
        Json::Array(_) => "array",
        Json::Object(_) => "object",
    };
    let among = |allowed: &Json, wanted: &Json| {
        allowed.is_null() || allowed == wanted || allowed.as_array().is_some_and(|all| all.contains(wanted))
    };
    let within = |bound: &str, holds: fn(&f64, &f64) -> bool| {
        value.as_f64().zip(schema[bound].as_f64()).is_none_or(|(n, b)| holds(&n, &b))
    };
    let field = |(key, value): (&String, &Json)| match schema["properties"]
        .get(key)
        .unwrap_or(&schema["additionalProperties"])
    {
        Json::Bool(allowed) => *allowed,
        inner => accepts(resolve(inner), value),
    };
    let branch = schema.get("if").map(|test| &schema[if accepts(test, value) { "then" } else { "else" }]);
    let matches = |(pattern, text): (&str, &str)| {
        PATTERNS.with_borrow_mut(|known| {
            known
                .entry(pattern.to_owned())
                .or_insert_with(|| Regex::new(pattern).ok())
                .as_ref()
                .is_some_and(|regex| regex.is_match(text))
        })
    };
    let size = value.as_array().map(Vec::len).or(value.as_str().map(str::len)).map(|size| size as u64);
    let sized = |bound: &str, holds: fn(&u64, &u64) -> bool| {
        size.zip(schema[bound].as_u64()).is_none_or(|(n, b)| holds(&n, &b))
    };
    let mut required = schema["required"].as_array().into_iter().flatten().filter_map(Json::as_str);
    branch.is_none_or(|branch| accepts(branch, value))
        && schema["anyOf"]
            .as_array()
            .is_none_or(|choices| choices.iter().any(|choice| accepts(choice, value)))
        && schema.get("const").is_none_or(|only| only == value)
        && schema["pattern"].as_str().zip(value.as_str()).is_none_or(matches)
        && (!value.is_object() || required.all(|key| value.get(key).is_some()))
        && sized("minItems", u64::ge)
        && sized("minLength", u64::ge)
        && sized("maxItems", u64::le)
        && among(&schema["type"], &kind.into())
        && among(&schema["enum"], value)
        && within("minimum", f64::ge)
        && within("maximum", f64::le)
        && value
            .as_array()
            .is_none_or(|items| items.iter().all(|item| accepts(resolve(&schema["items"]), item)))
        && value.as_object().is_none_or(|fields| fields.iter().all(field))
}
