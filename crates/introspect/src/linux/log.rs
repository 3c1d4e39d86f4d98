//! Reads the printk ring buffer.

use std::time::Instant;

use yagura_walk::log;

use super::{Budget, Linux};
use crate::query::Query;
use crate::{LogLine, Result, SystemLog};

impl SystemLog for Linux {
    fn lines(&self, deadline: Instant) -> Result<Vec<LogLine>> {
        let (memory, offsets) = (Query::new(&self.ram, deadline), self.log.clone()?);
        let (mut lines, mut budget) = (Vec::new(), Budget::default());
        log::records(&self.kernel(&memory), &offsets, |log::Record { time_ns, level, text }| {
            if budget.charge(size_of::<LogLine>() + text.len()) {
                lines.push(LogLine { time_ns, level, text: text.into() });
            }
        })?;
        budget.check("log lines").map(|()| lines)
    }
}
