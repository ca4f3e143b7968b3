//! What each item of `hubble.metrics.enabled` counts, under which names and labels.

use std::fmt::Display;

use prometheus_client::registry::Registry;

use super::context::Context;
use super::series::{Family, Labels};
use crate::api::flow::{DropReason, TrafficDirection, Verdict};
use crate::party::Party;
use crate::record::{End, EventType, Record, Transport};
use crate::wire::dns;

pub struct Kind {
    pub name: &'static str,
    pub options: &'static [&'static str],
    /// Names and help texts. A [`Tally`] refers to them by position.
    pub metrics: &'static [(&'static str, &'static str)],
    pub count: fn(&Record, &mut Tally),
}

const HTTP_REQUESTS: (&str, &str) = ("http_requests_total", "HTTP requests");
const HTTP_DURATION: (&str, &str) = ("http_request_duration_seconds", "From an HTTP request to its response");

pub static KINDS: [Kind; 9] = [
    Kind {
        name: "dns",
        options: &["query", "ignoreAAAA"],
        metrics: &[
            ("dns_queries_total", "DNS queries"),
            ("dns_responses_total", "DNS responses"),
            ("dns_response_types_total", "Records in DNS responses"),
        ],
        count: dns,
    },
    Kind { name: "drop", options: &[], metrics: &[("drop_total", "Dropped packets")], count: drops },
    Kind { name: "tcp", options: &[], metrics: &[("tcp_flags_total", "TCP flags seen")], count: tcp },
    Kind {
        name: "flow",
        options: &[],
        metrics: &[("flows_processed_total", "Flows recorded")],
        count: flows,
    },
    Kind { name: "icmp", options: &[], metrics: &[("icmp_total", "ICMP messages")], count: icmp },
    Kind {
        name: "port-distribution",
        options: &[],
        metrics: &[("port_distribution_total", "Forwarded flows by their destination's port")],
        count: ports,
    },
    Kind {
        name: "flows-to-world",
        options: &["any-drop", "port", "syn-only"],
        metrics: &[("flows_to_world_total", "Flows to addresses outside the cluster")],
        count: to_world,
    },
    Kind {
        name: "http",
        // Exemplars would come from a header, so there never are any.
        options: &["exemplars"],
        metrics: &[HTTP_REQUESTS, HTTP_DURATION, ("http_responses_total", "HTTP responses")],
        count: |flow, tally| http(flow, tally, false),
    },
    Kind {
        name: "httpV2",
        options: &["exemplars"],
        metrics: &[HTTP_REQUESTS, HTTP_DURATION],
        count: |flow, tally| http(flow, tally, true),
    },
];

/// One item of `hubble.metrics.enabled`.
pub struct Item {
    pub kind: &'static Kind,
    /// Those of the kind's own options that are set.
    options: Vec<&'static str>,
    context: Context,
    families: Vec<Family>,
}

impl Item {
    pub fn parse(text: &str) -> Result<Self, String> {
        let (name, options) = text.split_once(':').unwrap_or((text, ""));
        let kind = KINDS.iter().find(|kind| kind.name == name).ok_or_else(|| {
            let known: Vec<_> = KINDS.iter().map(|kind| kind.name).collect();
            format!("Bootlace has no metric {name:?}, only {}", known.join(", "))
        })?;
        let mut item = Self { kind, options: Vec::new(), context: Context::default(), families: Vec::new() };
        for option in options.split(';').filter(|option| !option.is_empty()) {
            let (key, value) = option.split_once('=').unwrap_or((option, ""));
            match kind.options.iter().find(|own| own.eq_ignore_ascii_case(key)) {
                Some(own) => item.options.push(own),
                None if item.context.set(key, value)? => {}
                None => return Err(format!("{name} has no option {key:?}")),
            }
        }
        Ok(item)
    }

    pub fn registered(self, registry: &mut Registry) -> Self {
        let families = self.kind.metrics.iter().map(|(name, help)| Family::register(registry, name, help));
        Self { families: families.collect(), ..self }
    }
}

type Pairs<'a> = [(&'a str, &'a dyn Display)];

/// Counts one flow in one item's metrics.
pub struct Tally<'a> {
    item: &'a Item,
    labels: &'a mut Labels,
    time: u64,
    ends: [&'a End; 2],
    direction: TrafficDirection,
}

impl<'a> Tally<'a> {
    pub(super) fn new(flow: &'a Record, item: &'a Item, labels: &'a mut Labels) -> Self {
        Self {
            item,
            labels,
            time: flow.time,
            ends: [&flow.source, &flow.destination],
            direction: flow.direction(),
        }
    }

    fn has(&self, option: &str) -> bool {
        self.item.options.contains(&option)
    }

    /// A label that is named after one of the item's options comes only with that option.
    fn write_labels(&mut self, own: &Pairs) {
        self.labels.clear();
        self.item.context.write(self.labels, self.ends, self.direction);
        for (name, value) in own {
            if !self.item.kind.options.contains(name) || self.has(name) {
                self.labels.add(name, value);
            }
        }
    }

    fn add(&mut self, metric: usize, own: &Pairs) {
        self.write_labels(own);
        self.item.families[metric].record(self.labels, self.time, 1);
    }

