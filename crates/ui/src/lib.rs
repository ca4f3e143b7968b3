//! The server of `bootlace ui`.
//!
//! It keeps the recent traffic of the cluster, and answers the page in `web/` with what that should show:
//! a map that is already laid out, the rows of the table, the nodes, and the addresses that they announce.

mod addresses;
mod board;
mod clock;
mod curves;
mod filter;
mod guard;
mod layout;
mod links;
mod map;
mod nodes;
mod place;
mod ports;
mod routes;
mod row;
mod rule;
mod sightings;
#[cfg(test)]
mod tests;
mod text;
mod traffic;

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use tokio::net::TcpListener;

pub use addresses::LoadBalancer;
pub use board::Board;
use guard::Secret;
pub use nodes::{NodeHealth, Survey};

/// The page, on a port of the loopback address.
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    secret: Secret,
}

impl Server {
    /// Port 0 takes a free one.
    pub async fn bind(port: u16) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
        Ok(Self { address: listener.local_addr()?, listener, secret: Secret::new()? })
    }

    /// Whoever has this sees the flows. A browser sends the fragment to no server.
    pub fn url(&self) -> String {
        format!("http://{}/#secret={}", self.address, self.secret.as_str())
    }

    pub async fn serve(self, board: Arc<Board>) -> io::Result<()> {
        axum::serve(self.listener, routes::router(board, self.secret)).await
    }
}
