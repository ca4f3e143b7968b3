//! The server and the page, on flows made up here. The end-to-end tests use real clusters.

mod access;
mod addresses;
mod filters;
mod fixture;
mod memory;
mod mending;
mod page;
mod rules;
mod shapes;
