//! DNS over TCP. Each of a pod's connections has its own to the resolver.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use bootlace_model::net::Protocol;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use crate::exchange::{Ends, Query, Unanswered};
use crate::sockets::connect_tcp_as_pod;
use crate::{PATIENCE, Proxy};

pub const MAX_CONNECTIONS_PER_POD: usize = 64;
const IDLE: Duration = Duration::from_secs(120);
const PAUSE_WITHOUT_SOCKETS: Duration = Duration::from_millis(50);

pub async fn serve(proxy: Rc<Proxy>, listener: TcpListener) {
    loop {
        let Ok((client, pod)) = listener.accept().await else {
            sleep(PAUSE_WITHOUT_SOCKETS).await;
            continue;
        };
        let (Some(permit), proxy) = (proxy.connections.take(pod.ip()), proxy.clone()) else { continue };
        spawn_local(async move {
            // An error shows as the end of the connection.
            let _ = relay(&proxy, client).await;
            drop(permit);
        });
    }
}

async fn relay(proxy: &Proxy, client: TcpStream) -> io::Result<()> {
    let ends = Ends { pod: client.peer_addr()?, resolver: client.local_addr()? };
    let mut upstream = Messages::new(timeout(PATIENCE, connect_tcp_as_pod(ends)).await??);
    let mut client = Messages::new(client);
    let (mut unanswered, mut is_asking) = (Unanswered::default(), true);
    while is_asking || !unanswered.is_empty() {
        tokio::select! {
            query = client.next(), if is_asking => match query? {
                None => is_asking = false,
                Some(query) => match Query::check(proxy, ends, Protocol::Tcp, &query) {
                    Query::Allowed(question) => {
                        unanswered.add(question);
                        upstream.send(&query).await?;
                    }
                    Query::Refused(answer) => client.send(&answer.ok_or(io::ErrorKind::InvalidData)?).await?,
                },
            },
            answer = upstream.next() => {
                let Some(answer) = answer? else { break };
                unanswered.settle(proxy, ends, &answer);
                client.send(&answer).await?;
            }
            () = sleep(IDLE) => break,
        }
    }
    Ok(())
}

/// A stream of messages, each behind its length.
struct Messages<S> {
    stream: S,
    received: Vec<u8>,
}

impl<S: AsyncRead + Unpin> Messages<S> {
    fn new(stream: S) -> Self {
        Self { stream, received: Vec::new() }
    }

    /// It loses nothing if it is cancelled.
    async fn next(&mut self) -> io::Result<Option<Vec<u8>>> {
        loop {
            let framed = self.received.split_first_chunk();
            if let Some(message) =
                framed.and_then(|(length, rest)| rest.get(..u16::from_be_bytes(*length).into()))
            {
                let message = message.to_vec();
                self.received.drain(..size_of::<u16>() + message.len());
                return Ok(Some(message));
            }
            if self.stream.read_buf(&mut self.received).await? == 0 {
                return Ok(None);
            }
        }
    }
}

impl Messages<TcpStream> {
    async fn send(&mut self, message: &[u8]) -> io::Result<()> {
        let framed = [&(message.len() as u16).to_be_bytes()[..], message].concat();
        timeout(PATIENCE, self.stream.write_all(&framed)).await?
    }
}

#[tokio::test]
async fn messages_are_whole_however_they_are_segmented() {
    let stream = (&b"\0"[..]).chain(&b"\x03ab"[..]).chain(&b"c\0\x01d\0\x09cut"[..]);
    let mut messages = Messages::new(stream);
    for expected in [Some(b"abc".to_vec()), Some(b"d".to_vec()), None] {
        assert_eq!(messages.next().await.unwrap(), expected);
    }
}
