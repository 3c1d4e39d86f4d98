//! The operating system's own log.

use std::time::Instant;

use crate::Result;

pub trait SystemLog {
    /// The whole log, oldest line first.
    fn lines(&self, deadline: Instant) -> Result<Vec<LogLine>>;
}

#[derive(Clone, Debug)]
pub struct LogLine {
    pub time_ns: u64,
    /// The severity as in RFC 5424: from 0, the most severe, to 7.
    pub level: u8,
    pub text: Vec<u8>,
}
