//! Makes exec pass the shim, and the inherited guest descriptors, on to the next program.

use std::ffi::{CStr, CString, OsString};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::fs::Access;
use yagura_forward::{CARRIER, InheritedFds, memory, names, run_as_shim};

use crate::{Args, gate, load};

const PRELOAD: &[u8] = b"LD_PRELOAD=";

/// The shim's own path, and the environment variables that configure it.
static SHIM_ENVIRONMENT: OnceLock<(Vec<u8>, Vec<Vec<u8>>)> = OnceLock::new();
static LIBC_VFORK: AtomicUsize = AtomicUsize::new(0);

/// Returns the shim's path.
pub fn remember_environment() -> PathBuf {
    let is_shim_variable = |entry: &Vec<u8>| {
        let starts = |name: &str| entry.starts_with(name.as_bytes());
        starts("YAGURA_") && !starts(names::LOAD) && !starts(names::FOLDER)
    };
    let entries =
        std::env::vars_os().map(|(name, value)| [name.into_vec(), value.into_vec()].join(&b'='));
    // SAFETY: an address in the shim always has a file name, and libc has vfork().
    unsafe {
        let mut object: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(remember_environment as *const _, &mut object);
        let _ = SHIM_ENVIRONMENT.set((
            CStr::from_ptr(object.dli_fname).to_bytes().into(),
            entries.filter(is_shim_variable).collect(),
        ));
        LIBC_VFORK.store(libc::dlsym(libc::RTLD_NEXT, c"vfork".as_ptr()) as usize, Relaxed);
    }
    OsString::from_vec(SHIM_ENVIRONMENT.get().map(|(shim, _)| shim.clone()).unwrap_or_default())
        .into()
}

/// Becomes fork() if the process has guest descriptors, since a child that shares its parent's
/// memory cannot inherit them.
///
/// # Safety
///
/// As for libc's.
#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, allow(dead_code))]
#[unsafe(naked)]
pub unsafe extern "C" fn vfork() -> i32 {
    extern "C" fn choose() -> usize {
        match LIBC_VFORK.load(Relaxed) {
            vfork @ 1.. if !yagura_forward::has_guest_descriptors() => vfork,
            _ => libc::fork as *const () as usize,
        }
    }
    std::arch::naked_asm!("push rax", "call {choose}", "pop rcx", "jmp rax", choose = sym choose);
}

#[derive(Default)]
pub struct Exec {
    number: i64,
    args: Args,
    inherited_fds: InheritedFds,
    /// The memory that the arguments point to. A vfork() child leaks it, so it is allocated only
    /// when needed.
    strings: Vec<CString>,
    list: Vec<u64>,
}

fn read_list(address: u64) -> Option<Vec<Vec<u8>>> {
    let mut entries = Vec::new();
    loop {
        let mut pointer = [0; 8];
        if address != 0 {
            memory::read_into(address + 8 * entries.len() as u64, &mut pointer).ok()?;
        }
        match u64::from_le_bytes(pointer) {
            0 => return Some(entries),
            // An entry longer than PATH_MAX is truncated; only its start matters.
            entry => entries.push([&pointer[..], &memory::read_string(entry).ok()?].concat()),
        }
    }
}

impl Exec {
    pub fn prepare(number: i64, args: &Args) -> Self {
        let mut exec = Self { number, args: *args, ..Self::default() };
        run_as_shim(|| exec.rewrite_arguments());
        exec
    }

    fn store_string(&mut self, text: Vec<u8>) -> u64 {
        self.strings.push(CString::new(text).unwrap_or_default());
        self.strings[self.strings.len() - 1].as_ptr() as u64
    }

    fn rewrite_arguments(&mut self) -> Option<()> {
        let ((shim, variables), at) =
            (SHIM_ENVIRONMENT.get()?, usize::from(self.number == libc::SYS_execveat));
        let mut path = memory::read_string(self.args[at]).ok()?;
        let is_by_path = at == 0 || self.args[0] as i32 == libc::AT_FDCWD || path.starts_with(b"/");
        if let Some(program) = load::resolve_self_exe(&path) {
            path = program.into();
        }
        // A search of PATH makes many calls that fail.
        if is_by_path {
            rustix::fs::access(&*path, Access::EXEC_OK).ok()?;
        }
        self.inherited_fds = yagura_forward::before_exec();

        // Each entry is its address, and then its text.
        let given = read_list(self.args[at + 2])?;
        let value = |name: &[u8]| given.iter().find_map(|entry| entry[8..].strip_prefix(name));
        let name =
            |entry: &[u8]| entry.split_inclusive(|&byte| byte == b'=').next().map(<[u8]>::to_vec);
        let lacks = |entry: &&Vec<u8>| name(entry).is_some_and(|name| value(&name).is_none());
        let mut added: Vec<_> = variables.iter().filter(lacks).cloned().collect();
        let preloaded = value(PRELOAD).unwrap_or_default();
        if !preloaded.split(|byte| b": ".contains(byte)).any(|library| library == shim) {
            added.push([PRELOAD, shim, b":", preloaded].concat());
        }
        let (setting, cwd) = (format!("{}=", names::FOLDER), yagura_forward::guest_cwd());
        if value(setting.as_bytes()).unwrap_or_default() != cwd {
            added.push([setting.as_bytes(), &cwd].concat());
        }
        if is_by_path && load::is_static(&path) {
            added.push([names::LOAD.as_bytes(), b"=", &path].concat());
            self.args[at] = self.store_string(CARRIER.into());
        }
        if !added.is_empty() {
            let stays = |entry: &&Vec<u8>| added.iter().all(|new| name(new) != name(&entry[8..]));
            self.list = given
                .iter()
                .filter(stays)
                .map(|entry| yagura_wire::tables::u64_at(entry, 0))
                .collect();
            for entry in added {
                let address = self.store_string(entry);
                self.list.push(address);
            }
            self.list.push(0);
            self.args[at + 2] = self.list.as_ptr() as u64;
        }
        Some(())
    }

    /// Returns only if it fails.
    ///
    /// # Safety
    ///
    /// As for the call that it was prepared from.
    pub unsafe fn run(&self) -> i64 {
        // SAFETY: passed on to the caller. What has been replaced points into `self`.
        unsafe { gate::host(self.number, self.args) }
    }

    pub fn undo(self) {
        run_as_shim(|| yagura_forward::after_failed_exec(self.inherited_fds));
    }
}
