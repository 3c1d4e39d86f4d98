//! The destination's side of the conversation with the source.

use std::path::PathBuf;
use std::time::Duration;

use yagura_api::channel;
use yagura_api::peer::reply::Reply;
use yagura_api::peer::request::Request;
use yagura_api::peer::{
    self, Capacity, Compare, DeviceState, Digests, ImageData, JoinDisk, Load, Missing, Offer,
    OtherImage, Verdict,
};

use super::error::{Error, Result};
use super::host::{Host, MigratingVm};
use super::journal::{Incoming, Journal};
use super::link::Link;
use super::phase::DestinationPhase;
use super::verdict::{advance, finish_later};

/// For how long a source that is still connected may send nothing.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
const SOURCE: &str = "the source";

/// A host that accepts migrations.
pub trait Destination: Host {
    type Reception: Reception;

    /// Refuses a VM that cannot run on this host. It changes nothing.
    fn check_offer(&self, offer: &Offer, link: &Self::Link) -> Result<Self::Reception>;

    fn capacity(&self) -> Result<Capacity>;

    /// Serves a connection that carries pages. Returns it if no such migration is in progress.
    fn receive_pages(&self, id: &str, link: Self::Link) -> Option<Self::Link>;

    /// Likewise for a connection that carries a disk. It sends the answer itself.
    fn receive_disk(&self, join: &JoinDisk, link: Self::Link) -> Option<Self::Link>;
}

/// Receives one VM's disks, memory and devices. The methods are called in this order. Once it is
/// dropped, no connection changes the VM's memory or disks any more. If that is before
/// [`Self::load`], its files are discarded, since an abort may have overtaken their creation.
pub trait Reception {
    /// The indexes of the offer's read-only disks of which this host has its own copies.
    fn disks_to_compare(&self) -> Vec<u32>;

    /// Returns the digests of those disks, and how long the source may take to compute its own.
    fn digests(&self) -> Result<(Digests, Duration)>;

    /// The error for a disk, by its index in the offer, whose digests differ.
    fn disk_mismatch(&self, disk: u32) -> Error;

    /// The indexes of the offer's disks that must be copied, and the files for [`Incoming::files`].
    fn missing_disks(&self) -> (Vec<u32>, Vec<PathBuf>);

    fn add_image_data(&mut self, data: ImageData) -> Result<()>;

    /// Creates the missing disks, and starts a hypervisor that waits for the VM, with a record that
    /// names the migration. Returns the answer to the offer.
    fn start(&mut self) -> Result<Reply>;

    /// For how long no page, and no part of a disk, has arrived.
    fn idle_time(&self) -> Duration;

    fn add_baseline(&mut self, piece: &[u8]) -> Result<()>;

    fn add_device_state(&mut self, piece: DeviceState) -> Result<()>;

    /// Stops accepting pages, syncs the disks, and loads the devices. The guest stays paused.
    fn load(self, load: Load) -> Result<()>;
}

/// Serves one connection from another daemon. An error has already been sent to that daemon.
pub fn serve_peer<D: Destination>(host: &D, mut link: D::Link) -> Result<()> {
    let outcome = match receive_request(&mut link) {
        Ok(Request::Offer(offer)) => validate_id(&offer.id).and_then(|id| {
            receive_vm(host, &offer, &mut link)
                .and_then(|verdict| handle_verdict(host, &verdict, &mut link))
                .inspect_err(|_| finish_later(host, id))
        }),
        Ok(Request::Verdict(verdict)) => validate_id(&verdict.id).and_then(|id| {
            handle_verdict(host, &verdict, &mut link).inspect_err(|_| finish_later(host, id))
        }),
        Ok(Request::Join(id)) => {
            let Some(unused) = host.receive_pages(&id, link) else { return Ok(()) };
            link = unused;
            Err(violation("no migration with that id is in progress"))
        }
        Ok(Request::JoinDisk(join)) => {
            let Some(unused) = host.receive_disk(&join, link) else { return Ok(()) };
            link = unused;
            Err(violation("no migration with that id is waiting for that disk"))
        }
        Ok(Request::Capacity(_)) => {
            host.capacity().and_then(|capacity| reply(&mut link, Reply::Capacity(capacity)))
        }
        Ok(_) => Err(violation("unexpected first request on a connection")),
        // `doctor` only tests whether its connection is accepted.
        Err(Error::Exchange(_, crate::Error::Link(channel::Error::Closed))) => return Ok(()),
        Err(error) => Err(error),
    };
    let refusal = |error: &Error| match *error {
        Error::OtherImage { disk, .. } => {
            Reply::OtherImage(OtherImage { disk, why: error.to_string() })
        }
        _ => Reply::Refused(error.to_string()),
    };
    outcome.inspect_err(|error| _ = reply(&mut link, refusal(error)))
}

