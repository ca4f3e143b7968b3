//! Both ends of the traffic that `connectivity` sends.
//!
//! A server says its name, so that a client can tell the right backend from just any. A client leaves
//! its results as its container's termination message, which the kubelet pushes to the API server.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, ensure};
use bootlace_model::net::Family;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream, UdpSocket, lookup_host};
use tokio::time::{Instant, sleep, timeout};

pub const PORT: u16 = 8080;
/// A new Service takes a moment to reach every node.
pub const RETRY_PERIOD: Duration = Duration::from_secs(15);
/// One success after many retries would hide a path that works by chance.
const SUCCESSES_IN_A_ROW: u32 = 3;
const TRY_TIMEOUT: Duration = Duration::from_secs(2);
const BULK_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// Has room for any node's name: an answer is never larger than its question.
const SMALL_DATAGRAM: usize = 256;
const BULK_BYTES: usize = 256 << 10;
/// The pod's search list completes it, whatever the cluster's domain is.
const API_NAME: &str = "kubernetes.default.svc";
/// Keeps the results within the 4096 bytes of a termination message.
const LONGEST_FAILURE: usize = 100;

/// The command and the image may be releases apart, so kinds are only ever added.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Probe {
    /// The server called `expect` answers over TCP.
    Tcp {
        to: SocketAddr,
        expect: String,
    },
    Udp {
        to: SocketAddr,
        expect: String,
    },
    /// Anything accepts a TCP connection.
    Connect {
        to: SocketAddr,
    },
    /// A datagram as large as the pod's MTU, and a long TCP stream, both come back.
    FullSize {
        to: SocketAddr,
        expect: String,
    },
    /// The API server answers on its ClusterIP, as it would for any pod.
    Api,
    /// Cluster DNS gives the API server's ClusterIP.
    Dns,
    #[serde(other)]
    Unknown,
}

/// Probes by their index in the list.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Results {
    pub passed: Vec<usize>,
    /// By why they failed.
    pub failed: BTreeMap<String, Vec<usize>>,
}

/// Answers on TCP and UDP under this name, until a socket fails.
pub async fn run_server(name: &str) -> anyhow::Result<()> {
    let (tcp, udp) = match bind(Ipv6Addr::UNSPECIFIED.into(), PORT).await {
        Ok(sockets) => sockets,
        // The kernel may have no IPv6.
        Err(_) => bind(Ipv4Addr::UNSPECIFIED.into(), PORT).await.context("cannot listen")?,
    };
    Ok(serve(name, tcp, udp).await?)
}

pub async fn run_client(probes: &[Probe]) -> Results {
    run_all(probes, RETRY_PERIOD).await
}

async fn bind(address: IpAddr, port: u16) -> io::Result<(TcpListener, UdpSocket)> {
    Ok((TcpListener::bind((address, port)).await?, UdpSocket::bind((address, port)).await?))
}

async fn serve(name: &str, tcp: TcpListener, udp: UdpSocket) -> io::Result<()> {
    let greeting = format!("{name}\n").into_bytes();
    let mut datagram = vec![0; usize::from(u16::MAX)];
    loop {
        tokio::select! {
            accepted = tcp.accept() => {
                let (mut stream, greeting) = (accepted?.0, greeting.clone());
                tokio::spawn(timeout(BULK_TIMEOUT, async move {
                    stream.write_all(&greeting).await?;
                    let (mut reader, mut writer) = stream.split();
                    tokio::io::copy(&mut reader, &mut writer).await
                }));
            }
            received = udp.recv_from(&mut datagram) => {
                let (length, client) = received?;
                datagram.iter_mut().zip(&greeting).for_each(|(byte, letter)| *byte = *letter);
                // A path that fails is the client's to report.
                let _ = udp.send_to(&datagram[..length], client).await;
            }
        }
    }
}

async fn run_all(probes: &[Probe], limit: Duration) -> Results {
    let outcomes = futures::future::join_all(probes.iter().map(|probe| probe.settle(limit))).await;
    let mut results = Results::default();
    for (index, outcome) in outcomes.into_iter().enumerate() {
        match outcome {
            Ok(()) => results.passed.push(index),
            Err(why) => {
                results.failed.entry(why.chars().take(LONGEST_FAILURE).collect()).or_default().push(index)
            }
        }
    }
    results
}

impl Probe {
    /// Where the probe goes, in words.
    pub fn target(&self) -> String {
        match self {
            Self::Tcp { to, .. } | Self::Connect { to } => format!("TCP {to}"),
            Self::Udp { to, .. } => format!("UDP {to}"),
            Self::FullSize { to, .. } => to.to_string(),
            Self::Dns => API_NAME.into(),
            Self::Api | Self::Unknown => "the kubernetes Service".into(),
        }
    }

