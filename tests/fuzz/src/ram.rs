//! Mutates the words that introspection reads from a real guest's RAM.

use std::collections::BTreeSet;
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, memfd_create};
use yagura_guest_ram::{Access, Extent, GuestAddress, GuestRam, PAGE, Pager, Presence, Region};
use yagura_introspect::linux::Linux;
use yagura_introspect::{
    GuestOs, PageOwners, PageUsage, ProcessControl, ProcessMemory, Processes, Query, Signal,
    SystemLog,
};
use yagura_watchdog::monitor::{Launcher, Monitor, StateFile};
use yagura_watchdog::{Baseline, Isolation, MonitorRequest, Profile};

use crate::Input;

/// The ranges of the file that were read, with one entry for each read.
type ReadTrace = Vec<Range<u64>>;

pub struct Image {
    ram: Arc<GuestRam>,
    os: Arc<Linux>,
    profile: Profile,
    monitor: Mutex<Monitor>,
    /// The reads made while discovering the kernel, and while walking it.
    traces: [Vec<ReadTrace>; 2],
    _file: File,
}

/// Records which pages are read.
#[derive(Default)]
struct ReadRecorder(Mutex<ReadTrace>);

impl Pager for ReadRecorder {
    fn presence(&self, page: u64) -> Presence {
        self.0.lock().unwrap().push(page * PAGE..(page + 1) * PAGE);
        Presence::Resident
    }

    fn fetch(&self, _: Extent, _: Access) -> Result<(), yagura_guest_ram::Error> {
        Ok(())
    }

    fn pin_limit(&self) -> u64 {
        u64::MAX
    }
}

fn new_deadline() -> Instant {
    Instant::now() + Duration::from_secs(3)
}

/// Each query is given an address in RAM, which it uses if it looks at only a part.
const QUERIES: [fn(&Image, u64); 6] = [
    |image, _| {
        for process in image.os.list(new_deadline()).iter().flatten().rev().take(2) {
            let _ = image.os.read_process(process.pid, 0x40_0000, &mut [0; 64], new_deadline());
        }
    },
    |image, _| drop(image.os.lines(new_deadline())),
    |image, at| {
        let _ = image.os.free_runs(GuestAddress(at), 512, new_deadline(), &mut drop);
        let _ = image.os.classify(new_deadline(), &mut drop);
    },
    |image, at| {
        let pages =
            || (0..64).map(|index| GuestAddress((at + index * 97 * PAGE) % image.ram.size()));
        pages().take(4).for_each(|page| drop(image.os.page_users(page, new_deadline())));
        let wanted = yagura_introspect::PageKinds { code: true, anonymous: true };
        let _ = image.os.survey(new_deadline(), &mut |survey| {
            pages().for_each(|page| _ = survey.page_kind(page, wanted, &mut Vec::new()));
            for owner in 0..survey.owners().len().min(8) {
                survey.code(owner).map(|code| survey.read(owner, code.start, &mut [0; 64]));
            }
        });
    },
    |image, _| {
        let (mut meter, mut seen) = (image.os.clone().meter().unwrap(), BTreeSet::new());
        for _ in 0..2 {
            let _ = meter.read(Instant::now(), new_deadline(), true, &mut |activity| {
                if let yagura_introspect::Activity::Seen(one) = activity {
                    seen.insert((one.pid, one.start_ns));
                }
            });
        }
        let (Ok(mailbox), Ok(found)) =
            (image.os.mailbox(), image.os.find_targets(&seen, new_deadline()))
        else {
            return;
        };
        let letters: Vec<_> = found.iter().take(2).map(|&(to, _)| (to, Signal::Stop)).collect();
        // Sending signals writes to RAM, which the next input must not see.
        let frames = mailbox.frames(&Vec::from_iter(letters.iter().map(|(to, _)| *to)));
        let before = frames.iter().filter_map(|frame| {
            let mut page = vec![0; PAGE as usize];
            image
                .ram
                .shared()
                .unwrap()
                .load(frame.checked_mul(PAGE)?, &mut page)
                .ok()
                .map(|()| (frame * PAGE, page))
        });
        let before: Vec<_> = before.collect();
        let _ = (mailbox.is_empty(&image.ram), mailbox.post(&image.ram, &letters));
        before.iter().for_each(|(at, page)| image.ram.shared().unwrap().fill(*at, page).unwrap());
    },
    |image, _| {
        image
            .monitor
            .lock()
            .unwrap()
            .request(MonitorRequest::Pass, Duration::from_secs(60))
            .unwrap()
    },
];

