//! Why a host could not be set up.

use std::path::PathBuf;

use yagura_api::identity::{self, SecretError};
use yagura_vmm::spec::NAME_RULE;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Host(#[from] crate::host::error::Error),
    #[error(transparent)]
    Identity(#[from] identity::Error),
    #[error("{0:?} cannot be the name of a host or page store: {NAME_RULE}. Pass another --name")]
    InvalidName(String),
    #[error("{0:?} is not an ADDRESS:PORT that other hosts can connect to. Pass another --address")]
    InvalidAddress(String),
    #[error("this host has no network address apart from loopback. Assign one, or pass --address")]
    NoAddress,
    #[error(
        "this host's certificate {0} is for the name {1}. Leave out --name. To rename the host, \
         revoke that certificate and remove the file first"
    )]
    OtherName(PathBuf, String),
    #[error(
        "--address {address} differs from listen = \"{listen}\" in the daemon's config. Correct \
         one of the two"
    )]
    OtherListen { address: String, listen: String },
    #[error(
        "{0} is from a CA whose authority.pem is not in the same directory. Run `yagura setup` on \
         the host that has that file, and then run the command that it prints here"
    )]
    CaElsewhere(PathBuf),
    #[error(
        "this host has the key of a CA, in {0}, so it cannot join another host. Run `yagura \
         setup` here without --join. To give up that CA, see \"Removing a host\" in setup.md"
    )]
    HasCa(PathBuf),
    #[error(
        "the certificate of {0} is from another CA. If no VM depends on it, remove host.pem, \
         store.pem and revoked.pem from the directory of its certificates, and try again"
    )]
    OtherCa(String),
    #[error(
        "the certificate of {0} has been revoked. If the machine is still trusted, remove that \
         certificate's file (host.pem or store.pem) and any .pending file beside it, and try again"
    )]
    Revoked(String),
    #[error(
        "the name {0} is taken: the CA has issued a certificate for it. Pass another --name, or if \
         the old {0} is gone, run `yagura revoke {0}` and `yagura setup` on the CA host"
    )]
    NameTaken(String),
    #[error(
        "the address {0} belongs to {1}. Pass another --address, or if {1} is gone, run `yagura \
         revoke {1}` and `yagura setup` on the CA host"
    )]
    AddressTaken(String, String),
    #[error("{0}. Run `yagura setup` on the CA host for a new token")]
    Secret(#[from] SecretError),
    #[error("it is not the CA host. Run `yagura setup` on the host that has authority.pem")]
    NotCaHost,
    #[error("the request is incomplete. Run the same release of Yagura on both hosts")]
    Malformed,
    #[error(
        "only the CA host, {0}, can change this host's address or page store. Run `yagura setup` \
         there, and add these options to the command that it prints"
    )]
    NeedsToken(String),
    #[error(
        "cannot reach the CA host: {0}. Check that its daemon is running and that no firewall \
         blocks the port. If it has another address, run `yagura setup --address ADDRESS` there"
    )]
    Unreachable(String),
    #[error("{0} refused to add this host: {1}")]
    Refused(String, String),
}