    async fn settle(&self, limit: Duration) -> Result<(), String> {
        let began = Instant::now();
        let mut successes = 0;
        while successes < SUCCESSES_IN_A_ROW {
            match self.try_once().await {
                Ok(()) => successes += 1,
                Err(error) if began.elapsed() >= limit => return Err(error.to_string()),
                Err(_) => {
                    successes = 0;
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
        Ok(())
    }

    async fn try_once(&self) -> anyhow::Result<()> {
        match self {
            Self::Tcp { to, expect } => within(TRY_TIMEOUT, stream(*to, expect, 64)).await,
            Self::Udp { to, expect } => within(TRY_TIMEOUT, datagram(*to, expect, SMALL_DATAGRAM)).await,
            Self::Connect { to } => {
                within(TRY_TIMEOUT, async { Ok(TcpStream::connect(to).await.map(drop)?) }).await
            }
            Self::FullSize { to, expect } => {
                let mtu =
                    std::fs::read_to_string("/sys/class/net/eth0/mtu").context("cannot read eth0's MTU")?;
                full_size(*to, expect, mtu.trim().parse()?).await
            }
            Self::Api => {
                let client = bootlace_cluster::operator::client(kube::Config::incluster()?)?;
                within(TRY_TIMEOUT, async { Ok(client.apiserver_version().await.map(drop)?) }).await
            }
            Self::Dns => within(TRY_TIMEOUT, resolve_api()).await,
            Self::Unknown => anyhow::bail!("the cluster's image is too old for this check"),
        }
    }
}

async fn within(limit: Duration, work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let outcome = timeout(limit, work).await.context("no answer")?;
    outcome.map_err(|error| match error.root_cause().downcast_ref::<io::Error>() {
        Some(error) => anyhow::anyhow!("{}", error.kind()),
        None => error,
    })
}

async fn resolve_api() -> anyhow::Result<()> {
    let expected: IpAddr = std::env::var("KUBERNETES_SERVICE_HOST")?.parse()?;
    let mut found = lookup_host((API_NAME, 0)).await.ok().context("the name does not resolve")?;
    ensure!(found.any(|it| it.ip() == expected), "the answer is not the Service's address");
    Ok(())
}

async fn full_size(to: SocketAddr, expect: &str, mtu: usize) -> anyhow::Result<()> {
    within(TRY_TIMEOUT, datagram(to, expect, SMALL_DATAGRAM)).await?;
    let headers = if to.is_ipv4() { 28 } else { 48 };
    let size = mtu.min(usize::from(u16::MAX)).saturating_sub(headers);
    within(TRY_TIMEOUT, datagram(to, expect, size))
        .await
        .with_context(|| format!("small packets pass, but not those of the pod's MTU, {mtu} bytes"))?;
    within(BULK_TIMEOUT, stream(to, expect, BULK_BYTES))
        .await
        .context("datagrams pass, but a long stream does not")
}

async fn stream(to: SocketAddr, expect: &str, size: usize) -> anyhow::Result<()> {
    let (reader, mut writer) = TcpStream::connect(to).await?.into_split();
    let mut reader = BufReader::new(reader);
    let mut greeting = Vec::new();
    (&mut reader).take(SMALL_DATAGRAM as u64).read_until(b'\n', &mut greeting).await?;
    let (sent, mut echoed) = (payload(size), vec![0; size]);
    after_greeting(&greeting, expect)?;
    tokio::try_join!(writer.write_all(&sent), reader.read_exact(&mut echoed))?;
    ensure!(echoed == sent, "the data came back changed");
    Ok(())
}

/// The socket is connected, so an answer from any other address does not count.
async fn datagram(to: SocketAddr, expect: &str, size: usize) -> anyhow::Result<()> {
    let socket = UdpSocket::bind((Family::of(to.ip()).unspecified(), 0)).await?;
    socket.connect(to).await?;
    let (sent, mut echoed) = (payload(size), vec![0; size]);
    socket.send(&sent).await?;
    let length = socket.recv(&mut echoed).await?;
    ensure!(sent.ends_with(after_greeting(&echoed, expect)?) && length == size, "the data came back changed");
    Ok(())
}

fn after_greeting<'a>(answer: &'a [u8], expect: &str) -> anyhow::Result<&'a [u8]> {
    answer.strip_prefix(format!("{expect}\n").as_bytes()).context("something else answered")
}

fn payload(size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::fill(&mut bytes);
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_the_right_server_passes() {
        let (tcp, udp) = bind(Ipv4Addr::LOCALHOST.into(), 0).await.unwrap();
        let (to_tcp, to_udp) = (tcp.local_addr().unwrap(), udp.local_addr().unwrap());
        tokio::spawn(serve("a", tcp, udp));
        let mute = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let probes = [
            Probe::Tcp { to: to_tcp, expect: "a".into() },
            Probe::Udp { to: to_udp, expect: "a".into() },
            Probe::Connect { to: to_tcp },
            Probe::Tcp { to: to_tcp, expect: "b".into() },
            Probe::Udp { to: to_udp, expect: "b".into() },
            Probe::Udp { to: mute.local_addr().unwrap(), expect: "a".into() },
            serde_json::from_str(r#"{"kind": "of-a-later-release", "to": 1}"#).unwrap(),
        ];
        let failed = [
            ("something else answered".into(), vec![3, 4]),
            ("no answer".into(), vec![5]),
            ("the cluster's image is too old for this check".into(), vec![6]),
        ];
        assert_eq!(
            run_all(&probes, Duration::ZERO).await,
            Results { passed: vec![0, 1, 2], failed: failed.into() }
        );
        stream(to_tcp, "a", BULK_BYTES).await.unwrap();
    }
}
