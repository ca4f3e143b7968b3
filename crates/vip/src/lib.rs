//! The control-plane VIP, elected by VRRPv3 (RFC 9568) or announced by BGP.
//!
//! [`election`] decides who holds the address and [`packet`] speaks the protocol; neither has a socket
//! or a clock. [`run`] drives them on Linux and writes a [`report`] for the agent to read.

pub mod balance;
pub mod election;
pub mod health;
#[cfg(target_os = "linux")]
mod linux;
pub mod manifest;
pub mod packet;
pub mod relay;
pub mod report;
mod router;
mod settings;

#[cfg(target_os = "linux")]
pub use linux::run;
pub use settings::{Flags, Settings};

/// The kernel removes the address this long after its last renewal. The short lifetime on a /32 or
/// /128 is also what tells a VIP from an address of the node's own.
pub const ADDRESS_LIFETIME_SECONDS: u32 = 2;

/// Fails: holding an address takes Linux.
#[cfg(not(target_os = "linux"))]
pub async fn run(_: &Settings, _: &std::path::Path) -> anyhow::Result<()> {
    anyhow::bail!("the VIP runs only on Linux; `bootlace vip manifest` prints a static pod for the nodes")
}
