//! Changes a guest's kernel through its RAM file, as a rootkit would from inside.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use rustix::process::Signal;
use yagura_introspect::linux::{Btf, Description, Linux};
use yagura_testkit::{Guest, Run, TIMEOUT, signal};
use yagura_walk::{Fault, Kernel, Memory};

/// The bytes to write at each virtual address.
pub type Change = Vec<(u64, Vec<u8>)>;

pub fn words(pairs: &[(u64, u64)]) -> Change {
    pairs.iter().map(|&(address, word)| (address, word.to_le_bytes().into())).collect()
}

/// The RAM file of a guest too small to have a PCI hole.
struct Ram(File);

impl Memory for Ram {
    fn read(&self, address: u64, buffer: &mut [u8]) -> Result<(), Fault> {
        self.0.read_exact_at(buffer, address).map_err(|_| Fault::NotRam(address))
    }

    fn tick(&self) -> Result<(), Fault> {
        Ok(())
    }
}

pub struct Tamper<'a> {
    vm: &'a Guest<'a>,
    kernel: Description,
}

impl<'a> Tamper<'a> {
    /// Valid for one boot of the guest, on any host.
    pub fn new(vm: &'a Guest) -> Self {
        let deadline = Instant::now() + TIMEOUT;
        let os = yagura_introspect::open_file(&vm.ram_file(), deadline).unwrap();
        Self { vm, kernel: Linux::require(os, "this test").unwrap().describe(deadline).unwrap() }
    }

    fn with_kernel<T>(&self, work: impl FnOnce(Kernel<Ram>) -> T) -> T {
        let ram = Ram(File::options().read(true).write(true).open(self.vm.ram_file()).unwrap());
        work(Kernel { memory: &ram, map: self.kernel.map })
    }

    pub fn symbol(&self, name: &str) -> u64 {
        self.kernel.symbols.find(name).unwrap_or_else(|| {
            let line = self.vm.sh(&format!("grep -m1 ' {name}' /proc/kallsyms")).ok();
            u64::from_str_radix(&line[..16], 16).unwrap()
        })
    }

    pub fn offset(&self, field: &str) -> u64 {
        Btf::parse(&self.kernel.btf).unwrap().offset(field).unwrap()
    }

    pub fn word(&self, address: u64) -> u64 {
        self.with_kernel(|kernel| kernel.u64(address, 0).unwrap())
    }

    /// The address of a function's ftrace call site. The function's own code follows it.
    pub fn ftrace_site(&self, function: &str) -> u64 {
        const NOPS: [u64; 2] = [0x44_1f0f, 0x6666_6666];
        let start = self.symbol(function);
        start + if NOPS.contains(&(self.word(start) & 0xffff_ffff)) { 0 } else { 4 }
    }

    /// A change that flips the first jump label in a function between a NOP and a jump.
    pub fn flipped_jump_label(&self, function: &str) -> Change {
        let (start, table) = (self.symbol(function), self.symbol("__start___jump_table"));
        self.with_kernel(|kernel| {
            let follow = |place: u64| {
                place.wrapping_add_signed((kernel.u32(place, 0).unwrap() as i32).into())
            };
            let entry = (table..)
                .step_by(16)
                .find(|&entry| follow(entry).wrapping_sub(start) < 0x100)
                .unwrap();
            let (site, target, mut opcode) = (follow(entry), follow(entry + 4), [0]);
            kernel.read(site, &mut opcode).unwrap();
            let flipped = match opcode[0] {
                0x66 => vec![0xeb, target.wrapping_sub(site + 2) as u8],
                0x0f => [&[0xe9], &target.wrapping_sub(site + 5).to_le_bytes()[..4]].concat(),
                0xeb => vec![0x66, 0x90],
                _ => vec![0x0f, 0x1f, 0x44, 0, 0],
            };
            vec![(site, flipped)]
        })
    }

    pub fn task(&self, pid: u32) -> u64 {
        let (first, link, number) = (
            self.symbol("init_task"),
            self.offset("task_struct.tasks"),
            self.offset("task_struct.pid"),
        );
        self.with_kernel(|kernel| {
            let mut all = std::iter::successors(Some(first), |&task| {
                Some(kernel.u64(task, link).unwrap() - link)
            });
            all.find(|&task| kernel.u32(task, number) == Ok(pid)).unwrap()
        })
    }

    pub fn unlink(&self, node: u64) -> Change {
        let (next, previous) = (self.word(node), self.word(node + 8));
        words(&[(previous, next), (next + 8, previous)])
    }

    /// Reads the bytes that are currently at the addresses of `change`.
    pub fn read_current(&self, change: &Change) -> Change {
        let mut current = change.clone();
        self.with_kernel(|kernel| {
            current.iter_mut().for_each(|(address, bytes)| kernel.read(*address, bytes).unwrap())
        });
        current
    }

    /// Applies a change atomically, as the guest sees it. Returns the change that undoes it.
    pub fn apply(&self, change: &Change) -> Change {
        let (before, qemu) = (self.read_current(change), self.vm.qemu_pid());
        self.with_kernel(|kernel| {
            signal(qemu, Signal::STOP);
            for (address, bytes) in change {
                kernel.memory.0.write_all_at(bytes, kernel.physical(*address).unwrap()).unwrap();
            }
            signal(qemu, Signal::CONT);
        });
        before
    }
}
