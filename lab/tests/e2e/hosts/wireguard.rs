//! A real agent with the kernel's WireGuard, in a guest. Its peer has the fallback.

use anyhow::{Result, ensure};
use bootlace_lab::guest::{GuestNode, Kernel, Series};
use bootlace_lab::{PORT, Spec, Transport, wait_for};
use serde_json::json;

use crate::support::*;

fn await_agent(guest: &GuestNode) -> Result<()> {
    guest.start_agent_and_await(|report| report["encryption"] == "kernel")
}

#[test]
#[ignore = "`cargo xtask hosts` runs it"]
fn an_agent_encrypts_with_the_kernel_and_traffic_outlives_it() -> Result<()> {
    own_cluster(Spec { nodes: 1, ..Spec::default() }, |lab| {
        lab.install(&json!({"encryption": {"enabled": true}}))?;
        lab.await_healthy()?;
        let [pod] = lab.servers_on("near", [1])?;
        let guest = GuestNode::join(lab, &Kernel::fetch(Series::Newest)?)?;
        await_agent(&guest)?;
        ensure!(guest.sh("/bin/tc filter show dev eth0 ingress")?.is_empty(), "it does not use tcx");
        let far = (guest.start_pod("far")?[0], PORT);

        let clear = Counter::new(lab.switch().net()?, "bridge", "forward", &["ip daddr 10.42.0.0/15"])?;
        let encrypted = Counter::new(lab.switch().net()?, "bridge", "prerouting", &["udp dport 51871"])?;
        let mut talks = Vec::new();
        for transport in [Transport::Tcp, Transport::Udp] {
            wait_for("the guest's pod", || Ok(pod.net()?.ask(transport, far)?))?;
            talks.push(pod.net()?.connect(transport, far)?);
        }
        let mut exchange = || -> Result<()> {
            for (talk, size) in talks.iter_mut().zip([1 << 20, 4000]) {
                ensure!(talk.exchange(&vec![7; size])?.source() == pod.ip());
            }
            Ok(())
        };
        exchange()?;

        let service = lab.apply_service(&bootlace_lab::Service::manifest("near"))?.address();
        let dial =
            format!("nsenter -t $(cat /tmp/far.pid) -n busybox nc -w 3 {} {}", service.ip(), service.port());
        wait_for("the Service", || {
            ensure!(guest.sh(&dial)?.starts_with("near-0 "));
            Ok(())
        })?;

        guest.sh("kill -9 $(cat /tmp/agent.pid)")?;
        exchange()?;
        guest.sh("wg set lace_wg peer $(wg show lace_wg peers) remove")?;
        await_agent(&guest)?;
        exchange()?;
        ensure!(clear.packets()? == 0 && encrypted.packets()? > 1000);
        Ok(())
    })
}
