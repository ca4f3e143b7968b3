//! What can still be told of a template or a broken document: enough to see that it is about something else.
//!
//! A field that is in any doubt is left out. A selector may lose labels, which only widens it.

use serde_json::json;

use crate::source::Source;
use crate::syntax::yaml;
use crate::value::Value;

const FIELDS: [&str; 5] = [
    "kind",
    "metadata.name",
    "metadata.namespace",
    "spec.podSelector.matchLabels",
    "spec.endpointSelector.matchLabels",
];

pub fn is_template(text: &str) -> bool {
    text.contains("{{") || text.contains("{%")
}

pub fn of_value(object: &Value) -> serde_json::Value {
    outline(|path| object.at(path)?.to_json())
}

pub fn of_text(text: &str) -> serde_json::Value {
    outline(|path| field(text, path))
}

fn outline(field: impl Fn(&str) -> Option<serde_json::Value>) -> serde_json::Value {
    let mut outline = json!({});
    for (path, value) in FIELDS.into_iter().filter_map(|path| Some((path, field(path)?))) {
        *path.split('.').fold(&mut outline, |parent, key| &mut parent[key]) = value;
    }
    outline
}

/// Descends by indentation until it reaches lines that parse.
fn field(text: &str, path: &str) -> Option<serde_json::Value> {
    let (key, rest) = path.split_once('.').unwrap_or((path, ""));
    let lines = entry(text, key)?;
    let literal = lines.iter().take_while(|line| !is_template(line)).copied().collect::<Vec<_>>();
    if (rest.is_empty() || literal.len() == lines.len())
        && let Ok(documents) = yaml::parse(&Source::virtual_file("", &literal.join("\n")))
    {
        return documents.first()?.at(path)?.to_json();
    }
    if rest.is_empty() { None } else { field(&lines[1..].join("\n"), rest) }
}

/// The lines of a key at the outermost level, if it is there exactly once.
fn entry<'a>(text: &'a str, key: &str) -> Option<Vec<&'a str>> {
    let depth = |line: &str| {
        let content = line.trim_start();
        let is_yaml = !content.is_empty() && !["#", "{{", "{%", "---"].iter().any(|s| content.starts_with(s));
        is_yaml.then(|| line.len() - content.len())
    };
    let lines: Vec<_> = text.lines().collect();
    let outermost = lines.iter().filter_map(|line| depth(line)).min();
    let is_key = |line: &str| line.trim_start().strip_prefix(key).is_some_and(|rest| rest.starts_with(':'));
    let mut starts = (0..lines.len()).filter(|n| depth(lines[*n]) == outermost && is_key(lines[*n]));
    let (Some(start), None) = (starts.next(), starts.next()) else { return None };
    let length = lines[start + 1..].iter().take_while(|line| depth(line) != outermost).count();
    Some(lines[start..=start + length].to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_no_template_can_change_is_kept() {
        let chart = "{{- if .Values.on }}\nkind: NetworkPolicy\nmetadata:\n  name: {{ .Release.Name }}\n  \
                     namespace: shop\n  {{- with .Values.labels }}\n  labels: {{ . }}\n  {{- end }}\nspec:\n  \
                     podSelector:\n    matchLabels:\n      app: db\n      {{- include \"more\" . }}\n{{- end }}\n";
        let selector = json!({"podSelector": {"matchLabels": {"app": "db"}}});
        assert_eq!(
            of_text(chart),
            json!({"kind": "NetworkPolicy", "metadata": {"namespace": "shop"}, "spec": selector})
        );
        let either = "metadata:\n{{ if .a }}\n  namespace: a\n{{ else }}\n  namespace: b\n{{ end }}\n";
        assert_eq!(of_text(either), json!({}));
    }
}
