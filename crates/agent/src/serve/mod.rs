//! Everything that the agent answers.

pub mod connections;
pub mod health;
pub mod http;
pub mod metrics;
pub mod node_ports;
pub mod proxy_health;
pub mod socket;
