//! A server that sheds load. A real one cannot be made to refuse every request, so this one only has its certificate.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bootlace_cluster::{Api, ApiOptions, Freshness, Places};
use bootlace_model::objects::NodeClaim;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufStream};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::PrivateKeyDer;

use crate::control_plane::{ControlPlane, PATIENCE, certificates};

/// Longer than the agent's own longest pause.
const RETRY_AFTER: Duration = Duration::from_secs(3);

/// Passes its health checks. Gives each other request's first line, with the time at which it was refused.
async fn overloaded(plane: &ControlPlane) -> mpsc::UnboundedReceiver<(String, Instant)> {
    let (ca, certificate, key) = certificates();
    plane.write("account/ca.crt", &ca);
    let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
    #[allow(deprecated, reason = "the only provider is ring")]
    let config =
        ServerConfig::builder().with_no_client_auth().with_single_cert(vec![certificate.into()], key);
    let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));
    let (listener, (sender, refusals)) =
        (TcpListener::bind("192.0.2.1:6443").await.unwrap(), mpsc::unbounded_channel());
    let answer = async move |stream| {
        let (mut stream, mut head) = (BufStream::new(acceptor.accept(stream).await?), String::new());
        while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head).await? > 0 {}
        let request = head.lines().next().unwrap_or_default();
        let is_refused = request.contains(" /api");
        if is_refused {
            let _ = sender.send((request.into(), Instant::now()));
        }
        let status = if is_refused { "429 Too Many Requests" } else { "200 OK" };
        let response = format!(
            "HTTP/1.1 {status}\r\nRetry-After: {}\r\nContent-Length: 0\r\n\r\n",
            RETRY_AFTER.as_secs()
        );
        stream.write_all(response.as_bytes()).await?;
        stream.flush().await?;
        // Closing with a request's body unread would reset the connection.
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
    };
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let answer = answer.clone();
            tokio::spawn(async move { answer(stream).await });
        }
    });
    refusals
}

#[tokio::test]
async fn lists_and_writes_wait_as_long_as_the_server_asks() {
    let plane = ControlPlane::new();
    let mut refusals = overloaded(&plane).await;
    plane.write("account/token", "any");
    let (service_account_dir, state_dir) = (plane.path("account"), plane.path("state"));
    let options =
        ApiOptions { hint_host: "192.0.2.1".into(), hint_port: None, service_account_dir, state_dir };
    let api = Api::start_in(options, Places::default()).unwrap();
    let _updates = api.watch(Freshness::Cached);
    tokio::spawn(async move { while api.publish_claim("a", &NodeClaim::default()).await.is_err() {} });

    let mut first_refused = HashMap::new();
    let mut awaited = vec!["GET /api/v1/namespaces?limit", "PATCH /api/v1/nodes/a"];
    while !awaited.is_empty() {
        let (request, at) = timeout(PATIENCE, refusals.recv()).await.unwrap().unwrap();
        let Some(kind) = awaited.iter().copied().find(|kind| request.starts_with(kind)) else { continue };
        if let Some(first) = first_refused.insert(kind, at) {
            assert!(at - first >= RETRY_AFTER, "{request} came again after {:?}", at - first);
            awaited.retain(|other| *other != kind);
        }
    }
}
