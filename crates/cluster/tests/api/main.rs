//! The crate and the chart against real API servers, each test in a network namespace of its own.

mod chart;
mod control_plane;
mod discovery;
mod load_balancers;
mod monitoring;
mod overload;
mod rights;
