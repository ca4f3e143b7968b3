//! The kubelets' heartbeats. A node's Lease goes stale half a minute before its Ready condition changes.
//!
//! Ages are measured on the API server's clock alone, so this machine's and the nodes' may be wrong.

use std::collections::HashMap;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::jiff::Timestamp;
use k8s_openapi::jiff::fmt::rfc2822::DateTimeParser;
use kube::api::ListParams;
use kube::client::Body;
use kube::core::Request;
use kube::{Api, Client, ResourceExt};

use crate::installation::{ask, list};

/// Allows for the kubelet's jitter, a slow write, and times that are cut to whole seconds.
const SLACK_SECONDS: i64 = 4;

/// By node. A node is absent if its Lease is, or may not be read.
pub type Heartbeats = HashMap<String, Heartbeat>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Heartbeat {
    OnTime,
    Overdue { seconds: i64 },
}

/// Heartbeats only sharpen a verdict, so a failure gives none.
pub async fn read(client: &Client) -> Heartbeats {
    // The time is taken first, so that a slow list makes no Lease look older.
    let Some(now) = server_time(client).await else { return Heartbeats::new() };
    let leases = list("Leases", &Api::<Lease>::namespaced(client.clone(), "kube-node-lease"), "").await;
    leases.iter().flatten().filter_map(|lease| Some((lease.name_any(), heartbeat(lease, now)?))).collect()
}

async fn server_time(client: &Client) -> Option<Timestamp> {
    let request = Request::new("/version").list(&ListParams::default()).ok()?;
    let response = ask("read the server's time", client.send(request.map(Body::from))).await.ok()?;
    DateTimeParser::new().parse_timestamp(response.headers().get("date")?).ok()
}

fn heartbeat(lease: &Lease, now: Timestamp) -> Option<Heartbeat> {
    // The API server stamps `managedFields` at each write, whereas `renewTime` is by the node's clock.
    let written = lease.managed_fields().iter().filter_map(|entry| entry.time.as_ref()).max()?;
    let seconds = now.as_second() - written.0.as_second();
    // A kubelet renews four times per duration.
    let interval = i64::from(lease.spec.as_ref()?.lease_duration_seconds?) / 4;
    Some(if seconds < interval + SLACK_SECONDS { Heartbeat::OnTime } else { Heartbeat::Overdue { seconds } })
}

#[test]
fn a_lease_is_overdue_after_one_missed_renewal_whatever_the_nodes_clock_says() {
    let lease = serde_json::json!({
        "metadata": {"managedFields": [{"manager": "kubelet", "time": "2026-01-01T00:00:00Z"}]},
        "spec": {"leaseDurationSeconds": 40, "renewTime": "2019-01-01T00:00:00.000000Z"},
    });
    let lease = serde_json::from_value(lease).unwrap();
    let at = |time: &str| heartbeat(&lease, time.parse().unwrap());
    assert_eq!(at("2026-01-01T00:00:11Z"), Some(Heartbeat::OnTime));
    assert_eq!(at("2026-01-01T00:00:15Z"), Some(Heartbeat::Overdue { seconds: 15 }));
    assert_eq!(heartbeat(&Lease::default(), Timestamp::UNIX_EPOCH), None);
}
