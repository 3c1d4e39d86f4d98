//! Loads bpf/trace.c, and reads its events.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use aya::programs::KProbe;
use rustix::event::Timespec;
use serde::Serialize;
use zerocopy::FromBytes;

use crate::Error;
use crate::load::{self, LoadedObject};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/trace.o"));

/// After this long with no event, a burst is over.
const IDLE_TIMEOUT: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    Exec,
    Open,
    Net,
}

#[derive(FromBytes)]
#[repr(C)]
struct Record {
    time_ns: u64,
    lost: u64,
    action: u32,
    pid: u32,
    ppid: u32,
    uid: u32,
    result: i32,
    family: u16,
    ports: [[u8; 2]; 2],
    arguments_len: u16,
    _unused: u32,
    name: [u8; 16],
    addresses: [[u8; 16]; 2],
    path: [u8; 512],
    arguments: [u8; 1024],
}

/// Its strings come from the guest, and must be escaped before they are shown.
#[derive(Debug, Serialize)]
pub struct Event {
    /// Since the guest's boot.
    pub time_ns: u64,
    pub pid: u32,
    pub ppid: u32,
    pub uid: u32,
    pub name: String,
    #[serde(flatten)]
    pub action: Action,
    /// How many events have been lost so far because the ring was full.
    pub lost: u64,
}

#[derive(Debug, Serialize)]
#[serde(tag = "event", rename_all = "lowercase")]
pub enum Action {
    Exec {
        path: String,
        args: Vec<String>,
    },
    /// The result is a descriptor, or a negative errno.
    Open {
        path: String,
        result: i32,
    },
    Connect {
        local: SocketAddr,
        remote: SocketAddr,
    },
    Accept {
        local: SocketAddr,
        remote: SocketAddr,
    },
    Listen {
        local: SocketAddr,
    },
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into()
}

impl Event {
    pub const BYTES: usize = size_of::<Record>();

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        Record::read_from_bytes(bytes).ok()?.event()
    }
}

impl Record {
    fn event(&self) -> Option<Event> {
        const IPV6: u16 = 10;
        let address = |bytes @ [a, b, c, d, ..]: [u8; 16]| match self.family {
            IPV6 => IpAddr::from(bytes).to_canonical(),
            _ => IpAddr::from([a, b, c, d]),
        };
        let local = SocketAddr::new(address(self.addresses[0]), u16::from_le_bytes(self.ports[0]));
        let remote = SocketAddr::new(address(self.addresses[1]), u16::from_be_bytes(self.ports[1]));
        let arguments =
            self.arguments.get(..self.arguments_len.into())?.split_inclusive(|&byte| byte == 0);
        let action = match self.action {
            0 => Action::Exec { path: text(&self.path), args: arguments.map(text).collect() },
            1 => Action::Open { path: text(&self.path), result: self.result },
            2 => Action::Connect { local, remote },
            3 => Action::Accept { local, remote },
            4 => Action::Listen { local },
            _ => return None,
        };
        let &Self { time_ns, pid, ppid, uid, lost, .. } = self;
        Some(Event { time_ns, pid, ppid, uid, name: text(&self.name), action, lost })
    }
}

/// Traces the kernel that this process's calls go to, until `stop` becomes readable. `report` gets
/// each batch of events, and the number lost so far. Its first call has an empty batch, and comes
/// once all probes are attached.
pub fn trace(
    topic: Topic,
    stop: BorrowedFd,
    mut report: impl FnMut(&[Event], u64) -> std::io::Result<()>,
) -> Result<(), Error> {
    let mut loaded = LoadedObject::new(OBJECT)?;
    match topic {
        Topic::Exec => loaded.attach("executed", "sched_process_exec")?,
        Topic::Open => loaded.attach("opened", "sys_exit")?,
        Topic::Net => {
            loaded.attach("listened", "inet_sock_set_state")?;
            for (name, function) in [("connected", "tcp_connect"), ("accepted", "inet_csk_accept")]
            {
                let probe: &mut KProbe = loaded.program(name)?.0.try_into()?;
                probe.load()?;
                probe.attach(function, 0)?;
            }
        }
    }
    let (mut ring, counter) = (loaded.ring()?, loaded.counter()?);
    let (mut programs, mut lost, mut is_counted) = (Some(loaded.into_programs()), 0, true);
    report(&[], lost)?;
    loop {
        let batch = load::next_batch(&mut ring);
        let events: Vec<_> = batch.iter().filter_map(|bytes| Event::parse(bytes)).collect();
        lost = events.iter().map(|event| event.lost).fold(lost, u64::max);
        report(&events, lost)?;
        is_counted &= batch.is_empty();

        let [has_events, should_stop] = match programs {
            Some(_) => load::wait([ring.as_fd(), stop], (!is_counted).then_some(&IDLE_TIMEOUT))?,
            None => [load::wait([ring.as_fd()], Some(&IDLE_TIMEOUT))?[0], false],
        };
        if should_stop {
            // Detached first, so that the last count covers every event.
            programs = None;
        } else if !has_events {
            // Events lost at the end of a burst have no later event to carry their count.
            (lost, is_counted) = (counter.get(&0, 0)?.max(lost), true);
            report(&[], lost)?;
            if programs.is_none() {
                return Ok(());
            }
        }
    }
}
