//! What is made of the parts that cannot be read or enforced. The datapath's property test covers valid policies.

use bootlace_model::net::Protocol::Tcp;
use serde_json::json;

use super::*;

fn convert(kind: Kind, spec: Value) -> Policy {
    let object = json!({"metadata": {"name": "p", "namespace": "shop"}, "spec": spec});
    policy(kind)(&object.to_string()).unwrap().object.unwrap()
}

fn allows_anything(policy: &Policy) -> bool {
    let is_void =
        |rule: &Rule| rule.ports.is_empty() || rule.peers.as_ref().is_some_and(|peers| peers.is_empty());
    policy.specs.iter().flat_map(|spec| &spec.rules).any(|rule| rule.action != Action::Deny && !is_void(rule))
}

fn odd_selector() -> Value {
    json!({"matchExpressions": [{"key": "a", "operator": "Like"}]})
}

#[test]
fn what_cannot_be_read_of_a_network_policy_allows_nothing_and_is_named() {
    for rule in [
        json!({"from": [{"ipBlock": {"cidr": "10.0.0.0/8", "except": ["10.1.0.0"]}}]}),
        json!({"from": [{}]}),
        json!({"from": [{"podSelector": odd_selector()}]}),
        json!({"ports": [{"port": 90, "endPort": 80}]}),
        json!({"ports": [{"port": "80"}]}),
        json!({"ports": [{"endPort": 80}]}),
        json!({"ports": [{"protocol": "ICMP"}]}),
    ] {
        let policy = convert(Kind::NetworkPolicy, json!({"ingress": [rule]}));
        assert!(!allows_anything(&policy) && policy.flaws.len() == 1, "{rule}");
    }
    for spec in [json!({"podSelector": odd_selector(), "ingress": [{}]}), json!({"ingress": 3})] {
        let Policy { specs, flaws, .. } = convert(Kind::NetworkPolicy, spec);
        assert_eq!(
            (&specs[0].subjects, specs[0].rules.len(), flaws.len()),
            (&isolating_all().subjects, 0, 1)
        );
        assert!(specs[0].isolates.contains(&Direction::Ingress));
    }
}

#[test]
fn a_cilium_rule_with_a_condition_that_is_not_enforced_allows_nothing_and_is_named() {
    let port = |more: Value| {
        let mut rule = json!({"ports": [{"port": "443"}]});
        rule.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        json!({"toEntities": ["all"], "toPorts": [rule]})
    };
    for (rule, words) in [
        (port(json!({"rules": {"http": [{}]}})), "HTTP"),
        (port(json!({"rules": {"kafka": [{"topic": "a"}]}})), "Kafka"),
        (port(json!({"rules": {"l7proto": "cassandra"}})), "l7proto"),
        (port(json!({"serverNames": ["a.io"]})), "TLS"),
        (port(json!({"originatingTLS": {"secret": {"name": "a"}}})), "TLS"),
        (port(json!({"listener": {"name": "a"}})), "listener"),
        (json!({"toEndpoints": [{}], "authentication": {"mode": "required"}}), "authentication"),
        (json!({"toGroups": [{"aws": {}}], "toPorts": [{"ports": [{"port": "80"}]}]}), "groups"),
        (json!({"toEndpoints": [{"matchLabels": {"io.cilium.k8s.policy.cluster": "far"}}]}), "cluster"),
    ] {
        let policy = convert(Kind::Cilium, json!({"endpointSelector": {}, "egress": [rule]}));
        assert!(!allows_anything(&policy) && policy.specs[0].isolates == [Direction::Egress], "{rule}");
        assert!(policy.unsupported[0].starts_with("egress[0] has") && policy.unsupported[0].contains(words));
    }
}

