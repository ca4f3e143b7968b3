//! The datapath on a real kernel, without Kubernetes. These tests need root.
//!
//! `packets` runs single packets through the programs, and `traffic` joins real sockets through them.
//! `cargo xtask test` runs a part of them again on an older kernel under qemu, there with the tests of `guest`.
#![cfg(target_os = "linux")]

mod dsr;
mod encryption;
mod firewalls;
mod fixture;
mod growth;
mod guest;
mod host;
mod neighbours;
mod object;
mod origins;
mod packets;
mod paths;
mod reordering;
mod responders;
mod service_maps;
mod snat;
mod traffic;
mod vxlan;
