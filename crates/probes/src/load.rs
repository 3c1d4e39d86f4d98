//! Loading and reading, shared by all of Yagura's eBPF programs.

use std::os::fd::BorrowedFd;

use aya::maps::{Array, MapData, RingBuf};
use aya::programs::{BtfTracePoint, Program};
use aya::{Btf, Ebpf, EbpfLoader};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::Error;

/// Limits the loader's memory, whatever sizes the guest's BTF claims.
const MAX_MEMORY: Option<u64> = Some(512 << 20);
pub const BATCH: usize = 256;

pub struct LoadedObject {
    ebpf: Ebpf,
    btf: Btf,
}

impl LoadedObject {
    pub fn new(object: &[u8]) -> Result<Self, Error> {
        let limit = Rlimit { current: MAX_MEMORY, maximum: MAX_MEMORY };
        setrlimit(Resource::Data, limit).map_err(std::io::Error::from)?;
        let btf = Btf::from_sys_fs()?;
        Ok(Self { ebpf: EbpfLoader::new().btf(Some(&btf)).load(object)?, btf })
    }

    pub fn program(&mut self, name: &'static str) -> Result<(&mut Program, &Btf), Error> {
        Ok((self.ebpf.program_mut(name).ok_or(Error::Missing(name))?, &self.btf))
    }

    pub fn attach(&mut self, name: &'static str, tracepoint: &str) -> Result<(), Error> {
        let (program, btf) = self.program(name)?;
        let program: &mut BtfTracePoint = program.try_into()?;
        program.load(tracepoint, btf)?;
        Ok(program.attach().map(drop)?)
    }

    pub fn ring(&mut self) -> Result<RingBuf<MapData>, Error> {
        Ok(self.ebpf.take_map("records").ok_or(Error::Missing("records"))?.try_into()?)
    }

    /// The programs' one global variable.
    pub fn counter(&mut self) -> Result<Array<MapData, u64>, Error> {
        Ok(self.ebpf.take_map(".bss").ok_or(Error::Missing(".bss"))?.try_into()?)
    }

    /// The programs stay attached until the returned value is dropped.
    pub fn into_programs(self) -> Ebpf {
        self.ebpf
    }
}

pub fn next_batch(ring: &mut RingBuf<MapData>) -> Vec<Vec<u8>> {
    std::iter::from_fn(|| Some(ring.next()?.to_vec())).take(BATCH).collect()
}

/// Returns which of `sources` can be read: none after the timeout.
pub fn wait<const N: usize>(
    sources: [BorrowedFd; N],
    timeout: Option<&Timespec>,
) -> std::io::Result<[bool; N]> {
    let mut ready = sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    rustix::io::retry_on_intr(|| poll(&mut ready, timeout))?;
    Ok(ready.map(|fd| !fd.revents().is_empty()))
}
