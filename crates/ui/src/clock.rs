//! Time as the page has it. It is the wall clock's, which flows carry and which runs on while a laptop sleeps.

/// A span, or a time since 1970.
pub type Millis = u64;

pub const SECOND: Millis = 1000;
/// How long the map remembers what a flow has shown.
pub const MEMORY: Millis = 600 * SECOND;

pub fn now() -> Millis {
    from_nanoseconds(bootlace_flows::api::now())
}

pub fn from_nanoseconds(time: u64) -> Millis {
    time / 1_000_000
}
