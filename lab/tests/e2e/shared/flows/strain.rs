//! Flows under a flood, and while nodes and agents come and go.

use std::net::{SocketAddr, UdpSocket};

use anyhow::{Context, Result, bail, ensure};
use bootlace_lab::{Lab, Node, Run, Transport, wait_for};
use nix::sys::signal::Signal;
use socket2::{Domain, Protocol, Type};

use super::tools::{Background, HUBBLE_METRICS_PORT, scrape, total};
use crate::shared::clusters::TUNNEL;

/// Some ten times what the kernel's ring or the history holds.
const FLOOD: u64 = 40_000;
const ALLOWED_GROWTH_KIB: u64 = 1024;

/// A port that the Service `web` does not have, so that the sender's node drops what is sent there.
fn closed_port(lab: &Lab) -> Result<SocketAddr> {
    let service = lab.api()?.get("/api/v1/namespaces/default/services/web")?;
    Ok(SocketAddr::new(service["spec"]["clusterIP"].as_str().context("it has no ClusterIP")?.parse()?, 9))
}

fn memory_in_kib(node: &Node) -> Result<u64> {
    let line = node.sh("grep RssAnon /proc/$(pidof -s bootlace)/status")?;
    line.split_whitespace().find_map(|word| word.parse().ok()).context(line)
}

#[test]
fn a_flood_of_drops_is_recorded_or_counted_as_lost_and_memory_stays_flat() -> Result<()> {
    TUNNEL.alone(|lab| {
        let (node, target) = (lab.node(2), closed_port(lab)?);
        let socket =
            UdpSocket::from(lab.pod("web-2")?.net()?.socket(Domain::IPV4, Type::DGRAM, Protocol::UDP)?);
        let flood = || (0..FLOOD).try_for_each(|_| socket.send_to(b"?", target).map(drop));
        let counts = || {
            let page = scrape(lab, &node, HUBBLE_METRICS_PORT)?;
            let recorded = total(&page, r#"hubble_drop_total{source="default",reason="IS_A_CLUSTERIP""#);
            anyhow::Ok((recorded, total(&page, "hubble_lost_events_total")))
        };
        let settle = |(recorded, lost): (u64, u64), sent| {
            wait_for("every drop to be recorded or counted as lost", || {
                let now = counts()?;
                ensure!(
                    now.0 - recorded + now.1 - lost >= sent,
                    "{now:?} of {sent}, from {recorded} and {lost}"
                );
                Ok(now)
            })
        };

        // With the agent stopped, the ring overflows however slow the sender is.
        let (agent, before) = (node.agent()?, counts()?);
        agent.signal(Signal::SIGSTOP)?;
        let sent = flood();
        agent.signal(Signal::SIGCONT)?;
        let after = sent.map_err(Into::into).and_then(|()| settle(before, FLOOD))?;
        ensure!(
            after.0 > before.0 && (FLOOD / 2..FLOOD).contains(&(after.1 - before.1)),
            "{before:?}, {after:?}"
        );
        let warnings = lab.bootlace()?.args(["observe", "--since=5m", "--port=1"]).outcome()?.stderr;
        ensure!(warnings.contains("node n2 lost"), "{warnings}");

        flood()?;
        let (mut counted, mut memory) = (settle(after, FLOOD)?, vec![memory_in_kib(&node)?]);
        // The observer's queue holds up to 2 MiB, and first fills whenever its thread is starved. A leak would
        // show in every round.
        for round in 0..3 {
            (0..8).try_for_each(|_| flood())?;
            counted = settle(counted, 8 * FLOOD)?;
            memory.push(memory_in_kib(&node)?);
            if memory[round + 1] < memory[round] + ALLOWED_GROWTH_KIB {
                return Ok(());
            }
        }
        bail!("the agent grew with every flood: {memory:?} KiB")
    })
}

#[test]
fn a_missing_node_is_named_and_following_outlasts_its_agent() -> Result<()> {
    TUNNEL.alone(|lab| {
        let (node, client, target) = (lab.node(2), lab.pod("web-2")?.net()?, closed_port(lab)?);
        let cause_a_drop = |port| client.connect(Transport::Tcp, (target.ip(), port)).is_err();
        ensure!(cause_a_drop(7));
        let flags = ["observe", "--follow", "--last=1", "--verdict=dropped", "--port=7", "--port=8"];
        let follower = Background::start(lab.bootlace()?.args(flags))?;
        follower.await_line(":7 (Service default/web)")?;

        lab.api()?.delete(&node.agent()?.api_path())?;
        follower.await_line("the flows of node n2 are missing")?;
        ensure!(cause_a_drop(8));
        follower.await_line("node n2 is back")?;
        follower.await_line(":8 (Service default/web)")?;

        lab.node(3).stop("kubelet")?;
        let outcome = lab.bootlace()?.args(["observe", "--port=8"]).outcome();
        lab.node(3).start("kubelet")?;
        let outcome = outcome?;
        let is_partial =
            outcome.stderr.contains("node n3 are missing") && outcome.stdout.contains("n2 DROPPED");
        ensure!(outcome.code == Some(1) && is_partial, "{outcome:?}");
        Ok(())
    })
}
