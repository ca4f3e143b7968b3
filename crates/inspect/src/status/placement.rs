//! Which nodes a DaemonSet is meant to run on, by the scheduler's rules for `nodeSelector` and node affinity.

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Node, NodeSelectorRequirement, NodeSelectorTerm};
use kube::ResourceExt;

pub fn selects(set: &DaemonSet, node: &Node) -> bool {
    let Some(pod) = set.spec.as_ref().and_then(|spec| spec.template.spec.as_ref()) else { return true };
    let affinity = pod.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
    let required = affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution.as_ref());
    pod.node_selector.iter().flatten().all(|(key, value)| node.labels().get(key) == Some(value))
        && required.is_none_or(|it| it.node_selector_terms.iter().any(|term| matches(term, node)))
}

/// An empty term matches no node. The only field that a term may name is `metadata.name`.
fn matches(term: &NodeSelectorTerm, node: &Node) -> bool {
    let labels = term.match_expressions.iter().flatten().map(|it| holds(it, node.labels().get(&it.key)));
    let fields = term.match_fields.iter().flatten().map(|it| holds(it, node.metadata.name.as_ref()));
    labels.chain(fields).reduce(|all, one| all && one).unwrap_or(false)
}

fn holds(requirement: &NodeSelectorRequirement, value: Option<&String>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let number = |text: Option<&String>| text?.parse::<i64>().ok();
    let numbers = || number(value).zip(number(values.first()));
    match &*requirement.operator {
        "In" => value.is_some_and(|value| values.contains(value)),
        "NotIn" => value.is_none_or(|value| !values.contains(value)),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers().is_some_and(|(value, bound)| value > bound),
        "Lt" => numbers().is_some_and(|(value, bound)| value < bound),
        // An unknown operator must not excuse a missing agent.
        _ => true,
    }
}

#[test]
fn the_selector_and_one_affinity_term_must_match() {
    use serde_json::{Value, from_value, json};

    let node =
        from_value(json!({"metadata": {"name": "a", "labels": {"os": "linux", "rack": "7"}}})).unwrap();
    let is_selected =
        |pod: Value| selects(&from_value(json!({"spec": {"template": {"spec": pod}}})).unwrap(), &node);
    let affinity = |terms: Value| json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
    let test = |key, operator, value| json!({"key": key, "operator": operator, "values": [value]});
    let (linux, windows) = (test("os", "In", "linux"), test("os", "In", "windows"));

    assert!(is_selected(json!({})) && is_selected(json!({"nodeSelector": {"os": "linux"}})));
    let any_linux = affinity(json!([{"matchExpressions": [linux]}]));
    assert!(!is_selected(json!({"nodeSelector": {"rack": "8"}, "affinity": any_linux})));
    for (terms, expected) in [
        (json!([{}]), false),
        (json!([{"matchExpressions": [linux, windows]}]), false),
        (json!([{"matchExpressions": [windows]}, {"matchExpressions": [linux]}]), true),
        (json!([{"matchExpressions": [test("zone", "NotIn", "x"), test("rack", "Gt", "6")]}]), true),
        (json!([{"matchExpressions": [test("rack", "Lt", "7")]}]), false),
        (json!([{"matchExpressions": [{"key": "os", "operator": "DoesNotExist"}]}]), false),
        (json!([{"matchFields": [test("metadata.name", "NotIn", "a")]}]), false),
    ] {
        assert_eq!(is_selected(json!({"affinity": affinity(terms.clone())})), expected, "{terms}");
    }
}
