//! Why a migration failed, worded for the operator.

use std::time::Duration;

use yagura_api::peer::OtherImage;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// From this host's side of a trait. Its message already names the VM.
    #[error(transparent)]
    Host(Box<dyn std::error::Error + Send + Sync>),
    /// With the name of the VM or of the other host.
    #[error("{}", yagura_wire::text::about_vm(.0, .1))]
    Exchange(String, crate::Error),
    #[error("host {host} refused the migration: {why}")]
    Refused { host: String, why: String },
    /// The read-only disk with this index in the offer has other contents on the destination.
    #[error("{refusal}")]
    OtherImage { disk: u32, refusal: Box<Error> },
    #[error(
        "{subject}: timed out after {timeout:?} waiting for {awaited}. Check the daemon's log on \
         both hosts"
    )]
    Timeout { subject: String, timeout: Duration, awaited: &'static str },
    #[error(
        "{cause}. The migration was rolled back from the phase \"{phase}\". Once the cause is \
         fixed, run `yagura migrate` again"
    )]
    RolledBack { cause: Box<Error>, phase: String },
    #[error(
        "{vm}: cannot migrate: {host} could not resume the VM, so it stays on this host. See the \
         daemon's log on the destination"
    )]
    NotResumed { vm: String, host: String },
    #[error(
        "{vm}: cannot migrate: {host} does not know whether its copy of the VM ever ran, and has \
         lost it, so the copy on this host stays paused. If you are sure that the lost copy never \
         wrote to the disks, run `yagura vm resolve {vm} --keep` to resume this one. Otherwise \
         run `yagura vm resolve {vm} --discard`, and boot the VM afresh (this undefines a libvirt \
         domain, so save its XML first)"
    )]
    InDoubt { vm: String, host: String },
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// A failure in sending `vm` to `host`, which may be that host's refusal.
    pub fn sending(vm: &str, host: &str, error: crate::Error) -> Self {
        match error {
            crate::Error::Refused(why) => Self::Refused { host: host.into(), why },
            crate::Error::OtherImage(OtherImage { disk, why }) => {
                Self::OtherImage { disk, refusal: Self::Refused { host: host.into(), why }.into() }
            }
            error => Self::Exchange(vm.into(), error),
        }
    }
}
