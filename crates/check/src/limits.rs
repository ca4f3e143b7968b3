//! How much input is accepted. `docs/check.md` states these figures.

/// Bytes in one configuration file.
pub const FILE_BYTES: u64 = 4 << 20;
/// Bytes in one saved snapshot of a cluster.
pub const SNAPSHOT_BYTES: u64 = 64 << 20;
/// Files below the paths given.
pub const FILES: usize = 200_000;
/// Levels of nesting in YAML and in Terraform values.
pub const DEPTH: usize = 64;
/// Values that a YAML file's aliases, or one Terraform expression, may expand to.
pub const EXPANSION: usize = 100_000;
/// Steps spent on one Terraform module or one Jinja template.
pub const FUEL: usize = 200_000;
/// Bytes in one string that an expression builds.
pub const TEXT_BYTES: usize = 256 << 10;
/// Hosts in one inventory, and nodes in one module.
pub const HOSTS: usize = 10_000;
/// Items in the list of one setting, also where `key+` builds it up.
pub const ITEMS: usize = 1000;
/// Clusters that one file founds.
pub const FOUNDERS: usize = 16;
/// Taints of one node.
pub const TAINTS: usize = 64;
/// Bytes in a line that is shown.
pub const LINE_BYTES: usize = 16 << 10;
/// Patches of one kustomization or one Talos cluster.
pub const PATCHES: usize = 256;
/// Sets of values for one chart in one cluster.
pub const VARIANTS: usize = 64;
/// Pools, peers, advertisements and VIPs in one cluster, each.
pub const ADD_ONS: usize = 256;
/// Findings of one kind in one cluster.
pub const FINDINGS: usize = 100;
