//! Loads bpf/meter.c, and relays its records.

use std::io::{Read, Write};
use std::os::fd::AsFd;

use aya::programs::Iter;
use zerocopy::IntoBytes;

use crate::Error;
use crate::load::{self, LoadedObject};
use crate::record::{Header, MAX_PROCESSES, SEEN_BYTES};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/meter.o"));

/// Meters the kernel that this process's calls go to, until `out` is closed.
pub fn run_meter(mut out: impl Write) -> Result<std::convert::Infallible, Error> {
    let mut loaded = LoadedObject::new(OBJECT)?;
    loaded.attach("freed", "sched_process_free")?;
    loaded.attach("charged", "sched_stat_runtime")?;

    // Events that occur during the listing wait in the ring.
    let ((list, btf), mut listed) = (loaded.program("list")?, Vec::new());
    let list: &mut Iter = list.try_into()?;
    list.load("task", btf)?;
    let link = list.attach()?;
    let file = list.take_link(link)?.into_file()?;
    file.take((MAX_PROCESSES * SEEN_BYTES) as u64).read_to_end(&mut listed)?;
    let mut parents_first: Vec<_> = listed.chunks_exact(SEEN_BYTES).collect();
    parents_first.sort_by_key(|record| Header::parse(record).map(|header| header.start_ns));
    out.write_all(&[&parents_first.concat(), Header::LISTED.as_bytes()].concat())?;
    let (mut ring, _programs) = (loaded.ring()?, loaded.into_programs());
    loop {
        let batch = load::next_batch(&mut ring);
        out.write_all(&batch.concat()).and_then(|()| out.flush())?;
        if batch.len() < load::BATCH {
            load::wait([ring.as_fd()], None)?;
        }
    }
}
