//! Using a network namespace from the test process: closures, commands, sockets, and the test server.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{panic, thread};

use anyhow::{Context, Result, ensure};
use bootlace_lab_helper::sockets;
use ipnet::IpNet;
use nix::sched::{CloneFlags, setns};
use socket2::{Domain, Protocol, Socket, Type};

use crate::{Run, wait_for};

/// The kernel's default.
const EPHEMERAL_PORTS: Range<u16> = 32_768..61_000;

/// The network namespace of a machine or a pod. This value does not keep it alive.
#[derive(Clone, Debug)]
pub struct Netns {
    path: PathBuf,
    /// The machine in whose cgroup sockets are made.
    machine: Option<PathBuf>,
    timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    Tcp,
    Udp,
    Sctp,
}

/// What the test server said.
#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    /// The name of the pod or machine that answered.
    pub server: String,
    /// The client's address and port as the server saw them.
    pub client: SocketAddr,
}

impl Netns {
    pub(crate) fn new(pid: impl std::fmt::Display, machine: PathBuf) -> Self {
        Self {
            path: format!("/proc/{pid}/ns/net").into(),
            machine: Some(machine),
            timeout: Duration::from_secs(3),
        }
    }

    /// Makes sockets outside the node's cgroup. No socket hook sees them, as with a pod in a virtual machine.
    pub fn unhooked(&self) -> Self {
        Self { machine: None, ..self.clone() }
    }

    /// Sets how long connecting, sending and receiving may take. The default is three seconds.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, ..self.clone() }
    }

    /// Runs `work` on a thread in this namespace, outside the node's cgroup.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let netns = File::open(&self.path).context("the network namespace is gone")?;
        thread::scope(|scope| {
            let thread = scope.spawn(|| {
                setns(netns, CloneFlags::CLONE_NEWNET)?;
                work()
            });
            thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
        })
    }

    /// A program of the host, to run in this namespace and no other.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net={}", self.path.display())).arg("--").arg(program);
        // No proxy of the host's can be reached from the lab.
        command.env("NO_PROXY", "*").env("no_proxy", "*");
        command.env("PATH", crate::tools::path());
        command
    }

    /// Runs `ip` with these arguments, split at spaces.
    pub fn ip(&self, args: &str) -> Result<String> {
        self.command("ip").args(args.split_whitespace()).read()
    }

    /// Returns once the address can be used. The kernel finishes adding an IPv6 address in the background.
    pub fn add_address(&self, address: impl Into<IpNet>, device: &str) -> Result<()> {
        let address = address.into();
        self.ip(&format!("address replace {address} dev {device} nodad"))?;
        wait_for(&format!("the local route of {address}"), || {
            let route = self.ip(&format!("route show table all type local {}", address.addr()))?;
            ensure!(!route.is_empty(), "there is none");
            Ok(())
        })
    }

    pub fn nft(&self, script: &str) -> Result<String> {
        self.command("nft").arg(script).read()
    }

    /// Sets a sysctl below `net/`, such as `ipv4/ip_forward`.
    pub fn sysctl(&self, name: &str, value: &str) -> Result<()> {
        self.run(|| {
            fs::write(format!("/proc/sys/net/{name}"), value).with_context(|| format!("setting {name}"))
        })
    }

    /// A socket like one that a process here would get.
    pub fn socket(&self, domain: Domain, kind: Type, protocol: Protocol) -> io::Result<Socket> {
        let socket = match &self.machine {
            Some(machine) => sockets::request(machine, &File::open(&self.path)?, domain, kind, protocol)?,
            None => {
                self.run(|| Ok(Socket::new(domain, kind, Some(protocol)))).map_err(io::Error::other)??
            }
        };
        socket.set_read_timeout(Some(self.timeout))?;
        socket.set_write_timeout(Some(self.timeout))?;
        Ok(socket)
    }

    /// Asks the test server at `target` who it is. Silence gives [`io::ErrorKind::TimedOut`].
    pub fn ask(&self, transport: Transport, target: impl Into<SocketAddr>) -> io::Result<Answer> {
        self.connect(transport, target)?.exchange(b"?")
    }

    pub fn connect(&self, transport: Transport, target: impl Into<SocketAddr>) -> io::Result<Connection> {
        self.connect_from(None, transport, target)
    }

    pub fn connect_from(
        &self,
        source: Option<SocketAddr>,
        transport: Transport,
        target: impl Into<SocketAddr>,
    ) -> io::Result<Connection> {
        let target = target.into();
        let (kind, protocol) = match transport {
            Transport::Tcp => (Type::STREAM, Protocol::TCP),
            Transport::Udp => (Type::DGRAM, Protocol::UDP),
            Transport::Sctp => (Type::STREAM, Protocol::SCTP),
        };
        let socket = self.socket(Domain::for_address(target), kind, protocol)?;
        if let Some(source) = source {
            socket.set_reuse_address(true)?;
            socket.bind(&source.into())?;
        } else if transport == Transport::Udp {
            bind_next_port(&socket, target)?;
        }
        socket.connect_timeout(&target.into(), self.timeout)?;
        Ok(Connection { socket, transport, greeting: None })
    }
}

