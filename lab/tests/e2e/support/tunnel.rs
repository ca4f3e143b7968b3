//! Large transfers through the tunnel, with one end bypassing its VXLAN device.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use bootlace_lab::{Lab, Netns, PORT, Transport, wait_for};

use super::observe::Counter;

/// Sends random bytes to the test server at `target` and back, until `node` has sent many tunnel packets without its
/// device. Only the device computes a UDP checksum.
pub fn ensure_bulk_bypasses_device(lab: &Lab, client: &Netns, target: IpAddr, node: IpAddr) -> Result<()> {
    let matches = format!("ip saddr {node} udp dport 8472 udp checksum 0");
    let bypassing = Counter::new(lab.switch().net()?, "bridge", "prerouting", &[&matches])?;
    let mut stream = wait_for("the server", || Ok(client.connect(Transport::Tcp, (target, PORT))?))?;
    let mut bytes = vec![0; 2 << 20];
    for _ in 0..10 {
        fastrand::fill(&mut bytes);
        stream.exchange(&bytes)?;
        if bypassing.packets()? >= 30 {
            break;
        }
    }
    ensure!(bypassing.packets()? >= 30, "{node} sends through its device");
    Ok(())
}
