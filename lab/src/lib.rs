//! A real Kubernetes cluster in namespaces on one machine.
//!
//! A [`Lab`] is etcd, API servers, a controller manager and a scheduler, and a kubelet, containerd and runc on
//! each [`Node`], all on a switch that has no link to the host's network. It needs root.
//!
//! All of a lab's state is in its directory, so any process can [attach](Lab::attach) to it.

mod api;
pub mod artifacts;
pub mod bench;
mod browser;
mod cgroups;
mod control_plane;
pub mod dist;
mod drift;
pub mod guest;
mod image;
mod kubeadm;
mod lab;
mod logs;
mod machine;
mod netns;
mod network;
mod node;
mod pins;
mod pki;
mod pod;
pub mod product;
mod reference;
pub mod released;
pub mod resolver;
pub mod router;
mod service;
mod shape;
mod shell;
mod spec;
pub mod tools;
mod wait;

pub use api::{Api, items};
pub use browser::Browser;
pub use drift::Drift;
pub use lab::Lab;
pub use machine::Machine;
pub use netns::{Answer, Connection, Netns, Transport};
pub use network::Wire;
pub use node::Node;
pub use pki::{Authority, crypto};
pub use pod::{PORT, Pod};
pub use service::Service;
pub use shell::{Outcome, Run};
pub use spec::{Families, Family, Layout, ProxyMode, Shape, Spec};
pub use wait::{wait_for, within};