/// The kernel picks at random, and a UDP socket that happens on a recent one's port continues its flow.
fn bind_next_port(socket: &Socket, target: SocketAddr) -> io::Result<()> {
    static TAKEN: AtomicUsize = AtomicUsize::new(0);
    let any = if target.is_ipv4() { IpAddr::from([0; 4]) } else { IpAddr::from([0; 16]) };
    for _ in EPHEMERAL_PORTS {
        let offset = TAKEN.fetch_add(1, Ordering::Relaxed) % EPHEMERAL_PORTS.len();
        match socket.bind(&SocketAddr::new(any, EPHEMERAL_PORTS.start + offset as u16).into()) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            outcome => return outcome,
        }
    }
    Err(io::ErrorKind::AddrInUse.into())
}

impl Answer {
    /// The client's address as the server saw it.
    pub fn source(&self) -> IpAddr {
        self.client.ip()
    }

    fn parse(line: &[u8]) -> io::Result<Self> {
        let line = String::from_utf8_lossy(line);
        let parsed =
            line.split_once(' ').and_then(|(server, client)| Some((server.into(), client.parse().ok()?)));
        let (server, client) =
            parsed.ok_or_else(|| io::Error::other(format!("not the test server: {line:?}")))?;
        Ok(Self { server, client })
    }
}

/// A connection to the test server, which lasts as long as this value.
pub struct Connection {
    pub socket: Socket,
    transport: Transport,
    greeting: Option<Answer>,
}

impl Connection {
    /// Sends `payload`, and checks that it comes back unchanged.
    pub fn exchange(&mut self, payload: &[u8]) -> io::Result<Answer> {
        let result =
            if self.transport == Transport::Udp { self.datagram(payload) } else { self.stream(payload) };
        match result {
            Ok((answer, echo)) if echo == payload => Ok(answer),
            Ok(_) => Err(io::Error::other("the payload came back changed")),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(io::ErrorKind::TimedOut.into()),
            Err(error) => Err(error),
        }
    }

    fn datagram(&mut self, payload: &[u8]) -> io::Result<(Answer, Vec<u8>)> {
        self.socket.send(payload)?;
        let mut reply = vec![0; 1 << 16];
        let length = self.socket.read(&mut reply)?;
        let mut parts = reply[..length].splitn(2, |&byte| byte == b'\n');
        Ok((Answer::parse(parts.next().unwrap_or_default())?, parts.next().unwrap_or_default().to_vec()))
    }

    fn stream(&mut self, payload: &[u8]) -> io::Result<(Answer, Vec<u8>)> {
        let greeting = match self.greeting.clone() {
            Some(greeting) => greeting,
            None => self.read_greeting()?,
        };
        // In pieces that the socket buffers hold, since the server echoes while we send.
        let mut echo = vec![0; payload.len()];
        for (sent, received) in payload.chunks(1 << 15).zip(echo.chunks_mut(1 << 15)) {
            self.socket.write_all(sent)?;
            self.socket.read_exact(received)?;
        }
        Ok((self.greeting.insert(greeting).clone(), echo))
    }

    fn read_greeting(&mut self) -> io::Result<Answer> {
        let (mut line, mut byte) = (Vec::new(), [0]);
        loop {
            self.socket.read_exact(&mut byte)?;
            match byte {
                [b'\n'] => return Answer::parse(&line),
                _ => line.extend(byte),
            }
        }
    }
}
