//! A small HTTP server for answers that are at hand.

use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use http_body_util::Full;
use hyper::Response;
use hyper::body::Bytes;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;

use super::connections::{Slot, Stage, accept};

/// A SYN that finds the queue full costs its client a second.
pub const BACKLOG: u16 = 4096;
const PATIENCE: Duration = Duration::from_secs(5);

pub type Page = Response<Bytes>;

/// One rendering of a large page for all who ask within a second, so that a crowd of slow readers holds few.
#[derive(Clone, Default)]
pub struct SharedBody(Arc<Mutex<Option<(Instant, Bytes)>>>);

impl SharedBody {
    pub fn get(&self, now: Instant, render: impl FnOnce() -> String) -> Bytes {
        let mut latest = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        latest.take_if(|(rendered_at, _)| now - *rendered_at >= Duration::from_secs(1));
        latest.get_or_insert_with(|| (now, render().into())).1.clone()
    }
}

/// On every address of both families.
pub fn listen(port: u16) -> io::Result<TcpListener> {
    let (socket, address) = match Socket::new(Domain::IPV6, Type::STREAM.nonblocking(), None) {
        Ok(socket) => socket.set_only_v6(false).map(|()| (socket, Ipv6Addr::UNSPECIFIED.into()))?,
        Err(_) => {
            (Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?, Ipv4Addr::UNSPECIFIED.into())
        }
    };
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::new(address, port).into())?;
    socket.listen(BACKLOG.into())?;
    TcpListener::from_std(socket.into())
}

pub fn respond(status: u16, content_type: &'static str, body: impl Into<Bytes>) -> Page {
    let response = Response::builder().status(status).header("Content-Type", content_type);
    response.header("X-Content-Type-Options", "nosniff").body(body.into()).unwrap_or_default()
}

/// `answer` is given the request's path.
pub async fn serve(listener: TcpListener, answer: impl Fn(&str) -> Page + Clone + Send + 'static) {
    let converse = |stream, slot: Slot| {
        let answer = answer.clone();
        let service = service_fn(move |request| {
            slot.advance(Stage::Requested);
            std::future::ready(Ok::<_, Infallible>(answer(request.uri().path()).map(Full::new)))
        });
        let mut server = http1::Builder::new();
        server.timer(TokioTimer::new()).keep_alive(false).max_buf_size(16 * 1024);
        let conversation = server.serve_connection(TokioIo::new(stream), service);
        async { drop(tokio::time::timeout(PATIENCE, conversation).await) }
    };
    accept(listener, converse).await;
}

#[test]
fn a_shared_body_is_rendered_once_a_second() {
    let (body, start) = (SharedBody::default(), Instant::now());
    let at = |millis: u64| body.get(start + Duration::from_millis(millis), || millis.to_string());
    assert_eq!([at(0), at(999), at(1000)], ["0", "0", "1000"]);
}
