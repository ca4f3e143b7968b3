//! The `bpf(2)` commands that aya lacks: batched reads, maps of any shape, and updating any link in place.
#![expect(unsafe_code, reason = "a system call; each wrapper checks the sizes that the kernel will assume")]

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use zerocopy::IntoBytes;

const MAP_CREATE: i32 = 0;
const MAP_LOOKUP_ELEM: i32 = 1;
const MAP_UPDATE_ELEM: i32 = 2;
const MAP_DELETE_ELEM: i32 = 3;
const MAP_GET_NEXT_KEY: i32 = 4;
const OBJ_PIN: i32 = 6;
const OBJ_GET: i32 = 7;
const MAP_GET_FD_BY_ID: i32 = 14;
const OBJ_GET_INFO_BY_FD: i32 = 15;
const MAP_LOOKUP_BATCH: i32 = 24;
const LINK_CREATE: i32 = 28;
const LINK_UPDATE: i32 = 29;

const MAP_TYPE_LPM_TRIE: u32 = 11;
const BATCH_BYTES: usize = 1 << 20;
const BATCH: usize = 1024;

/// `union bpf_attr`, as little-endian words.
///
/// # Safety
/// Every pointer in `attr` must be valid for what `command` reads and writes through it.
unsafe fn bpf(command: i32, attr: &mut [u64]) -> io::Result<i32> {
    // SAFETY: `attr` is valid for its length, and the caller vouches for the pointers in it.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, attr.as_mut_ptr(), size_of_val(attr)) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}

const _: () = assert!(cfg!(target_endian = "little"), "bpf_attr is packed as little-endian words");

fn halves(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

fn number(fd: BorrowedFd) -> u32 {
    fd.as_raw_fd() as u32
}

/// Turns "no such entry" into `false`.
fn found(result: io::Result<i32>) -> io::Result<bool> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        other => other.map(|_| true),
    }
}

