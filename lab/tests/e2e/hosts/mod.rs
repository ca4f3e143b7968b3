//! Bootlace beside the real programs of real hosts. `cargo xtask hosts` runs these.

mod containerd;
mod docker;
mod firewalls;
mod kubeadm;
mod nfs;
mod shapes;
mod virtio;
mod wireguard;
