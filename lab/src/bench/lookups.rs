//! What the DNS proxy adds to a lookup. Two pods of one node take turns, and only one has a DNS rule.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::json;
use socket2::{Domain, Protocol, Type};

use super::rig::{Rig, native_routing};
use super::statistics::Estimate;
use super::{Bench, Unit};
use crate::resolver::{Resolver, look_up, query};
use crate::{Family, Netns, Pod, Transport, wait_for};

const LOOKUPS_PER_SAMPLE: usize = 50;

pub(super) fn measure(bench: &mut Bench, rig: &Rig) -> Result<()> {
    let mut values = native_routing();
    values["crds"] = json!({"cilium": true});
    rig.replace_agents(&rig.lab.nodes(), &values)?;
    rig.await_ready()?;
    let manifests =
        [("proxied", 2), ("plain", 2), ("resolver", 1)].map(|(name, node)| Pod::manifest(name, name, node));
    let pods = rig.lab.start_pods(&manifests)?;
    let (clients, resolver) = ([pods[0].net()?, pods[1].net()?], SocketAddr::new(pods[2].ip(), 53));
    let _resolver = Resolver::start(&pods[2].net()?, 53, vec![("", Ipv4Addr::new(192, 0, 2, 1).into())])?;
    let names = json!([{"matchPattern": "*.example.com"}]);
    let egress =
        json!([{"toPorts": [{"ports": [{"port": "53"}], "rules": {"dns": names}}]}, {"toFQDNs": names}]);
    rig.api.apply(&json!({
        "apiVersion": "cilium.io/v2",
        "kind": "CiliumNetworkPolicy",
        "metadata": {"name": "proxied", "namespace": "default"},
        "spec": {"endpointSelector": {"matchLabels": {"app": "proxied"}}, "egress": egress},
    }))?;
    wait_for("the proxy to refuse a name", || {
        ensure!(look_up(&clients[0], (Transport::Udp, resolver), "example.org", Family::V4)?.is_none());
        Ok(())
    })?;
    rig.settle()?;

    let mut pairs = Vec::new();
    for number in 0..bench.samples() * LOOKUPS_PER_SAMPLE {
        // A new name each time, so that the proxy has something to record.
        let query = query(&format!("host-{number}.example.com"), Family::V4)?;
        pairs.push([time(&clients[0], resolver, &query)?, time(&clients[1], resolver, &query)?]);
    }
    // Of each sample's median, since lookups that follow each other are not independent.
    let estimate = |of: fn(&[f64; 2]) -> f64| {
        Estimate::median(pairs.chunks(LOOKUPS_PER_SAMPLE).map(|it| Estimate::median(it.iter().map(of)).value))
    };
    bench.record(
        rig.stack,
        "A lookup without the DNS proxy",
        Unit::Seconds,
        estimate(|[_, plain]| *plain),
    )?;
    let added = estimate(|[proxied, plain]| proxied - plain);
    bench.record(rig.stack, "What the DNS proxy adds to a lookup", Unit::Seconds, added)
}

/// From a new socket, as resolver libraries ask.
fn time(client: &Netns, resolver: SocketAddr, query: &[u8]) -> Result<f64> {
    let mut socket = client.socket(Domain::IPV4, Type::DGRAM, Protocol::UDP)?;
    socket.connect(&resolver.into())?;
    let start = Instant::now();
    let length = socket.write(query).and_then(|_| socket.read(&mut [0; 512]))?;
    ensure!(length > query.len(), "the answer has no address");
    Ok(start.elapsed().as_secs_f64())
}
