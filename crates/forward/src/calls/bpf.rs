//! bpf(), driven by the tables in [`yagura_wire::tables::bpf`].

use std::io::Read;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering;

use rustix::io::Errno;
use yagura_wire::PAGE;
use yagura_wire::element::{self, Element};
use yagura_wire::session::{Flow, Kind, Object, Response};
use yagura_wire::tables::bpf::{self, COMMANDS, Command, Layout, Len, map_type};
use yagura_wire::tables::{u32_at, u64_at};

use super::{cached_files, forward, forward_open, paths, send};
use crate::copies::{Scope, array_bytes};
use crate::marshal::{Marshal, Slot};
use crate::own_probes::{self, OwnProbe, is_own_program};
use crate::owners::{Owner, is_guest, owner};
use crate::path_routing::{self, Stage};
use crate::report::fail;
use crate::session::Session;
use crate::table::Description;
use crate::{Args, Result, check_errno, current, host_syscall, memory};

pub fn bpf(args: &Args) -> Result<i64> {
    // The worker has nothing under the number of a host descriptor. In the guest, that descriptor
    // would have been open, but of the wrong kind.
    run(args).map_err(|errno| match errno {
        Errno::BADF | Errno::BADFD if is_on_host_descriptor(args) => Errno::INVAL,
        errno => errno,
    })
}

fn is_on_host_descriptor(&[command, attr, ..]: &Args) -> bool {
    let at = bpf::object_descriptor(command as u32);
    at.and_then(|at| memory::read_u32(attr.wrapping_add(at as u64)).ok()).is_some_and(|fd| {
        let args = [fd.into(), libc::F_GETFD as u64, 0, 0, 0, 0];
        // SAFETY: no pointers.
        owner(fd as i32) == Owner::Tool && unsafe { host_syscall(libc::SYS_fcntl, args) }.is_ok()
    })
}

fn run(args: &Args) -> Result<i64> {
    let (number, address, size) = (args[0] as u32, args[1], args[2] as u32 as usize);
    let session = current::session()?;
    path_routing::advance_stage(Stage::Tool);
    let traces_stacks =
        number == bpf::MAP_CREATE && memory::read_u32(address) == Ok(bpf::map_type::STACK_TRACE);
    if traces_stacks || matches!(number, bpf::PROG_GET_FD_BY_ID | bpf::OBJ_GET) {
        cached_files::NEEDS_BPF_SYMBOLS.store(true, Ordering::Relaxed);
    }
    let Some(command) = COMMANDS.get(number as usize) else {
        let why = format!(
            "cannot forward bpf() command {number}: this version of Yagura does not know it. \
             Upgrade Yagura."
        );
        return Err(fail(Errno::INVAL, why));
    };
    if size > PAGE {
        return Err(Errno::TOOBIG);
    }
    if bpf::is_element(number)
        && let Some(result) = element(&session, number, address, size)
    {
        return result;
    }

    let mut walker = PointerWalker {
        session: &session,
        command,
        marshal: Marshal::new(libc::SYS_bpf, &[number.into(), address, size as u64]),
    };
    let Some(root) = walker.marshal.buffer(Slot::Argument(1), size as u64, Flow::InOut)? else {
        return forward(&session, &walker.marshal);
    };
    let attr = walker.marshal.data(root).to_vec();
    match number {
        bpf::OBJ_PIN | bpf::OBJ_GET => walker.pin_path(&attr)?,
        bpf::PROG_TEST_RUN if u64_at(&attr, 24) != 0 && u32_at(&attr, 12) == 0 => {
            let why = "cannot forward BPF_PROG_TEST_RUN: data_out is set, but data_size_out is \
                 0. Set it to the buffer's size.";
            return Err(fail(Errno::INVAL, why));
        }
        bpf::TASK_FD_QUERY if u32_at(&attr, 0) == std::process::id() => {
            // The kernel's errno for a descriptor that has nothing to do with eBPF.
            const ENOTSUPP: i32 = 524;
            if !is_guest(u32_at(&attr, 4) as i32) {
                return Err(Errno::from_raw_os_error(ENOTSUPP));
            }
            let worker = session.facts.pid.to_le_bytes();
            walker.marshal.call.blocks[root].data.splice(..attr.len().min(4), worker);
            walker.add_pointees(root, command.layout)?;
        }
        bpf::LINK_CREATE => {
            walker.add_pointees(root, bpf::link_create(&attr))?;
            walker.redirect_own_uprobes(&attr)?;
        }
        _ => walker.add_pointees(root, command.layout)?,
    }
    let marshal = walker.marshal;
    match number {
        _ if !command.returns_fd => {
            let response = send(&session, &marshal)?;
            if !is_plausible(&session, number, &marshal, &response) {
                return Err(session.on_invalid_response());
            }
            marshal.write_back(&response.patches)?;
            check_errno(response.result)
        }
        // The sizes that the tool asked for are those of its buffers, whatever the guest says.
        _ => forward_open(&session, marshal, true, |object| {
            let object = if number == bpf::MAP_CREATE { bpf::created_map(&attr) } else { object };
            Description::new(object, Vec::new(), libc::O_RDWR)
        }),
    }
}

