//! WireGuard's public keys.

use std::fmt;
use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

/// Written in base64, as `wg` does.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PublicKey(pub [u8; 32]);

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("a WireGuard key is 32 bytes in base64")]
pub struct NotAKey;

impl FromStr for PublicKey {
    type Err = NotAKey;

    fn from_str(text: &str) -> Result<Self, NotAKey> {
        let mut bytes = [0; 32];
        let length = BASE64_STANDARD.decode_slice(text, &mut bytes).map_err(|_| NotAKey)?;
        if length == bytes.len() { Ok(Self(bytes)) } else { Err(NotAKey) }
    }
}

impl TryFrom<String> for PublicKey {
    type Error = NotAKey;

    fn try_from(text: String) -> Result<Self, NotAKey> {
        text.parse()
    }
}

impl From<PublicKey> for String {
    fn from(key: PublicKey) -> Self {
        BASE64_STANDARD.encode(key.0)
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&String::from(*self))
    }
}

impl fmt::Debug for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[test]
fn only_32_bytes_are_a_key() {
    let key = PublicKey(std::array::from_fn(|index| index as u8 * 8));
    assert_eq!(key.to_string().parse(), Ok(key));
    for text in
        [String::new(), "no key".into(), BASE64_STANDARD.encode([1; 31]), BASE64_STANDARD.encode([1; 33])]
    {
        assert_eq!(text.parse::<PublicKey>(), Err(NotAKey), "{text}");
    }
}
