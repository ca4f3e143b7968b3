//! What clients should find at an address. Unless it says otherwise, each claim is about TCP and UDP.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bootlace_lab::{Answer, Connection, Netns, Transport, wait_for};

use crate::support::TCP_AND_UDP;

/// How long to listen for an answer that should not come.
pub const SILENCE: Duration = Duration::from_millis(300);

pub struct Client {
    pub name: &'static str,
    pub net: Netns,
}

impl Client {
    pub fn new(name: &'static str, net: Netns) -> Self {
        Self { name, net }
    }

    pub fn ask(&self, transport: Transport, target: SocketAddr) -> Result<Answer> {
        self.net
            .ask(transport, target)
            .with_context(|| format!("{transport:?} from {} to {target}", self.name))
    }

    /// Who answers, asking until `expected` different servers have or would have but for very bad luck.
    pub fn servers(
        &self,
        transport: Transport,
        target: SocketAddr,
        expected: usize,
    ) -> Result<BTreeSet<String>> {
        let mut servers = BTreeSet::new();
        for asked in 1..=100 {
            servers.insert(self.ask(transport, target)?.server);
            if asked >= 10 && servers.len() >= expected {
                break;
            }
        }
        Ok(servers)
    }
}

/// Waits for `claim` to come true, and then wants it true again at the first try. Waiting alone would
/// hide a fault that shows only now and then.
pub fn settles(what: &str, mut claim: impl FnMut() -> Result<()>) -> Result<()> {
    wait_for(what, &mut claim)?;
    claim().with_context(|| format!("{what}: it held once, but not again"))
}

/// Each client with each of these transports.
pub fn combinations<'a>(clients: &[&'a Client], transports: &[Transport]) -> Vec<(&'a Client, Transport)> {
    clients.iter().flat_map(|&client| transports.iter().map(move |&it| (client, it))).collect()
}

fn for_each(clients: &[&Client], mut claim: impl FnMut(&Client, Transport) -> Result<()>) -> Result<()> {
    combinations(clients, &TCP_AND_UDP)
        .into_iter()
        .try_for_each(|(client, transport)| claim(client, transport))
}

/// Each of `servers` answers, and nobody else.
pub fn served(clients: &[&Client], target: SocketAddr, servers: &[&str]) -> Result<()> {
    served_over(&TCP_AND_UDP, clients, target, servers)
}

pub fn served_over(
    transports: &[Transport],
    clients: &[&Client],
    target: SocketAddr,
    servers: &[&str],
) -> Result<()> {
    let expected: BTreeSet<_> = servers.iter().map(|server| server.to_string()).collect();
    settles(&format!("{servers:?} to answer at {target}"), || {
        for (client, transport) in combinations(clients, transports) {
            let found = client.servers(transport, target, expected.len())?;
            ensure!(found == expected, "{transport:?} from {} reached {found:?}", client.name);
        }
        Ok(())
    })
}

/// The server sees the clients as `source`. The target must already be served.
pub fn seen_as(clients: &[&Client], target: SocketAddr, source: IpAddr) -> Result<()> {
    for_each(clients, |client, transport| {
        let seen = client.ask(transport, target)?.source();
        ensure!(
            seen == source,
            "{transport:?} from {} to {target} came from {seen}, not {source}",
            client.name
        );
        Ok(())
    })
}

/// With `ECONNREFUSED`, which every client knows, and not with a timeout or `EPERM`.
pub fn refused(clients: &[&Client], target: SocketAddr) -> Result<()> {
    settles(&format!("{target} to refuse"), || {
        for_each(clients, |client, transport| {
            failed_with(ErrorKind::ConnectionRefused, client.net.ask(transport, target))
                .with_context(|| format!("{transport:?} from {}", client.name))
        })
    })
}

pub fn silent(clients: &[&Client], target: SocketAddr) -> Result<()> {
    wait_for(&format!("{target} to fall silent"), || {
        for_each(clients, |client, transport| {
            failed_with(ErrorKind::TimedOut, client.net.with_timeout(SILENCE).ask(transport, target))
                .with_context(|| format!("{transport:?} from {}", client.name))
        })
    })
}

fn failed_with(kind: ErrorKind, outcome: io::Result<Answer>) -> Result<()> {
    ensure!(outcome.as_ref().is_err_and(|error| error.kind() == kind), "got {outcome:?}");
    Ok(())
}

/// A connection from each client, which has been answered once.
pub fn connected(clients: &[&Client], transport: Transport, target: SocketAddr) -> Result<Vec<Connection>> {
    let connect = |(client, _): (&Client, _)| {
        let mut connection = client.net.connect(transport, target)?;
        connection
            .exchange(b"?")
            .with_context(|| format!("{transport:?} from {} to {target}", client.name))?;
        Ok(connection)
    };
    combinations(clients, &[transport]).into_iter().map(connect).collect()
}

pub fn all_reach(connections: &mut [Connection], server: &str) -> Result<()> {
    settles(&format!("open sockets to reach {server}"), || {
        for (position, connection) in connections.iter_mut().enumerate() {
            let answer = connection.exchange(b"?").with_context(|| format!("on socket {position}"))?;
            ensure!(answer.server == server, "socket {position} reaches {}", answer.server);
        }
        Ok(())
    })
}
