//! How far a guest's clocks are ahead of the host's.

use rustix::time::{ClockId, clock_gettime};
use yagura_api::Clocks;
use yagura_guest_link::Link;

/// The guest's reading ages while its reply is in transit, so the offsets are too small by that
/// latency.
pub async fn compare(link: &Link) -> Option<Clocks> {
    let welcome = Some(link.confirm().await).filter(|welcome| welcome.boottime_ns > 0)?;
    let offset = |theirs: u64, clock| {
        let ours = clock_gettime(clock);
        Some(i64::try_from(theirs).ok()? - (ours.tv_sec * 1_000_000_000 + ours.tv_nsec))
    };
    Some(Clocks {
        monotonic_ns: offset(welcome.monotonic_ns, ClockId::Monotonic)?,
        boottime_ns: offset(welcome.boottime_ns, ClockId::Boottime)?,
        realtime_ns: offset(welcome.realtime_ns, ClockId::Realtime)?,
    })
}