pub fn open_pin(path: &Path) -> io::Result<OwnedFd> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path is a live C string, and the result is a new descriptor that nothing else owns.
    unsafe { bpf(OBJ_GET, &mut [path.as_ptr() as u64, 0]).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

pub fn pin(object: BorrowedFd, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path is a live C string.
    unsafe { bpf(OBJ_PIN, &mut [path.as_ptr() as u64, halves(number(object), 0)]).map(drop) }
}

/// `target` is a device's index or a cgroup's descriptor, as `attach_type` demands.
pub fn create_link(program: BorrowedFd, target: u32, attach_type: u32, flags: u32) -> io::Result<OwnedFd> {
    let mut attr = [halves(number(program), target), halves(attach_type, flags)];
    // SAFETY: there are no pointers, and the result is a new descriptor that nothing else owns.
    unsafe { bpf(LINK_CREATE, &mut attr).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

pub fn update_link(link: BorrowedFd, program: BorrowedFd) -> io::Result<()> {
    // SAFETY: there are no pointers.
    unsafe { bpf(LINK_UPDATE, &mut [halves(number(link), number(program)), 0]).map(drop) }
}

/// Whether the link still has its device or cgroup.
pub fn link_is_attached(link: BorrowedFd) -> bool {
    // The target's number follows the link's type and ID, the program's ID, and padding.
    info(link).is_ok_and(|[.., target, _]| target != 0)
}

/// The first words of `bpf_map_info` or `bpf_link_info`.
fn info(object: BorrowedFd) -> io::Result<[u32; 6]> {
    let mut info = [0u32; 6];
    let mut attr = [halves(number(object), size_of_val(&info) as u32), info.as_mut_ptr() as u64];
    // SAFETY: the kernel writes no more than the length given.
    unsafe { bpf(OBJ_GET_INFO_BY_FD, &mut attr).map(|_| info) }
}

#[derive(Clone, Copy)]
pub enum Write {
    Always = 0,
    IfAbsent = 1,
}

/// A map as bytes. It must not be a per-CPU one, whose values are larger than the kernel reports.
pub struct RawMap {
    fd: OwnedFd,
    kind: u32,
    flags: u32,
    /// Unique until the node reboots.
    pub id: u32,
    pub key_size: usize,
    pub value_size: usize,
    pub capacity: u32,
}

impl RawMap {
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::from_fd(open_pin(path)?)
    }

    pub fn by_id(id: u32) -> io::Result<Self> {
        // SAFETY: there are no pointers, and the result is a new descriptor that nothing else owns.
        Self::from_fd(unsafe { OwnedFd::from_raw_fd(bpf(MAP_GET_FD_BY_ID, &mut [id.into()])?) })
    }

    /// An empty map of the same shape.
    pub fn with_capacity(&self, capacity: u32) -> io::Result<Self> {
        let (key_size, value_size) = (self.key_size as u32, self.value_size as u32);
        let mut attr = [halves(self.kind, key_size), halves(value_size, capacity), self.flags.into()];
        // SAFETY: there are no pointers, and the result is a new descriptor that nothing else owns.
        Self::from_fd(unsafe { OwnedFd::from_raw_fd(bpf(MAP_CREATE, &mut attr)?) })
    }

    fn from_fd(fd: OwnedFd) -> io::Result<Self> {
        let [kind, id, key_size, value_size, capacity, flags] = info(fd.as_fd())?;
        Ok(Self {
            fd,
            kind,
            flags,
            id,
            key_size: key_size as usize,
            value_size: value_size as usize,
            capacity,
        })
    }

    pub fn lookup(&self, key: &[u8], value: &mut [u8]) -> io::Result<bool> {
        assert_eq!((key.len(), value.len()), (self.key_size, self.value_size));
        // SAFETY: both buffers have the map's sizes.
        found(unsafe {
            bpf(MAP_LOOKUP_ELEM, &mut [self.word(), key.as_ptr() as u64, value.as_mut_ptr() as u64])
        })
    }

    pub fn update(&self, key: &[u8], value: &[u8], when: Write) -> io::Result<()> {
        assert_eq!((key.len(), value.len()), (self.key_size, self.value_size));
        let mut attr = [self.word(), key.as_ptr() as u64, value.as_ptr() as u64, when as u64];
        // SAFETY: both buffers have the map's sizes.
        unsafe { bpf(MAP_UPDATE_ELEM, &mut attr).map(drop) }
    }

    pub fn delete(&self, key: &[u8]) -> io::Result<bool> {
        assert_eq!(key.len(), self.key_size);
        // SAFETY: the key has the map's size.
        found(unsafe { bpf(MAP_DELETE_ELEM, &mut [self.word(), key.as_ptr() as u64]) })
    }

    /// Entries that change meanwhile may be missed.
    pub fn scan(&self, mut visit: impl FnMut(&[u8], &[u8])) -> io::Result<()> {
        // Tries gained batched reads only in 5.13.
        if self.kind == MAP_TYPE_LPM_TRIE {
            return self.scan_singly(visit);
        }
        let batch = BATCH.min(BATCH_BYTES / self.value_size.max(1));
        let (mut keys, mut values) = (vec![0u8; batch * self.key_size], vec![0u8; batch * self.value_size]);
        // The kernel keeps its place here: a bucket's number, or a key.
        let mut place = vec![0u64; self.key_size.div_ceil(8)];
        let place = place.as_mut_bytes().as_mut_ptr() as u64;
        let mut from = 0;
        loop {
            let count_and_map = halves(batch as u32, number(self.fd.as_fd()));
            let mut attr = [from, place, keys.as_mut_ptr() as u64, values.as_mut_ptr() as u64, count_and_map];
            // SAFETY: the buffers hold `batch` entries each, and `place` holds a key.
            let more = found(unsafe { bpf(MAP_LOOKUP_BATCH, &mut attr) })?;
            let entries = keys.chunks(self.key_size).zip(values.chunks(self.value_size));
            entries.take(attr[4] as u32 as usize).for_each(|(key, value)| visit(key, value));
            if !more {
                return Ok(());
            }
            from = place;
        }
    }

    fn scan_singly(&self, mut visit: impl FnMut(&[u8], &[u8])) -> io::Result<()> {
        let (mut key, mut value) = (vec![0u8; self.key_size], vec![0u8; self.value_size]);
        let mut after = 0;
        // SAFETY: the key has the map's size, and the kernel copies it in before it writes the next.
        while found(unsafe { bpf(MAP_GET_NEXT_KEY, &mut [self.word(), after, key.as_mut_ptr() as u64]) })? {
            if self.lookup(&key, &mut value)? {
                visit(&key, &value);
            }
            after = key.as_ptr() as u64;
        }
        Ok(())
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    fn word(&self) -> u64 {
        number(self.fd.as_fd()).into()
    }
}
