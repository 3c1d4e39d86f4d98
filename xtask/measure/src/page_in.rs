//! Times a page-in through the real pager and store, against a bare fault and a bare TCP round
//! trip.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result};
use memmap2::MmapRaw;
use rustix::event::{PollFd, PollFlags, poll};
use yagura_api::identity::Identity;
use yagura_guest_ram::{Extent, GuestAddress, GuestRam, Mode, Region, Uffd, split_marker};
use yagura_migration::pager::{MIN_KEEP_BYTES, Pager, Parts, Split};
use yagura_migration::policy::Protect;
use yagura_migration::{PAGE, PageClassifier, Secret, Stores, Table, random_name};
use yagura_page_store::Remote;

const PAGES: u64 = 64 << 10;
const BLOCKS: usize = 40;
const BLOCK: usize = 500;

/// A RAM file, mapped here as QEMU would map it.
fn memory(path: &Path) -> Result<(MmapRaw, Uffd)> {
    yagura_guest_ram::create_file(path, PAGES * PAGE as u64)?;
    let map = MmapRaw::map_raw(&File::options().read(true).write(true).open(path)?)?;
    let uffd = Uffd::for_mapping(&map).context("cannot create a userfaultfd. Run this as root.")?;
    Ok((map, uffd))
}

fn first_byte(map: &MmapRaw, page: u64) -> *mut u8 {
    map.as_mut_ptr().wrapping_add(page as usize * PAGE)
}

fn read(map: &MmapRaw, page: u64) {
    // SAFETY: within the mapping.
    assert_eq!(unsafe { first_byte(map, page).read_volatile() }, 1);
}

/// The server for the bare round trip. Like a store, it runs in its own process.
pub fn echo() -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    println!("{}", listener.local_addr()?);
    let (mut socket, _) = listener.accept()?;
    socket.set_nodelay(true)?;
    while socket.read_exact(&mut [0; 16]).is_ok() {
        socket.write_all(&[1; PAGE])?;
    }
    Ok(())
}

pub fn run(store: &str, identity: &Path) -> Result<()> {
    let dir = tempfile::tempdir_in("/dev/shm")?;

    let (path, space) = (dir.path().join("paged"), random_name());
    let (paged, uffd) = memory(&path)?;
    let ram = Arc::new(GuestRam::open(
        &path,
        vec![Region { start: GuestAddress(0), extent: Extent::of(0..PAGES) }],
    )?);
    let remote = Arc::new(Remote::new(store, &Identity::load(identity)?));
    let stores = || Stores::new(&space, vec![Some((store.into(), remote.clone()))], 1);
    stores()?.reserve(|_| Some(PAGES))?;
    let split = Split {
        drained: Vec::new(),
        space: space.clone(),
        stores: vec![],
        replicas: 1,
        keep_bytes: MIN_KEEP_BYTES,
        protect: Protect::All,
        random_eviction: false,
    };
    let table = Table::create(&split_marker(&path), PAGES, &Secret::random(), 0)?;
    let pager = Pager::new(
        &split,
        Parts {
            file: ram.shared()?.clone(),
            uffd,
            pid: std::process::id(),
            table,
            stores: stores()?,
            threads: 4,
        },
    )?;
    pager.start_evicting(0, PageClassifier::new(Protect::All, ram).into(), Box::new(NoDevices))?;
    // SAFETY: within the mapping.
    (0..PAGES).for_each(|page| unsafe { first_byte(&paged, page).write_volatile(1) });
    (0..PAGES).for_each(|page| read(&paged, page));

    let (bare, uffd) = memory(&dir.path().join("bare"))?;
    uffd.register(Mode::Page)?;
    thread::spawn(move || {
        let mut faults = Vec::new();
        while poll(&mut [PollFd::new(&uffd, PollFlags::IN)], None).is_ok() {
            uffd.read(&mut faults);
            faults.drain(..).for_each(|fault| _ = uffd.copy(fault.page, &[1; PAGE], false));
        }
    });

    let mut server =
        Command::new(env::current_exe()?).arg("echo").stdout(Stdio::piped()).spawn()?;
    let address = BufReader::new(server.stdout.take().context("no pipe")?)
        .lines()
        .next()
        .context("no address")??;
    let mut socket = TcpStream::connect(address)?;
    socket.set_nodelay(true)?;

    // Read each page once, in random order, so that none is read ahead or is still resident from
    // the reads above.
    let mut pages: Vec<u64> = (0..PAGES / 4 * 3).step_by(2).collect();
    fastrand::shuffle(&mut pages);
    let mut times: [Vec<Duration>; 3] = Default::default();
    for block in pages.chunks(BLOCK).take(BLOCKS) {
        for (kind, times) in times.iter_mut().enumerate() {
            for &page in block {
                let started = Instant::now();
                match kind {
                    0 => read(&paged, page),
                    1 => read(&bare, page),
                    _ => socket
                        .write_all(&[0; 16])
                        .and_then(|()| socket.read_exact(&mut [0; PAGE]))?,
                }
                times.push(started.elapsed());
            }
        }
    }
    drop(socket);
    server.wait()?;
    stores()?.forget()?;
    for (name, times) in ["page-in", "fault", "round trip"].into_iter().zip(times) {
        println!("{name} {}", crate::median(times));
    }
    Ok(())
}

/// Only this process's own threads write to the memory.
struct NoDevices;

impl yagura_migration::Drain for NoDevices {
    fn is_needed(&self) -> yagura_migration::Result<bool> {
        Ok(false)
    }

    fn wait(&self) -> yagura_migration::Result<()> {
        Ok(())
    }
}