impl Image {
    /// The image that `$YAGURA_FUZZ_RAM` names.
    pub fn shared() -> &'static Self {
        static IMAGE: LazyLock<Image> = LazyLock::new(|| {
            let path =
                std::env::var_os("YAGURA_FUZZ_RAM").expect("`cargo xtask fuzz` names an image");
            Image::copy(path.as_ref())
        });
        &IMAGE
    }

    /// Copies a RAM file, which must have no PCI hole.
    pub fn copy(path: &Path) -> Self {
        let mut file = File::from(memfd_create("image", MemfdFlags::CLOEXEC).unwrap());
        let len = std::io::copy(&mut File::open(path).unwrap(), &mut file).unwrap();
        let all = Region { start: GuestAddress(0), extent: Extent { offset: 0, len } };
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let ram = Arc::new(GuestRam::open(path.as_ref(), vec![all]).unwrap());
        let os = yagura_introspect::discover(&ram, None, Instant::now() + Duration::from_secs(120))
            .and_then(|os| Linux::require(os, "fuzzing"))
            .unwrap();
        let profile = Profile::new(&os, &ram).unwrap();
        let baseline = Baseline::take(&profile, &ram, None).unwrap();
        let launcher =
            Launcher { level: Isolation::Thread, command: || unreachable!(), user_id: 65534 };
        let monitor =
            launcher.start(ram.backing(), baseline.file(), &StateFile::new().unwrap()).unwrap();
        let mut image = Self {
            ram,
            os,
            profile,
            monitor: monitor.into(),
            traces: Default::default(),
            _file: file,
        };

        let discovery = vec![
            image.trace(|| _ = image.os.is_current()),
            image.trace(|| drop(image.os.describe(new_deadline()))),
            image.trace(|| drop(Baseline::take(&image.profile, &image.ram, None))),
        ];
        let query = |query: &fn(&Image, u64)| {
            image.trace(|| (0..8).for_each(|n| query(&image, n * len / 8)))
        };
        let mut walking: Vec<_> = QUERIES[..5].iter().map(query).collect();
        // A monitor maps RAM itself. It reads the processes, and the instructions that may be rewritten.
        let (memory, brief) = (Query::new(&image.ram, new_deadline()), baseline.check_input());
        let place = |address| brief.plan.address_map().tables.translate(&memory, address).ok();
        let sites = brief.sites.iter().filter_map(|site| place(site.address).map(|at| at..at + 1));
        walking.push(
            sites.chain(walking[0].iter().cloned()).chain(discovery[2].iter().cloned()).collect(),
        );
        image.traces = [discovery, walking];
        image
    }

    fn trace(&self, work: impl FnOnce()) -> ReadTrace {
        let recorder = Arc::new(ReadRecorder::default());
        self.ram
            .shared()
            .unwrap()
            .set_pager(Some(Arc::downgrade(&(recorder.clone() as Arc<dyn Pager>))));
        work();
        self.ram.shared().unwrap().set_pager(None);
        let trace = std::mem::take(&mut *recorder.0.lock().unwrap());
        assert!(!trace.is_empty());
        trace
    }

    fn word(&self, at: u64) -> u64 {
        let mut bytes = [0; 8];
        self.ram.shared().unwrap().load(at, &mut bytes).map_or(0, |()| u64::from_le_bytes(bytes))
    }

    /// Most words of a page are zeros that nobody reads, so those are passed over.
    fn pick(&self, trace: &ReadTrace, input: &mut Input) -> u64 {
        let Range { start, end } = trace[(input.u16_as_usize() * trace.len()) >> 16];
        let (words, first) = ((end - start).div_ceil(8), input.u16_as_usize() as u64);
        let mut places = (0..words).map(|index| start + (first + index) % words * 8);
        places.find(|&at| first >> 15 == 1 || self.word(at) != 0).unwrap_or(start)
    }

    fn with_edits(&self, trace: &ReadTrace, mut input: Input, work: impl FnOnce()) {
        const EDGES: [u64; 8] = [0, 1, !0, 1 << 63, !0 >> 1, 0xffff_ffff, 0x7fff_ffff, !0xfff];
        let mut before = Vec::new();
        while !input.0.is_empty() {
            let at = self.pick(trace, &mut input).min(self.ram.size() - 8);
            let (old, how) = (self.word(at), input.byte());
            let new = match how % 5 {
                0 => EDGES[usize::from(how >> 5)],
                1 => old ^ u64::from(input.byte()) << (8 * (how >> 5)),
                2 => old.wrapping_add_signed(8 * i64::from(input.byte() as i8)),
                3 => self.word(self.pick(trace, &mut input)),
                _ => u64::from_le_bytes(input.array()),
            };
            before.push((at, old));
            self.ram.shared().unwrap().fill(at, &new.to_le_bytes()).unwrap();
        }
        work();
        for (at, old) in before.into_iter().rev() {
            self.ram.shared().unwrap().fill(at, &old.to_le_bytes()).unwrap();
        }
    }

    /// VMCOREINFO, kallsyms and BTF, or the tables that a watch's baseline is made from.
    pub fn discover(&self, bytes: &[u8]) {
        let mut input = Input(bytes);
        let part = usize::from(input.byte()) % 3;
        self.with_edits(&self.traces[0][part], input, || {
            if part == 2 {
                return drop(Baseline::take(&self.profile, &self.ram, None));
            }
            let Ok(os) = yagura_introspect::discover(&self.ram, None, new_deadline()) else {
                return;
            };
            let os = Linux::require(os, "fuzzing").unwrap();
            let _ = (os.list(new_deadline()), os.lines(new_deadline()));
            let _ = os.free_runs(GuestAddress(0), 4096, new_deadline(), &mut drop);
            let _ = Profile::new(&os, &self.ram)
                .map(|profile| Baseline::take(&profile, &self.ram, None));
        });
    }

    /// One kind of query, or a watch's pass.
    pub fn walk(&self, bytes: &[u8]) {
        let mut input = Input(bytes);
        let (query, at) = (usize::from(input.byte()) % QUERIES.len(), u64::from(input.byte() % 8));
        self.with_edits(&self.traces[1][query], input, || {
            QUERIES[query](self, at * self.ram.size() / 8)
        });
    }
}
