//! A node's pinned BPF maps, opened from outside the agent.

use std::ffi::CString;
use std::fs;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc;

use crate::Machine;

const BPF_MAP_DELETE_ELEM: libc::c_int = 3;
const BPF_MAP_GET_NEXT_KEY: libc::c_int = 4;
const BPF_OBJ_GET: libc::c_int = 7;

pub(crate) struct PinnedMap(OwnedFd);

#[allow(unsafe_code)]
impl PinnedMap {
    /// A pin's name goes on with the map's version and size.
    pub fn named(node: &Machine, name: &str) -> Result<Self> {
        let is_it = |pin: &PathBuf| pin.to_string_lossy().contains(&format!("/{name}-v"));
        Self::open(&pins(node)?.into_iter().find(is_it).with_context(|| format!("{name} is not pinned"))?)
    }

    /// A number that the kernel gives about it, such as `key_size`.
    fn info(&self, field: &str) -> Result<usize> {
        let text = fs::read_to_string(format!("/proc/self/fdinfo/{}", self.0.as_raw_fd()))?;
        let value = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        Ok(value.with_context(|| format!("a map has no {field}"))?.trim().parse()?)
    }

    pub fn keys(&self) -> Result<Vec<Vec<u8>>> {
        let (size, mut keys) = (self.info("key_size")?, Vec::<Vec<u8>>::new());
        loop {
            let (last, mut next) = (keys.last().map_or(0, |key| key.as_ptr() as u64), vec![0; size]);
            // SAFETY: the kernel reads one key and writes another, and both buffers have a key's size.
            match unsafe { bpf(BPF_MAP_GET_NEXT_KEY, [self.fd(), last, next.as_mut_ptr() as u64]) } {
                Ok(_) => keys.push(next),
                Err(Errno::ENOENT) => return Ok(keys),
                Err(error) => return Err(error.into()),
            }
        }
    }

    pub fn delete_one_entry(&self) -> Result<()> {
        let key = self.keys()?.pop().context("the map is empty")?;
        // SAFETY: the kernel reads one key, and this is one that it wrote.
        match unsafe { bpf(BPF_MAP_DELETE_ELEM, [self.fd(), key.as_ptr() as u64, 0]) } {
            // The agent may have deleted it first.
            Ok(_) | Err(Errno::ENOENT) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    fn open(pin: &Path) -> Result<Self> {
        let path = CString::new(pin.as_os_str().as_bytes())?;
        // SAFETY: the kernel reads the path, which outlives the call.
        let raw = unsafe { bpf(BPF_OBJ_GET, [path.as_ptr() as u64, 0, 0]) };
        let raw = raw.with_context(|| format!("opening {}", pin.display()))?;
        // SAFETY: the kernel has just made this descriptor for us, so nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(raw as i32) }))
    }

    fn fd(&self) -> u64 {
        self.0.as_raw_fd() as u64
    }
}

fn pins(node: &Machine) -> Result<Vec<PathBuf>> {
    fs::read_dir(node.path("/sys/fs/bpf/bootlace/maps")?)?.map(|pin| Ok(pin?.path())).collect()
}

/// # Safety
///
/// Each address among the attributes must be valid for what the command does with it.
#[allow(unsafe_code)]
unsafe fn bpf(command: libc::c_int, attributes: [u64; 3]) -> nix::Result<libc::c_long> {
    // SAFETY: the attributes outlive the call, and the caller vouches for what they point to.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(&attributes))
    })
}
