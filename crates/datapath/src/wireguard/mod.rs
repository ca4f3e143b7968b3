//! WireGuard between nodes, in the kernel or, where that lacks it, in this process.

mod config;
mod device;
mod fallback;
mod kernel;
mod key;

pub use config::{Config, Peer};
pub use device::WireGuard;
pub use key::PrivateKey;
