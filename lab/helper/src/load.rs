//! The benchmark's two ends of a flow. It serves [`PORT`], and for each line `TRAFFIC ADDRESS:PORT MILLISECONDS`
//! on standard input sends that traffic and prints its rate. It ends when its input does.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::{Pid, alarm};
use socket2::SockRef;

pub const PORT: u16 = 5201;

const BLOCK: usize = 128 << 10;
/// About the size of a DNS query.
const DATAGRAM: usize = 64;
/// A run that takes this many seconds too long ends the process. Socket timeouts would add to each connection's cost.
const PATIENCE: u32 = 10;

/// Each is also the first byte of its connections, which tells the server what to do.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
pub enum Traffic {
    /// One byte there and back on one connection; counts the round trips.
    RoundTrips,
    /// One byte there and back on each connection, which the server then closes; counts the connections.
    Connections,
    /// One stream to the server; counts the bytes.
    Throughput,
    /// Like `Connections`, but the client closes, with a reset.
    Resets,
    /// One datagram there and back from each new UDP socket, as in DNS; counts the sockets.
    Lookups,
}

impl Traffic {
    pub const ALL: [Self; 5] =
        [Self::RoundTrips, Self::Connections, Self::Throughput, Self::Resets, Self::Lookups];
}

pub fn run() -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, PORT))?;
    let datagrams = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, PORT))?;
    let mut orders = io::stdin().lines();
    // The first line says that the process is in its cgroup. A move there may undo the pinning.
    orders.next().transpose()?;
    pin_to_last_cpu()?;
    thread::spawn(move || {
        let mut block = vec![0; BLOCK];
        listener.incoming().flatten().for_each(|stream| drop(answer(stream, &mut block)));
    });
    thread::spawn(move || while echo(&datagrams).is_ok() {});
    println!("ready");

    for order in orders {
        let order = order?;
        let [traffic, target, milliseconds] = order.split(' ').collect::<Vec<_>>()[..] else {
            bail!("not an order: {order}");
        };
        let traffic = Traffic::ALL.into_iter().find(|known| format!("{known:?}") == traffic);
        let length = Duration::from_millis(milliseconds.parse()?);
        alarm::set(u32::try_from(length.as_secs())? + PATIENCE);
        match send(traffic.context("no such traffic")?, target.parse()?, length) {
            Ok(rate) => println!("{rate}"),
            Err(error) => println!("{error}"),
        }
        alarm::cancel();
    }
    Ok(())
}

/// With both ends on one CPU, a rate is the inverse of the work that the whole path takes.
fn pin_to_last_cpu() -> Result<()> {
    let (this_thread, mut only) = (Pid::from_raw(0), CpuSet::new());
    let allowed = sched_getaffinity(this_thread)?;
    only.set((0..CpuSet::count()).rfind(|&cpu| allowed.is_set(cpu) == Ok(true)).context("no CPU")?)?;
    Ok(sched_setaffinity(this_thread, &only)?)
}

/// Returns the count for each second.
fn send(traffic: Traffic, target: SocketAddr, length: Duration) -> io::Result<f64> {
    let (mut byte, block) = ([traffic as u8], vec![0; BLOCK]);
    let open = || {
        TcpStream::connect(target).and_then(|mut stream| stream.write_all(&[traffic as u8]).map(|()| stream))
    };
    let (start, mut count) = (Instant::now(), 0);
    match traffic {
        Traffic::RoundTrips => {
            let mut stream = open()?;
            stream.set_nodelay(true)?;
            while start.elapsed() < length {
                stream.write_all(&byte)?;
                stream.read_exact(&mut byte)?;
                count += 1;
            }
        }
        Traffic::Connections => {
            while start.elapsed() < length {
                let mut stream = open()?;
                stream.read_exact(&mut byte)?;
                await_close(&mut stream)?;
                count += 1;
            }
        }
        Traffic::Throughput => {
            let mut stream = open()?;
            while start.elapsed() < length {
                stream.write_all(&block)?;
                count += BLOCK;
            }
            // The clock stops once the server has read it all.
            stream.shutdown(Shutdown::Write)?;
            await_close(&mut stream)?;
        }
        Traffic::Resets => {
            while start.elapsed() < length {
                let mut stream = open()?;
                stream.read_exact(&mut byte)?;
                SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
                count += 1;
            }
        }
        Traffic::Lookups => {
            let mut datagram = [0; DATAGRAM];
            while start.elapsed() < length {
                let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
                socket.connect(target)?;
                socket.send(&datagram).and_then(|_| socket.recv(&mut datagram))?;
                count += 1;
            }
        }
    }
    Ok(count as f64 / start.elapsed().as_secs_f64())
}

fn await_close(stream: &mut TcpStream) -> io::Result<()> {
    match stream.read(&mut [0])? {
        0 => Ok(()),
        _ => Err(io::Error::other("the server said more than it should")),
    }
}

fn answer(mut stream: TcpStream, block: &mut [u8]) -> io::Result<()> {
    let mut byte = [0];
    stream.read_exact(&mut byte)?;
    match Traffic::ALL.get(usize::from(byte[0])) {
        Some(Traffic::RoundTrips) => {
            stream.set_nodelay(true)?;
            while stream.read(&mut byte)? > 0 {
                stream.write_all(&byte)?;
            }
        }
        Some(Traffic::Connections) => stream.write_all(&byte)?,
        Some(Traffic::Throughput) => while stream.read(block)? > 0 {},
        Some(Traffic::Resets) => stream.write_all(&byte).and_then(|()| await_close(&mut stream))?,
        Some(Traffic::Lookups) | None => {}
    }
    Ok(())
}

fn echo(socket: &UdpSocket) -> io::Result<usize> {
    let mut datagram = [0; DATAGRAM];
    let (size, client) = socket.recv_from(&mut datagram)?;
    socket.send_to(&datagram[..size], client)
}
