//! The iteration counter of a `client spin` process, read from guest RAM without disturbing the
//! guest.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use yagura_testkit::{Guest, Run};

/// The offset of the marker string in the client's counter struct.
const MARKER_OFFSET: usize = 32;

pub struct WorkCounter {
    ram: File,
    offset: u64,
}

/// Seconds, by the clock of `sched status`.
fn now() -> f64 {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap().as_secs_f64()
}

impl WorkCounter {
    /// Starts a spinner. `line` is its name, followed by any other arguments for `client spin`.
    pub fn spin(vm: &Guest, line: &str) -> Self {
        vm.sh(&format!("client spin {line}")).ok();
        let name = line.split(' ').next().unwrap();
        let (ram, mark) = (File::open(vm.ram_file()).unwrap(), format!("tally of {name}\0"));
        let is_marked = |&offset: &u64| {
            let mut start = [0; 64];
            ram.read_exact_at(&mut start, offset).unwrap();
            start[MARKER_OFFSET..].starts_with(mark.as_bytes())
        };
        let pages = (0..ram.metadata().unwrap().len()).step_by(4096);
        let [offset] = pages.filter(is_marked).collect::<Vec<_>>()[..] else {
            panic!("expected exactly one {mark:?} in guest RAM");
        };
        Self { ram, offset }
    }

    pub fn iterations(&self) -> f64 {
        let mut iterations = [0; 8];
        self.ram.read_exact_at(&mut iterations, self.offset).unwrap();
        u64::from_le_bytes(iterations) as f64
    }

    /// Polls for `length`, and returns the start and end of each pause of at least `least` seconds.
    pub fn pauses(&self, length: Duration, least: f64) -> Vec<[f64; 2]> {
        let (end, mut pauses) = (Instant::now() + length, Vec::new());
        let (mut iterations, mut moved) = (self.iterations(), now());
        while Instant::now() < end {
            sleep(Duration::from_micros(200));
            let (latest, time) = (self.iterations(), now());
            if std::mem::replace(&mut iterations, latest) != latest {
                pauses.extend((time - moved >= least).then_some([moved, time]));
                moved = time;
            }
        }
        pauses
    }
}
