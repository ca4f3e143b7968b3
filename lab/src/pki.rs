//! The cluster's certificate authority, and kubeconfigs that carry its certificates.

use std::sync::Arc;

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose,
};
use serde::{Deserialize, Serialize};
use serde_json::json;

/// The provider that the product uses too, so that only one is ever compiled.
#[allow(deprecated, reason = "it lacks post-quantum key exchange, which a lab does not need")]
pub fn crypto() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// A certificate authority, in PEM.
#[derive(Serialize, Deserialize)]
pub struct Authority {
    pub certificate: String,
    pub(crate) key: String,
}

impl Authority {
    pub fn generate() -> Result<Self> {
        let key = KeyPair::generate()?;
        Ok(Self { certificate: Self::params().self_signed(&key)?.pem(), key: key.serialize_pem() })
    }

    /// A certificate followed by its key, in PEM. With `hosts` it is a server's, else a client's.
    pub fn issue(&self, user: &str, group: Option<&str>, hosts: &[String]) -> Result<String> {
        let mut params = CertificateParams::new(hosts)?;
        params.distinguished_name = subject(user, group);
        params.extended_key_usages = match hosts {
            [] => vec![ExtendedKeyUsagePurpose::ClientAuth],
            _ => vec![ExtendedKeyUsagePurpose::ServerAuth],
        };
        let key = KeyPair::generate()?;
        let issuer = Issuer::new(Self::params(), KeyPair::from_pem(&self.key)?);
        Ok(params.signed_by(&key, &issuer)?.pem() + &key.serialize_pem())
    }

    fn params() -> CertificateParams {
        let mut params = CertificateParams::default();
        params.distinguished_name = subject("kubernetes", None);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        params
    }
}

fn subject(user: &str, group: Option<&str>) -> DistinguishedName {
    let mut name = DistinguishedName::new();
    if let Some(group) = group {
        name.push(DnType::OrganizationName, group);
    }
    name.push(DnType::CommonName, user);
    name
}

/// A kubeconfig laid out as the distributions write it. `ca` and `identity` are paths.
pub(crate) fn kubeconfig(server: &str, ca: &str, identity: &str) -> String {
    let (ca, identity) = (json!(ca), json!(identity));
    format!(
        "apiVersion: v1
kind: Config
clusters:
- cluster:
    certificate-authority: {ca}
    server: {server}
  name: lab
contexts:
- context:
    cluster: lab
    user: lab
  name: lab
current-context: lab
users:
- name: lab
  user:
    client-certificate: {identity}
    client-key: {identity}
"
    )
}
