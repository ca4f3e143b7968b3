//! Opens the TCP connection to a router.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, Type};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::timeout;

use crate::{Config, Down};

/// Longer than ARP takes to give up, so that a router which is absent is told from one which is silent.
const PATIENCE: Duration = Duration::from_secs(5);
/// The traffic class for network control, which queues favour under load.
const NETWORK_CONTROL: u32 = 0xc0;
const MAX_KEY: usize = libc::TCP_MD5SIG_MAXKEYLEN;

pub async fn dial(config: &Config) -> Result<TcpStream, Down> {
    let password = config.password_file.as_deref().map(read_password).transpose()?;
    let connect = async {
        let socket = open(config, password.as_deref())?;
        timeout(PATIENCE, socket.connect(config.peer)).await.unwrap_or(Err(ErrorKind::TimedOut.into()))
    };
    connect.await.map_err(|error| Down::of_dialling(config, &error))
}

fn read_password(file: &Path) -> Result<Vec<u8>, Down> {
    let fix = "give the Secret the key `password`, of 1 to 80 bytes, in Bootlace's namespace";
    let bytes = std::fs::read(file)
        .map_err(|error| Down::new(format!("its password cannot be read: {error}"), fix))?;
    // As `echo` and editors leave it.
    let line = bytes.strip_suffix(b"\n").map_or(&*bytes, |line| line.strip_suffix(b"\r").unwrap_or(line));
    (1..=MAX_KEY)
        .contains(&line.len())
        .then(|| line.into())
        .ok_or(Down::new("its password is empty or too long", fix))
}

fn open(config: &Config, password: Option<&[u8]>) -> io::Result<TcpSocket> {
    let socket = Socket::new(Domain::for_address(config.peer), Type::STREAM.nonblocking(), None)?;
    let hops = if config.is_internal() { u8::MAX } else { config.multihop.unwrap_or(1) }.into();
    if config.peer.is_ipv4() {
        socket.set_ttl_v4(hops).and_then(|()| socket.set_tos_v4(NETWORK_CONTROL))?;
    } else {
        socket.set_unicast_hops_v6(hops).and_then(|()| socket.set_tclass_v6(NETWORK_CONTROL))?;
    }
    socket.set_tcp_nodelay(true)?;
    if let Some(password) = password {
        sign(&socket, config.peer, password)?;
    }
    Ok(TcpSocket::from_std_stream(socket.into()))
}

/// Turns TCP MD5 on (RFC 2385).
#[expect(unsafe_code, reason = "no crate in use has this socket option")]
fn sign(socket: &Socket, peer: SocketAddr, key: &[u8]) -> io::Result<()> {
    #[repr(C)]
    struct TcpMd5Sig {
        address: socket2::SockAddrStorage,
        flags_and_prefix: u16,
        key_length: u16,
        device: i32,
        key: [u8; MAX_KEY],
    }
    let mut option = TcpMd5Sig {
        address: SockAddr::from(peer).as_storage(),
        flags_and_prefix: 0,
        key_length: key.len() as u16,
        device: 0,
        key: [0; MAX_KEY],
    };
    option.key[..key.len()].copy_from_slice(key);
    let size = size_of_val(&option) as libc::socklen_t;
    // SAFETY: the pointer is to a whole `struct tcp_md5sig` of that size, which the kernel copies.
    let result = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_MD5SIG,
            (&raw const option).cast(),
            size,
        )
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
