//! Asking the health URL.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, ring, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, SignatureScheme};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use super::reporter::Status;
use crate::Settings;
use crate::health::{Health, HealthUrl};

const PAUSE: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(2);
const ETCD_PAUSE: Duration = Duration::from_secs(1);
/// The API server itself waits 2 s for etcd.
const ETCD_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_HEAD: u64 = 16 * 1024;

/// Keeps the node's health in `status`. Each probe makes a new connection, as a new client would.
pub async fn watch(settings: &Settings, status: &Status) -> anyhow::Result<Infallible> {
    let Some(url) = &settings.health else { return std::future::pending().await };
    let tls = connector()?;
    tokio::select! {
        never = watch_server(url, &tls, settings.address, status) => Ok(never),
        never = watch_etcd(url.with_etcd(), &tls, settings.address, status) => Ok(never),
    }
}

async fn watch_etcd(url: Option<HealthUrl>, tls: &TlsConnector, vip: IpAddr, status: &Status) -> Infallible {
    let Some(url) = url else { return std::future::pending().await };
    loop {
        sleep(ETCD_PAUSE).await;
        if status.health() == Health::Healthy {
            let answer = timeout(ETCD_TIMEOUT, ask(&url, tls, vip, status)).await;
            // A server that cannot be dialled at all is the other probe's to find.
            if !matches!(answer, Ok(Err(_))) {
                status.record_etcd(
                    matches!(answer, Ok(Ok(code)) if Health::of_status(code) == Health::Healthy),
                );
            }
        }
    }
}

async fn watch_server(url: &HealthUrl, tls: &TlsConnector, vip: IpAddr, status: &Status) -> Infallible {
    let mut previous = Health::Failing;
    loop {
        let (probe, detail) = match timeout(TIMEOUT, ask(url, tls, vip, status)).await {
            Ok(Ok(code)) => (Health::of_status(code), format!("HTTP {code}")),
            Ok(Err(error)) => (Health::Failing, format!("{error:#}")),
            Err(_) => (Health::Failing, format!("no answer in {TIMEOUT:?}")),
        };
        let health = status.health().after(previous, probe);
        if health == probe || health != status.health() {
            status.set_health(health, detail);
        }
        previous = probe;
        sleep(PAUSE).await;
    }
}

async fn ask(url: &HealthUrl, tls: &TlsConnector, vip: IpAddr, status: &Status) -> anyhow::Result<u16> {
    let stream = TcpStream::connect((url.host(), url.port())).await?;
    stream.set_nodelay(true)?;
    if !url.is_https() {
        return status_code(url, stream).await;
    }
    let stream = tls.connect(ServerName::try_from(url.host().to_owned())?, stream).await?;
    if let Some([leaf, ..]) = stream.get_ref().1.peer_certificates() {
        status.set_certificate(verify_server_name(&ParsedCertificate::try_from(leaf)?, &vip.into()).is_ok());
    }
    status_code(url, stream).await
}

async fn status_code(
    url: &HealthUrl,
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
) -> anyhow::Result<u16> {
    stream.write_all(url.request().as_bytes()).await?;
    stream.flush().await?;
    let (mut stream, mut head) = (stream.take(MAX_HEAD), Vec::new());
    loop {
        ensure!(stream.read_buf(&mut head).await? > 0, "the connection ended with no HTTP status");
        let mut response = httparse::Response::new(&mut []);
        // Only the status line matters, and the parser fills it in before it minds the headers.
        let parsed = response.parse(&head);
        if let Some(code) = response.code {
            return Ok(code);
        }
        parsed.context("the answer is not HTTP")?;
    }
}

fn connector() -> anyhow::Result<TlsConnector> {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, and a probe has no secrets")]
    let provider = ring::default_provider();
    let verifier = AnyCertificate(provider.signature_verification_algorithms);
    let mut config = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth();
    // A resumed session would hide a renewed certificate.
    config.resumption = Resumption::disabled();
    Ok(Arc::new(config).into())
}

/// The VIP starts before the cluster's CA exists. Like the kubelet's probes, it sends nothing secret
/// and trusts any certificate.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
