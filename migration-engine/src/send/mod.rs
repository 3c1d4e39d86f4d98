//! Pre-copy: the source's end of the page streams.
//!
//! A [`Sender`] tracks and reads a shared RAM file itself. For any other RAM, a [`StreamSender`] takes
//! the pages from the hypervisor's own migration stream. Both leave out a page that the guest calls
//! free, which must still be free when the VM has stopped. Pages go to the main host in the order of
//! their rank until it is full, and the rest to stores.

mod batches;
mod checksums;
mod free;
mod pace;
mod router;
mod stream;
mod streamed;
mod tracked;

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use yagura_guest_ram::GuestRam;
use yagura_introspect::GuestOs;

use self::free::PageScanner;
use self::pace::bytes;
pub use self::router::Route;
pub use self::streamed::{StreamSender, StreamSource};
pub use self::tracked::{EssentialPages, Sender, Tracking, Unconfirmed};
use crate::bitmap::Bitmap;
use crate::pager::Pager;
use crate::{IoContext, PAGE, Result};

/// What pre-copy needs of the VM.
pub trait Machine: Sync {
    /// Keeps the vCPUs from running for a while.
    fn pause_vcpus(&self, time: Duration) -> Result<()>;

    /// Returns once the host itself no longer writes to guest memory.
    fn quiesce(&self) -> Result<()>;

    /// Whether the first vCPU, which is the one that would be starting another, runs this system.
    fn runs(&self, os: &dyn GuestOs) -> bool;
}

/// How many bytes of a VM's memory are in use, and how many more were used and are free.
pub fn estimate(
    ram: Arc<GuestRam>,
    os: Option<Arc<dyn GuestOs>>,
    pager: Option<&Pager>,
) -> Result<(u64, u64)> {
    let touched = touched(&ram, pager)?;
    let free = PageScanner { ram, os }.sweep_free(&touched).count();
    Ok((bytes(touched.count() - free), bytes(free)))
}

fn touched(ram: &GuestRam, pager: Option<&Pager>) -> Result<Bitmap> {
    if let Some(pager) = pager {
        return Ok(pager.touched());
    }
    let mut touched = Bitmap::new(ram.size() / PAGE as u64);
    ram.backing().touched(|run| touched.add_run(run))?;
    Ok(touched)
}

/// Runs `copy`, which can set the share of the time in which the vCPUs run. Setting it returns false
/// if throttling has failed.
fn with_throttle(
    machine: &dyn Machine,
    copy: impl FnOnce(&dyn Fn(f64) -> bool) -> Result<()>,
) -> Result<()> {
    thread::scope(|scope| {
        let (throttle, shares) = mpsc::channel();
        let throttler = thread::Builder::new().name("throttle".into());
        let throttler = throttler
            .spawn_scoped(scope, move || throttle_by(&shares, machine))
            .io_context("start a thread")?;
        let copied = copy(&move |share| throttle.send(share).is_ok());
        throttler.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(copied)
    })
}

/// Lets the vCPUs run for the latest share of the time, until the sender of `shares` is dropped.
fn throttle_by(shares: &mpsc::Receiver<f64>, machine: &dyn Machine) -> Result<()> {
    let Ok(mut share) = shares.recv() else { return Ok(()) };
    loop {
        let (on, off) = pace::duty(share);
        machine.pause_vcpus(off)?;
        match shares.recv_timeout(on) {
            Ok(next) => share = shares.try_iter().last().unwrap_or(next),
            Err(mpsc::RecvTimeoutError::Timeout) => {}
            Err(mpsc::RecvTimeoutError::Disconnected) => return Ok(()),
        }
    }
}
