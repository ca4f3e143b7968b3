//! Keeps the kernel's NAT rules as the holder wants them.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;
use std::{fs, io};

use bootlace_datapath::nft::Nftables;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tracing::warn;

use super::reporter::Status;
use crate::balance::Servers;

/// Mends a table that a firewall's reload has flushed, and notices when forwarding is turned on.
const REWRITE_INTERVAL: Duration = Duration::from_secs(5);

/// `None` stands for a backup. If the rules cannot be written, the holder's own server gets all connections.
pub async fn keep(
    vip: SocketAddr,
    mut wanted: watch::Receiver<Option<Servers>>,
    own: Option<IpAddr>,
    status: &Status,
) -> Infallible {
    let mut was_failing = false;
    loop {
        let servers = wanted.borrow_and_update().clone();
        let outcome = write(vip, servers.clone()).await;
        if let (Err(error), false) = (&outcome, was_failing) {
            warn!("connections to {vip} are not balanced: {error}");
        }
        was_failing = outcome.is_err();
        let servers = servers.filter(|_| outcome.is_ok());
        let in_use = servers
            .iter()
            .flat_map(|it| own.filter(|_| it.includes_own).into_iter().chain(it.others.clone()));
        status.set_balancing(in_use.collect(), outcome.err().map(|error| error.to_string()));
        let pause = if servers.is_some() || was_failing { REWRITE_INTERVAL } else { Duration::MAX };
        let _ = timeout(pause, wanted.changed()).await;
    }
}

pub async fn write(vip: SocketAddr, servers: Option<Servers>) -> io::Result<()> {
    spawn_blocking(move || {
        let mut nftables = Nftables::open().map_err(io::Error::other)?;
        let Some(servers) = servers else { return nftables.stop_balancing(vip.ip()) };
        let setting = if vip.is_ipv4() {
            "/proc/sys/net/ipv4/ip_forward"
        } else {
            "/proc/sys/net/ipv6/conf/all/forwarding"
        };
        if fs::read_to_string(setting)?.trim() == "0" {
            nftables.stop_balancing(vip.ip())?;
            return Err(io::Error::other(format!("{setting} is 0")));
        }
        nftables.balance(vip, &servers.others, servers.includes_own)
    })
    .await?
}
