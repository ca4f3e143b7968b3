//! Which files give a verdict, and which stop one.

use serde_json::{Value, json};

use super::{POLICIES, WORKLOADS, expect, folder, verdict, verdict_in, verdict_on};

const ALLOWED: &str = "--from shop/cart --to shop/db --port 5432";
const DENIED: &str = "--from shop/cart --to shop/db --port 1";

/// The verdict that the shop's own files allow, with one more file beside them.
fn beside(name: &str, text: &str) -> (i32, String) {
    verdict_on(&[("workloads.yaml", WORKLOADS), ("policies.yaml", POLICIES), (name, text)], ALLOWED)
}

fn list(version: &str, kind: &str, items: Value) -> Value {
    json!({"apiVersion": version, "kind": format!("{kind}List"), "items": items})
}

fn pod(name: &str, app: &str, owner: [&str; 2]) -> Value {
    let owners = json!([{"kind": owner[0], "name": owner[1], "controller": true}]);
    let labels = json!({"app": app, "pod-template-hash": "5d9"});
    json!({"metadata": {"name": name, "namespace": "shop", "labels": labels, "ownerReferences": owners}})
}

#[test]
fn items_take_their_kind_from_their_list() {
    let from_ops = json!([{"from": [{"namespaceSelector": {"matchLabels": {"team": "ops"}}}]}]);
    let policy = json!({"metadata": {"name": "db", "namespace": "shop"}, "spec": {"ingress": from_ops}});
    let probe = json!({"metadata": {"name": "probe", "namespace": "monitoring"}});
    let lists = [
        list("networking.k8s.io/v1", "NetworkPolicy", json!([policy])),
        list("v1", "Pod", json!([pod("db", "db", ["", ""]), pod("cart", "cart", ["", ""])])),
        list("v1", "Namespace", json!([{"metadata": {"name": "monitoring", "labels": {"team": "ops"}}}])),
        list("apps/v1", "Deployment", json!([probe])),
    ];
    let each = lists.each_ref().map(Value::to_string);
    let nested = list("v1", "", json!([list("v1", "", json!(lists))]));
    for text in [each.join("\n---\n"), each.join("\n"), json!(lists).to_string(), format!("{nested:#}")] {
        let files = [("dump.json", &*text)];
        expect(verdict_on(&files, DENIED), 1, "isolated by shop/db");
        expect(
            verdict_on(&files, "--from monitoring/probe --to shop/db --port 1"),
            0,
            "by shop/db ingress[0]",
        );
    }
}

#[test]
fn a_workload_is_found_as_the_owner_of_its_pods() {
    let mut finished = pod("backup-29481120-x", "cart", ["Job", "backup-29481120"]);
    finished["status"] = json!({"phase": "Succeeded"});
    let pods = json!([
        pod("db-0", "db", ["StatefulSet", "db"]),
        pod("cart-5d9-x", "cart", ["ReplicaSet", "cart-5d9"]),
        pod("canary-1-x", "cart", ["ReplicaSet", "canary-1"]),
        finished,
    ]);
    let sets = json!([pod("canary-1", "cart", ["Rollout", "canary"])]);
    let dump = json!([list("v1", "Pod", pods), list("apps/v1", "ReplicaSet", sets)]).to_string();
    let policies = POLICIES.replace("port: sql", "port: 5432");
    for (client, words) in [
        ("cart", "pod shop/cart-5d9-x to pod shop/db-0"),
        ("deployment/cart", "pod shop/cart-5d9-x"),
        ("cart-5d9", "pod shop/cart-5d9-x"),
        ("canary", "pod shop/canary-1-x"),
        ("backup", "CronJob shop/backup"),
    ] {
        let arguments = format!("--from shop/{client} --to shop/db --port 5432");
        expect(verdict_on(&[("dump.json", &dump), ("policies.yaml", &policies)], &arguments), 0, words);
    }
}

/// Each is about the pods `app: db` in the namespace `shop`, and cannot be evaluated.
fn left_out() -> Vec<(String, &'static str)> {
    let policy = POLICIES.replace("name: db, namespace: shop}", "name: more, namespace: shop}");
    let chart = "{{- if .Values.policy }}\napiVersion: {{ include \"version\" . }}\nkind: NetworkPolicy\nmetadata:\n  \
                 name: {{ .Release.Name }}\n  namespace: shop\nspec:\n  podSelector:\n    matchLabels: {app: db}\n  \
                 ingress: {{ toYaml .Values.rules }}\n{{- end }}\n";
    let cilium = "{apiVersion: cilium.io/v2, kind: CiliumNetworkPolicy, metadata: {name: a, namespace: shop}, \
                  specs: [{endpointSelector: {matchLabels: {app: db}}, ingresDeny: [{}]}]}";
    vec![
        (policy.replace("kind: NetworkPolicy", "kind: NetworkPolcy"), "kind \"NetworkPolcy\""),
        (policy.replace("kind: NetworkPolicy", "kind: networkpolicy"), "kind \"networkpolicy\""),
        (policy.replace("kind: NetworkPolicy\n", ""), "kind \"\""),
        (
            policy.replace("networking.k8s.io/v1", "networking.k8s.io/v2"),
            "apiVersion \"networking.k8s.io/v2\"",
        ),
        (policy.replace("apiVersion: networking.k8s.io/v1\n", ""), "apiVersion \"\""),
        (policy.replace("  egress:", "  egres:"), "no field .spec.egres"),
        (policy.replace("port: sql", "port: [sql"), "more.yaml:"),
        (policy.replace("port: sql", "port: ${PORT}"), "\"${PORT}\" is no valid value"),
        (policy.replace("port: sql", "port: {{ .port }}"), "it is a template"),
        (policy.replace("port: sql", &format!("port: {}{}", "[".repeat(99), "]".repeat(99))), "limit"),
        (chart.into(), "it is a template"),
        (cilium.into(), "ingresDeny"),
    ]
}

