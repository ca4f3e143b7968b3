//! Tiers, Cilium's policies and names.

use serde_json::{Value, json};

use super::{POLICIES, expect, verdict};

const TO_DB: &str = "--from shop/cart --to shop/db --port 5432";

fn cluster_policy(tier: &str, action: &str) -> String {
    format!(
        "---\n{{apiVersion: policy.networking.k8s.io/v1alpha2, kind: ClusterNetworkPolicy, metadata: {{name: {tier}}}, spec: \
         {{tier: {tier}, priority: 5, subject: {{namespaces: {{}}}}, ingress: [{{name: all, action: {action}, from: [{{namespaces: {{}}}}]}}]}}}}\n"
    )
}

fn of_cart(egress: &str) -> String {
    format!(
        "---\n{{apiVersion: cilium.io/v2, kind: CiliumNetworkPolicy, metadata: {{name: cart, namespace: shop}}, \
         spec: {{description: \"What it needs, and no more.\", endpointSelector: {{matchLabels: {{app: cart}}}}, {egress}}}}}\n"
    )
}

#[test]
fn the_deciding_rule_is_named_with_its_tier() {
    let with = |more: &[String]| POLICIES.to_owned() + &more.concat();
    let (denial, baseline) = (cluster_policy("Admin", "Deny"), cluster_policy("Baseline", "Deny"));
    let words = "denied: by ClusterNetworkPolicy Admin ingress[0] \"all\" (Admin tier, priority 5)";
    expect(verdict(&with(std::slice::from_ref(&denial)), TO_DB), 1, words);
    let passing = with(&[cluster_policy("Admin", "Pass"), baseline]);
    expect(verdict(&passing, TO_DB), 0, "by shop/db ingress[1]");
    expect(
        verdict(&passing, "--from monitoring/probe --to shop/cart --port 80"),
        1,
        "(Baseline tier, priority 5)",
    );

    let answer: Value = serde_json::from_str(&verdict(&denial, &format!("{TO_DB} --format json")).1).unwrap();
    let rule = json!({"policy": "Admin", "kind": "ClusterNetworkPolicy", "tier": "Admin", "list": "ingress", "rule": 0});
    assert_eq!(answer["ingress"]["decidedBy"], rule);
}

#[test]
fn a_name_must_be_allowed_and_so_must_its_lookup() {
    let dns = "{toPorts: [{ports: [{port: '53'}], rules: {dns: [{matchPattern: '*.example.com'}]}}]}";
    let policy = of_cart(&format!("egress: [{dns}, {{toFQDNs: [{{matchPattern: 'pay.*.com'}}]}}]"));
    for (name, code, words) in [
        ("Pay.Example.com.", 0, "by CiliumNetworkPolicy shop/cart egress[1]"),
        ("www.example.com", 1, "the client is isolated by CiliumNetworkPolicy shop/cart"),
        ("pay.other.com", 1, "no DNS rule of the client lets it look this name up"),
        ("db.shop.svc.cluster.local", 2, "the pods behind a Service"),
    ] {
        expect(verdict(&policy, &format!("--from shop/cart --to {name} --port 443")), code, words);
    }
    expect(verdict(&policy, "--from example.com --to shop/db --port 1"), 2, "a client has no DNS name");
}

#[test]
fn rules_may_refer_to_services_and_cidr_groups() {
    let objects = "{apiVersion: v1, kind: Service, metadata: {name: sql, namespace: shop}, spec: {selector: {app: db}}}\n---\n\
                   {apiVersion: cilium.io/v2, kind: CiliumCIDRGroup, metadata: {name: bad}, spec: {externalCIDRs: [192.0.2.0/24]}}\n";
    let policy = of_cart(
        "egress: [{toServices: [{k8sService: {serviceName: sql, namespace: shop}}]}, {toEntities: [world]}], \
         egressDeny: [{toCIDRSet: [{cidrGroupRef: bad}]}]",
    );
    for (to, code, words) in [
        ("shop/db", 0, "egress[0]"),
        ("monitoring/probe", 1, "no rule there matches"),
        ("198.51.100.1", 0, "egress[1]"),
        ("192.0.2.9", 1, "by CiliumNetworkPolicy shop/cart egressDeny[0]"),
    ] {
        expect(
            verdict(&format!("{objects}{policy}"), &format!("--from shop/cart --to {to} --port 80")),
            code,
            words,
        );
    }
}

#[test]
fn a_label_that_no_pod_can_have_gives_no_verdict() {
    let policy = of_cart("egress: []").replace("{app: cart}", "{app: cart.}");
    expect(verdict(&policy, TO_DB), 2, "\"cart.\" is no valid value");
}

#[test]
fn a_rule_that_is_not_enforced_allows_nothing_and_says_so() {
    let policy = of_cart(
        "egress: [{toEndpoints: [{}], toPorts: [{ports: [{port: '5432'}], rules: {http: [{path: /}]}}]}]",
    );
    expect(verdict(&policy, TO_DB), 1, "egress[0] has HTTP conditions");
}

#[test]
fn a_cluster_rule_by_name_goes_before_a_later_denial() {
    let policy = "{apiVersion: policy.networking.k8s.io/v1alpha2, kind: ClusterNetworkPolicy, metadata: {name: out}, spec: \
                  {tier: Admin, priority: 1, subject: {namespaces: {}}, egress: [{action: Accept, to: [{domainNames: ['*.example.com']}]}, \
                  {action: Deny, to: [{networks: [0.0.0.0/0]}]}]}}";
    for (name, code, rule) in [("a.b.example.com", 0, "egress[0]"), ("example.com", 1, "egress[1]")] {
        expect(verdict(policy, &format!("--from shop/cart --to {name} --port 443")), code, rule);
    }
}
