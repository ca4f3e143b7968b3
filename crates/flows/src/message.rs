//! Spells a record out as Hubble's message. This happens only when someone asks.

use std::time::Duration;

use bootlace_model::objects::Name;
use bootlace_model::policy::{PolicyName, RuleName, Tier};

use crate::api::flow::layer4::Protocol;
use crate::api::flow::{self, Flow, FlowType, L7FlowType, TraceReason, TrafficDirection, layer7};
use crate::api::timestamp;
use crate::party::{Party, fingerprint};
use crate::record::{Application, Kind, Message, Record, Side, Transport};
use crate::wire::dns;

impl Record {
    pub(crate) fn to_message(&self, node: &str) -> Flow {
        let (event_type, sub_type) = self.event_type();
        let trace_reason = match self.kind {
            Kind::Start => Some(TraceReason::New),
            Kind::End | Kind::Signal if self.is_reply => Some(TraceReason::Reply),
            Kind::End => Some(TraceReason::Established),
            Kind::Signal => Some(TraceReason::Unknown),
            _ => None,
        };
        let drop_reason = self.drop_reason().map_or(0, i32::from);
        let explanation = self.denial().map(|denial| denial.explanation());
        Flow {
            time: Some(timestamp(self.time)),
            uuid: self.uuid(node),
            node_name: node.into(),
            verdict: self.verdict().into(),
            r#type: if self.application.is_some() { FlowType::L7 } else { FlowType::L3L4 }.into(),
            event_type: Some(flow::CiliumEventType { r#type: event_type as i32, sub_type }),
            trace_reason: trace_reason.map_or(0, i32::from),
            trace_observation_point: trace_reason.map_or(0, |_| self.observation_point().0.into()),
            traffic_direction: self.direction().into(),
            reply: self.is_reply,
            is_reply: Some(self.is_reply),
            ip: Some(flow::Ip {
                source: self.source.address.to_string(),
                destination: self.destination.address.to_string(),
                ip_version: self.ip_version().into(),
            }),
            l4: self.layer4(),
            l7: self.application.as_deref().map(layer7),
            source: Some(endpoint(&self.source.party, node)),
            destination: Some(endpoint(&self.destination.party, node)),
            source_names: self.source.party.dns_name().map(String::from).into_iter().collect(),
            destination_names: self.destination.party.dns_name().map(String::from).into_iter().collect(),
            frontend: self.service.as_ref().map(|service| service.address.to_string()).unwrap_or_default(),
            forwarded_by_peer: self.is_forwarded_by_peer,
            source_service: self.service_at(Side::Source).map(service),
            destination_service: self.service_at(Side::Destination).map(service),
            drop_reason: drop_reason as u32,
            drop_reason_desc: drop_reason,
            ingress_allowed_by: self.allowed_by(TrafficDirection::Ingress),
            egress_allowed_by: self.allowed_by(TrafficDirection::Egress),
            ingress_denied_by: self.denied_by(TrafficDirection::Ingress),
            egress_denied_by: self.denied_by(TrafficDirection::Egress),
            summary: match &explanation {
                Some(explanation) => format!("{}; {}", self.summary(), explanation.cause),
                None => self.summary(),
            },
            explanation,
        }
    }

    /// Of version 8, whose content is free: here the time, and the node for the rest.
    pub(crate) fn uuid(&self, node: &str) -> String {
        let (time, node) = (format!("{:016x}", self.time), format!("{:016x}", fingerprint([node])));
        format!(
            "{}-{}-8{}-8{}{}-{}",
            &time[..8],
            &time[8..12],
            &time[12..15],
            &time[15..],
            &node[..2],
            &node[4..]
        )
    }

    fn layer4(&self) -> Option<flow::Layer4> {
        let (source_port, destination_port) = (self.source.port.into(), self.destination.port.into());
        let icmp = |kind: u8, code: u8| flow::Icmp { r#type: kind.into(), code: code.into() };
        let protocol = match self.transport {
            Transport::Tcp { flags } => {
                let [fin, syn, rst, psh, ack, urg, ece, cwr] =
                    std::array::from_fn(|bit| flags >> bit & 1 == 1);
                let flags = Some(flow::TcpFlags { fin, syn, rst, psh, ack, urg, ece, cwr, ns: false });
                Protocol::Tcp(flow::Tcp { source_port, destination_port, flags })
            }
            Transport::Udp => Protocol::Udp(flow::Ports { source_port, destination_port }),
            Transport::Sctp => Protocol::Sctp(flow::Ports { source_port, destination_port }),
            Transport::IcmpV4 { kind, code } => Protocol::IcmPv4(icmp(kind, code)),
            Transport::IcmpV6 { kind, code } => Protocol::IcmPv6(icmp(kind, code)),
            Transport::Other(_) => return None,
        };
        Some(flow::Layer4 { protocol: Some(protocol) })
    }

    fn denied_by(&self, direction: TrafficDirection) -> Vec<flow::Policy> {
        let denial = self.denial().filter(|denial| denial.reason.policy == Some(direction));
        match denial.and_then(|denial| denial.rule.as_deref()) {
            Some(deciding) => vec![rule(deciding)],
            None => denial.into_iter().flat_map(|denial| denial.policies()).map(policy).collect(),
        }
    }

    fn allowed_by(&self, direction: TrafficDirection) -> Vec<flow::Policy> {
        self.allowing_rule(direction).filter(|name| name.tier != Tier::Exempt).map(rule).into_iter().collect()
    }

    fn summary(&self) -> String {
        let Some(Application { message, latency }) = self.application.as_deref() else {
            return match (self.transport, self.transport.icmp_name()) {
                (Transport::Tcp { flags: 1.. }, _) => {
                    format!("TCP Flags: {}", self.transport.tcp_flags().collect::<Vec<_>>().join(", "))
                }
                (Transport::Other(number), _) => format!("IP protocol {number}"),
                (transport, Some(icmp)) => format!("{} {icmp}", transport.name()),
                (transport, None) => transport.name().into(),
            };
        };
        let words = match message {
            Message::Dns(dns) => dns.to_string(),
            Message::Http(http) => http.to_string(),
        };
        match latency {
            Some(latency) => format!("{words} in {:.1?}", Duration::from_nanos(*latency)),
            None => words,
        }
    }
}

fn policy(PolicyName { name, kind }: &PolicyName) -> flow::Policy {
    let (namespace, name) = (name.namespace.to_string(), name.name.to_string());
    flow::Policy { name, namespace, kind: kind.to_string(), rule: String::new() }
}

fn rule(name: &RuleName) -> flow::Policy {
    flow::Policy { rule: format!("{}[{}]", name.list, name.index), ..policy(&name.policy) }
}

fn service(name: &Name) -> flow::Service {
    flow::Service { name: name.name.to_string(), namespace: name.namespace.to_string() }
}

fn endpoint(party: &Party, this_node: &str) -> flow::Endpoint {
    let workload = |(kind, name): (&str, &str)| flow::Workload { name: name.into(), kind: kind.into() };
    flow::Endpoint {
        identity: party.identity(),
        namespace: party.namespace().into(),
        pod_name: party.pod_name().into(),
        labels: party.labels(),
        workloads: party.workload().map(workload).into_iter().collect(),
        node: party.node(this_node).into(),
    }
}

fn layer7(application: &Application) -> flow::Layer7 {
    let (is_response, record) = match &application.message {
        Message::Dns(message) => {
            let record = flow::Dns {
                query: message.query.clone(),
                qtypes: vec![dns::type_name(message.query_type).into()],
                rcode: message.rcode.into(),
                ips: message.addresses.iter().map(ToString::to_string).collect(),
                cnames: message.aliases.clone(),
                rrtypes: message.answer_types.iter().map(|kind| dns::type_name(*kind).into()).collect(),
                ttl: message.ttl.unwrap_or(0),
                observation_source: "datapath".into(),
            };
            (message.is_response, layer7::Record::Dns(record))
        }
        Message::Http(message) => {
            let record = flow::Http {
                code: message.status.unwrap_or(0).into(),
                method: message.method().into(),
                url: message.path().into(),
                protocol: message.version.into(),
            };
            (message.status.is_some(), layer7::Record::Http(record))
        }
    };
    flow::Layer7 {
        r#type: if is_response { L7FlowType::Response } else { L7FlowType::Request }.into(),
        latency_ns: application.latency.unwrap_or(0),
        record: Some(record),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::api::observer::GetFlowsResponse;
    use crate::api::observer::get_flows_response::ResponseTypes;
    use crate::api::to_json;
    use crate::testing::denied;

    #[test]
    fn a_drop_has_hubbles_names_and_its_explanation() {
        let record = denied();
        let response = GetFlowsResponse::new("n1", record.time, ResponseTypes::Flow(record.to_message("n1")));
        let mut line: Value = serde_json::from_str(&to_json(&response)).unwrap();
        let flow = line["flow"].as_object_mut().unwrap();
        assert_eq!(flow.remove("uuid").unwrap().as_str().unwrap().len(), 36);
        assert_eq!(flow.remove("destination").unwrap()["node"], "n2");
        assert!(flow["source"].as_object_mut().unwrap().remove("identity").unwrap().as_u64().unwrap() > 255);
        let cause = "no egress rule of the source allows this, and it is isolated by shop/lockdown";
        let expected = json!({
            "time": "2023-11-14T22:13:20Z",
            "verdict": "DROPPED",
            "drop_reason": 133,
            "drop_reason_desc": "POLICY_DENIED",
            "IP": {"source": "10.42.0.5", "destination": "10.42.1.7", "ipVersion": "IPv4"},
            "l4": {"TCP": {"source_port": 40000, "destination_port": 8080, "flags": {"SYN": true}}},
            "source": {
                "namespace": "shop",
                "labels": ["k8s:app=cart", "k8s:io.kubernetes.pod.namespace=shop"],
                "pod_name": "cart-1",
                "workloads": [{"name": "cart", "kind": "Deployment"}],
                "node": "n1",
            },
            "frontend": "10.43.0.9:80",
            "destination_service": {"name": "db", "namespace": "data"},
            "Type": "L3_L4",
            "node_name": "n1",
            "event_type": {"type": 1, "sub_type": 133},
            "traffic_direction": "EGRESS",
            "is_reply": false,
            "egress_denied_by": [{"name": "lockdown", "namespace": "shop", "kind": "NetworkPolicy"}],
            "Summary": format!("TCP Flags: SYN; {cause}"),
            "explanation": {
                "reason": "policy_egress",
                "cause": cause,
                "fix": "add an egress rule for this destination and port to a NetworkPolicy that selects the source",
            },
        });
        assert_eq!(line, json!({"flow": expected, "node_name": "n1", "time": "2023-11-14T22:13:20Z"}));
    }
}
