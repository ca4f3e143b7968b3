//! End-to-end tests: the product's image and chart on real clusters. See docs/testing.md.

mod addresses;
mod announcing;
mod api_server;
mod availability;
mod bench;
mod bgp;
mod cold_boot;
mod conformance;
mod doctor;
mod edge;
mod encryption;
mod host_install;
mod hosts;
mod lab;
mod moving;
mod paths;
mod release;
mod services;
mod shared;
mod soak;
mod support;
mod upgrade;
mod watching;
