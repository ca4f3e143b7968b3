use bootlace_model::settings::{Hubble, HubbleHttp, HubbleMetrics};

use super::Metrics;
use super::series::MAX_SERIES;
use crate::Event;
use crate::api::SECOND;
use crate::party::Party;
use crate::record::{End, Kind, Record, Transport};
use crate::testing::{TIME, denied, dns_exchange, dns_query, event_of, http_exchange, store_of, syn};

fn settings(items: &str) -> Hubble {
    let metrics = HubbleMetrics { enabled: vec![items.into()], ..HubbleMetrics::default() };
    Hubble { metrics, http: HubbleHttp { enabled: true }, ..Hubble::default() }
}

/// Without the prefix, and without buckets but one.
fn samples(items: &str, events: impl IntoIterator<Item = Event>) -> Vec<String> {
    let (metrics, problems) = Metrics::new(&settings(items));
    assert_eq!(problems, []);
    let text = store_of(metrics, events).metrics();
    let is_shown =
        |line: &&str| !line.starts_with("lost_") && (!line.contains("le=") || line.contains("\"0.025\""));
    text.lines().filter_map(|line| line.strip_prefix("hubble_")).filter(is_shown).map(String::from).collect()
}

fn traffic() -> impl Iterator<Item = Event> {
    let destination = End { address: [192, 0, 2, 1].into(), port: 0, party: Party::World(None) };
    let ping = Record {
        kind: Kind::Signal,
        destination,
        transport: Transport::IcmpV4 { kind: 8, code: 0 },
        ..syn()
    };
    http_exchange()
        .into_iter()
        .chain(dns_exchange())
        .chain([denied(), ping].map(|record| event_of(record, b"")))
}

#[test]
fn the_usual_items_have_hubbles_names_and_labels() {
    let expected = [
        r#"dns_queries_total{rcode="",qtypes="A",ips_returned="0",query="shop.example.com."} 1"#,
        r#"dns_responses_total{rcode="No Error",qtypes="A",ips_returned="1",query="shop.example.com."} 1"#,
        r#"dns_response_types_total{type="A",qtypes="A",query="shop.example.com."} 1"#,
        r#"dns_response_types_total{type="CNAME",qtypes="A",query="shop.example.com."} 1"#,
        r#"drop_total{reason="POLICY_DENIED",protocol="TCP"} 1"#,
        r#"tcp_flags_total{flag="SYN",family="IPv4"} 1"#,
        r#"flows_processed_total{protocol="DNS",type="L7",subtype="DNS",verdict="FORWARDED"} 2"#,
        r#"flows_processed_total{protocol="HTTP",type="L7",subtype="HTTP",verdict="FORWARDED"} 2"#,
        r#"flows_processed_total{protocol="ICMPv4",type="Trace",subtype="from-endpoint",verdict="FORWARDED"} 1"#,
        r#"flows_processed_total{protocol="TCP",type="Drop",subtype="",verdict="DROPPED"} 1"#,
        r#"flows_processed_total{protocol="TCP",type="Trace",subtype="from-endpoint",verdict="FORWARDED"} 1"#,
        r#"icmp_total{family="IPv4",type="EchoRequest"} 1"#,
        r#"http_requests_total{method="GET",reporter="client",protocol="HTTP/1.1"} 1"#,
        r#"http_request_duration_seconds_bucket{method="GET",reporter="client",le="0.025"} 1"#,
        r#"http_request_duration_seconds_sum{method="GET",reporter="client"} 0.02"#,
        r#"http_request_duration_seconds_count{method="GET",reporter="client"} 1"#,
        r#"http_responses_total{method="GET",reporter="client",protocol="HTTP/1.1",status="503"} 1"#,
    ];
    assert_eq!(samples("dns:query;ignoreAAAA drop tcp flow icmp http", traffic()), expected);
}

#[test]
fn options_add_labels() {
    for (item, expected) in [
        ("dns", r#"dns_queries_total{rcode="",qtypes="A",ips_returned="0"} 1"#),
        ("port-distribution", r#"port_distribution_total{protocol="ICMPv4",port="0"} 1"#),
        (
            "drop:sourceContext=ip;sourceEgressContext=dns|workload;destinationIngressContext=pod",
            r#"drop_total{source="shop/cart",destination="",reason="POLICY_DENIED",protocol="TCP"} 1"#,
        ),
        (
            "flows-to-world:port;destinationContext=pod|dns",
            r#"flows_to_world_total{destination="shop.example.com",protocol="ICMPv4",verdict="FORWARDED",port=""} 1"#,
        ),
        (
            "httpV2:exemplars=true;labelsContext=source_app,destination_ip,traffic_direction",
            concat!(
                r#"http_requests_total{source_app="cart",destination_ip="10.42.1.7",traffic_direction="egress","#,
                r#"method="GET",reporter="client",protocol="HTTP/1.1",status="503"} 1"#
            ),
        ),
    ] {
        assert_eq!(samples(item, traffic())[0], expected);
    }
    assert_eq!(samples("flows-to-world:syn-only", traffic()), [""; 0]);
}

#[test]
fn names_from_the_wire_are_escaped_and_bounded_and_make_room_when_stale() {
    let [query, _] = dns_exchange();
    let ask = |name: &str, time| event_of(Record { time, ..query.record.clone() }, &dns_query(1, name));
    let flood = || (0..MAX_SERIES + 10).map(|number| ask(&format!("q{number}"), TIME));
    let full = samples("dns:query", flood());
    assert_eq!((full.len(), &*full[0]), (MAX_SERIES + 1, r#"dns_queries_total{overflow="true"} 10"#));
    assert_eq!(
        samples("dns:query", flood().chain([ask("a\"\n", TIME + 3600 * SECOND)])),
        [r#"dns_queries_total{rcode="",qtypes="A",ips_returned="0",query="a\"\\010."} 1"#]
    );
}

#[test]
fn a_syn_is_not_counted_where_its_answer_will_not_be() {
    let mut passing_through = syn();
    passing_through.source.party = Party::World(None);
    assert_eq!(samples("tcp", [event_of(passing_through, b"")]), [""; 0]);
}

#[test]
fn a_wrong_item_is_named_and_the_others_work() {
    for (item, why) in [
        ("kafka", "no metric \"kafka\""),
        ("dns:querry", "no option \"querry\""),
        ("tcp:sourceContext=pods", "\"pods\" is none of identity,"),
        ("tcp:labelsContext=source_ip,port", "\"port\" is not traffic_direction"),
        ("httpV2", "http comes before it"),
    ] {
        let (metrics, problems) = Metrics::new(&settings(&format!("http {item} drop")));
        assert_eq!((metrics.items.len(), problems.len()), (2, 1));
        assert!(problems[0].message.contains(item) && problems[0].message.contains(why), "{}", problems[0]);
    }
    let (_, problems) = Metrics::new(&Hubble { http: HubbleHttp::default(), ..settings("http") });
    assert!(problems[0].message.contains("needs hubble.http.enabled"));
}
