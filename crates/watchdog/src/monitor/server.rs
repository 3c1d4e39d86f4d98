//! The monitor's side of the protocol.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use memmap2::MmapOptions;
use yagura_checks::{Mappings, MonitorRequest};
use yagura_guest_ram::ReadOnlyMapping;

use super::confine;
use super::micro_vm::MicroVm;
use super::packet::{self, DONE, FAILED};
use super::priority::take_priority;
use crate::error::{Context, Error, Result};
use crate::history::Isolation;

/// The main function of a monitor's process. `program` is the executable that a micro-VM runs.
pub fn serve_process(program: &[u8]) -> ! {
    serve(io::stdin().as_fd(), program);
    // SAFETY: it only ends the process, by the one call that is allowed for that.
    unsafe { libc::_exit(0) }
}

pub fn serve(socket: BorrowedFd, program: &[u8]) {
    if let Err(error) = run(socket, program) {
        let why = match error {
            Error::Monitor(why) => why,
            error => error.to_string(),
        };
        let _ = packet::send(socket, &[&[FAILED], why.as_bytes()].concat(), &[]);
    }
}

fn run(socket: BorrowedFd, program: &[u8]) -> Result<()> {
    let (message, fds) = packet::receive(socket).context("receive the daemon's setup message")?;
    let (&[level, is_paged, a, b, c, d], Ok(fds)) = (&message[..], <[_; 3]>::try_from(fds)) else {
        return Err(Error::Monitor(
            "is a different version of Yagura than the daemon. Restart \
             the daemon"
                .into(),
        ));
    };
    let [ram, input, state] = fds.map(File::from);
    let ram_mapping = ReadOnlyMapping::new(&ram, is_paged != 0).context("map guest memory")?;
    let maps = MmapOptions::new()
        .map_raw_read_only(&input)
        .and_then(|input| Ok((input, MmapOptions::new().map_raw(&state)?)));
    drop((ram, input, state));
    let (input, state) = maps.context("map the baseline and its state file")?;
    let mappings = Mappings {
        ram: ram_mapping.start(),
        input: input.as_ptr(),
        input_len: input.len(),
        state: state.as_mut_ptr().cast(),
    };
    let mut vm = (level == Isolation::Kvm as u8)
        .then(|| MicroVm::new(program, mappings, ram_mapping.size()))
        .transpose()?;

    let hello = [
        ram_mapping.start() as u64,
        rustix::thread::gettid().as_raw_pid() as u64,
        take_priority().into(),
    ];
    let uffd = Vec::from_iter(ram_mapping.userfaultfd());
    packet::send(socket, &[&[DONE], bytemuck::bytes_of(&hello)].concat(), &uffd)
        .context("reply to the daemon")?;
    let is_confined = level != Isolation::Thread as u8;
    if is_confined {
        confine::confine(u32::from_le_bytes([a, b, c, d]), vm.is_some())?;
    }

    let mut next = || {
        packet::send(socket, &[DONE], &[]).ok()?;
        MonitorRequest::from_number(*packet::receive(socket).ok()?.0.first()?)
    };
    let outcome = match &mut vm {
        Some(vm) => vm.run(&mut next),
        None => {
            // SAFETY: the mappings outlive the call, the input is sealed and fits the RAM, and the
            // daemon only reads the state.
            std::iter::from_fn(next).for_each(|request| unsafe { mappings.execute(request) });
            Ok(())
        }
    };
    if is_confined {
        // The seccomp filter allows neither munmap nor close.
        std::mem::forget((vm, ram_mapping, input, state));
    }
    outcome
}
