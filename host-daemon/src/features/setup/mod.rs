//! `yagura setup`: certificates and a member list for every host, with one command on each.
//!
//! The *CA host* has the CA's key. Its daemon issues certificates to hosts that show a token, and
//! is the only one to change the member list. It signs the list and sends it to each host until
//! that host has acknowledged it. Migration and paging never need the CA host.
//!
//! ```text
//! command     what `yagura setup` does on its own host: address, join, settings
//! membership  the daemon's part: it serves joins, and sends and receives the list
//! ca_host     the decisions of the CA host
//! ```

mod address;
mod ca_host;
mod command;
mod error;
mod files;
mod join;
mod membership;
mod settings;

pub use address::Address;
pub use command::{Options, Outcome, StoreOutcome, run, store_name};
pub use error::Error;
pub(crate) use membership::Membership;
