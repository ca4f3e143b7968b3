//! NetworkPolicies. Whatever cannot be read isolates more, and allows less.

use bootlace_model::labels::{LabelSelector, Selector};
use bootlace_model::policy::{Namespaces, Peer, Policy, Port, Rule};
use serde::Deserialize;

use super::{Converted, Fields, Metadata, parse_range, read};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Wire {
    metadata: Metadata,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Spec {
    pod_selector: Option<LabelSelector>,
    policy_types: Option<Vec<String>>,
    ingress: Option<Vec<WireRule>>,
    egress: Option<Vec<WireRule>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireRule {
    from: Option<Vec<WirePeer>>,
    to: Option<Vec<WirePeer>>,
    ports: Option<Vec<WirePort>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct WirePeer {
    pod_selector: Option<LabelSelector>,
    namespace_selector: Option<LabelSelector>,
    ip_block: Option<IpBlock>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct IpBlock {
    cidr: String,
    except: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct WirePort {
    protocol: Option<String>,
    port: Option<NumberOrName>,
    end_port: Option<i64>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum NumberOrName {
    Number(i64),
    Name(Box<str>),
}

pub fn policy(json: &str) -> Option<Converted<Policy>> {
    let convert = |Wire { metadata, spec }| {
        let policy = Fields::default().policy(metadata.uid.clone(), spec, &metadata.namespace);
        metadata.with(Some(policy))
    };
    let deny_all =
        |uid, flaws| Policy { uid, ingress: Some(vec![]), egress: Some(vec![]), flaws, ..Policy::default() };
    read(json, convert, deny_all)
}

impl Fields {
    fn policy(mut self, uid: Box<str>, spec: Spec, namespace: &str) -> Policy {
        let types = spec.policy_types.unwrap_or_default();
        for other in types.iter().filter(|name| !["Ingress", "Egress"].contains(&name.as_str())) {
            self.flaw::<()>("policyTypes", other, "Ingress or Egress");
        }
        let [ingress, egress] = [spec.ingress, spec.egress].map(Option::unwrap_or_default);
        let has = |name: &str, by_default| {
            if types.is_empty() { by_default } else { types.iter().any(|t| t == name) }
        };
        let (has_ingress, has_egress) = (has("Ingress", true), has("Egress", !egress.is_empty()));

        let pods = self.selector(spec.pod_selector.unwrap_or_default());
        let mut rules = |rules: Vec<WireRule>, peers: fn(&mut WireRule) -> &mut Option<Vec<WirePeer>>| {
            let convert = |mut rule| self.rule(peers(&mut rule).take(), rule.ports, namespace);
            rules.into_iter().take_while(|_| pods.is_some()).map(convert).collect()
        };
        let ingress = has_ingress.then(|| rules(ingress, |rule| &mut rule.from));
        let egress = has_egress.then(|| rules(egress, |rule| &mut rule.to));
        Policy { uid, pods: pods.unwrap_or_default(), ingress, egress, flaws: self.flaws }
    }

    fn rule(&mut self, peers: Option<Vec<WirePeer>>, ports: Option<Vec<WirePort>>, namespace: &str) -> Rule {
        let peers = (peers.filter(|peers| !peers.is_empty()))
            .map(|peers| peers.into_iter().filter_map(|peer| self.peer(peer, namespace)).collect());
        let ports = match ports.filter(|ports| !ports.is_empty()) {
            Some(ports) => ports.into_iter().filter_map(|port| self.rule_port(port)).collect(),
            None => vec![Port::Any],
        };
        Rule { peers, ports }
    }

    fn peer(&mut self, peer: WirePeer, namespace: &str) -> Option<Peer> {
        match (peer.ip_block, peer.namespace_selector, peer.pod_selector) {
            (Some(IpBlock { cidr, except }), None, None) => {
                let mut range =
                    |text: &String| parse_range(text).or_else(|| self.flaw("ipBlock", text, "a CIDR range"));
                Some(Peer::Block {
                    range: range(&cidr)?,
                    except: except.iter().flatten().map(range).collect::<Option<_>>()?,
                })
            }
            (Some(_), ..) | (None, None, None) => {
                self.flaw("a rule", "a peer", "either an ipBlock or selectors")
            }
            (None, namespaces, pods) => Some(Peer::Pods {
                namespaces: match namespaces {
                    Some(selector) => Namespaces::Selected(self.selector(selector)?),
                    None => Namespaces::Only(namespace.into()),
                },
                pods: self.selector(pods.unwrap_or_default())?,
            }),
        }
    }

    fn rule_port(&mut self, WirePort { protocol, port, end_port }: WirePort) -> Option<Port> {
        let protocol = self.protocol("ports.protocol", protocol.as_deref())?;
        match (port, end_port) {
            (None, None) => Some(Port::Range(protocol, 0, u16::MAX)),
            (Some(NumberOrName::Name(name)), None) if name.contains(|c: char| c.is_ascii_lowercase()) => {
                Some(Port::Named(protocol, name))
            }
            (Some(NumberOrName::Name(name)), None) => {
                self.flaw("ports.port", &name, "a port's name or an unquoted number")
            }
            (Some(NumberOrName::Number(first)), last) if last.is_none_or(|last| last >= first) => {
                let last = last.unwrap_or(first);
                Some(Port::Range(
                    protocol,
                    self.port("ports.port", first)?,
                    self.port("ports.endPort", last)?,
                ))
            }
            (_, last) => {
                self.flaw("ports.endPort", &last.unwrap_or(0).to_string(), "the end of a range of numbers")
            }
        }
    }

    fn selector(&mut self, selector: LabelSelector) -> Option<Selector> {
        selector
            .compile()
            .map_or_else(|operator| self.flaw("operator", &operator, LabelSelector::OPERATORS), Some)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn convert(spec: Value) -> Policy {
        policy(&json!({"metadata": {"name": "p"}, "spec": spec}).to_string()).unwrap().object.unwrap()
    }

    #[test]
    fn what_cannot_be_read_allows_nothing_and_is_named() {
        let odd_selector = json!({"matchExpressions": [{"key": "a", "operator": "Like"}]});
        for rule in [
            json!({"from": [{"ipBlock": {"cidr": "10.0.0.0/8", "except": ["10.1.0.0"]}}]}),
            json!({"from": [{}]}),
            json!({"from": [{"podSelector": odd_selector}]}),
            json!({"ports": [{"port": 90, "endPort": 80}]}),
            json!({"ports": [{"port": "80"}]}),
            json!({"ports": [{"endPort": 80}]}),
            json!({"ports": [{"protocol": "ICMP"}]}),
        ] {
            let Policy { ingress, flaws, .. } = convert(json!({"ingress": [rule]}));
            let Rule { peers, ports } = &ingress.unwrap()[0];
            assert!(ports.is_empty() || peers.as_ref().is_some_and(|peers| peers.is_empty()), "{rule}");
            assert_eq!(flaws.len(), 1, "{rule}");
        }
        for spec in [json!({"podSelector": odd_selector, "ingress": [{}]}), json!({"ingress": 3})] {
            let Policy { pods, ingress, flaws, .. } = convert(spec);
            assert_eq!((pods, ingress, flaws.len()), (Selector::default(), Some(vec![]), 1));
        }
    }
}
