//! The agent's metrics. Every label takes its values from a fixed list, or from the chart's values.

use std::sync::atomic::AtomicU64;

use bootlace_model::report::Report;
use bootlace_model::{net, pod_ipam};
use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use crate::figures::Figures;

pub const CONTENT_TYPE: &str = prometheus_text::CONTENT_TYPE;

type Label = [(&'static str, String); 1];

fn gauges(
    label: &'static str,
    values: impl Iterator<Item = (impl ToString, impl Into<i64>)>,
) -> Family<Label, Gauge> {
    let family = Family::<Label, Gauge>::default();
    values.for_each(|(name, value)| _ = family.get_or_create(&[(label, name.to_string())]).set(value.into()));
    family
}

pub fn encode(report: &Report, figures: &Figures) -> String {
    let mut registry = Registry::with_prefix("bootlace");
    let stage_id = |stage| {
        serde_json::to_value(stage).ok().and_then(|id| id.as_str().map(String::from)).unwrap_or_default()
    };
    let stages = report.stages.iter().map(|stage| (stage_id(stage.stage), stage.done));
    registry.register("stage_done", "Whether a start-up stage is done", gauges("stage", stages));
    registry.register(
        "healthy",
        "Whether status would find this node healthy",
        ConstGauge::new(i64::from(report.is_healthy())),
    );
    let problems = figures.problems.iter().map(|(reason, count)| (reason, *count));
    registry.register("problems", "Problems that fail status", gauges("reason", problems));
    registry.register(
        "api_failovers",
        "Moves from one API server to another",
        ConstCounter::new(figures.api_failovers),
    );
    registry.register(
        "programming_duration_seconds",
        "Time from a change's arrival until the datapath holds it",
        figures.programming.seconds.clone(),
    );

    // An IPv6 CIDR is too large for an integer gauge.
    let (used, capacity) = <(Family<Label, Gauge>, Family<Label, Gauge<f64, AtomicU64>>)>::default();
    for cidr in &report.pod_cidrs {
        let family = [("family", net::Family::of(cidr.addr()).to_string())];
        let inside = figures.addresses.iter().filter(|address| cidr.contains(*address));
        used.get_or_create(&family).inc_by(inside.count() as i64);
        capacity.get_or_create(&family).inc_by(pod_ipam::capacity(cidr) as f64);
    }
    registry.register("pod_addresses", "Addresses of the node's pod CIDR that pods hold", used);
    registry.register("pod_addresses_capacity", "Addresses that the node's pod CIDR has for pods", capacity);

    let maps = || figures.maps.iter();
    registry.register(
        "map_entries",
        "Entries in a BPF map",
        gauges("map", maps().map(|usage| (usage.map, usage.entries))),
    );
    registry.register(
        "map_capacity",
        "Entries that a BPF map can hold",
        gauges("map", maps().map(|usage| (usage.map, usage.capacity))),
    );

    let drops = Family::<Label, Counter>::default();
    figures.drops.iter().for_each(|(reason, count)| {
        _ = drops.get_or_create(&[("reason", reason.to_string())]).inc_by(*count)
    });
    registry.register("drops", "Packets dropped or refused since the node booted", drops);
    registry.register(
        "policy_audited_flows",
        "Flows that only policyAuditMode let through, since the node booted",
        ConstCounter::new(figures.audited),
    );

    registry.register(
        "flow_export_lost",
        "Flows that the exported file lacks",
        ConstCounter::new(figures.flows_not_exported),
    );

    register_announcing(&mut registry, report, figures);

    let mut text = String::new();
    // Writing to a String cannot fail.
    let _ = prometheus_text::encode(&mut text, &registry);
    text
}

fn register_announcing(registry: &mut Registry, report: &Report, figures: &Figures) {
    type OfPool = [(&'static str, String); 2];
    let (used, capacity) = <(Family<OfPool, Gauge>, Family<OfPool, Gauge<f64, AtomicU64>>)>::default();
    for ((pool, family), (count, size)) in &figures.pools {
        // The encoder escapes nothing.
        let labels = [("pool", pool.replace(['"', '\\', '\n'], "_")), ("family", family.to_string())];
        used.get_or_create(&labels).set((*count).into());
        capacity.get_or_create(&labels).set(*size);
    }
    registry.register("pool_addresses", "Addresses of a pool that Services have", used);
    registry.register("pool_addresses_capacity", "Addresses that a pool has", capacity);

    let announced = gauges("address", figures.announced.iter().map(|address| (address, 1)));
    registry.register("l2_announced", "Addresses that this node answers ARP or NDP for", announced);
    let established = gauges("peer", report.bgp.iter().map(|session| (session.peer, session.established)));
    registry.register("bgp_session_up", "Whether a BGP session is established", established);
    let routes = gauges("peer", report.bgp.iter().map(|session| (session.peer, session.route_count as i64)));
    registry.register("bgp_advertised_routes", "Routes that a router has been told", routes);
    let bfd = gauges("peer", report.bgp.iter().filter_map(|session| Some((session.peer, session.bfd?))));
    registry.register("bfd_session_up", "Whether BFD with a router is up", bfd);
    let held = gauges("address", report.vips.iter().map(|vip| (vip.address, vip.held_here)));
    registry.register("vip_held", "Whether this node holds a control-plane VIP", held);
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::io::{Seek, Write};
    use std::process::Command;
    use std::time::{Duration, Instant};

    use bootlace_datapath::bpf::Usage;
    use bootlace_model::reason::Reason;
    use bootlace_model::report::{SessionReport, Stage, StageReport, VipReport};

    use super::*;

    /// A node with every metric. One change came before the first sync, and one took 3 s.
    fn page() -> String {
        let report = Report {
            stages: Stage::ALL
                .map(|stage| StageReport { stage, done: stage < Stage::Kubelet, problem: None })
                .into(),
            pod_cidrs: vec!["10.42.0.0/24".parse().unwrap(), "fd00::/64".parse().unwrap()],
            bgp: vec![SessionReport {
                bfd: Some(true),
                ..SessionReport::down([192, 0, 2, 1].into(), 1, "", "")
            }],
            vips: vec![VipReport::absent([192, 0, 2, 9].into())],
            ..Report::default()
        };
        let mut figures = Figures {
            api_failovers: 2,
            audited: 5,
            announced: vec![[192, 0, 2, 7].into()],
            pools: [(("dmz".into(), net::Family::V4), (3, 16.0))].into(),
            maps: vec![Usage { map: "flows", entries: 6, capacity: 8 }],
            drops: vec![("no_backend", 3)],
            problems: [(Reason::MapFull, 1)].into(),
            addresses: ["10.42.0.2", "10.42.0.3", "10.99.0.2", "fd00::2"]
                .map(|ip| ip.parse().unwrap())
                .into(),
            ..Figures::default()
        };
        for written in [false, true] {
            figures.programming.begin(Instant::now() - Duration::from_secs(3));
            figures.programming.end(written);
        }
        encode(&report, &figures)
    }

    fn metrics_named_in(text: &str) -> BTreeSet<&str> {
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        words
            .filter(|word| word.starts_with("bootlace_"))
            .map(|name| name.trim_end_matches("_bucket"))
            .collect()
    }

    #[test]
    fn the_figures_become_samples() {
        let page = page();
        let value = |series: &str| {
            let value = page.lines().find_map(|line| line.strip_prefix("bootlace_")?.strip_prefix(series));
            value.and_then(|value| value.trim().parse::<f64>().ok())
        };
        for (series, expected) in [
            (r#"stage_done{stage="cni-config"}"#, 1.0),
            (r#"stage_done{stage="kubelet"}"#, 0.0),
            ("api_failovers_total", 2.0),
            ("policy_audited_flows_total", 5.0),
            (r#"map_entries{map="flows"}"#, 6.0),
            (r#"pod_addresses{family="IPv4"}"#, 2.0),
            (r#"pod_addresses_capacity{family="IPv4"}"#, 253.0),
            (r#"pod_addresses_capacity{family="IPv6"}"#, 2f64.powi(64)),
            (r#"programming_duration_seconds_bucket{le="2.5"}"#, 0.0),
            ("programming_duration_seconds_count", 1.0),
            (r#"pool_addresses{pool="dmz",family="IPv4"}"#, 3.0),
            (r#"bgp_session_up{peer="192.0.2.1"}"#, 0.0),
        ] {
            assert_eq!(value(series), Some(expected), "{series} in\n{page}");
        }
    }

    #[test]
    fn promtool_accepts_a_running_and_a_starting_agent() {
        for page in [page(), encode(&Report::default(), &Figures::default())] {
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(page.as_bytes()).and_then(|()| file.rewind()).unwrap();
            let promtool = bootlace_lab::tools::find("promtool").unwrap();
            let said = Command::new(promtool).args(["check", "metrics"]).stdin(file).output().unwrap();
            assert!(said.status.success(), "{}\n{page}", String::from_utf8_lossy(&said.stderr));
        }
    }

    #[test]
    fn the_alerts_and_the_manual_name_the_metrics_that_exist() {
        let page = page();
        let served: BTreeSet<_> =
            page.lines().filter(|line| line.starts_with("# TYPE")).flat_map(metrics_named_in).collect();
        let alerted = metrics_named_in(include_str!("../../../../charts/bootlace/alerts.yaml"));
        assert!(!alerted.is_empty() && alerted.is_subset(&served), "{alerted:?}");
        assert_eq!(metrics_named_in(include_str!("../../../../docs/metrics.md")), served);
    }
}
