//! Where libc's code lies in this process, and where each of its functions starts.

use std::ffi::{CStr, c_void};
use std::ops::Range;
use std::slice;

pub struct Image {
    pub text: Range<usize>,
    /// The address of `.eh_frame_hdr`, which the table's offsets count from.
    header: usize,
    /// For each function in address order, its start and its frame description.
    table: &'static [[i32; 2]],
}

type Visit<'a> = &'a mut dyn FnMut(&CStr, u64, Range<usize>);

/// Calls `visit` with the name, base address and code range of every loaded object.
pub fn each_object(mut visit: Visit) {
    unsafe extern "C" fn each(info: *mut libc::dl_phdr_info, _: usize, visit: *mut c_void) -> i32 {
        // SAFETY: the loader passes a valid description, and `visit` is the argument above.
        unsafe {
            let (info, visit) = (&*info, &mut *visit.cast::<Visit>());
            let segments = slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            for code in
                segments.iter().filter(|s| s.p_type == libc::PT_LOAD && s.p_flags & libc::PF_X != 0)
            {
                let start = (info.dlpi_addr + code.p_vaddr) as usize;
                visit(
                    CStr::from_ptr(info.dlpi_name),
                    info.dlpi_addr,
                    start..start + code.p_memsz as usize,
                );
            }
        }
        0
    }
    // SAFETY: `each` casts the pointer back to the type of `visit`.
    unsafe { libc::dl_iterate_phdr(Some(each), (&raw mut visit).cast()) };
}

impl Image {
    pub fn libc() -> Option<Self> {
        unsafe extern "C" fn visit(
            info: *mut libc::dl_phdr_info,
            _: usize,
            out: *mut c_void,
        ) -> i32 {
            // SAFETY: the loader passes a valid description, and `out` is the variable below.
            let (info, out) = unsafe { (&*info, &mut *out.cast::<Option<Image>>()) };
            // SAFETY: the description is of a loaded object, and libc is never unloaded.
            *out = unsafe { Image::if_libc(info) };
            out.is_some().into()
        }
        let mut found = None;
        // SAFETY: `visit` casts the pointer back to the type of `found`.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut found).cast()) };
        found
    }

    unsafe fn if_libc(info: &libc::dl_phdr_info) -> Option<Self> {
        // Version 1, with a table of 32-bit offsets: what every linker writes.
        const ENCODINGS: [u8; 4] = [1, 0x1b, 0x03, 0x3b];
        // SAFETY: the loader's program headers.
        let segments = unsafe { slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
        let range = |segment: &libc::Elf64_Phdr| {
            let start = (info.dlpi_addr + segment.p_vaddr) as usize;
            start..start + segment.p_memsz as usize
        };
        let known_function = libc::gnu_get_libc_version as *const () as usize;
        let mut loaded = segments.iter().filter(|s| s.p_type == libc::PT_LOAD).map(range);
        let text = loaded.find(|range| range.contains(&known_function))?;
        let header = range(segments.iter().find(|s| s.p_type == libc::PT_GNU_EH_FRAME)?).start;
        // SAFETY: the segment is mapped, and with these encodings holds a count and that table.
        unsafe {
            (*(header as *const [u8; 4]) == ENCODINGS).then(|| {
                let count = *((header + 8) as *const u32) as usize;
                Self { text, header, table: slice::from_raw_parts((header + 12) as _, count) }
            })
        }
    }

    /// The function that contains `address`, up to the start of the next. Returns `None` for the
    /// signal return trampoline, whose unwind entry starts a byte early, inside another
    /// instruction.
    pub fn function(&self, address: usize) -> Option<Range<usize>> {
        let locate = |offset: i32| self.header.wrapping_add_signed(offset as isize);
        let next = self.table.partition_point(|&[start, _]| locate(start) <= address);
        let [start, description] = self.table[next.checked_sub(1)?].map(locate);
        // SAFETY: an FDE's second word points back to its CIE, in which the augmentation string
        // follows the length, the id and the version.
        let augmentation = unsafe {
            let link = description + 4;
            CStr::from_ptr((link - *(link as *const u32) as usize + 9) as *const _)
        };
        let end = self.table.get(next).map_or(self.text.end, |&[start, _]| locate(start));
        (!augmentation.to_bytes().contains(&b'S'))
            .then(|| start.max(self.text.start)..end.min(self.text.end))
    }

    /// # Safety
    ///
    /// The range must lie in the text, which must not be changed while the slice lives.
    pub unsafe fn code(&self, range: &Range<usize>) -> &[u8] {
        // SAFETY: passed on to the caller.
        unsafe { slice::from_raw_parts(range.start as *const u8, range.len()) }
    }
}
