//! A node's private key.

use std::io;

use bootlace_model::key::PublicKey;
use boringtun::x25519::{self, StaticSecret};
use serde::{Deserialize, Serialize};

/// It has neither `Debug` nor `Display`, so that no message can hold it.
#[derive(Clone, Serialize, Deserialize)]
#[serde(from = "[u8; 32]", into = "[u8; 32]")]
pub struct PrivateKey {
    pub(super) secret: StaticSecret,
    public: PublicKey,
}

impl PrivateKey {
    pub fn generate() -> io::Result<Self> {
        let mut bytes = [0; 32];
        getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
        Ok(bytes.into())
    }

    pub fn public(&self) -> PublicKey {
        self.public
    }
}

impl From<[u8; 32]> for PrivateKey {
    fn from(bytes: [u8; 32]) -> Self {
        let secret = StaticSecret::from(bytes);
        Self { public: PublicKey(x25519::PublicKey::from(&secret).to_bytes()), secret }
    }
}

impl From<PrivateKey> for [u8; 32] {
    fn from(key: PrivateKey) -> Self {
        key.secret.to_bytes()
    }
}
