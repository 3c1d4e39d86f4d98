//! Classifies pages by the guest kernel's records, as page numbers in the RAM file.

use std::sync::Arc;
use std::time::{Duration, Instant};

use yagura_guest_ram::{GuestAddress, GuestRam, with_read_cache};
use yagura_introspect::{GuestOs, PageClass, PageRun, PageUsage};

use crate::bitmap::Bitmap;

const PAGE: u64 = crate::PAGE as u64;

/// The kernel's records of this many pages take up 8 MiB.
const SWEEP: u64 = 128 << 10;

/// Pages count as in use if the scan cannot classify them, or times out.
pub struct PageScanner {
    pub ram: Arc<GuestRam>,
    pub os: Option<Arc<dyn GuestOs>>,
}

impl PageScanner {
    pub fn empty(&self) -> Bitmap {
        Bitmap::new(self.ram.size() / PAGE)
    }

    fn deadline(&self) -> Instant {
        Instant::now() + Duration::from_secs(5 + (self.ram.size() >> 30))
    }

    fn add(&self, set: &mut Bitmap, run: PageRun) {
        if let Ok(extent) = self.ram.extent(run.start, run.pages * PAGE) {
            set.add_run(extent.pages());
        }
    }

    fn usage(&self) -> Option<&dyn PageUsage> {
        self.os.as_deref().filter(|os| os.is_current())?.page_usage().ok()
    }

    /// The kernel's own pages and all code, which the guest needs for almost anything.
    pub fn essential(&self) -> Bitmap {
        let mut essential = self.empty();
        if let Some(usage) = self.usage() {
            let mut reached = self.sweeper();
            let mut visit = |run: PageRun| {
                reached(run.start);
                if matches!(
                    run.class,
                    PageClass::Kernel | PageClass::KernelCode | PageClass::UserCode
                ) {
                    self.add(&mut essential, run);
                }
            };
            let _ = with_read_cache(|| usage.classify(self.deadline(), &mut visit));
        }
        essential
    }

    /// Those of `pages` whose contents do not matter. The kernel's records of scattered pages stay
    /// mapped, at 1.6% of their size, so that the last scan, with the guest paused, takes no
    /// faults.
    pub fn free(&self, pages: &Bitmap) -> Bitmap {
        with_read_cache(|| self.find_free(pages, |_| {}))
    }

    /// Like [`Self::free`], for so many pages that keeping their records mapped would bloat the
    /// daemon.
    pub fn sweep_free(&self, pages: &Bitmap) -> Bitmap {
        let free = with_read_cache(|| self.find_free(pages, self.sweeper()));
        self.ram.end_sweep();
        free
    }

    /// Returns a callback for each address that the scan reaches, which keeps only the latest
    /// records mapped.
    fn sweeper(&self) -> impl FnMut(GuestAddress) {
        let mut stretch = 0;
        move |address| {
            let now = address.0 / PAGE / SWEEP;
            if std::mem::replace(&mut stretch, now) != now {
                self.ram.end_sweep();
            }
        }
    }

    fn find_free(&self, pages: &Bitmap, mut reached: impl FnMut(GuestAddress)) -> Bitmap {
        let (mut free, deadline) = (self.empty(), self.deadline());
        let Some(usage) = self.usage().filter(|usage| usage.ignores_free_pages()) else {
            return free;
        };
        for run in pages.runs() {
            for region in self.ram.regions() {
                let within = region.extent.pages();
                let end = run.end.min(within.end);
                for start in (run.start.max(within.start)..end).step_by(SWEEP as usize) {
                    let address = GuestAddress(region.start.0 + (start - within.start) * PAGE);
                    reached(address);
                    let _ =
                        usage.free_runs(address, SWEEP.min(end - start), deadline, &mut |run| {
                            self.add(&mut free, run)
                        });
                }
            }
        }
        free
    }
}
