//! The crate's error type.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Introspect(#[from] yagura_introspect::Error),
    #[error(transparent)]
    Fault(#[from] yagura_walk::Fault),
    #[error(transparent)]
    Ram(#[from] yagura_guest_ram::Error),
    #[error("cannot {}: {}", .0, yagura_wire::os_error::with_remedy(.1))]
    Io(&'static str, io::Error),
    #[error(
        "the guest kernel reports more {0} than a watch supports. If the guest is trustworthy, \
         report a bug"
    )]
    TooLarge(&'static str),
    #[error("cannot check the guest kernel right now: {0}")]
    Busy(&'static str),
    #[error(
        "cannot read the stored baseline: {0}. If you trust the guest's kernel as it is now, take \
         a new one with `yagura watch stop VM` and then `yagura watch start VM`"
    )]
    BadBaseline(String),
    #[error("the monitor {0}")]
    Monitor(String),
    #[error("cannot use --isolation {0} on this host: {1}. Choose another --isolation level")]
    IsolationUnavailable(&'static str, String),
    #[error("{0}")]
    Machine(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

pub(crate) trait Context<T> {
    fn context(self, what: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, what: &'static str) -> Result<T> {
        self.map_err(|error| Error::Io(what, error.into()))
    }
}
