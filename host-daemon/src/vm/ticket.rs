//! A tool's permission to be attached to a VM, and what ends it.

use std::future::pending;

use tokio::sync::watch;

#[derive(Clone, Copy)]
pub struct End {
    pub why: &'static str,
    /// Whether the tool may attach again and carry on.
    pub is_resumable: bool,
}

/// It must be returned with `ToolSessions::finish`.
pub struct Ticket {
    pub id: u64,
    pub uses_ram: bool,
    /// An older proxy cannot resume a session, and then every interruption ends it.
    pub can_resume: bool,
    pub(super) revoked: watch::Receiver<&'static str>,
    pub(super) interrupted: watch::Receiver<&'static str>,
    /// `None` if the tool has no use for access to guest RAM.
    pub(super) ram_obstacle: Option<watch::Receiver<Option<&'static str>>>,
}

impl Ticket {
    pub async fn ended(&mut self) -> End {
        let Self { uses_ram, can_resume, revoked, interrupted, ram_obstacle, .. } = self;
        let ram_access_changed = async {
            let Some(obstacle) = ram_obstacle.as_mut().filter(|_| *uses_ram || *can_resume) else {
                return pending().await;
            };
            let changed = obstacle.wait_for(|obstacle| obstacle.is_some() == *uses_ram).await;
            changed.ok().and_then(|why| *why).unwrap_or("the VM's memory can be accessed again")
        };
        let why = tokio::select! {
            biased;
            _ = revoked.changed() => return End { why: *revoked.borrow(), is_resumable: false },
            _ = interrupted.changed() => *interrupted.borrow(),
            why = ram_access_changed => why,
        };
        End { why, is_resumable: *can_resume }
    }
}
