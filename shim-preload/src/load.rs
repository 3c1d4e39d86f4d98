//! Runs a static program, into which nothing can be preloaded.
//!
//! A small dynamic program, the carrier, is started in its place with the same arguments. Before
//! the carrier runs, the shim maps the static program beside it and jumps there, on the stack that
//! the kernel set up.

use std::ffi::{CString, c_char};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use goblin::elf64::header::{EM_X86_64, ET_EXEC, Header, SIZEOF_EHDR};
use goblin::elf64::program_header::{PF_W, PF_X, PT_INTERP, PT_LOAD, ProgramHeader, SIZEOF_PHDR};
use yagura_forward::{memory, names};

use crate::gate::{self, host};
use crate::{Args, Error, stacks};

const PAGE: u64 = 4096;

/// The path of the static program that runs here.
static PATH: OnceLock<CString> = OnceLock::new();

pub struct Program {
    entry: u64,
    /// The address of its program headers, and their number.
    headers: (u64, u64),
}

fn headers(file: &File) -> Option<(Header, Vec<ProgramHeader>)> {
    let mut start = [0u64; SIZEOF_EHDR / 8].map(u64::to_le_bytes).concat();
    file.read_exact_at(&mut start, 0).ok()?;
    let header = *Header::from_bytes(start.first_chunk()?);
    (start.starts_with(b"\x7fELF\x02") && header.e_machine == EM_X86_64).then_some(())?;
    let mut table = vec![0; usize::from(header.e_phnum) * SIZEOF_PHDR];
    file.read_exact_at(&mut table, header.e_phoff).ok()?;
    Some((header, ProgramHeader::from_bytes(&table, header.e_phnum.into())))
}

pub fn is_static(path: &[u8]) -> bool {
    let path = Path::new(std::ffi::OsStr::from_bytes(path));
    // The dynamic loader has no PT_INTERP either.
    !path.file_name().unwrap_or_default().as_bytes().starts_with(b"ld-")
        && (File::open(path).ok().and_then(|file| headers(&file)))
            .is_some_and(|(_, segments)| segments.iter().all(|segment| segment.p_type != PT_INTERP))
}

/// Maps the program that the environment names, if any.
pub fn map_requested() -> Result<Option<Program>, Error> {
    let Some(path) = std::env::var_os(names::LOAD).filter(|path| !path.is_empty()) else {
        return Ok(None);
    };
    let failed = |error: std::io::Error| Error::Unloadable(error.to_string());
    let file = File::open(&path).map_err(|error| match error.kind() {
        std::io::ErrorKind::PermissionDenied => Error::Unreadable(error),
        _ => failed(error),
    })?;
    let program = map(&file).map_err(failed)?;
    let text = |bytes: Vec<u8>| CString::new(bytes).unwrap_or_default();
    let _ =
        PATH.set(text(std::fs::canonicalize(&path).map_err(failed)?.into_os_string().into_vec()));
    let _ = rustix::thread::set_name(&text(
        Path::new(&path).file_name().unwrap_or_default().as_bytes().into(),
    ));
    gate::IS_STATIC_PROGRAM.store(true, Relaxed);
    // SAFETY: there is no other thread, and the variable was found above.
    unsafe {
        *libc::getenv(text(names::LOAD.into()).as_ptr()) = 0;
        // The program's own libc uses brk(), so the shim's libc must not.
        libc::mallopt(libc::M_MMAP_THRESHOLD, 0);
        libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX);
    }
    Ok(Some(program))
}

