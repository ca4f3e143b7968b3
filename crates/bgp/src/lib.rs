//! A BGP speaker that announces routes and installs none.
//!
//! [`Session`] is the protocol, with no socket and no clock. [`Speaker`] dials routers and drives one for each.
//! Sessions offer graceful restart (RFC 4724), so a process that ends without a word withdraws nothing.

mod config;
#[cfg(target_os = "linux")]
mod dial;
mod down;
mod session;
#[cfg(target_os = "linux")]
mod speaker;
mod updates;

pub use config::{Advertisement, Config};
pub use down::Down;
pub use session::Session;
#[cfg(target_os = "linux")]
pub use speaker::Speaker;
