//! The rows of `kubectl get pods`, `nodes` and `endpoints`, and `kubectl describe pod`, read back into objects.

use crate::source::Span;
use crate::value::{Origin, Value};

fn object(kind: &str, namespace: &str, name: &str, status: Value) -> Value {
    let origin = status.origin.clone();
    let text = |text: &str| Value::string(text, &origin);
    let metadata = Value::map([("namespace", text(namespace)), ("name", text(name))], &origin);
    Value::map([("kind", text(kind)), ("metadata", metadata), ("status", status)], &origin)
}

/// `state` is a word of the STATUS column.
fn pod(namespace: &str, name: &str, is_ready: bool, state: &str, line: &Span) -> Value {
    let origin = Origin::Written(line.clone());
    let text = |text: &str| Value::string(text, &origin);
    let is_passing =
        matches!(state, "Running" | "Pending" | "Terminating" | "Completed") || state.contains('/');
    let waiting =
        (!is_passing).then(|| ("state", text(state.trim_start_matches("Init:")).nested("waiting.reason")));
    let container = Value::map([("ready", text(&is_ready.to_string()))].into_iter().chain(waiting), &origin);
    let phase = text(if state == "Completed" { "Succeeded" } else { "Running" });
    object(
        "Pod",
        namespace,
        name,
        Value::map([("phase", phase), ("containerStatuses", Value::list([container], &origin))], &origin),
    )
}

pub fn row(line: &Span) -> Option<Value> {
    let words: Vec<&str> = line.text().split_whitespace().take(6).collect();
    let origin = Origin::Written(line.clone());
    let is_ready = |word: &str| {
        let (ready, all) = word.split_once('/')?;
        Some(ready.parse::<u8>().ok()? == all.parse::<u8>().ok()?)
    };
    let is_state = |word: &str| word.starts_with(|c: char| c.is_ascii_uppercase());
    match words[..] {
        [name, ready, state, _, ..] if is_ready(ready).is_some() && is_state(state) => {
            Some(pod("", name.trim_start_matches("pod/"), is_ready(ready)?, state, line))
        }
        [namespace, name, ready, state, _, ..] if is_ready(ready).is_some() && is_state(state) => {
            Some(pod(namespace, name.trim_start_matches("pod/"), is_ready(ready)?, state, line))
        }
        [name, state, _, _, version, ..] if version.starts_with("v1.") && state.contains("Ready") => {
            let fields =
                [("type", "Ready"), ("status", if state.starts_with("Ready") { "True" } else { "False" })];
            let condition =
                Value::map(fields.map(|(key, text)| (key, Value::string(text, &origin))), &origin);
            Some(object("Node", "", name, Value::list([condition], &origin).nested("conditions")))
        }
        ["kube-dns", "<none>", _] | [_, "kube-dns", "<none>", _] => {
            Some(object("Endpoints", "kube-system", "kube-dns", Value::list([], &origin)))
        }
        _ => None,
    }
}

/// A described pod, if one of its containers waits after a failure.
pub fn described_pod(text: &Span) -> Option<Value> {
    let field = |name: &str| text.text().lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    let line =
        text.lines().find(|line| line.text().starts_with("Reason:") && line.text().ends_with("BackOff"))?;
    Some(pod(field("Namespace:")?, field("Name:")?, false, line.text().rsplit(' ').next()?, &line))
}