fn map(file: &File) -> std::io::Result<Program> {
    let (header, mut segments) = headers(file).ok_or(std::io::ErrorKind::InvalidData)?;
    segments.retain(|segment| segment.p_type == PT_LOAD);
    let (first, last) =
        segments.first().zip(segments.last()).ok_or(std::io::ErrorKind::InvalidData)?;
    let (start, end) = (first.p_vaddr / PAGE * PAGE, last.p_vaddr + last.p_memsz);
    let call = |number, args| {
        // SAFETY: the first call below replaces nothing, and the others stay within what it has
        // reserved.
        let result = unsafe { host(number, args) };
        u64::try_from(result).map_err(|_| std::io::Error::from_raw_os_error(-result as i32))
    };
    let writable = (libc::PROT_READ | libc::PROT_WRITE) as u64;
    let place = if header.e_type == ET_EXEC { libc::MAP_FIXED_NOREPLACE } else { 0 };
    let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | place) as u64;
    let bias = call(libc::SYS_mmap, [start, end - start, writable, flags, u64::MAX, 0])? - start;

    for segment in segments.iter().filter(|segment| segment.p_filesz > 0) {
        let (skip, file_end) = (segment.p_vaddr % PAGE, bias + segment.p_vaddr + segment.p_filesz);
        let may = |flag, prot: i32| if segment.p_flags & flag != 0 { prot as u64 } else { 0 };
        let prot =
            libc::PROT_READ as u64 | may(PF_W, libc::PROT_WRITE) | may(PF_X, libc::PROT_EXEC);
        let (at, flags) =
            (bias + segment.p_vaddr - skip, (libc::MAP_PRIVATE | libc::MAP_FIXED) as u64);
        call(
            libc::SYS_mmap,
            [at, file_end - at, prot, flags, file.as_raw_fd() as u64, segment.p_offset - skip],
        )?;
        if segment.p_memsz > segment.p_filesz && segment.p_flags & PF_W != 0 {
            // SAFETY: the rest of the page that has just been mapped.
            unsafe {
                (file_end as *mut u8).write_bytes(0, (file_end.wrapping_neg() % PAGE) as usize)
            };
        }
    }
    let table = bias + first.p_vaddr - first.p_offset + header.e_phoff;
    Ok(Program { entry: bias + header.e_entry, headers: (table, header.e_phnum.into()) })
}

impl Program {
    /// # Safety
    ///
    /// `arguments` must be the kernel's own list, and nothing below it on the stack be needed
    /// again.
    pub unsafe fn start(self, arguments: *mut *mut c_char) -> ! {
        stacks::donate_thread_pointer(gate::thread_pointer());
        // SAFETY: the count comes before the arguments; the environment and the auxiliary vector
        // follow.
        unsafe {
            let stack = arguments.cast::<u64>().sub(1);
            let mut word = stack.add(*stack as usize + 2);
            while *word != 0 {
                word = word.add(1);
            }
            let mut pair = word.add(1).cast::<[u64; 2]>();
            while (*pair)[0] != libc::AT_NULL {
                let [key, value] = &mut *pair;
                *value = match *key {
                    libc::AT_PHDR => self.headers.0,
                    libc::AT_PHNUM => self.headers.1,
                    libc::AT_ENTRY => self.entry,
                    libc::AT_BASE => 0,
                    _ => *value,
                };
                pair = pair.add(1);
            }
            std::arch::asm!("mov rsp, rdi", "xor edx, edx", "jmp rsi", in("rdi") stack, in("rsi") self.entry, options(noreturn))
        }
    }
}

/// Returns the static program's path if `path` would resolve to the carrier.
pub fn resolve_self_exe(path: &[u8]) -> Option<&'static [u8]> {
    PATH.get().filter(|_| path == b"/proc/self/exe").map(|path| path.to_bytes())
}

/// Handles open() and readlink() of /proc/self/exe by a static program.
///
/// # Safety
///
/// The arguments must be those of a call that the program is making now.
pub unsafe fn handle_self_exe(number: i64, args: &Args) -> Option<i64> {
    let at = match number {
        libc::SYS_open | libc::SYS_readlink => 0,
        libc::SYS_openat | libc::SYS_readlinkat => 1,
        _ => return None,
    };
    let (path, mut args) = (memory::with_string(args[at], resolve_self_exe).ok()??, *args);
    if matches!(number, libc::SYS_open | libc::SYS_openat) {
        args[at] = path.as_ptr() as u64;
        // SAFETY: the program's call, with a path that ends in a NUL.
        return Some(unsafe { host(number, args) });
    }
    let part = &path[..path.len().min(args[at + 2] as usize)];
    // SAFETY: within the buffer that the program passed.
    let written = unsafe { memory::write(args[at + 1], part) };
    Some(written.map_or(-i64::from(libc::EFAULT), |()| part.len() as i64))
}
