//! The whole cluster's flows, from one call to each node's agent.

mod feed;
mod merge;
mod order;
mod service;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use hyper_util::rt::TokioIo;
use prost::Message;
use tokio::io::DuplexStream;
use tokio::sync::{Semaphore, mpsc};
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Response, Status};

use crate::api::Mask;
use crate::api::observer::observer_client::ObserverClient;
use crate::api::observer::{GetFlowsRequest, GetFlowsResponse};
use crate::filter::Query;
use crate::server::MAX_REQUEST;

/// Spares the API server when the cluster is large.
const DIALS_AT_ONCE: usize = 64;
/// For a node to answer a call, or a ping.
const PATIENCE: Duration = Duration::from_secs(8);
/// Bounds what each node can have under way. Large enough for a link with a long delay.
const WINDOW: u32 = 256 * 1024;
const BACKLOG: usize = 64;

type Agent = ObserverClient<Channel>;

/// The way to the agents.
#[tonic::async_trait]
pub trait Cluster: Send + Sync + 'static {
    /// Every node that there is at the moment, whether it has an agent or not.
    fn nodes(&self) -> Vec<String>;

    /// A new connection to the node's agent, and a token that it will accept.
    async fn dial(&self, node: &str) -> Result<(DuplexStream, String), Failure>;
}

#[derive(Clone, Debug, PartialEq)]
pub enum Failure {
    /// The user may not read flows. That ends the whole request.
    Refused(String),
    /// This node cannot be heard. The others go on.
    Unavailable(String),
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        // A status with a source was made on this side, and its words say nothing to a user.
        Self::Unavailable(match (status.source(), status.code()) {
            (Some(_), _) | (_, Code::Cancelled) => BROKEN.into(),
            (None, _) => status.message().into(),
        })
    }
}

const BROKEN: &str = "the connection to its agent failed";

#[derive(Clone)]
pub struct Relay {
    cluster: Arc<dyn Cluster>,
    dials: Arc<Semaphore>,
}

impl Relay {
    pub fn new(cluster: impl Cluster) -> Self {
        Self { cluster: Arc::new(cluster), dials: Arc::new(Semaphore::new(DIALS_AT_ONCE)) }
    }

    /// The nodes whose flows the request could select, at the moment.
    pub fn nodes_for(&self, request: &GetFlowsRequest) -> BTreeSet<String> {
        self.cluster.nodes().into_iter().filter(|node| Query::concerns(request, node)).collect()
    }

    /// The flows in the order of their times, among events of nodes and of lost events. `number` counts across
    /// the cluster. An error ends the stream, and means that the user was refused.
    pub fn flows(
        &self,
        mut request: GetFlowsRequest,
    ) -> Result<BoxStream<'static, Result<GetFlowsResponse, Status>>, Status> {
        let mask = Mask::new(request.field_mask.take())?;
        if request.encoded_len() > MAX_REQUEST / 2 {
            return Err(Status::invalid_argument("the filters take over 32 KiB; use fewer"));
        }
        Query::new(&request, "")?;
        let (output, mut responses) = mpsc::channel(BACKLOG);
        tokio::spawn(merge::run(self.clone(), request, mask, output));
        Ok(futures::stream::poll_fn(move |context| responses.poll_recv(context)).boxed())
    }

    /// Makes one call, over a connection of its own.
    async fn call<Q, A, F: Future<Output = Result<Response<A>, Status>>>(
        &self,
        node: &str,
        message: Q,
        method: impl FnOnce(Agent, Request<Q>) -> F,
    ) -> Result<A, Failure> {
        let _turn = self.dials.acquire().await;
        let call = async {
            let (stream, token) = self.cluster.dial(node).await?;
            let mut credentials = AsciiMetadataValue::try_from(format!("Bearer {token}"))
                .map_err(|_| Failure::Unavailable("the API server's token is not text".into()))?;
            credentials.set_sensitive(true);
            let mut request = Request::new(message);
            request.metadata_mut().insert("authorization", credentials);
            let channel = channel(stream).await.map_err(|_| Failure::Unavailable(BROKEN.into()))?;
            Ok(method(ObserverClient::new(channel), request).await?.into_inner())
        };
        let silence = |_| Failure::Unavailable(format!("it did not answer within {} s", PATIENCE.as_secs()));
        tokio::time::timeout(PATIENCE, call).await.map_err(silence)?
    }
}

async fn channel(stream: DuplexStream) -> Result<Channel, tonic::transport::Error> {
    let mut stream = Some(TokioIo::new(stream));
    Endpoint::from_static("http://agent")
        .initial_stream_window_size(WINDOW)
        .http2_keep_alive_interval(PATIENCE)
        .keep_alive_timeout(PATIENCE)
        .keep_alive_while_idle(true)
        .connect_with_connector(tower::service_fn(move |_| std::future::ready(stream.take().ok_or(BROKEN))))
        .await
}
