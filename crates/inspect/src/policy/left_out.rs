//! Whom a policy that cannot be evaluated could select. Whatever is in doubt counts as selected.

use bootlace_model::labels::{Labels, Requirement, Selector, Test};
use bootlace_model::objects::Profile;
use serde_json::Value;

use super::objects::{NAME_LABEL, is_literal, items, literal, text};

/// Cilium gives each pod its namespace as a label.
const CILIUM_NAMESPACE: &str = "io.kubernetes.pod.namespace";

pub fn could_select_pod(policy: &Value, pod: &Profile) -> bool {
    let kind = text(policy, "/kind");
    let is_cluster_wide = ["Cluster", "Global", "Admin"].iter().any(|word| kind.contains(word));
    let namespace = literal(&policy["metadata"]["namespace"]).filter(|_| !is_cluster_wide);
    let labels: Labels = pod.labels.iter().chain([(CILIUM_NAMESPACE, &*pod.namespace)]).collect();
    let namespace_labels = Labels::from_iter([(NAME_LABEL, &*pod.namespace)]);

    let selects = |spec: &Value| {
        let subject = &spec["subject"];
        let pods = [&spec["podSelector"], &spec["endpointSelector"], &subject["pods"]["podSelector"]];
        let namespaces = [&subject["namespaces"], &subject["pods"]["namespaceSelector"]];
        !(is_cluster_wide && is_for_nodes(spec))
            && pods.iter().all(|selector| widest(selector, pod_label).matches(&labels))
            && namespaces.iter().all(|selector| widest(selector, name_label).matches(&namespace_labels))
    };
    namespace.is_none_or(|namespace| namespace.eq_ignore_ascii_case(&pod.namespace))
        && specs(policy).any(selects)
}

pub fn could_select_node(policy: &Value) -> bool {
    specs(policy).any(is_for_nodes)
}

fn is_for_nodes(spec: &Value) -> bool {
    spec["nodeSelector"].is_object() && spec["endpointSelector"].is_null() && spec["podSelector"].is_null()
}

fn specs(policy: &Value) -> impl Iterator<Item = &Value> {
    let (one, more) = (&policy["spec"], items(&policy["specs"]));
    (!one.is_null() || more.is_empty()).then_some(one).into_iter().chain(more)
}

/// The key as a pod has it, unless it is one that only Cilium or Antrea would add.
fn pod_label(key: &str) -> Option<&str> {
    let key = key.strip_prefix("k8s:").or(key.strip_prefix("any:")).unwrap_or(key);
    let is_added =
        key.contains(':') || ["io.cilium.", "k8s.", "any.", "internal."].iter().any(|it| key.starts_with(it));
    (!is_added).then_some(key)
}

fn name_label(key: &str) -> Option<&str> {
    (key == NAME_LABEL).then_some(key)
}

/// The selector without the requirements that cannot be read, or whose key is not `known`.
fn widest(selector: &Value, known: fn(&str) -> Option<&str>) -> Selector {
    let word = |value: &Value| value.as_str().filter(|text| is_literal(text)).map(Box::from);
    let label = |(key, value): (&String, &Value)| Some((key.clone(), Test::In(vec![word(value)?])));
    let expression = |expression: &Value| {
        let values = || expression["values"].as_array()?.iter().map(word).collect::<Option<Vec<_>>>();
        let test = match text(expression, "/operator") {
            "In" => Test::In(values().filter(|values| !values.is_empty())?),
            "NotIn" => Test::NotIn(values()?),
            "Exists" => Test::Exists,
            "DoesNotExist" => Test::DoesNotExist,
            _ => return None,
        };
        Some((literal(&expression["key"])?.to_owned(), test))
    };
    let labels = selector["matchLabels"].as_object().into_iter().flatten().filter_map(label);
    let tests = labels.chain(items(&selector["matchExpressions"]).iter().filter_map(expression));
    let requirement = |(key, test): (String, Test)| {
        Some(Requirement { key: known(&key).filter(|key| is_literal(key))?.into(), test })
    };
    Selector(tests.filter_map(requirement).collect())
}
