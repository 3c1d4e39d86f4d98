//! Writes the migration stream of a domain that libvirt has prepared for a tunnelled migration.

use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::{Mutex, PoisonError};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use yagura_guest_ram::PAGE;
use yagura_vmm::RamBlock;

use crate::header::{
    CONTENTS, OUR_SECTION, PART, SAME_BLOCK, ZERO, block_list, counted, preamble, section_head,
    section_tail,
};
use crate::qmp::MONITOR_TIMEOUT;
use crate::{Error, Process};

pub(crate) struct IncomingStream {
    pipe: Mutex<File>,
    /// The guest's RAM, if its pages go through the stream.
    blocks: Vec<RamBlock>,
}

/// Opens the other end of the one pipe that QEMU only reads from, which is libvirt's tunnel.
fn open_tunnel(qemu: &Process) -> io::Result<File> {
    let pipes = qemu.open_files("pipe:")?;
    let writes =
        |number| qemu.fd_flags(number).is_ok_and(|it| it & libc::O_ACCMODE != libc::O_RDONLY);
    let is_written = |name| pipes.iter().any(|(number, other)| other == name && writes(*number));
    let mut tunnels: Vec<_> = pipes.iter().filter(|(_, name)| !is_written(name)).collect();
    tunnels.dedup_by_key(|(_, name)| name);
    let [(number, _)] = tunnels[..] else {
        return Err(io::Error::other(
            "cannot find the pipe for its migration stream. Report a bug, with libvirt's version",
        ));
    };
    let pipe =
        File::options().write(true).custom_flags(libc::O_NONBLOCK).open(qemu.fd_path(*number))?;
    // The default size works too, with more wake-ups.
    let _ = rustix::pipe::fcntl_setpipe_size(&pipe, 1 << 20);
    Ok(pipe)
}

impl IncomingStream {
    pub fn open(qemu: &Process, ram: Option<(&str, &[RamBlock])>) -> Result<Self, Error> {
        let blocks = ram.map(|(_, blocks)| blocks.into()).unwrap_or_default();
        let stream = Self { pipe: open_tunnel(qemu)?.into(), blocks };
        if let Some((machine_type, blocks)) = ram {
            let blocks = block_list(OUR_SECTION, blocks.iter());
            let start = [preamble(machine_type), blocks, section_tail()].concat();
            stream.write(&mut [IoSlice::new(&start)])?;
        }
        Ok(stream)
    }

    /// No other write comes between the `parts`.
    fn write(&self, mut parts: &mut [IoSlice]) -> Result<(), Error> {
        let mut pipe = self.pipe.lock().unwrap_or_else(PoisonError::into_inner);
        let timeout = Timespec::try_from(MONITOR_TIMEOUT).ok();
        IoSlice::advance_slices(&mut parts, 0);
        while !parts.is_empty() {
            match pipe.write_vectored(parts) {
                Ok(len) => IoSlice::advance_slices(&mut parts, len),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    if poll(&mut [PollFd::new(&*pipe, PollFlags::OUT)], timeout.as_ref()) == Ok(0) {
                        return Err(Error::Timeout(MONITOR_TIMEOUT, "load the VM".into()));
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                    return Err(Error::Migration("the destination's QEMU has rejected it".into()));
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// The index of a page's block, and its offset there.
    fn locate(&self, page: u64) -> Result<(usize, u64), Error> {
        let mut offset = page.saturating_mul(PAGE);
        for (index, (_, len)) in self.blocks.iter().enumerate() {
            match offset.checked_sub(*len) {
                Some(beyond) => offset = beyond,
                None => return Ok((index, offset)),
            }
        }
        Err(Error::Migration("a page lies outside the VM's memory".into()))
    }
}

impl yagura_vmm::IncomingStream for IncomingStream {
    fn write_state(&self, bytes: &[u8]) -> yagura_vmm::Result<()> {
        Ok(self.write(&mut [IoSlice::new(bytes)])?)
    }

    fn write_pages(&self, pages: &[u64], contents: &[u8], zero: &[u64]) -> yagura_vmm::Result<()> {
        // All but the pages' contents, and the offsets in that at which those belong.
        let (mut framing, mut gaps, mut last) = (section_head(PART), Vec::new(), None);
        let records = pages.iter().map(|page| (page, CONTENTS));
        for (&page, kind) in records.chain(zero.iter().map(|page| (page, ZERO))) {
            let (block, offset) = self.locate(page)?;
            if last.replace(block) == Some(block) {
                framing.extend((offset | kind | SAME_BLOCK).to_be_bytes());
            } else {
                framing.extend((offset | kind).to_be_bytes());
                framing.extend(counted(&self.blocks[block].0));
            }
            if kind == ZERO { framing.push(0) } else { gaps.push(framing.len()) }
        }
        framing.extend(section_tail());
        let (mut parts, mut done) = (Vec::with_capacity(2 * pages.len() + 1), 0);
        for (gap, page) in gaps.into_iter().zip(contents.chunks_exact(PAGE as usize)) {
            parts.extend([&framing[done..gap], page].map(IoSlice::new));
            done = gap;
        }
        parts.push(IoSlice::new(&framing[done..]));
        Ok(self.write(&mut parts)?)
    }
}
