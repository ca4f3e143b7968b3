//! What a node learns by probing its peers. The caller owns the sockets and the clock.

mod monitor;
mod paths;
mod probe;
mod reach;
mod series;
mod staleness;

pub use monitor::Monitor;
pub use probe::{ANSWER_TIME, Outcome, Probe, ProbePath, Purpose, Request, Transport};

#[cfg(test)]
mod tests;
