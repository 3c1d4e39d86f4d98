//! A fake guest proxy that sends invalid responses to a real daemon and a real shim.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use yagura_testkit::{Run, eventually};
use yagura_wire::frame::{self, MAX_FRAME};
use yagura_wire::link::{Hello, Purpose, Welcome};
use yagura_wire::queue::QUEUE_BYTES;
use yagura_wire::session::request::Op;
use yagura_wire::session::{Facts, Frames, Patch, Request, Response};
use yagura_wire::{PAGE, tcp};

use crate::sched::wait_until_held;
use crate::{assert_contains, new_lab, with_test_tools};

const KEY: &str = "a key that is long enough";
/// The size of the buffer that `uname` fills.
const UTSNAME_SIZE: usize = 390;
const QUEUE_FRAME: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Misbehavior {
    None,
    FramesOutsideRam,
    PatchPastTheEnd,
    PatchOfUnknownBlock,
    HugeFrame,
    ShortFrame,
    CorruptQueue,
    Silence,
    Flood,
}

fn serve(stream: TcpStream, now: &Mutex<Misbehavior>) -> Result<(), Box<dyn std::error::Error>> {
    let misbehavior = *now.lock().unwrap();
    let challenge = tcp::send_challenge(&stream)?;
    let mut stream = tcp::guest_handshake(stream, KEY.as_bytes(), challenge)?;
    let purpose = frame::read::<Hello>(&stream, MAX_FRAME)?.purpose();
    if purpose == Purpose::Control {
        let mut welcome = Welcome { oldest_version: 1, newest_version: 1, ..Welcome::default() };
        frame::write(&stream, &welcome)?;
        welcome.sessions = (0..100_000).collect();
        let flood = frame::encode(&welcome);
        loop {
            let is_on = *now.lock().unwrap() == Misbehavior::Flood;
            if is_on { stream.write_all(&flood)? } else { thread::sleep(Duration::from_millis(50)) }
        }
    }
    loop {
        if purpose != Purpose::Calls
            || matches!(misbehavior, Misbehavior::Silence | Misbehavior::Flood)
        {
            break;
        }
        let patched = |block, len| {
            let data = (0..len).map(|at| if at % 65 == 64 { 0 } else { b'x' }).collect();
            frame::encode(&Response {
                patches: vec![Patch { block, offset: 0, data }],
                ..Response::default()
            })
        };
        let answer = match (frame::read::<Request>(&stream, MAX_FRAME)?.op, misbehavior) {
            (Some(Op::Start(_)), _) => {
                let frames =
                    |first| Frames { first: vec![first], count: vec![(QUEUE_BYTES / PAGE) as u32] };
                let frames = match misbehavior {
                    Misbehavior::FramesOutsideRam => Some(frames(1 << 40)),
                    Misbehavior::CorruptQueue => Some(frames(QUEUE_FRAME)),
                    _ => None,
                };
                let facts = Some(Facts { possible_cpus: "0".into(), ..Facts::default() });
                frame::encode(&Response { facts, frames, ..Response::default() })
            }
            (Some(Op::UseQueue(_)), _) => break,
            (_, Misbehavior::PatchPastTheEnd) => patched(0, UTSNAME_SIZE + 1),
            (_, Misbehavior::PatchOfUnknownBlock) => patched(7, 1),
            (_, Misbehavior::HugeFrame) => vec![0x7f; 4],
            (_, Misbehavior::ShortFrame) => {
                return Ok(stream.write_all(&patched(0, UTSNAME_SIZE)[..100])?);
            }
            _ => patched(0, UTSNAME_SIZE),
        };
        stream.write_all(&answer)?;
    }
    Ok(io::copy(&mut Read::by_ref(&mut stream), &mut io::sink()).map(drop)?)
}

#[test]
fn invalid_proxy_responses_fail_the_call_without_crashing_the_tool_or_daemon() {
    let lab = new_lab();
    let honest = lab.up("honest", &with_test_tools("--memory 256M"));
    let (listener, misbehavior) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(Misbehavior::None)));
    let (file, address, shared) =
        (lab.scratch().join("liar.toml"), listener.local_addr().unwrap(), misbehavior.clone());
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let shared = shared.clone();
            thread::spawn(move || drop(serve(stream, &shared)));
        }
    });
    fs::write(lab.scratch().join("key"), KEY).unwrap();
    fs::write(lab.scratch().join("blank"), [0; PAGE]).unwrap();
    fs::write(&file, format!("memory = '64M'\naccel = 'tcg'\nlink = {{ kind = 'tcp', address = '{address}', key = 'key' }}\ndisk = [{{ path = 'blank', format = 'raw' }}]")).unwrap();
    lab.yagura("vm start").arg(file).ok();
    let malicious = lab.guest("liar");
    File::options()
        .write(true)
        .open(malicious.ram_file())
        .unwrap()
        .write_all_at(&[0x7f; QUEUE_BYTES], QUEUE_FRAME * PAGE as u64)
        .unwrap();

    let run_uname = |now| {
        *misbehavior.lock().unwrap() = now;
        lab.yagura("bpf liar --no-sandbox -- uname -r").start()
    };
    for harmless in [Misbehavior::None, Misbehavior::FramesOutsideRam] {
        assert_eq!(run_uname(harmless).succeeds().trim(), "x".repeat(64));
    }
    assert_contains(fs::read_to_string(lab.dir().join("a/daemon.log")).unwrap(), "refused frames");
    for misbehavior in [
        Misbehavior::PatchPastTheEnd,
        Misbehavior::PatchOfUnknownBlock,
        Misbehavior::HugeFrame,
        Misbehavior::ShortFrame,
        Misbehavior::CorruptQueue,
    ] {
        let (status, output, errors) = run_uname(misbehavior).finish();
        assert!(
            status.code() == Some(1) && output.is_empty() && errors.starts_with("yagura: liar"),
            "{misbehavior:?}: {status} {errors}"
        );
    }

    let waiting: Vec<_> = (0..256).map(|_| run_uname(Misbehavior::Silence)).collect();
    eventually("all tools are attached", || malicious.show()["proxy"]["tools"] == waiting.len());
    assert_contains(
        run_uname(Misbehavior::Flood).fails(),
        "256 processes are attached to the VM, which is the limit",
    );
    honest.sh("client spin job").ok();
    lab.yagura("hold honest job").ok();
    wait_until_held(&honest, "job");
    assert_eq!(lab.yagura("bpf honest -- uname -n").ok(), "honest\n");
    assert_contains(honest.yagura("ps honest").ok(), "kthreadd");
    lab.yagura("vm stop liar --force").ok();
    waiting.into_iter().for_each(|mut tool| assert_contains(tool.fails(), "yagura: liar"));
}