#[test]
fn a_policy_that_is_left_out_stops_only_the_verdicts_that_it_could_decide() {
    for (policy, cause) in left_out() {
        let outcome = beside("more.yaml", &policy);
        expect(outcome.clone(), 2, "more.yaml:");
        expect(outcome, 2, cause);
        expect(
            beside("more.yaml", &policy.replace("{app: db}", "{app: cart}")),
            2,
            "for Deployment shop/cart",
        );
        for unrelated in [policy.replace("shop", "blog"), policy.replace("{app: db}", "{app: cache}")] {
            expect(beside("more.yaml", &unrelated), 0, "select neither end: more.yaml");
        }
    }
}

#[test]
fn a_policy_of_unknown_reach_stops_every_verdict() {
    let other = POLICIES.replace("name: db,", "name: more,");
    let unrelated = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\n";
    let global = "{apiVersion: projectcalico.org/v3, kind: GlobalNetworkPolicy, spec: {selector: all()}}";
    let admin =
        "{apiVersion: policy.networking.k8s.io/v1alpha1, kind: AdminNetworkPolicy, spec: {subject: {}}}";
    for (name, text) in [
        ("a.yaml", &*other.replace("shop", "\"{{ .Release.Namespace }}\"")),
        ("a.yaml", &other.replace("namespace: shop", "namepsace: shop")),
        ("a.yaml", &other.replace("shop", "Shop")),
        ("a.yaml", &other.replace("{app: db}", "{app: db.}")),
        ("a.yaml", &other.replacen("podSelector", "nodeSelector", 1)),
        ("a.yaml", &format!("{other}items: []")),
        ("a.yaml.j2", &other.replace("shop", "{{ namespace }}")),
        ("a.yaml", &format!("{other}{unrelated}")),
        ("a.yaml", &format!("{{kind: List, items: [{}]}}", json!({"spec": {"podSelector": {}}}))),
        ("a.json", r#"{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicyList", "items": [{"me"#),
        ("a.yaml", global),
        ("a.yaml", admin),
    ] {
        expect(beside(name, text), 2, &format!("{name}:1: "));
    }
}

#[cfg(unix)]
#[test]
fn a_file_that_is_not_read_stops_every_verdict() {
    let dir = folder(&[("workloads.yaml", WORKLOADS)]);
    std::os::unix::fs::symlink("gone.yaml", dir.path().join("link.yaml")).unwrap();
    expect(verdict_in(dir.path(), ALLOWED), 2, "link.yaml: it links to no file");

    let dir = folder(&[("workloads.yaml", WORKLOADS), ("huge.yaml", POLICIES)]);
    let huge = std::fs::File::options().write(true).open(dir.path().join("huge.yaml")).unwrap();
    huge.set_len(65 << 20).unwrap();
    expect(verdict_in(dir.path(), ALLOWED), 2, "huge.yaml: it is larger than the limit");
}

#[test]
fn what_else_a_repository_holds_stops_no_verdict() {
    let deployment = |name: &str, rest: &str| {
        format!(
            "apiVersion: apps/v1\nkind: Deployment\nmetadata:\n  namespace: shop\n  name: {name}\n{rest}\n"
        )
    };
    let labelled = |name, app| {
        deployment(name, &format!("spec: {{template: {{metadata: {{labels: {{app: {app}}}}}}}}}"))
    };
    let blog = POLICIES.replace("{app: db}", "{app: blog}").replace("name: db,", "name: blog,");
    for text in [
        deployment("{{ include \"name\" . }}", "  labels:\n    {{- include \"labels\" . | nindent 4 }}"),
        deployment("blog", "spec: [broken"),
        deployment("cart", "spec: {replicas: 3}"),
        [labelled("blog", "a"), labelled("blog", "b"), labelled("cart", "cart")].join("---\n"),
        format!("{blog}---\n{}", blog.replace("sql", "http")),
        POLICIES.replace("name: db,", "name: db, labels: {copy: second},"),
        "apiVersion: v1\nkind: Namespace\nmetadata: {name: monitoring, labels: {team: other}}".into(),
        "{{- define \"networkPolicy.apiVersion\" -}}\nnetworking.k8s.io/v1\n{{- end -}}".into(),
        "networkPolicy: {enabled: true, podSelector: {}}".into(),
    ] {
        expect(beside("more.yaml", &text), 0, "by shop/db ingress[1]");
    }
    let one_file = format!("{}---\n{POLICIES}", deployment("{{ .name }}", "{{- end }}"));
    expect(verdict(&one_file, DENIED), 1, "isolated by shop/db");

    expect(beside("more.yaml", &labelled("cart", "other")), 2, "Deployment shop/cart is both at");
    let template = deployment("blog", "{{- end }}");
    expect(verdict(&template, "--from shop/blog --to shop/db --port 1"), 2, "unless in policies.yml");
}

#[test]
fn a_namespace_in_doubt_stops_a_verdict_that_its_labels_could_decide() {
    let template =
        "apiVersion: v1\nkind: Namespace\nmetadata:\n  name: shop\n  labels: {{ toYaml .labels }}\n";
    expect(beside("more.yaml", template), 2, "the labels of namespace shop");
    expect(beside("more.yaml", "{kind: namespace, metadata: {name: shop}}"), 2, "write Namespace");
    let by_pods_only = POLICIES.replace("namespaceSelector", "podSelector");
    expect(verdict(&format!("{by_pods_only}---\n{template}"), ALLOWED), 0, "by shop/db ingress[1]");
}
