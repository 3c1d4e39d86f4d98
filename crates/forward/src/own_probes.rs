//! Uprobes on the tool's own program, which runs on the host.
//!
//! The guest attaches each to a stub in the worker instead. The hook puts a breakpoint at the real
//! place, and when the tool hits that, the worker calls the stub with the same arguments.

use std::os::unix::ffi::OsStrExt;
use std::sync::{Mutex, OnceLock};

use rustix::io::Errno;
use yagura_wire::session::request::Op;
use yagura_wire::session::{CallStub, MAX_STUBS, STUB_BYTES};
use yagura_wire::tables::paths;

use crate::report::fail;
use crate::session::Session;
use crate::{Result, check_errno, current, installation, lock};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct OwnProbe {
    /// In the program's file.
    pub offset: u64,
    pub is_return: bool,
}

/// Each probe's stub is the one at its index.
static PROBES: Mutex<Vec<OwnProbe>> = Mutex::new(Vec::new());
/// Puts a breakpoint at a probe's place, with the number of its stub.
pub static SET_BREAKPOINT: OnceLock<fn(OwnProbe, u32)> = OnceLock::new();

pub(crate) fn is_own_program(path: &[u8]) -> bool {
    let is_own_process =
        |process: &str| process == "self" || process.parse() == Ok(std::process::id());
    path == installation::program().as_os_str().as_bytes()
        || paths::process_entry(path)
            .is_some_and(|(process, rest)| rest == b"exe" && is_own_process(process))
}

/// Returns the path of the worker's stubs.
pub(crate) fn stub_file(session: &Session) -> Result<Vec<u8>> {
    session.require_current_proxy("attach a uprobe to the tool's own program")?;
    let fd = check_errno(session.call(Op::OpenStubs(true))?.result)?;
    Ok(format!("/proc/self/fd/{fd}").into())
}

/// Returns the offset of the probe's stub.
pub(crate) fn add(probe: OwnProbe) -> Result<u64> {
    let mut probes = lock(&PROBES);
    let index = probes.iter().position(|other| *other == probe).unwrap_or(probes.len());
    if index == MAX_STUBS {
        let why = format!("a tool can have at most {MAX_STUBS} uprobes on its own program");
        return Err(fail(Errno::NOSPC, why));
    }
    if index == probes.len() {
        probes.push(probe);
        SET_BREAKPOINT.get().inspect(|set_breakpoint| set_breakpoint(probe, index as u32));
    }
    Ok((index * STUB_BYTES) as u64)
}

/// Runs the programs that are attached to a stub. `registers` are the six arguments and the result.
/// Must be called as the shim.
pub fn call_stub(index: u32, registers: [u64; 7]) {
    let call = Op::CallStub(CallStub { index, registers: registers.into() });
    current::existing_session().map(|session| session.call_with_sync(call));
}
