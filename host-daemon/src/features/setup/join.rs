//! The joining host's side of the conversation with the CA host.

use std::time::Duration;

use yagura_api::channel::{self, Channel};
use yagura_api::identity::Identity;
use yagura_api::setup::{Applicant, JoinReply, JoinRequest, Token};
use yagura_wire::text::printable;

use super::error::Error;

/// The CA host answers after it has sent the new list to the other hosts.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Join<'a> {
    token: &'a Token,
    channel: Channel,
    address: &'a str,
    /// This host's address on the route to the CA host.
    pub local_ip: String,
}

impl<'a> Join<'a> {
    pub fn connect(token: &'a Token, identity: Option<&Identity>) -> Result<Self, Error> {
        let name = || identity.map(|it| it.certificate().name().to_owned()).unwrap_or_default();
        let mut failures = Vec::new();
        for address in &token.addresses {
            let connected = Channel::connect_to_join(address, &token.certificate_digest, identity)
                .and_then(|channel| {
                    channel.set_read_timeout(Some(REPLY_TIMEOUT))?;
                    let local_ip = channel.local_address()?.ip().to_canonical().to_string();
                    Ok(Self { token, channel, address, local_ip })
                });
            let why = match connected {
                Ok(join) => return Ok(join),
                Err(channel::Error::CertificateRejected) => return Err(Error::OtherCa(name())),
                Err(channel::Error::OwnCertificateRevoked) => return Err(Error::Revoked(name())),
                Err(channel::Error::Untrusted(_)) => {
                    "the host there does not have the certificate that the token names".into()
                }
                Err(error) => error.to_string(),
            };
            failures.push(format!("{}: {why}", printable(address)));
        }
        Err(Error::Unreachable(failures.join("; ")))
    }

    pub fn has_same_ca(&self, identity: &Identity) -> bool {
        self.channel.peer_certificate().is_some_and(|it| identity.authority().has_issued(&it))
    }

    /// After [`Error::Unreachable`], the CA host may have issued the certificates.
    pub fn apply(mut self, host: Applicant, store: Option<Applicant>) -> Result<JoinReply, Error> {
        let request = JoinRequest { secret: self.token.secret.clone(), host: Some(host), store };
        let reply = self.channel.send(&request, &[]).and_then(|()| self.channel.receive());
        match reply.map_err(|error| Error::Unreachable(format!("{}: {error}", self.address)))? {
            JoinReply { refused: Some(why), .. } => {
                Err(Error::Refused(self.address.into(), printable(&why)))
            }
            reply => Ok(reply),
        }
    }
}
