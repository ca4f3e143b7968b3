//! A verified connection to one API server.
//!
//! Everything shares one HTTP/2 connection, so a probe tests the very path that the watches use, even
//! through a load balancer. Nothing here follows a redirect or reads a proxy variable.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::{http1, http2};
use hyper::{Method, StatusCode, header};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde::Deserialize;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls;

use crate::account::Account;

/// Every distribution puts this name in the server's certificate, whatever its addresses are.
const TLS_NAME: &str = "kubernetes.default.svc";
const USER_AGENT: &str = concat!("bootlace/", env!("CARGO_PKG_VERSION"));
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// The API server itself asks for 32 s at most.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);
const STREAM_WINDOW: u32 = 1 << 20;
/// Larger than all watches' windows together: a slow reader of those must not starve the probe.
const CONNECTION_WINDOW: u32 = 32 * STREAM_WINDOW;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// No verdict came from a server. The words are the same each time, as they end up in reports.
    #[error("{0}")]
    Connection(String),
    #[error("{message} (HTTP {code})")]
    Status { code: u16, message: String, retry_after: Duration },
    #[error("the answer cannot be read: {0}")]
    Unreadable(#[from] serde_json::Error),
}

impl Failure {
    pub fn connection(words: impl Into<String>) -> Self {
        Self::Connection(words.into())
    }

    pub fn silence() -> Self {
        Self::connection("no answer")
    }

    pub fn is(&self, status: StatusCode) -> bool {
        matches!(self, Self::Status { code, .. } if *code == status.as_u16())
    }

    /// What the server's `Retry-After` asks for, and up to half as much again, so that agents return one by one.
    pub fn asked_wait(&self) -> Duration {
        match self {
            Self::Status { retry_after, .. } => retry_after.mul_f32(1.0 + fastrand::f32() / 2.0),
            _ => Duration::ZERO,
        }
    }

    /// Reads a Kubernetes `Status`. Any other body is left out. `retry_after` is the header's number of seconds.
    pub fn from_status(http: StatusCode, retry_after: Option<u64>, body: &[u8]) -> Self {
        #[derive(Default, Deserialize)]
        struct Status {
            code: Option<u16>,
            message: Option<String>,
            details: Option<Details>,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Details {
            retry_after_seconds: Option<u64>,
        }
        let status: Status = serde_json::from_slice(body).unwrap_or_default();
        let seconds = retry_after.or(status.details.and_then(|details| details.retry_after_seconds));
        Self::Status {
            retry_after: Duration::from_secs(seconds.unwrap_or(0)).min(LONGEST_RETRY_AFTER),
            code: status.code.unwrap_or(http.as_u16()),
            message: status.message.unwrap_or_else(|| http.canonical_reason().unwrap_or("refused").into()),
        }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        use rustls::CertificateError::*;
        Self::connection(match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(why)) => match why {
                UnknownIssuer | BadSignature => "its certificate is not from this cluster's CA".into(),
                Expired | ExpiredContext { .. } => "its certificate has expired by this node's clock".into(),
                NotValidYet | NotValidYetContext { .. } => {
                    "its certificate is not valid yet by this node's clock".into()
                }
                NotValidForName | NotValidForNameContext { .. } => {
                    format!("its certificate is not for {TLS_NAME}")
                }
                _ => "its certificate is not valid".into(),
            },
            Some(_) => "the TLS handshake failed".into(),
            None => error.kind().to_string(),
        })
    }
}

impl From<hyper::Error> for Failure {
    fn from(error: hyper::Error) -> Self {
        tracing::debug!(?error, "request failed");
        Self::connection("the connection was lost")
    }
}

#[derive(Clone)]
pub struct Request {
    method: Method,
    path: String,
    accept: &'static str,
    content_type: &'static str,
    body: Bytes,
}

impl Request {
    pub fn get(path: impl Into<String>) -> Self {
        let json = "application/json";
        Self { method: Method::GET, path: path.into(), accept: json, content_type: json, body: Bytes::new() }
    }

    pub fn accepting(self, accept: &'static str) -> Self {
        Self { accept, ..self }
    }

    pub fn post(path: String, body: &serde_json::Value) -> Self {
        Self { method: Method::POST, body: body.to_string().into(), ..Self::get(path) }
    }

    /// A `uid` or `resourceVersion` in the patch is a precondition.
    pub fn merge(path: String, patch: &serde_json::Value) -> Self {
        Self::patch("application/merge-patch+json", path, patch)
    }

    /// Merges lists by their keys, where [`Self::merge`] would replace them.
    pub fn merge_lists(path: String, patch: &serde_json::Value) -> Self {
        Self::patch("application/strategic-merge-patch+json", path, patch)
    }

