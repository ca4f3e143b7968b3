//! A pod cannot pass for anyone else.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use bootlace_lab::{Family, Netns, wait_for};
use etherparse::PacketBuilder;
use serde_json::json;

use super::clusters::{TUNNEL, both_modes};
use super::flows::tools::{observe, resembles};
use crate::support::*;

pub const TUNNEL_PORT: u16 = 8472;

#[test]
fn a_borrowed_source_address_is_dropped() -> Result<()> {
    both_modes(|lab| {
        let ([liar], [victim, neighbour, remote]) = (lab.servers_on("liar", [1])?, web_pods(lab)?);
        for &family in lab.spec.families.all() {
            let receivers = [
                (neighbour.net()?, neighbour.ip_in(family)?),
                (remote.net()?, remote.ip_in(family)?),
                (liar.node.net()?, liar.node.ip_in(family)),
                (lab.outside().net()?, lab.outside().ip_in(family)),
            ];
            let borrowed = [victim.ip_in(family)?, lab.node(3).ip_in(family), family.internet(99)];
            for source in borrowed {
                liar.net()?.add_address(source, "lo")?;
            }
            for (net, address) in receivers {
                let inbox = bind(&net, address)?;
                for source in borrowed {
                    bind(&liar.net()?, source)?.send_to(b"forged", inbox.local_addr()?)?;
                }
                bind(&liar.net()?, liar.ip_in(family)?)?.send_to(b"honest", inbox.local_addr()?)?;
                assert_eq!(received(&inbox)?, ["honest"], "at {address}");
            }
        }
        wait_for("a flow that blames the sender, and not the address's owner", || {
            bind(&liar.net()?, victim.ip())?.send_to(b"forged", remote.address())?;
            let flows = observe(lab, &format!("--from-pod {} --verdict dropped", liar.name))?;
            let drop = json!({"IP": {"source": victim.ip()}, "explanation": {"reason": "spoofed_source"}});
            ensure!(flows.iter().any(|flow| resembles(flow, &drop)), "{flows:#?}");
            Ok(())
        })?;
        liar.delete()
    })
}

#[test]
fn vxlan_is_accepted_only_from_the_node_that_owns_the_source() -> Result<()> {
    TUNNEL.test(|lab| {
        let [liar, victim, target] = web_pods(lab)?;
        let (inbox, tunnel) = (bind(&target.net()?, target.ip())?, (target.node.ip(), TUNNEL_PORT));
        let mac = link(&target.node.net()?, "lace_vxlan")?["address"].take();
        let frame = |text| vxlan(mac.as_str().unwrap_or_default(), victim.ip(), inbox.local_addr()?, text);

        // Masqueraded, the pod's packet would come from the right node.
        for (sender, net, address) in [
            ("a pod", liar.net()?, liar.ip()),
            ("another node", lab.node(3).net()?, lab.node(3).ip()),
            ("a stranger", lab.outside().net()?, lab.outside().ip_in(Family::V4)),
            ("the owner", victim.node.net()?, victim.node.ip()),
        ] {
            bind(&net, address)?.send_to(&frame(sender)?, tunnel)?;
        }
        assert_eq!(received(&inbox)?, ["the owner"]);
        Ok(())
    })
}

fn bind(net: &Netns, address: IpAddr) -> Result<UdpSocket> {
    net.run(|| Ok(UdpSocket::bind((address, 0))?))
}

/// The first datagram, and any that follow closely.
fn received(inbox: &UdpSocket) -> Result<Vec<String>> {
    let (mut texts, mut buffer) = (Vec::new(), [0; 64]);
    inbox.set_read_timeout(Some(Duration::from_secs(3)))?;
    while let Ok(length) = inbox.recv(&mut buffer) {
        texts.push(String::from_utf8_lossy(&buffer[..length]).into_owned());
        inbox.set_read_timeout(Some(Duration::from_millis(50)))?;
    }
    Ok(texts)
}

/// A UDP datagram inside VXLAN, as a node would send it.
pub fn vxlan(to_mac: &str, from: IpAddr, to: SocketAddr, text: &str) -> Result<Vec<u8>> {
    let (IpAddr::V4(source), IpAddr::V4(destination)) = (from, to.ip()) else { bail!("IPv4 only") };
    let [_, _, to_mac @ ..] = u64::from_str_radix(&to_mac.replace(':', ""), 16)?.to_be_bytes();
    let mut packet = vec![0x08, 0, 0, 0, 0, 0, 1, 0];
    PacketBuilder::ethernet2([2, 0, 0, 0, 0, 1], to_mac)
        .ipv4(source.octets(), destination.octets(), 64)
        .udp(4000, to.port())
        .write(&mut packet, text.as_bytes())?;
    Ok(packet)
}
