//! The server and the page, on flows made up here. `lab/tests/e2e/shared/ui.rs` uses a real cluster.

mod access;
mod fixture;
mod memory;
mod page;
mod shapes;