#[test]
fn a_cilium_rule_that_cannot_be_read_allows_nothing_and_denies_all_that_it_might() {
    let on_80 = json!([{"ports": [{"port": "80", "protocol": "TCP"}]}]);
    for (rule, is_for_anyone, ports) in [
        (json!({"fromEndpoint": [{}]}), true, Port::Any),
        (json!({"toEndpoints": [{}]}), true, Port::Any),
        (json!("text"), true, Port::Any),
        (json!({"fromEndpoints": [{"matchLabel": {"a": "b"}}]}), true, Port::Any),
        (json!({"fromEndpoints": [odd_selector()], "toPorts": on_80}), true, Port::one(Tcp, 80)),
        (json!({"fromEntities": ["moon"], "toPorts": on_80}), true, Port::one(Tcp, 80)),
        (json!({"fromCIDRSet": [{"cidr": "10.0.0.0/8", "except": ["x"]}]}), true, Port::Any),
        (json!({"fromEntities": ["world"], "toPorts": [{"ports": [{"port": "70000"}]}]}), false, Port::Any),
        (json!({"fromEntities": ["world"], "icmps": [{"fields": [{"type": "Pong"}]}]}), false, Port::Any),
        (json!({"fromEntities": ["world"], "fromEndpoints": [{}]}), false, Port::Any),
    ] {
        let [allowing, denying] = ["ingress", "ingressDeny"]
            .map(|list| convert(Kind::Cilium, json!({"endpointSelector": {}, list: [rule]})));
        assert!(!allows_anything(&allowing) && allowing.flaws.len() == 1, "{rule}: {allowing:?}");
        let denial = &denying.specs[0].rules[0];
        assert_eq!((denial.action, denial.peers.is_none()), (Action::Deny, is_for_anyone), "{rule}");
        assert_eq!((&denial.ports[..], denying.flaws.len()), (&[ports][..], 1), "{rule}");
    }
    for spec in [
        json!({"endpointSelector": odd_selector(), "ingress": [{"fromEntities": ["all"]}]}),
        json!({"endpointSelector": {}, "ingress": [{"fromEntities": ["all"]}], "ingresDeny": []}),
    ] {
        let policy = convert(Kind::Cilium, spec);
        assert!(!allows_anything(&policy) && policy.specs[0].isolates.contains(&Direction::Ingress));
    }
}

#[test]
fn a_cluster_rule_that_cannot_be_read_accepts_nothing_and_else_denies() {
    for to in [json!([{}]), json!([{"planets": {}}]), json!([{"networks": ["x"]}]), json!([])] {
        let [accepting, denying, passing] = ["Accept", "Deny", "Pass"].map(|action| {
            let egress = json!([{"action": action, "to": to}]);
            convert(
                Kind::Cluster,
                json!({"tier": "Admin", "priority": 1, "subject": {"namespaces": {}}, "egress": egress}),
            )
        });
        assert!(!allows_anything(&accepting) && accepting.flaws.len() == 1, "{to}");
        for Rule { action, peers, ports, .. } in [&denying.specs[0].rules[0], &passing.specs[0].rules[0]] {
            assert_eq!((*action, peers, &ports[..]), (Action::Deny, &None, &[Port::Any][..]), "{to}");
        }
    }
}

/// Puts a value of another type, or nothing, at each place of valid policies in turn.
#[test]
fn no_change_to_one_value_makes_a_converter_panic_or_lose_the_object() {
    let ports =
        json!([{"ports": [{"port": "53", "endPort": 53}], "rules": {"dns": [{"matchPattern": "*"}]}}]);
    let cilium = json!({"endpointSelector": {"matchLabels": {"a": "b"}}, "enableDefaultDeny": {"egress": true},
        "egress": [{"toCIDRSet": [{"cidr": "::/0", "except": ["::1"]}], "toPorts": ports}, {"toFQDNs": [{"matchName": "a"}]}],
        "ingressDeny": [{"fromRequires": [{}], "icmps": [{"fields": [{"type": 8}]}]}]});
    let protocols = json!([{"tcp": {"destinationPort": {"range": {"start": 1, "end": 2}}}}]);
    let cluster = json!({"tier": "Baseline", "priority": 3, "subject": {"pods": {"podSelector": {}}},
        "egress": [{"action": "Accept", "to": [{"domainNames": ["*.a.io"]}], "protocols": protocols}]});
    fn pointers(value: &Value, at: String) -> Vec<String> {
        let fields = value.as_object().into_iter().flatten().map(|(key, value)| (key.clone(), value));
        let items =
            value.as_array().into_iter().flatten().enumerate().map(|(index, it)| (index.to_string(), it));
        fields
            .chain(items)
            .flat_map(|(key, value)| pointers(value, format!("{at}/{key}")))
            .chain([at.clone()])
            .collect()
    }
    for (kind, spec) in [(Kind::CiliumClusterwide, cilium), (Kind::Cluster, cluster)] {
        assert_eq!(convert(kind, spec.clone()).flaws, [""; 0]);
        for pointer in pointers(&spec, String::new()).iter().skip_while(|it| it.is_empty()) {
            for other in [
                json!(null),
                json!(-1),
                json!(1e30),
                json!("\u{0}é*"),
                json!([null]),
                json!({"": 1}),
                json!(true),
            ] {
                let mut changed = spec.clone();
                *changed.pointer_mut(pointer).unwrap() = other;
                assert!(changed.is_null() || convert(kind, changed).specs.len() == 1, "{pointer}");
            }
        }
    }
}
