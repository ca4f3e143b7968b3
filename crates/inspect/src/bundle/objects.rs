//! The cluster's objects, cut down to fields that cannot hold a secret. What is not listed here is left out.

use std::collections::BTreeSet;

use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::{Api, Client};
use serde_json::{Value, json};

use crate::installation;

const NAME_LABEL: &str = "app.kubernetes.io/name";
/// The kubelet's reasons that are about the network. Other messages may quote a probe's output.
const REASONS: [&str; 5] =
    ["FailedCreatePodSandBox", "FailedKillPod", "NetworkNotReady", "FailedScheduling", "DNSConfigForming"];

/// As `kubectl get -o json` would print them.
pub async fn list(client: &Client, namespace: &str, missing: &mut Vec<String>) -> Value {
    let mut lists = vec![("", "Node", None, ""), ("", "Service", None, ""), ("", "Event", None, "")];
    for namespace in BTreeSet::from([namespace, "kube-system"]) {
        lists.extend([("apps", "DaemonSet", Some(namespace), ""), ("", "Pod", Some(namespace), "")]);
    }
    lists.push(("", "ConfigMap", Some(namespace), "app.kubernetes.io/name=bootlace"));
    let mut items = Vec::new();
    for (group, kind, namespace, labels) in lists {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind));
        let api: Api<DynamicObject> = match namespace {
            Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource),
            None => Api::all_with(client.clone(), &resource),
        };
        match installation::list(&format!("{kind}s"), &api, labels).await {
            Ok(objects) => items.extend(objects.iter().filter_map(|it| cut(&resource, &json!(it)))),
            Err(problem) => missing.push(problem.message),
        }
    }
    json!({"apiVersion": "v1", "kind": "List", "items": items})
}

fn cut(ApiResource { kind, api_version, .. }: &ApiResource, object: &Value) -> Option<Value> {
    let is_ours =
        object["metadata"]["labels"][NAME_LABEL].as_str().is_some_and(|it| it.starts_with("bootlace"));
    let mut kept = match &**kind {
        "Node" => {
            json!({"spec": object["spec"], "status": pick(&object["status"], "addresses conditions nodeInfo capacity")})
        }
        "Service" => pick(object, "spec status"),
        "ConfigMap" => pick(object, "data"),
        "Pod" => {
            json!({"spec": pod_spec(&object["spec"], is_ours), "status": pod_status(&object["status"], is_ours)})
        }
        "DaemonSet" => {
            let mut spec = pick(&object["spec"], "selector updateStrategy");
            spec["template"] = json!({"spec": pod_spec(&object["spec"]["template"]["spec"], is_ours)});
            json!({"spec": spec, "status": object["status"]})
        }
        _ => {
            let is_about_us = [
                &object["reportingComponent"],
                &object["source"]["component"],
                &object["involvedObject"]["name"],
            ]
            .iter()
            .any(|name| name.as_str().is_some_and(|name| name.starts_with("bootlace")));
            let is_wanted = is_about_us
                || object["involvedObject"]["kind"] == "Node"
                || REASONS.iter().any(|it| object["reason"] == *it);
            is_wanted.then(|| {
                pick(
                    object,
                    "type reason message involvedObject source count firstTimestamp lastTimestamp eventTime",
                )
            })?
        }
    };
    (kept["apiVersion"], kept["kind"]) = (json!(api_version), json!(kind));
    kept["metadata"] = pick(
        &object["metadata"],
        "name namespace labels ownerReferences creationTimestamp deletionTimestamp",
    );
    let is_shown = |key: &str| {
        ["bootlace.io/", "service.cilium.io/", "lbipam.cilium.io/", "metallb.", "kube-vip.io/"]
            .iter()
            .any(|it| key.starts_with(it))
            && !key.ends_with("-key")
    };
    let annotations =
        object["metadata"]["annotations"].as_object().into_iter().flatten().filter(|(key, _)| is_shown(key));
    kept["metadata"]["annotations"] = annotations.map(|(key, value)| (key.clone(), value.clone())).collect();
    Some(kept)
}

fn pod_spec(spec: &Value, is_ours: bool) -> Value {
    let container = |container: &Value| {
        let mut kept = pick(container, if is_ours { "name image args resources" } else { "name image" });
        let variables = items(&container["env"]).filter(|it| is_ours && it["name"] == "BOOTLACE_SETTINGS");
        kept["env"] = variables.cloned().collect();
        kept
    };
    let mut kept = pick(spec, "nodeName hostNetwork nodeSelector affinity tolerations priorityClassName");
    kept["containers"] = items(&spec["containers"]).map(container).collect();
    kept
}

/// A container's last message is the end of its log.
fn pod_status(status: &Value, is_ours: bool) -> Value {
    let container = |container: &Value| {
        let mut kept = pick(container, "name ready restartCount image");
        for field in ["state", "lastState"] {
            let states = container[field].as_object().into_iter().flatten();
            kept[field] = states
                .map(|(state, it)| (state.clone(), pick(it, "reason exitCode startedAt finishedAt")))
                .collect();
        }
        kept
    };
    let mut kept = pick(status, "phase conditions podIP podIPs hostIP startTime");
    kept["containerStatuses"] = items(&status["containerStatuses"]).map(container).collect();
    if is_ours { status.clone() } else { kept }
}

fn pick(object: &Value, fields: &str) -> Value {
    fields.split(' ').filter_map(|field| Some((field, object.get(field)?.clone()))).collect()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

#[test]
fn no_field_that_could_hold_a_secret_is_kept() {
    let variables =
        json!([{"name": "HTTPS_PROXY", "value": "hunter2"}, {"name": "BOOTLACE_SETTINGS", "value": "{}"}]);
    let annotations = json!({"kubectl.kubernetes.io/last-applied-configuration": "hunter2", "bootlace.io/wireguard-key": "hunter2"});
    let ours = json!({"metadata": {"labels": {NAME_LABEL: "bootlace"}, "annotations": annotations}, "spec": {"containers": [{"env": variables}]}});
    let container = json!({"name": "app", "command": ["hunter2"], "args": ["hunter2"], "env": variables, "livenessProbe": "hunter2"});
    let status = json!({"message": "hunter2", "containerStatuses": [{"lastState": {"terminated": {"exitCode": 1, "message": "hunter2"}}}]});
    let foreign = json!({"spec": {"containers": [container], "volumes": ["hunter2"], "template": {"spec": {"containers": [container]}}}, "status": status});
    let probe = json!({"reason": "Unhealthy", "message": "hunter2", "involvedObject": {"kind": "Pod", "name": "app"}});
    let kept = |kind, object| {
        json!(cut(&ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", kind)), object)).to_string()
    };

    let all = [kept("Pod", &ours), kept("Pod", &foreign), kept("Event", &probe)];
    assert!(!all.concat().contains("hunter2"), "{all:?}");
    assert!(all[0].contains("BOOTLACE_SETTINGS") && all[1].contains("exitCode"), "{all:?}");
}
