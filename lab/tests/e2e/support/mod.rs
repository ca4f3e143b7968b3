//! What the tests share.

mod clusters;
mod observe;
mod tls;
mod traffic;
mod tunnel;

pub use clusters::{Slot, explain_failure, own_cluster};
pub use observe::*;
pub use tls::{Impostor, get_from_pod};
pub use traffic::{Expect, Traffic};
pub use tunnel::ensure_bulk_bypasses_device;
