//! Functions that do nothing, which stand in for those of the tool's own program as uprobe targets.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags};
use yagura_wire::session::{CallStub, MAX_STUBS, STUB_BYTES};

use crate::sys::{self, Region};

pub struct Stubs {
    file: OwnedFd,
    code: Region,
}

impl Stubs {
    pub fn new() -> Result<Self, Errno> {
        const NOP: u8 = 0x90;
        const RET: u8 = 0xc3;
        let mut stub = [RET; STUB_BYTES];
        stub[0] = NOP;
        let mut file = File::from(memfd_create("yagura-stubs", MemfdFlags::CLOEXEC)?);
        file.write_all(&stub.repeat(MAX_STUBS)).map_err(|_| Errno::NOMEM)?;
        let (len, prot) = (MAX_STUBS * STUB_BYTES, ProtFlags::READ | ProtFlags::EXEC);
        let code = Region::map(file.as_fd(), 0, len, prot, MapFlags::PRIVATE)?;
        Ok(Self { file: sys::dup_above_tool_fds(file)?, code })
    }

    pub fn fd(&self) -> i32 {
        self.file.as_raw_fd()
    }

    pub fn call(&self, CallStub { index, registers }: CallStub) -> Result<(), Errno> {
        let (&[rdi, rsi, rdx, rcx, r8, r9, rax], ..MAX_STUBS) = (&registers[..], index as usize)
        else {
            return Err(Errno::INVAL);
        };
        // SAFETY: the stub is mapped, and only returns.
        unsafe {
            std::arch::asm!(
                "call r11",
                in("r11") self.code.start.as_ptr().add(index as usize * STUB_BYTES),
                in("rdi") rdi, in("rsi") rsi, in("rdx") rdx, in("rcx") rcx, in("r8") r8, in("r9") r9,
                in("rax") rax,
                clobber_abi("C"),
            );
        }
        Ok(())
    }
}
