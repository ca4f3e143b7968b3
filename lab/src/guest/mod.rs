//! A virtual machine with one of Debian's kernels, under qemu's software emulation. It has no disk: all that it
//! needs is in its initramfs.

mod initramfs;
mod kernel;
mod node;

pub use initramfs::Initramfs;
pub use kernel::{Kernel, Series};
pub use node::GuestNode;
