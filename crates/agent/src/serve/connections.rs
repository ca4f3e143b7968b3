//! Accepts the connections of all the agent's TCP ports, and bounds their number.
//!
//! A newcomer is never refused, since idle connections could then keep everyone out. It evicts one of the
//! client that has held the most for the longest.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::task::JoinSet;

const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Like the descriptors that they use, they are the whole process's.
static OPEN: Mutex<BTreeMap<u64, Connection>> = Mutex::new(BTreeMap::new());

/// A connection competes only with those that have come as far, so a flood of silent ones cuts no answer short.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Accepted,
    /// A whole request has arrived.
    Requested,
    /// It may read flows, for as long as it likes.
    Authorized,
}

impl Stage {
    fn limit(self) -> usize {
        match self {
            Self::Accepted => 384,
            Self::Requested => 128,
            Self::Authorized => 32,
        }
    }
}

struct Connection {
    client: IpAddr,
    stage: Stage,
    since: Instant,
    eviction: Arc<Notify>,
}

/// A connection's place among the open ones.
pub struct Slot(u64);

impl Slot {
    fn take(client: IpAddr, eviction: Arc<Notify>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let (id, mut open) = (NEXT.fetch_add(1, Ordering::Relaxed), open());
        make_room(&mut open, Stage::Accepted);
        open.insert(id, Connection { client, stage: Stage::Accepted, since: Instant::now(), eviction });
        Self(id)
    }

    pub fn advance(&self, stage: Stage) {
        let mut open = open();
        if open.get(&self.0).is_some_and(|connection| connection.stage < stage) {
            make_room(&mut open, stage);
            open.entry(self.0).and_modify(|connection| connection.stage = stage);
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        open().remove(&self.0);
    }
}

fn open() -> MutexGuard<'static, BTreeMap<u64, Connection>> {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn make_room(open: &mut BTreeMap<u64, Connection>, stage: Stage) {
    let (rivals, now) = (open.iter().filter(|(_, connection)| connection.stage == stage), Instant::now());
    if rivals.clone().count() >= stage.limit()
        && let Some(id) = victim(rivals.map(|(id, rival)| (*id, rival.client, now - rival.since)))
        && let Some(evicted) = open.remove(&id)
    {
        evicted.eviction.notify_one();
    }
}

/// Given each connection's id, client and age, oldest first. Counting connections alone would pick a load
/// balancer with a few brief ones before any of a crowd that holds one each.
fn victim(connections: impl Iterator<Item = (u64, IpAddr, Duration)>) -> Option<u64> {
    let mut clients = HashMap::new();
    for (id, client, age) in connections {
        let (total_age, _oldest) = clients.entry(client).or_insert((Duration::ZERO, id));
        *total_age += age;
    }
    clients.into_values().max().map(|(_, oldest)| oldest)
}

/// Runs `converse` on each connection, until that ends or is evicted.
pub async fn accept<F>(listener: TcpListener, converse: impl Fn(TcpStream, Slot) -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    let mut tasks = JoinSet::new();
    loop {
        let Ok((stream, client)) = listener.accept().await else {
            // Out of descriptors, most likely.
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        while tasks.try_join_next().is_some() {}
        let eviction = Arc::new(Notify::new());
        let conversation = converse(stream, Slot::take(client.ip().to_canonical(), eviction.clone()));
        tasks.spawn(async move {
            tokio::select! {
                () = conversation => {}
                () = eviction.notified() => {}
            }
        });
        // The newcomer reads its request and the evicted one closes, before any more of a burst are accepted.
        tokio::task::yield_now().await;
    }
}

/// Each `healthCheckNodePort` takes a descriptor too, and a runtime may start the agent with only 1,024.
pub fn raise_descriptor_limit() -> nix::Result<()> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpSocket;

    use super::*;
    use crate::serve::http::{respond, serve};

    #[test]
    fn the_client_that_has_held_the_most_loses_its_oldest() {
        let victim_of = |connections: &[(u8, u64)]| {
            victim((0..).zip(connections).map(|(id, (client, millis))| {
                (id, [192, 0, 2, *client].into(), Duration::from_millis(*millis))
            }))
        };
        assert_eq!(victim_of(&[(1, 900), (2, 500), (2, 400), (2, 300)]), Some(1));
        assert_eq!(victim_of(&[(1, 900), (2, 800), (3, 2), (3, 1), (3, 1)]), Some(0));
    }

    #[tokio::test]
    async fn crowded_ports_answer_and_share_one_limit() -> anyhow::Result<()> {
        raise_descriptor_limit()?;
        let mut servers = Vec::new();
        for _ in 0..3 {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
            servers.push(listener.local_addr()?);
            tokio::spawn(serve(listener, |_| respond(200, "text/plain", "ok")));
        }
        let (limit, mut crowd) = (Stage::Accepted.limit(), Vec::new());
        // Half are one client's, and every third has begun a request.
        for (number, server) in (0..2 * limit as u32).zip(servers.iter().cycle()) {
            let socket = TcpSocket::new_v4()?;
            socket.bind((Ipv4Addr::from_bits(0x7f01_0001 + number % 2 * number), 0).into())?;
            let mut stream = socket.connect(*server).await?;
            stream.write_all(if number % 3 == 0 { b"GET /" } else { b"" }).await?;
            crowd.push(stream);
        }
        for server in servers {
            let (mut stream, mut answer) = (TcpStream::connect(server).await?, String::new());
            stream.write_all(b"GET / HTTP/1.1\r\n\r\n").await?;
            stream.read_to_string(&mut answer).await?;
            assert!(answer.starts_with("HTTP/1.1 200"), "{answer:?}");
        }
        let is_open = |stream: &&TcpStream| {
            let read = socket2::SockRef::from(*stream).peek(&mut [std::mem::MaybeUninit::uninit()]);
            read.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
        };
        assert!(crowd.iter().filter(is_open).count() <= limit);
        Ok(())
    }
}