    fn observe(&mut self, metric: usize, own: &Pairs, nanoseconds: u64) {
        self.write_labels(own);
        self.item.families[metric].record(self.labels, self.time, nanoseconds);
    }
}

fn dns(flow: &Record, tally: &mut Tally) {
    let is_wanted = |message: &&dns::Message| message.query_type != dns::AAAA || !tally.has("ignoreAAAA");
    let Some(message) = flow.dns().filter(is_wanted) else { return };
    let (metric, rcode) = if message.is_response { (1, message.rcode_name()) } else { (0, "") };
    let (qtypes, returned, query) =
        (dns::type_name(message.query_type), message.addresses.len(), &message.query);
    tally.add(
        metric,
        &[("rcode", &rcode), ("qtypes", &qtypes), ("ips_returned", &returned), ("query", query)],
    );
    for kind in &message.answer_types {
        tally.add(2, &[("type", &dns::type_name(*kind)), ("qtypes", &qtypes), ("query", query)]);
    }
}

fn drops(flow: &Record, tally: &mut Tally) {
    if let Some(reason) = flow.drop_reason() {
        tally.add(0, &[("reason", &reason.as_str_name()), ("protocol", &flow.protocol())]);
    }
}

fn tcp(flow: &Record, tally: &mut Tally) {
    // Only a pod's own node sees the SYN-ACK. Elsewhere each SYN would look unanswered.
    let has_pod = [&flow.source, &flow.destination].iter().any(|end| matches!(end.party, Party::LocalPod(_)));
    for flag in flow.transport.tcp_flags().filter(|_| has_pod && flow.verdict() == Verdict::Forwarded) {
        let flag = match flag {
            "SYN" if flow.transport.has_flag("ACK") => "SYN-ACK",
            "SYN" | "FIN" | "RST" => flag,
            _ => continue,
        };
        tally.add(0, &[("flag", &flag), ("family", &flow.ip_version().as_str_name())]);
    }
}

fn flows(flow: &Record, tally: &mut Tally) {
    let (kind, subtype) = match flow.event_type().0 {
        EventType::Drop => ("Drop", ""),
        EventType::Trace => ("Trace", flow.observation_point().1),
        EventType::PolicyVerdict => ("PolicyVerdict", ""),
        EventType::L7 => ("L7", flow.protocol()),
    };
    let (protocol, verdict) = (flow.protocol(), flow.verdict().as_str_name());
    tally.add(0, &[("protocol", &protocol), ("type", &kind), ("subtype", &subtype), ("verdict", &verdict)]);
}

fn icmp(flow: &Record, tally: &mut Tally) {
    if let Some(name) = flow.transport.icmp_name() {
        tally.add(0, &[("family", &flow.ip_version().as_str_name()), ("type", &name)]);
    }
}

fn ports(flow: &Record, tally: &mut Tally) {
    if flow.verdict() == Verdict::Forwarded
        && !flow.is_reply
        && !matches!(flow.transport, Transport::Other(_))
    {
        let port = if flow.transport.has_ports() { flow.destination.port } else { 0 };
        tally.add(0, &[("protocol", &flow.transport.name()), ("port", &port)]);
    }
}

fn to_world(flow: &Record, tally: &mut Tally) {
    let counts = match flow.drop_reason() {
        Some(reason) => {
            matches!(reason, DropReason::PolicyDenied | DropReason::PolicyDeny) || tally.has("any-drop")
        }
        None => !flow.is_reply,
    };
    let opens = || flow.transport.has_flag("SYN") && !flow.is_reply;
    if matches!(flow.destination.party, Party::World(_)) && counts && (!tally.has("syn-only") || opens()) {
        let port: &dyn Display = if flow.transport.has_ports() { &flow.destination.port } else { &"" };
        tally.add(
            0,
            &[("protocol", &flow.protocol()), ("verdict", &flow.verdict().as_str_name()), ("port", port)],
        );
    }
}

/// A node reports for each end that is its pod, so either `reporter` alone sees a request once.
fn http(flow: &Record, tally: &mut Tally, is_v2: bool) {
    let Some((message, application)) = flow.http().zip(flow.application.as_ref()) else { return };
    if is_v2 {
        // It counts at the response, and calls the client the source.
        tally.ends.reverse();
    }
    let reporters = [
        ("client", flow.client(), TrafficDirection::Egress),
        ("server", flow.server(), TrafficDirection::Ingress),
    ];
    for (reporter, _, direction) in
        reporters.iter().filter(|(_, end, _)| matches!(end.party, Party::LocalPod(_)))
    {
        tally.direction = *direction;
        let (method, status) = (message.method(), message.status.unwrap_or(0));
        let labels: &Pairs = &[
            ("method", &method),
            ("reporter", reporter),
            ("protocol", &message.version),
            ("status", &status),
        ];
        match (message.status, is_v2) {
            (None, false) => tally.add(0, &labels[..3]),
            (None, true) => {}
            (Some(_), false) => tally.add(2, labels),
            (Some(_), true) => tally.add(0, labels),
        }
        if let Some(latency) = application.latency {
            tally.observe(1, &labels[..2], latency);
        }
    }
}
