//! The programs, their maps, and where they are attached.

mod address_owners;
mod checksummed;
mod conntrack;
mod dns;
mod events;
mod handover;
mod hooks;
mod maglev;
mod maps;
mod mounts;
mod node;
mod pinned;
mod pins;
mod policy;
mod programs;
pub mod readings;
mod responders;
mod services;
mod sys;
mod table;

pub use dns::DnsMaps;
pub use events::Events;
pub use hooks::{Hooks, Role, detach_all};
pub use maps::{Maps, Usage};
pub use mounts::{PIN_ROOT, cgroup_root, ensure_bpffs};
pub use node::NodeFacts;
pub use policy::{PolicyMaps, PolicyOptions};
pub use programs::Programs;
pub use services::{ServiceMaps, read_frontends};
pub use table::{WriteError, window};
