//! Breakpoints for uprobes on the tool's own program.
//!
//! ```text
//! int3 --report the hit, restore the byte--> single step --put the int3 back--> the program goes on
//! ```
//!
//! For a return probe, the function's return address is swapped for that of another int3. A thread that
//! passes the place while another one steps over it is not reported.

use std::ffi::c_void;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use libc::{
    REG_EFL, REG_R8, REG_R9, REG_RAX, REG_RCX, REG_RDI, REG_RDX, REG_RIP, REG_RSI, REG_RSP,
};
use yagura_forward::own_probes::{self, OwnProbe};
use yagura_forward::{own_program, run_as_shim};

use crate::signals::{self, Action};
use crate::stacks::run_on_shim_stack;
use crate::{own_memory, trap};

const INT3: u8 = 0xcc;
const TRAP_FLAG: i64 = 0x100;

struct Breakpoint {
    address: u64,
    original: u8,
    stub: u32,
    is_return: bool,
}

/// A call of a function with a return probe.
struct Frame {
    /// The stack pointer after the return.
    stack: u64,
    return_address: u64,
    stub: u32,
}

struct State {
    breakpoints: Vec<Breakpoint>,
    frames: Vec<Frame>,
    /// The threads that are stepping over a breakpoint, and its address.
    stepping: Vec<(i32, u64)>,
}

static STATE: Mutex<State> =
    Mutex::new(State { breakpoints: Vec::new(), frames: Vec::new(), stepping: Vec::new() });
static PROGRAM_ACTION: OnceLock<Action> = OnceLock::new();

fn state() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn init() {
    let _ = own_probes::SET_BREAKPOINT.set(|probe, stub| _ = set(probe, stub));
}

fn write_code(address: u64, byte: u8) -> Option<()> {
    own_memory()?.write_all_at(&[byte], address).ok()
}

/// Where an offset in the program's file is mapped for execution, if it is.
fn address_of(offset: u64) -> Option<u64> {
    let number = |text| u64::from_str_radix(text, 16).ok();
    std::fs::read_to_string("/proc/self/maps").ok()?.lines().find_map(|line| {
        let [range, access, first, _, _, path] = line.splitn(6, ' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let (start, end) = range.split_once('-')?;
        let address = number(start)?.checked_add(offset.checked_sub(number(first)?)?)?;
        let is_program =
            access.contains('x') && own_program() == std::path::Path::new(path.trim_start());
        (is_program && address < number(end)?).then_some(address)
    })
}

fn set(OwnProbe { offset, is_return }: OwnProbe, stub: u32) -> Option<()> {
    let (address, mut original) = (address_of(offset)?, [0]);
    PROGRAM_ACTION
        .get_or_init(|| signals::take_over(libc::SIGTRAP, on_sigtrap as *const () as usize));
    let mut state = state();
    match state.breakpoints.iter().find(|other| other.address == address) {
        Some(other) => original = [other.original],
        None => own_memory()?.read_exact_at(&mut original, address).ok()?,
    }
    state.breakpoints.push(Breakpoint { address, original: original[0], stub, is_return });
    write_code(address, INT3)
}

#[unsafe(naked)]
unsafe extern "C" fn on_return() {
    std::arch::naked_asm!("int3");
}

unsafe extern "C" fn on_sigtrap(signal: i32, info: *const c_void, context: *mut c_void) {
    // SAFETY: the kernel passes the interrupted thread's context.
    let registers = unsafe { &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs };
    let handled = || run_on_shim_stack(|| run_as_shim(|| handle(registers)));
    if trap::without_trapping(handled) != Some(true) {
        let handler = PROGRAM_ACTION.get().map_or(libc::SIG_DFL, |action| action[0] as usize);
        // SAFETY: our own arguments.
        unsafe { signals::deliver_to(handler, signal, info, context) };
    }
}

/// Returns whether the trap was one of ours.
fn handle(registers: &mut [i64; 23]) -> bool {
    let get = |index: i32| registers[index as usize] as u64;
    let (at, stack) = (get(REG_RIP) - 1, get(REG_RSP));
    let values = [REG_RDI, REG_RSI, REG_RDX, REG_RCX, REG_R8, REG_R9, REG_RAX].map(get);
    let (mut state, thread) = (state(), rustix::thread::gettid().as_raw_pid());
    let State { breakpoints, frames, stepping } = &mut *state;
    let mut stubs = Vec::new();
    if let Some(index) = stepping.iter().position(|step| step.0 == thread) {
        registers[REG_EFL as usize] &= !TRAP_FLAG;
        write_code(stepping.swap_remove(index).1, INT3);
    } else if at == on_return as *const () as u64 {
        let Some(index) = frames.iter().rposition(|frame| frame.stack == stack) else {
            return false;
        };
        let frame = frames.remove(index);
        registers[REG_RIP as usize] = frame.return_address as i64;
        stubs.push(frame.stub);
    } else {
        let Some(first) = breakpoints.iter().find(|it| it.address == at) else { return false };
        for &Breakpoint { stub, is_return, .. } in breakpoints.iter().filter(|it| it.address == at)
        {
            if !is_return {
                stubs.push(stub);
                continue;
            }
            // SAFETY: a return probe is at a function's entry, where the stack pointer points to the
            // return address.
            let return_address =
                unsafe { (stack as *mut u64).replace(on_return as *const () as u64) };
            frames.push(Frame { stack: stack + 8, return_address, stub });
        }
        write_code(at, first.original);
        stepping.push((thread, at));
        registers[REG_RIP as usize] = at as i64;
        registers[REG_EFL as usize] |= TRAP_FLAG;
    }
    drop(state);
    stubs.into_iter().for_each(|stub| own_probes::call_stub(stub, values));
    true
}