/// Receives the VM's memory and devices, and returns the source's verdict.
fn receive_vm<D: Destination>(host: &D, offer: &Offer, link: &mut D::Link) -> Result<Verdict> {
    let mut reception = host.check_offer(offer, link)?;
    compare_disks(&reception, link)?;
    let (missing, files) = reception.missing_disks();
    let entry = Incoming {
        phase: DestinationPhase::Receiving,
        resume: false,
        epoch: 0,
        boot: host.boot_id(),
        files,
    };
    host.journal().save(&offer.id, &entry)?;
    if !missing.is_empty() {
        reply(link, Reply::Missing(Missing { disks: missing }))?;
        receive_images(&mut reception, link)?;
    }
    reply(link, reception.start()?)?;

    let timeout = IDLE_TIMEOUT.saturating_add(Duration::from_millis(offer.observe_ms));
    let load = loop {
        let awaited = "pages or the state of the devices";
        match request_within(link, timeout, awaited, || reception.idle_time())? {
            Request::Baseline(piece) => reception.add_baseline(&piece)?,
            Request::DeviceState(piece) => reception.add_device_state(piece)?,
            Request::Load(load) => break load,
            _ => return Err(violation("expected the state of the devices")),
        }
    };
    let Load { resume, epoch, .. } = load;
    reception.load(load)?;
    host.exclusively(&offer.id, || become_ready(host, &offer.id, resume, epoch))?;
    reply(link, Reply::Ok(true))?;

    match request_within(link, IDLE_TIMEOUT, "the decision to commit or abort", || Duration::MAX)? {
        Request::Verdict(verdict) => Ok(verdict),
        _ => Err(violation("expected the decision to commit or abort")),
    }
}

fn compare_disks(reception: &impl Reception, link: &mut impl Link) -> Result<()> {
    let disks = reception.disks_to_compare();
    if disks.is_empty() {
        return Ok(());
    }
    reply(link, Reply::Compare(Compare { disks: disks.clone() }))?;
    let ((ours, digest_timeout), awaited) =
        (reception.digests()?, "the digests of the read-only images");
    let request = request_within(link, IDLE_TIMEOUT + digest_timeout, awaited, || Duration::MAX)?;
    let Request::Digests(theirs) = request else {
        return Err(violation("expected the digests of the read-only images"));
    };
    match (0..disks.len()).find(|&index| theirs.sha256.get(index) != ours.sha256.get(index)) {
        Some(index) => Err(reception.disk_mismatch(disks[index])),
        None => Ok(()),
    }
}

fn receive_images(reception: &mut impl Reception, link: &mut impl Link) -> Result<()> {
    loop {
        match request_within(link, IDLE_TIMEOUT, "the read-only images", || Duration::MAX)? {
            Request::ImageData(data) => reception.add_image_data(data)?,
            Request::Flush(_) => return Ok(()),
            _ => return Err(violation("expected the read-only images")),
        }
    }
}

/// Fails if an abort has arrived on another connection meanwhile, or the VM has been stopped.
fn become_ready(host: &impl Host, id: &str, resume: bool, epoch: u32) -> Result<()> {
    let entry = host.journal().load::<Incoming>(id)?;
    let entry = entry.filter(|entry| entry.phase == DestinationPhase::Receiving);
    let Some((entry, vm)) = entry.zip(host.migrating_vm(id)?) else {
        let why = "it has already discarded the incoming VM. See its daemon's log for the cause";
        return Err(Error::Host(why.into()));
    };
    if resume {
        vm.record_pause()?;
    }
    host.journal().save(id, &Incoming { phase: DestinationPhase::Ready, epoch, ..entry })
}

fn handle_verdict(host: &impl Host, verdict: &Verdict, link: &mut impl Link) -> Result<()> {
    let id = validate_id(&verdict.id)?;
    // The source is answered as soon as the guest runs, and may be gone by then.
    let mut answered = Ok(());
    let answer = |state: peer::Fate| answered = reply(link, Reply::Fate(state.into()));
    advance(host, id, |phase| phase.after_verdict(verdict.commit), answer)?;
    answered?;
    let awaited = "confirmation that the migration is finished";
    if let Request::Done(_) = request_within(link, IDLE_TIMEOUT, awaited, || Duration::MAX)? {
        host.exclusively(id, || host.journal().remove::<Incoming>(id));
    }
    reply(link, Reply::Ok(true))
}

/// Validates a migration id, which is used as a file name.
fn validate_id(id: &str) -> Result<&str> {
    let is_valid = (1..=64).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_valid.then_some(id).ok_or(violation("the migration id is not 1 to 64 hexadecimal digits"))
}

fn violation(what: &'static str) -> Error {
    Error::Exchange(SOURCE.into(), crate::Error::Protocol(what))
}

fn link_error(error: channel::Error) -> Error {
    Error::Exchange(SOURCE.into(), error.into())
}

fn reply(link: &mut impl Link, reply: Reply) -> Result<()> {
    link.send(&peer::Reply { reply: Some(reply) }, &[]).map_err(link_error)
}

fn receive_request(link: &mut impl Link) -> Result<Request> {
    let request = link.receive::<peer::Request>().map_err(link_error)?;
    request.request.ok_or(violation("unknown request"))
}

/// Waits for the source's next request, for as long as `idle_time` stays below the timeout.
fn request_within(
    link: &mut impl Link,
    timeout: Duration,
    awaited: &'static str,
    idle_time: impl Fn() -> Duration,
) -> Result<Request> {
    const STEP: Duration = Duration::from_secs(1);
    let mut waited = Duration::ZERO;
    while !link.has_message_within(STEP) {
        waited += STEP;
        if waited.min(idle_time()) > timeout {
            return Err(Error::Timeout { subject: SOURCE.into(), timeout, awaited });
        }
    }
    receive_request(link)
}
