//! The monitor's own side.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use memmap2::MmapOptions;
use yagura_checks::Places;
use yagura_guest_ram::Gaze;

use super::micro_vm::MicroVm;
use super::{DONE, FAILED, confine, packet, take_priority};
use crate::{Doing, Error, Isolation, Order, Result};

/// The whole life of a monitor's process. `program` is for a micro-VM to run.
pub fn serve_process(program: &[u8]) -> ! {
    serve(io::stdin().as_fd(), program);
    // SAFETY: it only ends the process, by the one call that is allowed for that.
    unsafe { libc::_exit(0) }
}

pub fn serve(socket: BorrowedFd, program: &[u8]) {
    if let Err(error) = obey(socket, program) {
        let why = match error {
            Error::Monitor(why) => why,
            error => error.to_string(),
        };
        let _ = packet::send(socket, &[&[FAILED], why.as_bytes()].concat(), &[]);
    }
}

fn obey(socket: BorrowedFd, program: &[u8]) -> Result<()> {
    let (message, fds) = packet::receive(socket).doing("hear the daemon")?;
    let (&[level, is_paged, a, b, c, d], Ok(fds)) = (&message[..], <[_; 3]>::try_from(fds)) else {
        return Err(Error::Monitor("is of another version".into()));
    };
    let [ram, brief, desk] = fds.map(File::from);
    let gaze = Gaze::new(&ram, is_paged != 0).doing("map guest memory")?;
    let maps = MmapOptions::new()
        .map_raw_read_only(&brief)
        .and_then(|brief| Ok((brief, MmapOptions::new().map_raw(&desk)?)));
    drop((ram, brief, desk));
    let (brief, desk) = maps.doing("map its brief")?;
    let places = Places {
        ram: gaze.start(),
        brief: brief.as_ptr(),
        brief_len: brief.len(),
        desk: desk.as_mut_ptr().cast(),
    };
    let mut vm = (level == Isolation::Kvm as u8)
        .then(|| MicroVm::new(program, places, gaze.size()))
        .transpose()?;

    let hello =
        [gaze.start() as u64, rustix::thread::gettid().as_raw_pid() as u64, take_priority().into()];
    let guard = Vec::from_iter(gaze.guard());
    packet::send(socket, &[&[DONE], bytemuck::bytes_of(&hello)].concat(), &guard)
        .doing("answer the daemon")?;
    let is_confined = level != Isolation::Thread as u8;
    if is_confined {
        confine::confine(u32::from_le_bytes([a, b, c, d]), vm.is_some())?;
    }

    let mut next = || {
        packet::send(socket, &[DONE], &[]).ok()?;
        Order::from_number(*packet::receive(socket).ok()?.0.first()?)
    };
    let outcome = match &mut vm {
        Some(vm) => vm.run(&mut next),
        None => {
            // SAFETY: the mappings live on, the brief is sealed and fits the RAM, and the daemon only
            // reads the desk.
            std::iter::from_fn(next).for_each(|order| unsafe { places.obey(order) });
            Ok(())
        }
    };
    if is_confined {
        // It may neither unmap nor close.
        std::mem::forget((vm, gaze, brief, desk));
    }
    outcome
}