fn object(session: &Session, fd: u32) -> Option<Object> {
    session.table().get(fd as i32).map(|description| description.object)
}

fn map(session: &Session, fd: u32) -> Option<Object> {
    object(session, fd).filter(|object| object.kind() == Kind::Map)
}

/// Checks the parts of a response that the tool uses to size or locate its buffers.
fn is_plausible(session: &Session, command: u32, marshal: &Marshal, response: &Response) -> bool {
    let after = |block| marshal.patched(block, &response.patches);
    match command {
        bpf::MAP_LOOKUP_BATCH..=bpf::MAP_DELETE_BATCH => {
            u32_at(&after(0), 32) <= u32_at(marshal.data(0), 32)
        }
        bpf::OBJ_GET_INFO_BY_FD if response.result >= 0 && marshal.call.blocks.len() > 1 => {
            let object = object(session, u32_at(marshal.data(0), 0)).unwrap_or_default();
            let (before, info) = (marshal.data(1), after(1));
            // Buffers are copied with the sizes in the description, so the tool must be told the
            // same sizes.
            let sizes = |map: Object| (map.subtype, map.key_size, map.value_size);
            let agrees = match object.kind() {
                Kind::Map => info.len() < 16 || sizes(bpf::described_map(&info)) == sizes(object),
                Kind::Link => info.len() < 4 || u32_at(&info, 0) == object.subtype,
                _ => true,
            };
            // Tools pass the same structure again, so the guest must not add a pointer to it.
            let is_new_pointer = |at| u64_at(before, at) == 0 && u64_at(&info, at) != 0;
            let pointers = bpf::info(&object).pointers;
            agrees
                && (bpf::is_counter_link(&object, &info)
                    || !pointers.iter().any(|p| is_new_pointer(p.at)))
        }
        _ => true,
    }
}

struct PointerWalker<'a> {
    session: &'a Session,
    command: &'static Command,
    marshal: Marshal,
}

