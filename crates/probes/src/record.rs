//! The records of bpf/meter.c. They come from the guest, so they are untrusted.

use std::collections::{BTreeMap, BTreeSet};

use yagura_introspect::{Activity, Identity};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Error;

pub const MAX_PROCESSES: usize = 32_768;
pub(crate) const SEEN_BYTES: usize = size_of::<Header>() + size_of::<Seen>();

const SEEN: u32 = 1;
const RAN: u32 = 2;
const ENDED: u32 = 3;
/// Written by the loader, not by the eBPF program: all existing processes have been listed.
const LISTED: u32 = 4;

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct Header {
    pub start_ns: u64,
    ns: u64,
    kind: u32,
    pid: u32,
    tid: u32,
    runnable: u32,
}

#[derive(FromBytes)]
#[repr(C)]
struct Seen {
    name: [u8; 16],
    ppid: u32,
    uid: u32,
    in_kernel: u64,
    cgroup: [u8; 768],
}

impl Header {
    pub const LISTED: Self = Self { start_ns: 0, ns: 0, kind: LISTED, pid: 0, tid: 0, runnable: 0 };

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        Some(Self::read_from_prefix(bytes).ok()?.0)
    }
}

/// Turns the stream that [`crate::run_meter`] writes into what introspection would report.
#[derive(Default)]
pub struct Decoder {
    /// The start of an incomplete record.
    rest: Vec<u8>,
    starts: BTreeMap<u32, u64>,
    /// Pids and tids.
    runnable: BTreeSet<(u32, u32)>,
    has_listed: bool,
}

impl Decoder {
    pub fn has_listed(&self) -> bool {
        self.has_listed
    }

    pub fn feed(&mut self, bytes: &[u8], activities: &mut Vec<Activity>) -> Result<(), Error> {
        let all = [&std::mem::take(&mut self.rest), bytes].concat();
        let mut rest = &all[..];
        while let Ok((header, mut after)) = Header::read_from_prefix(rest) {
            let (pid, is_known) =
                (header.pid, self.starts.get(&header.pid) == Some(&header.start_ns));
            match header.kind {
                SEEN => {
                    let Ok((seen, end)) = Seen::read_from_prefix(after) else { break };
                    if !is_known {
                        self.forget(pid);
                        self.starts.insert(pid, header.start_ns);
                    }
                    activities.push(Activity::Seen(seen.identity(&header)));
                    after = end;
                }
                RAN if is_known => {
                    let _ = match header.runnable {
                        0 => self.runnable.remove(&(pid, header.tid)),
                        _ => self.runnable.insert((pid, header.tid)),
                    };
                    let runnable = self.runnable.range((pid, 0)..=(pid, u32::MAX)).next().is_some();
                    activities.push(Activity::Ran { pid, ns: header.ns, runnable });
                }
                ENDED if is_known => {
                    self.forget(pid);
                    activities.push(Activity::Ended { pid });
                }
                RAN | ENDED => {}
                LISTED => self.has_listed = true,
                _ => return Err(Error::InvalidData("a record of an unknown kind")),
            }
            if self.starts.len().max(self.runnable.len()) > MAX_PROCESSES {
                return Err(Error::InvalidData("more than 32,768 processes"));
            }
            rest = after;
        }
        self.rest = rest.into();
        Ok(())
    }

    fn forget(&mut self, pid: u32) {
        self.starts.remove(&pid);
        self.runnable.extract_if((pid, 0)..=(pid, u32::MAX), |_| true).for_each(drop);
    }
}

impl Seen {
    fn identity(&self, header: &Header) -> Identity {
        let names = self.cgroup.split(|&byte| byte == 0).take_while(|name| !name.is_empty());
        let path = names.fold(Vec::new(), |below, name| [b"/", name, &below].concat());
        Identity {
            pid: header.pid,
            start_ns: header.start_ns,
            ppid: self.ppid,
            uid: self.uid,
            name: self.name.iter().copied().take_while(|&byte| byte != 0).collect(),
            resource_group: if path.is_empty() { b"/".into() } else { path },
            in_kernel: self.in_kernel != 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(kind: u32, pid: u32, start_ns: u64, (tid, runnable): (u32, u32)) -> Vec<u8> {
        let mut bytes = Header { start_ns, ns: 5, kind, pid, tid, runnable }.as_bytes().to_vec();
        if kind == SEEN {
            bytes.extend([&b"job"[..], &[0; 29], b"b\0a\0\0stale"].concat());
            bytes.resize(SEEN_BYTES, 0);
        }
        bytes
    }

    #[test]
    fn split_records_are_reassembled_and_reused_pids_are_distinguished() {
        let stream = [
            record(SEEN, 7, 2, (0, 0)),
            record(ENDED, 7, 1, (0, 0)),
            record(RAN, 7, 2, (7, 1)),
            record(RAN, 7, 2, (8, 0)),
            record(RAN, 7, 2, (7, 0)),
            record(ENDED, 7, 2, (0, 0)),
            record(RAN, 7, 2, (7, 1)),
        ];
        let (mut decoder, mut activities) = (Decoder::default(), Vec::new());
        stream.concat().chunks(5).for_each(|part| decoder.feed(part, &mut activities).unwrap());
        let [Activity::Seen(job), rest @ .., Activity::Ended { pid: 7 }] = &activities[..] else {
            panic!("{activities:?}");
        };
        assert_eq!((&job.name[..], &job.resource_group[..]), (&b"job"[..], &b"/a/b"[..]));
        let is_runnable = |one| matches!(one, &Activity::Ran { runnable: true, .. });
        assert_eq!(rest.iter().map(is_runnable).collect::<Vec<_>>(), [true, true, false]);
    }

    #[test]
    fn malicious_meter_cannot_exhaust_host_memory() {
        let mut decoder = Decoder::default();
        let mut feed = |record: Vec<u8>| decoder.feed(&record, &mut Vec::new());
        feed(record(SEEN, 7, 2, (0, 0))).unwrap();
        assert!((0..40_000).any(|tid| feed(record(RAN, 7, 2, (tid, 1))).is_err()));
    }
}