    /// Creates an empty object unless one exists. RBAC can limit this to one name, unlike a POST.
    pub fn ensure(path: &str, api_version: &str, kind: &str) -> Self {
        let name = path.rsplit('/').next();
        let object = serde_json::json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}});
        Self::patch("application/apply-patch+yaml", format!("{path}?fieldManager=bootlace-create"), &object)
    }

    fn patch(content_type: &'static str, path: String, patch: &serde_json::Value) -> Self {
        Self { method: Method::PATCH, content_type, ..Self::post(path, patch) }
    }
}

/// For a value in a path or a query.
pub fn escape(value: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte);
    value
        .bytes()
        .map(|byte| if is_plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") })
        .collect()
}

#[derive(Clone)]
pub struct Link {
    pub peer: SocketAddr,
    account: Arc<Account>,
    /// `None` if the server has HTTP/2 turned off; then each request makes its own connection.
    shared: Option<Shared>,
}

#[derive(Clone)]
struct Shared {
    sender: http2::SendRequest<Full<Bytes>>,
    /// Its sender lives as long as the connection.
    alive: watch::Receiver<()>,
}

impl Link {
    /// Connects and verifies the server. The token is sent only by later requests.
    pub async fn open(peer: SocketAddr, account: Arc<Account>) -> Result<Self, Failure> {
        let stream = handshake(peer, &account).await?;
        if stream.get_ref().1.alpn_protocol() != Some(b"h2") {
            return Ok(Self { peer, account, shared: None });
        }
        let (sender, connection) = http2::Builder::new(TokioExecutor::new())
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .handshake(TokioIo::new(stream))
            .await?;
        let (guard, alive) = watch::channel(());
        tokio::spawn(async move {
            let _ = connection.await;
            drop(guard);
        });
        Ok(Self { peer, account, shared: Some(Shared { sender, alive }) })
    }

    pub async fn closed(&self) {
        match &self.shared {
            Some(shared) => drop(shared.alive.clone().changed().await),
            None => std::future::pending().await,
        }
    }

    /// Sends a request and reads the whole answer.
    pub async fn call(&self, request: Request, limit: Duration) -> Result<Bytes, Failure> {
        let exchange = async { Ok(self.stream(request).await?.collect().await?.to_bytes()) };
        timeout(limit, exchange).await.map_err(|_| Failure::silence())?
    }

    /// Sends a request and returns the body of a successful answer.
    pub async fn stream(&self, request: Request) -> Result<Incoming, Failure> {
        let token =
            self.account.authorization().map_err(|error| Failure::connection(format!("{error:#}")))?;
        let head = match self.shared {
            Some(_) => hyper::Request::builder().uri(format!("https://{TLS_NAME}{}", request.path)),
            None => hyper::Request::builder().uri(&request.path).header(header::HOST, TLS_NAME),
        };
        let request = head
            .method(request.method)
            .header(header::AUTHORIZATION, token)
            .header(header::USER_AGENT, USER_AGENT)
            .header(header::ACCEPT, request.accept)
            .header(header::CONTENT_TYPE, request.content_type)
            .body(Full::new(request.body))
            .map_err(|error| Failure::connection(format!("cannot ask for {:?}: {error}", request.path)))?;
        let response = match &self.shared {
            Some(shared) => shared.sender.clone().send_request(request).await?,
            None => {
                let stream = TokioIo::new(handshake(self.peer, &self.account).await?);
                let (mut sender, connection) = http1::handshake(stream).await?;
                tokio::spawn(connection);
                sender.send_request(request).await?
            }
        };
        let status = response.status();
        if status.is_success() {
            return Ok(response.into_body());
        }
        let retry_after =
            response.headers().get(header::RETRY_AFTER).and_then(|it| it.to_str().ok()?.parse().ok());
        Err(Failure::from_status(status, retry_after, &response.into_body().collect().await?.to_bytes()))
    }
}

async fn handshake(peer: SocketAddr, account: &Account) -> Result<TlsStream<TcpStream>, Failure> {
    let tls = account.tls().map_err(|error| Failure::connection(format!("{error:#}")))?;
    let name = TLS_NAME.try_into().expect("the constant is a DNS name");
    let tcp = timeout(CONNECT_TIMEOUT, TcpStream::connect(peer)).await.map_err(|_| Failure::silence())?;
    let tcp = tcp.map_err(|error| match error.kind() {
        // A dead neighbour gives this and a timeout by turns.
        io::ErrorKind::HostUnreachable => Failure::silence(),
        _ => error.into(),
    })?;
    tcp.set_nodelay(true)?;
    let stream = timeout(HANDSHAKE_TIMEOUT, tls.connect(name, tcp)).await;
    Ok(stream.map_err(|_| Failure::connection("it accepts connections but does not answer"))??)
}
