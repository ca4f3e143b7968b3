//! The BPF programs and their maps, and the devices, routes and NAT around them.
//!
//! Everything here outlives the process that made it, and every `ensure` is safe to repeat.
#![cfg(target_os = "linux")]

pub mod bpf;
pub mod layout;
pub mod neighbours;
pub mod net;
pub mod nft;
pub mod prober;
pub mod wireguard;

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

/// The clock that the programs read. It runs from boot, like the pinned maps and `/run`.
pub fn uptime() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(Duration::ZERO, Duration::from)
}
