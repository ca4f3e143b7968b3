//! One node's observer API, for the relay.
//!
//! Any process on the node can connect to it, so every call must bring a token that the [`Gate`] admits.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, HeaderMap};
use hyper::server::conn::http2;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::sleep;
use tonic::{Request, Response, Status};

use crate::api::observer::observer_server::{Observer, ObserverServer};
use crate::api::observer::*;
use crate::api::relay::NodeState;
use crate::filter::Query;
use crate::store::Store;

pub(crate) const MAX_REQUEST: usize = 64 * 1024;
const MAX_CALLS_EACH: u32 = 4;
const MAX_TOKEN: usize = 8 * 1024;
/// How long a connection may stay without having been admitted, or without answering a ping.
const PATIENCE: Duration = Duration::from_secs(15);
/// A stream that follows ends after this long. The client comes back with a new token, if it still gets one.
pub const LEASE: Duration = Duration::from_secs(300);

#[tonic::async_trait]
pub trait Gate: Send + Sync + 'static {
    /// Whether the token's bearer may read this node's flows.
    async fn admit(&self, token: &str) -> Result<(), Status>;
}

/// A stream that follows ends after `lease`.
pub async fn serve_connection(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    store: Arc<Store>,
    gate: Arc<dyn Gate>,
    lease: Duration,
) {
    let observer = ObserverServer::new(Session { store, lease }).max_decoding_message_size(MAX_REQUEST);
    let (observer, was_admitted) = (TowerToHyperService::new(observer), Arc::new(AtomicBool::new(false)));
    // The token comes first, so that nothing else of a stranger's is ever decoded.
    let guarded = service_fn(|request: hyper::Request<Incoming>| {
        let (gate, observer, was_admitted) = (gate.clone(), observer.clone(), was_admitted.clone());
        async move {
            if let Err(refusal) = admit(&*gate, request.headers()).await {
                return Ok(refusal.into_http());
            }
            was_admitted.store(true, Ordering::Relaxed);
            observer.call(request).await
        }
    });
    let mut server = http2::Builder::new(TokioExecutor::new());
    server.timer(TokioTimer::new()).keep_alive_interval(PATIENCE).keep_alive_timeout(PATIENCE);
    server.max_concurrent_streams(MAX_CALLS_EACH).initial_connection_window_size(MAX_REQUEST as u32);
    let refuse = async {
        sleep(PATIENCE).await;
        if was_admitted.load(Ordering::Relaxed) {
            std::future::pending().await
        }
    };
    tokio::select! {
        _ = server.serve_connection(TokioIo::new(stream), guarded) => {}
        () = refuse => {}
    }
}

async fn admit(gate: &dyn Gate, headers: &HeaderMap) -> Result<(), Status> {
    let token = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    match token.filter(|token| (1..MAX_TOKEN).contains(&token.len())) {
        Some(token) => gate.admit(token).await,
        None => Err(Status::unauthenticated(
            "this port needs a token; use `bootlace observe` or `bootlace relay`",
        )),
    }
}

struct Session {
    store: Arc<Store>,
    lease: Duration,
}

#[tonic::async_trait]
impl Observer for Session {
    type GetFlowsStream = BoxStream<'static, Result<GetFlowsResponse, Status>>;

    async fn get_flows(
        &self,
        request: Request<GetFlowsRequest>,
    ) -> Result<Response<Self::GetFlowsStream>, Status> {
        let query = Query::new(request.get_ref(), &self.store.node)?;
        Ok(Response::new(self.store.clone().answer(query, self.lease).map(Ok).boxed()))
    }

    async fn get_nodes(&self, _: Request<GetNodesRequest>) -> Result<Response<GetNodesResponse>, Status> {
        let nodes = vec![Node::new(self.store.node.clone(), Some(self.store.status()))];
        Ok(Response::new(GetNodesResponse { nodes }))
    }

    async fn get_namespaces(
        &self,
        _: Request<GetNamespacesRequest>,
    ) -> Result<Response<GetNamespacesResponse>, Status> {
        let namespaces =
            self.store.namespaces().into_iter().map(|namespace| Namespace { namespace }).collect();
        Ok(Response::new(GetNamespacesResponse { namespaces }))
    }

    async fn server_status(
        &self,
        _: Request<ServerStatusRequest>,
    ) -> Result<Response<ServerStatusResponse>, Status> {
        Ok(Response::new(self.store.status()))
    }
}

impl Node {
    /// A node with no status is unavailable.
    pub(crate) fn new(name: String, status: Option<ServerStatusResponse>) -> Self {
        let state = if status.is_some() { NodeState::NodeConnected } else { NodeState::NodeUnavailable };
        let ServerStatusResponse { version, uptime_ns, num_flows, max_flows, seen_flows, .. } =
            status.unwrap_or_default();
        Self { name, state: state.into(), version, uptime_ns, num_flows, max_flows, seen_flows }
    }
}
