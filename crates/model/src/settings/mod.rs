//! The agent's settings. They have the names and shape of the chart's values.
//!
//! They come in two layers: the JSON of `BOOTLACE_SETTINGS`, fixed for the agent's life, and over it a ConfigMap
//! of live values. [`resolve`] combines them and never fails: a bad value keeps its last good state.
//!
//! To add a live value, give [`Settings`] a field, and list its key in [`LIVE_KEYS`] and in the chart's
//! `bootlace.liveValues`.

mod layer;
mod resolve;
mod rules;
#[cfg(test)]
mod tests;
mod values;

pub use layer::{ConfigMapData, LIVE_KEYS};
pub use resolve::{CONFIG_MAP, Current, LastGood, Live, resolve};
pub use values::*;
