//! Join tokens. The CA host stores none: it recognizes its own by their HMAC.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, UNIX_EPOCH};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use prost::Message;
use ring::digest::{SHA256, digest};
use ring::{hkdf, hmac};

use super::{Authority, Register};
use crate::setup::{Secret, Token};

const PREFIX: &str = "yagura1_";

#[derive(Debug, thiserror::Error)]
#[error(
    "the token is incomplete or damaged. Copy the whole of it, from {PREFIX} on, from the output \
     of `yagura setup` on the first host"
)]
pub struct DamagedToken;

#[derive(Debug, thiserror::Error)]
pub enum SecretError {
    #[error("the token was not issued by this CA")]
    Forged,
    #[error("the token has expired")]
    Expired,
    #[error("the token is older than the last `yagura revoke`")]
    Superseded,
}

/// Catches a mistake in copying before anything connects to a wrong address.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    let digest = digest(&SHA256, bytes);
    std::array::from_fn(|at| digest.as_ref()[at])
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut bytes = self.encode_to_vec();
        bytes.extend(checksum(&bytes));
        write!(f, "{PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(bytes))
    }
}

/// Takes the token out of any text around it, such as the whole output of `yagura setup`.
impl FromStr for Token {
    type Err = DamagedToken;

    fn from_str(text: &str) -> Result<Self, DamagedToken> {
        let parse = |rest: &str| {
            let word = rest.split(|c: char| c.is_whitespace() || c == '"').next()?;
            let bytes = BASE64_URL_SAFE_NO_PAD.decode(word).ok()?;
            let (bytes, sum) = bytes.split_last_chunk()?;
            Self::decode(bytes).ok().filter(|_| checksum(bytes) == *sum)
        };
        let mut starts = text.match_indices(PREFIX);
        starts.find_map(|(at, _)| parse(&text[at + PREFIX.len()..])).ok_or(DamagedToken)
    }
}

fn now() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn tagged_fields(secret: &Secret) -> Vec<u8> {
    [secret.expires, secret.revocations, secret.nonce].map(u64::to_le_bytes).concat()
}

impl Authority {
    fn token_key(&self) -> hmac::Key {
        let secret = hkdf::Salt::new(hkdf::HKDF_SHA256, &[]).extract(self.private_key());
        secret.expand(&[b"yagura join token"], hmac::HMAC_SHA256).expect("one block fits").into()
    }

    pub fn new_secret(&self, register: &Register, lifetime: Duration) -> Secret {
        let mut secret = Secret {
            expires: (now() + lifetime).as_secs(),
            revocations: register.revocations(),
            // It only has to make tokens differ. The tag is what cannot be guessed.
            nonce: now().as_nanos() as u64,
            tag: Vec::new(),
        };
        secret.tag = hmac::sign(&self.token_key(), &tagged_fields(&secret)).as_ref().into();
        secret
    }

    /// Checks that the secret is this CA's, and has not expired.
    pub fn check_secret(&self, secret: &Secret) -> Result<(), SecretError> {
        hmac::verify(&self.token_key(), &tagged_fields(secret), &secret.tag)
            .map_err(|_| SecretError::Forged)?;
        (now().as_secs() < secret.expires).then_some(()).ok_or(SecretError::Expired)
    }
}

impl Register {
    /// A revoked host knows the tokens from before its revocation, and could join under any name.
    pub fn check_secret(&self, secret: &Secret) -> Result<(), SecretError> {
        (secret.revocations == self.revocations()).then_some(()).ok_or(SecretError::Superseded)
    }
}
