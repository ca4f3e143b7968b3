//! Load generators, and the paired runs that compare two paths.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::process::{Child, ChildStdout, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bootlace_lab_helper::init::SYSTEM_CGROUP;
pub(super) use bootlace_lab_helper::load::{PORT, Traffic};

use crate::{Machine, Netns, Pod, Transport, wait_for};

/// Short, so that both halves of a pair meet the machine in the same state.
pub(super) const RUN: Duration = Duration::from_millis(100);
/// How often a run is tried, so that one broken connection among millions does not cost all figures.
const ATTEMPTS: usize = 3;
/// Ports that the load never uses. Netfilter remembers a probe that came before kube-proxy's rule for two minutes, and
/// would translate no later connection from its port.
const PROBE_PORTS: Range<u16> = 20_000..30_000;

/// A client and server in a network namespace, until it is dropped.
///
/// It is no container's process, so that one in a pod and one on a bare host differ only in their network.
pub(super) struct Generator(RefCell<(Child, BufReader<ChildStdout>)>);

impl Generator {
    pub fn on(machine: &Machine) -> Result<Self> {
        Self::start(machine, &machine.net()?)
    }

    pub fn inside(pod: &Pod) -> Result<Self> {
        Self::start(&pod.node, &pod.net()?)
    }

    fn start(machine: &Machine, net: &Netns) -> Result<Self> {
        // A client runs through its ports within a second, and would meet its own closed connections.
        net.sysctl("ipv4/tcp_max_tw_buckets", "0")?;
        let mut child = net
            .command(machine.lab.helper())
            .arg("load")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let (pid, output) = (child.id(), BufReader::new(child.stdout.take().context("no pipe")?));
        let generator = Self(RefCell::new((child, output)));
        // For the socket hooks.
        machine.unified_cgroup()?.child(SYSTEM_CGROUP).admit(pid)?;
        generator.order("").map(|_| generator)
    }

    fn order(&self, order: &str) -> Result<String> {
        let (child, output) = &mut *self.0.borrow_mut();
        child.stdin.as_ref().context("no pipe")?.write_all(format!("{order}\n").as_bytes())?;
        Ok(output.lines().next().context("the load generator got no answer, or has ended")??)
    }
}

impl Drop for Generator {
    fn drop(&mut self) {
        // Waiting closes its standard input first, which tells it to exit.
        let _ = self.0.get_mut().0.wait();
    }
}

/// A client, and the address at which it reaches a generator's server.
#[derive(Clone, Copy)]
pub(super) struct Path<'a> {
    client: &'a Generator,
    target: SocketAddr,
}

impl<'a> Path<'a> {
    /// Waits until `target` can be reached from `net`, which is the client's.
    pub fn open(client: &'a Generator, net: &Netns, target: SocketAddr) -> Result<Self> {
        let net = net.with_timeout(Duration::from_millis(200));
        let mut ports = PROBE_PORTS.cycle();
        wait_for(&format!("a path to {target}"), || {
            let source = ports.next().map(|port| (Ipv4Addr::UNSPECIFIED, port).into());
            Ok(net.connect_from(source, Transport::Tcp, target)?)
        })?;
        Ok(Self { client, target })
    }

    pub fn rate(self, traffic: Traffic) -> Result<f64> {
        for _ in 0..ATTEMPTS {
            let reply = self.client.order(&format!("{traffic:?} {} {}", self.target, RUN.as_millis()))?;
            match reply.parse() {
                Ok(rate) => return Ok(rate),
                Err(_) => eprintln!("A run of {traffic:?} to {} is void: {reply}", self.target),
            }
        }
        bail!("{ATTEMPTS} runs of {traffic:?} to {} in a row were void", self.target)
    }

    /// This path's rate and the reference's, `count` times. They take turns to go first, after a pair that warms up.
    pub fn paired_with(self, reference: Self, traffic: Traffic, count: usize) -> Result<Vec<(f64, f64)>> {
        let pair = |n: usize| match n % 2 {
            0 => Ok((self.rate(traffic)?, reference.rate(traffic)?)),
            _ => reference.rate(traffic).and_then(|theirs| Ok((self.rate(traffic)?, theirs))),
        };
        pair(0)?;
        (1..=count).map(pair).collect()
    }
}
