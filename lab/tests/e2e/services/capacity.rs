//! An oversized Service or a malformed object is reported, and costs nothing else.

use anyhow::{Result, ensure};
use bootlace_lab::{Families, PORT};
use serde_json::json;

use super::fixture::{Site, both_protocols};
use super::probe::{served, settles, silent};
use super::{capture, checks, concurrently, installed, pair, serially};
use crate::support::{await_failing_status, await_warning, own_cluster};

const BACKENDS: u64 = 256;

#[test]
fn one_bad_service_harms_no_other() -> Result<()> {
    own_cluster(pair(Families::Ipv4), |lab| {
        let cluster = installed(lab, &json!({"bpf": {"backends": BACKENDS}}))?;
        concurrently(&cluster, capture::CHECKS)?;
        // A tenant's refused claims fail nobody's `status`.
        lab.await_healthy()?;
        serially(
            &cluster,
            checks![an_oversized_service_is_cut_and_named, a_malformed_object_is_reported_until_mended],
        )
    })
}

/// An Event, a metric and a failing `status`.
fn is_reported(site: Site, reason: &str, words: &[&str]) -> Result<()> {
    let event = await_warning(site.lab, words)?;
    ensure!(event["reason"] == reason, "{event}");
    ensure!(site.metric(1, &format!(r#"bootlace_problems{{reason="{reason}"}}"#))? > 0);
    await_failing_status(|| site.lab.bootlace(), &[], words)
}

fn an_oversized_service_is_cut_and_named(site: Site) -> Result<()> {
    let earlier = site.service(json!({}), &[&site.far])?;
    served(&site.inside(), earlier.cluster_ip(), &["far"])?;
    let hog = site.bare_service(json!({}))?;
    let many: Vec<_> = (0..300_u16)
        .map(|n| json!({"addresses": [format!("10.42.{}.{}", 200 + n / 250, 1 + n % 250)]}))
        .collect();
    hog.set_slice("main", json!([{"name": "tcp", "port": PORT}]), &many)?;

    is_reported(site, "MapFull", &[&hog.name, "bpf.backends"])?;
    settles("the metrics to show a nearly full map", || {
        let [entries, capacity] = ["entries", "capacity"]
            .map(|what| site.metric(1, &format!(r#"bootlace_map_{what}{{map="backends"}}"#)));
        ensure!(capacity? == BACKENDS && entries? >= BACKENDS / 16 * 15);
        Ok(())
    })?;
    earlier.set_backends(&[&site.near, &site.far_host])?;
    served(&site.inside(), earlier.cluster_ip(), &["near", "far-host"])?;
    let later = site.service(json!({}), &[&site.far])?;
    served(&site.inside(), later.cluster_ip(), &["far"])?;

    site.api.delete(&hog.path())?;
    site.lab.await_healthy()
}

/// The API server validates this annotation, except when it comes with a change of status.
fn a_malformed_object_is_reported_until_mended(site: Site) -> Result<()> {
    let ranges = |text: &str| json!({"metadata": {"annotations": {"service.beta.kubernetes.io/load-balancer-source-ranges": text}}});
    let mut web = site.service(json!({"type": "LoadBalancer"}), &[&site.far])?;
    site.api.patch(&format!("{}/status", web.path()), &ranges("the office"))?;

    is_reported(site, "MalformedObject", &[&web.name, "the office"])?;
    silent(&[&site.outside], web.load_balancer())?;
    web.set_slice("main", both_protocols(PORT), &[site.endpoint(&site.near)])?;
    served(&site.inside(), web.cluster_ip(), &["near"])?;

    web.change(ranges("0.0.0.0/0"))?;
    served(&[&site.outside], web.load_balancer(), &["near"])?;
    site.lab.await_healthy()
}
