//! Logging for the daemon and the page store: to standard error, or as structured journal entries
//! if standard error is connected to the journal.

use std::fmt::{self, Write};
use std::io;
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::net::{self, SendFlags, SocketAddrUnix};
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

const JOURNAL: &str = "/run/systemd/journal/socket";

pub fn start() {
    match journal() {
        Some(journal) => {
            tracing_subscriber::registry().with(LevelFilter::INFO).with(journal).init()
        }
        None => tracing_subscriber::fmt().with_writer(io::stderr).with_target(false).init(),
    }
}

fn journal() -> Option<Journal> {
    let errors = rustix::fs::fstat(io::stderr()).ok()?;
    std::env::var("JOURNAL_STREAM")
        .ok()
        .filter(|stream| *stream == format!("{}:{}", errors.st_dev, errors.st_ino))?;
    Journal::at(JOURNAL.into()).ok()
}

/// Unlike tracing-journald, it repeats the fields in the message, which is all that `journalctl` shows.
struct Journal {
    socket: UnixDatagram,
    path: PathBuf,
    /// How many entries were dropped since the journal last accepted one.
    lost: AtomicU64,
}

impl Journal {
    fn at(path: PathBuf) -> io::Result<Self> {
        let socket = UnixDatagram::unbound()?;
        socket.set_write_timeout(Some(Duration::from_secs(1)))?;
        Ok(Self { socket, path, lost: 0.into() })
    }

    /// Waits for a hung journal only once, so that logging cannot stall paging.
    fn send(&self, entry: &str) -> rustix::io::Result<()> {
        let address = SocketAddrUnix::new(&self.path)?;
        let send =
            |entry: &str, flags| net::sendto(&self.socket, entry.as_bytes(), flags, &address);
        let lost = self.lost.load(Relaxed);
        if lost > 0 {
            let warning = format!(
                "PRIORITY=4\nSYSLOG_IDENTIFIER=yagura\nMESSAGE=the journal stopped accepting messages, and {lost} lines were lost\n"
            );
            send(&warning, SendFlags::DONTWAIT)?;
            let _ = self.lost.fetch_update(Relaxed, Relaxed, |all| Some(all.saturating_sub(lost)));
        }
        send(entry, SendFlags::empty()).map(drop)
    }
}

#[derive(Default)]
struct Entry {
    message: String,
    rest: String,
    fields: String,
}

/// A line break would begin another field.
fn one_line(text: &str) -> String {
    text.replace('\n', "\\n")
}

impl Visit for Entry {
    fn record_str(&mut self, field: &Field, value: &str) {
        let _ = write!(self.rest, " {field}={value:?}");
        let _ = writeln!(self.fields, "YAGURA_{}={}", field.name().to_uppercase(), one_line(value));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let value = one_line(&format!("{value:?}"));
        if field.name() == "message" {
            self.message = value;
        } else {
            let _ = write!(self.rest, " {field}={value}");
            let _ = writeln!(self.fields, "YAGURA_{}={value}", field.name().to_uppercase());
        }
    }
}

impl<S: Subscriber> Layer<S> for Journal {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let mut entry = Entry::default();
        event.record(&mut entry);
        let Entry { message, rest, fields } = entry;
        let priority = match *event.metadata().level() {
            Level::ERROR => 3,
            Level::WARN => 4,
            _ => 6,
        };
        let (name, rest) = match event.metadata().target() {
            "tool" => ("yagura-tool", ""),
            "audit" => ("yagura-audit", &*rest),
            _ => ("yagura", &*rest),
        };
        let entry = format!(
            "PRIORITY={priority}\nSYSLOG_IDENTIFIER={name}\nMESSAGE={message}{rest}\n{fields}"
        );
        match self.send(&entry) {
            Ok(()) => {}
            // Standard error also goes to the journal, and writing to it would block indefinitely.
            Err(rustix::io::Errno::WOULDBLOCK) => _ = self.lost.fetch_add(1, Relaxed),
            Err(_) => {
                let line = format!("<{priority}>{message}{rest}\n");
                let _ = io::Write::write_all(&mut io::stderr(), line.as_bytes());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_lost_to_a_hung_journal_are_counted() {
        const LINES: usize = 5000;
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("journal");
        let journald = UnixDatagram::bind(&path).unwrap();
        journald.set_nonblocking(true).unwrap();
        let take = || {
            let mut entry = [0; 256];
            let next = || journald.recv(&mut entry).ok().map(|n| entry[..n].to_vec());
            std::iter::from_fn(next).map(|it| String::from_utf8(it).unwrap()).collect::<Vec<_>>()
        };
        let _log = tracing_subscriber::registry().with(Journal::at(path).unwrap()).set_default();

        (0..LINES).for_each(|_| tracing::info!("early"));
        let lost = LINES - take().len();
        tracing::info!("late");
        let [warning, late] = &take()[..] else { panic!("expected a warning and a log line") };
        assert!(warning.contains(&format!(" {lost} lines were lost")), "{warning}");
        assert!(late.contains("MESSAGE=late\n"), "{late}");
    }
}