impl PointerWalker<'_> {
    fn check_known(&self, block: usize, known: usize) -> Result<()> {
        if self.marshal.data(block).len() <= known {
            return Ok(());
        }
        let name = self.command.name;
        let why = format!(
            "cannot forward BPF_{name}: it uses fields that this version of Yagura does not \
             know. Upgrade Yagura."
        );
        Err(fail(Errno::INVAL, why))
    }

    /// Adds everything that a block points to.
    fn add_pointees(&mut self, block: usize, layout: Layout) -> Result<()> {
        self.check_known(block, layout.known)?;
        let bytes = self.marshal.data(block).to_vec();
        let field = |at| u64::from(u32_at(&bytes, at));
        // With no such map the guest fails the call before it copies anything.
        let (map, flags) = self.command.map.map_or_else(Default::default, |(fd, flags)| {
            (map(self.session, u32_at(&bytes, fd)).unwrap_or_default(), u64_at(&bytes, flags))
        });
        let key = u64::from(map.key_size);
        let value = bpf::value_len(&map, flags, self.session.possible_cpus);
        let room = self.marshal.call.blocks[block].len as usize;

        for pointer in layout.pointers.iter().filter(|pointer| pointer.at + 8 <= room) {
            let (slot, mut flow) = (Slot::Field(block, pointer.at), pointer.flow);
            let len = match pointer.len {
                Len::Count(at, size) => field(at) * size,
                Len::Product(a, b) => field(a) * field(b),
                Len::Key => key,
                Len::Value => value,
                Len::BatchKeys => field(32) * key,
                Len::BatchValues => field(32).saturating_mul(value),
                Len::BatchToken if map_type::HASHES.contains(&map.subtype) => 4,
                Len::BatchToken => key,
                Len::FdArray => 4 * self.descriptors_used().max(field(148)),
                Len::Strings(at) => 8 * field(at),
                Len::Info => field(4),
                Len::String => {
                    self.marshal.string(slot);
                    continue;
                }
            };
            // A Bloom filter's lookup reads the value rather than writing it.
            if pointer.len == Len::Value && map.subtype == map_type::BLOOM_FILTER {
                flow = Flow::In;
            }
            match (self.marshal.buffer(slot, len, flow)?, pointer.len) {
                (Some(list), Len::Strings(at)) => {
                    (0..field(at) as usize)
                        .for_each(|i| self.marshal.string(Slot::Field(list, 8 * i)));
                }
                (Some(info), Len::Info) => {
                    let object = object(self.session, u32_at(&bytes, 0)).unwrap_or_default();
                    self.add_pointees(info, bpf::info(&object))?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// How many entries of `fd_array` a program refers to.
    fn descriptors_used(&self) -> u64 {
        const LOAD_IMM64: u8 = 0x18;
        const CALL: u8 = 0x85;
        let blocks = &self.marshal.call.blocks;
        let code = blocks.iter().find(|block| (block.parent, block.at) == (Some(0), 8));
        let index = |bytes: &[u8]| {
            let insn = u64_at(bytes, 0);
            match (insn as u8, insn >> 12 & 0xf) {
                (LOAD_IMM64, 5 | 6) => Some(insn >> 32), // a map by index
                (CALL, 2) => Some(insn >> 16 & 0xffff),  // a function of a module, by its BTF
                _ => None,
            }
        };
        let used = code.into_iter().flat_map(|code| code.data.chunks(8)).filter_map(index).max();
        used.map_or(0, |last| last + 1)
    }

    /// Attaches a link with many uprobes to the worker's stubs, if it names the tool's own program.
    fn redirect_own_uprobes(&mut self, attr: &[u8]) -> Result<()> {
        let marshal = &mut self.marshal;
        let [path, offsets, semaphores] =
            [16, 24, 32].map(|at| marshal.block_at(Slot::Field(0, at)));
        let path = path.filter(|&it| bpf::is_uprobe_link(attr) && is_own_program(marshal.data(it)));
        let Some((path, offsets)) = path.zip(offsets) else { return Ok(()) };
        marshal.replace_text(path, own_probes::stub_file(self.session)?);
        let is_return = u32_at(attr, 52) & 1 != 0;
        for at in (0..u32_at(attr, 48) as usize).map(|index| 8 * index) {
            let stub =
                own_probes::add(OwnProbe { offset: u64_at(marshal.data(offsets), at), is_return })?;
            marshal.overwrite(offsets, at, &stub.to_le_bytes());
            semaphores.into_iter().for_each(|block| marshal.overwrite(block, at, &[0; 8]));
        }
        if u32_at(attr, 56) == std::process::id() {
            marshal.overwrite(0, 56, &self.session.facts.pid.to_le_bytes());
        }
        Ok(())
    }

    /// Makes the path of a pin absolute, since the worker has no working directory.
    fn pin_path(&mut self, attr: &[u8]) -> Result<()> {
        const PATH_FD: u32 = 1 << 14;
        self.check_known(0, self.command.layout.known)?;
        let dir = match u32_at(attr, 12) & PATH_FD {
            0 => libc::AT_FDCWD,
            _ => u32_at(attr, 16) as i32,
        };
        let path = memory::read_string(u64_at(attr, 0))?;
        let path = paths::absolute(dir, &path).ok_or_else(|| {
            fail(
                Errno::INVAL,
                "cannot use a relative path for a BPF pin. Give its absolute path in the guest.",
            )
        })?;
        self.marshal.text(Slot::Field(0, 0), Ok(path));
        Ok(())
    }
}

/// The fast path for a call on one map element. Returns `None` to leave anything unusual to the
/// general path.
fn element(session: &Session, command: u32, address: u64, size: usize) -> Option<Result<i64>> {
    const HEAD: usize = element::MARK.len() + element::SIZE;
    let mut attr = [0; 256];
    memory::read_into(address, attr.get_mut(..size)?).ok()?;
    let (fd, key_at, value_at) = (u32_at(&attr, 0), u64_at(&attr, 8), u64_at(&attr, 16));
    let (map, is_mapped) = session.table().get(fd as i32).map(|it| (it.object, it.is_mapped))?;
    if map.kind() != Kind::Map
        || attr[32..].iter().fold(0, |any, byte| any | byte) != 0
        || map.subtype == map_type::BLOOM_FILTER
        || session.has_relayed.load(Ordering::Relaxed)
    {
        return None;
    }

    let flags = u64_at(&attr, 24);
    let value_len = match command {
        bpf::MAP_GET_NEXT_KEY => map.key_size.into(),
        bpf::MAP_DELETE_ELEM => 0,
        _ => bpf::value_len(&map, flags, session.possible_cpus),
    };
    // An element cannot tell a null pointer from an empty buffer.
    let sized = |pointer: u64, len: u64| match (pointer, len) {
        (0, _) => Some(0),
        (_, 0) => None,
        _ => u16::try_from(len).ok(),
    };
    let (key_len, value_len) = (sized(key_at, map.key_size.into())?, sized(value_at, value_len)?);
    let value_goes_in = command == bpf::MAP_UPDATE_ELEM;
    let call = Element { flags, fd, command, key_len, value_len, value_goes_in };

    let mut room = [MaybeUninit::uninit(); HEAD + element::MAX_DATA];
    let frame = zeroed(room.get_mut(..HEAD + usize::from(key_len) + usize::from(value_len))?);
    frame[..4].copy_from_slice(&element::MARK);
    frame[4..HEAD].copy_from_slice(&call.encode());
    let (key, value) = frame[HEAD..].split_at_mut(key_len.into());
    memory::read_into(key_at, key).ok()?;
    if value_goes_in {
        memory::read_into(value_at, value).ok()?;
    }

    // Scanning a large array would cost more than the call, so it is done only if the call may
    // concern that array.
    const SMALL: usize = 16 << 10;
    let scope = Scope::ArraysUpTo(SMALL.max(array_bytes(&map).unwrap_or(0)));
    let has_copies = session.has_copies.load(Ordering::Relaxed);
    let request = &frame[..HEAD + call.bytes_in()];
    let mut room = [MaybeUninit::uninit(); element::MAX_DATA];
    let value = zeroed(&mut room[..call.bytes_out(0)]);
    let mut run = || {
        if has_copies {
            session.send_writes(&mut *session.lock_copies()?, scope)?;
        }
        let result = session.exchange(request, |channel| {
            let mut result = [0; 4];
            channel.read_exact(&mut result)?;
            let result = i32::from_le_bytes(result);
            channel.read_exact(&mut value[..call.bytes_out(result)])?;
            Ok(result)
        })?;
        match has_copies.then(|| session.lock_copies()).transpose()? {
            // Reading through the daemon would cost more than the call, too.
            Some(mut copies) if is_mapped => _ = session.refresh(&mut copies, scope)?,
            Some(mut copies) => _ = copies.refresh_mapped(scope, session.generation()),
            None => {}
        }
        // SAFETY: at most one value, or key, of this map, where the tool asked for it.
        unsafe { memory::write(value_at, &value[..call.bytes_out(result)])? };
        check_errno(result.max(-4095).into())
    };
    Some(run())
}

/// Clears only as much of a buffer as is needed.
fn zeroed(bytes: &mut [MaybeUninit<u8>]) -> &mut [u8] {
    bytes.fill(MaybeUninit::new(0));
    // SAFETY: every byte has just been initialised.
    unsafe { std::slice::from_raw_parts_mut(bytes.as_mut_ptr().cast(), bytes.len()) }
}
