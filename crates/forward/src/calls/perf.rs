//! perf_event_open() and its ioctls.

use rustix::io::Errno;
use yagura_wire::PAGE;
use yagura_wire::session::{Flow, Kind, Object};
use yagura_wire::tables::perf::{self, Argument};
use yagura_wire::tables::{sockets, u32_at, u64_at};

use super::{forward, forward_open, with_description};
use crate::marshal::{Marshal, Slot};
use crate::own_probes::{self, OwnProbe, is_own_program};
use crate::owners::is_guest;
use crate::path_routing::{self, Stage};
use crate::session::Session;
use crate::table::Description;
use crate::{Args, Result, current, memory};

pub fn open(args: &Args) -> Result<i64> {
    let session = current::session()?;
    let mut marshal = Marshal::new(libc::SYS_perf_event_open, &args[..5]);
    path_routing::advance_stage(Stage::Tool);
    if args[4] & perf::FLAG_PID_CGROUP == 0 && args[1] as u32 == std::process::id() {
        marshal.call.args[1] = 0;
    }
    add_attr(&session, &mut marshal, 0)?;
    let object = Object { kind: Kind::Perf.into(), ..Object::default() };
    let close_on_exec = args[4] & perf::FLAG_FD_CLOEXEC != 0;
    forward_open(&session, marshal, close_on_exec, |_| {
        Description::new(object, Vec::new(), libc::O_RDWR)
    })
}

fn add_attr(session: &Session, marshal: &mut Marshal, argument: usize) -> Result<()> {
    let size = memory::read_u32(marshal.call.args[argument].wrapping_add(perf::ATTR_SIZE as u64))?;
    // The kernel refuses a size outside this range, and writes its own in its place.
    let size = match size as usize {
        size @ perf::ATTR_SIZE_VER0..=PAGE => size,
        _ => perf::ATTR_SIZE_VER0,
    };
    if let Some(attr) = marshal.buffer(Slot::Argument(argument), size as u64, Flow::InOut)? {
        let kind = u32_at(marshal.data(attr), 0);
        if kind >= perf::FIRST_DYNAMIC_TYPE && session.facts.probe_types.contains(&kind) {
            let slot = Slot::Field(attr, perf::ATTR_CONFIG1);
            marshal.string(slot);
            if let Some(path) =
                marshal.block_at(slot).filter(|&it| is_own_program(marshal.data(it)))
            {
                // The upper half of the config is the offset of a USDT semaphore, which no stub has.
                let [config, offset] = [perf::ATTR_CONFIG, perf::ATTR_CONFIG2]
                    .map(|at| u64_at(marshal.data(attr), at));
                marshal.replace_text(path, own_probes::stub_file(session)?);
                let stub = own_probes::add(OwnProbe { offset, is_return: config & 1 != 0 })?;
                marshal.overwrite(attr, perf::ATTR_CONFIG, &(config & 1).to_le_bytes());
                marshal.overwrite(attr, perf::ATTR_CONFIG2, &stub.to_le_bytes());
            }
        }
    }
    Ok(())
}

pub fn ioctl(args: &Args) -> Option<Result<i64>> {
    let (fd, request) = (args[0] as i32, args[1] as u32);
    if sockets::is_interface_query(request) {
        return Some(super::sockets::interface_ioctl(args));
    }
    let for_placeholder = matches!(request.into(), libc::FIOCLEX | libc::FIONCLEX);
    (is_guest(fd) && !for_placeholder).then(|| {
        let session = current::session()?;
        let kind = with_description(&session, fd, |description| description.object.kind())?;
        let argument = perf::ioctl(request).filter(|_| kind == Kind::Perf).ok_or(Errno::NOTTY)?;
        let (mut marshal, slot) = (Marshal::new(libc::SYS_ioctl, &args[..3]), Slot::Argument(2));
        match argument {
            Argument::Value => {}
            Argument::ReadsU64 => _ = marshal.buffer(slot, 8, Flow::In)?,
            Argument::WritesU64 => _ = marshal.buffer(slot, 8, Flow::Out)?,
            Argument::Text => marshal.string(slot),
            Argument::Query => {
                let ids = u64::from(memory::read_u32(args[2])?);
                marshal.buffer(slot, 8 + 4 * ids, Flow::InOut)?;
            }
            Argument::Attr => add_attr(&session, &mut marshal, 2)?,
        }
        forward(&session, &marshal)
    })
}
