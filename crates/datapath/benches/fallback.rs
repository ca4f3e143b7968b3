//! One TCP stream through the WireGuard fallback, and through wireguard-go. Needs root, and takes 30 s.
//!
//! Both ends of the tunnel and of the stream run on this machine, in two namespaces joined by a veth.
#![expect(dead_code, reason = "the tests use the rest of the fixture")]

#[path = "../tests/kernel/fixture/addresses.rs"]
mod addresses;
#[path = "../tests/kernel/fixture/namespace.rs"]
mod namespace;
#[path = "../tests/kernel/fixture/wait.rs"]
mod wait;
#[path = "../tests/kernel/fixture/wireguard.rs"]
mod wireguard;

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use addresses::gateway_ip;
use wireguard::Machine;

const RUNS: usize = 5;
const RUN_TIME: Duration = Duration::from_secs(3);
const TIMEOUT: Duration = Duration::from_secs(20);

fn main() {
    println!("Mbit/s of one TCP stream, {RUNS} runs of {RUN_TIME:?}");
    report("the fallback", Machine::start_fallback);
    report("wireguard-go", Machine::start_wireguard_go);
}

fn report<Running>(name: &str, start: impl Fn(&Machine) -> Running) {
    let machines = Machine::pair();
    let _running = machines.each_ref().map(start);
    let mut rates = [(); RUNS].map(|()| measure(&machines));
    rates.sort_by(f64::total_cmp);
    println!("{name}: median {:.0}, from {:.0} to {:.0}", rates[RUNS / 2], rates[0], rates[RUNS - 1]);
}

/// Counts what has arrived, from the connection's start to its end.
fn measure([near, far]: &[Machine; 2]) -> f64 {
    let listener = far.namespace.enter(|| TcpListener::bind((gateway_ip(2), 0))).unwrap();
    let target = listener.local_addr().unwrap();
    let mut sender = near.namespace.enter(|| TcpStream::connect_timeout(&target, TIMEOUT)).unwrap();
    let (mut receiver, began) = (listener.accept().unwrap().0, Instant::now());
    sender.set_write_timeout(Some(TIMEOUT)).and(receiver.set_read_timeout(Some(TIMEOUT))).unwrap();
    let sending = thread::spawn(move || {
        let chunk = vec![0; 1 << 17];
        while began.elapsed() < RUN_TIME {
            sender.write_all(&chunk).unwrap();
        }
    });
    let (mut buffer, mut bytes) = (vec![0; 1 << 17], 0);
    while let length @ 1.. = receiver.read(&mut buffer).unwrap() {
        bytes += length;
    }
    sending.join().unwrap();
    bytes as f64 * 8e-6 / began.elapsed().as_secs_f64()
}
