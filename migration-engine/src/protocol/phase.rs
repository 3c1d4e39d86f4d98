//! Decides which host may run the VM. Each side records its phase in its journal before it acts on
//! it.
//!
//! ```text
//! source       Copying -> Stopped ==COMMIT==> Committed --Running--> Gone
//!                 `----------+--> Aborted <------'--Dropped
//! destination  Receiving -> Ready --commit--> Running
//!                 `----------+--> Dropped
//! ```
//!
//! The source alone decides, and repeats its verdict until it is answered. From `Ready` on the
//! destination only waits. The source keeps its stopped copy until it hears that the other runs.

use serde::{Deserialize, Serialize};

/// What the destination reports of its copy of the VM.
pub type DestinationState = yagura_api::peer::Fate;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum SourcePhase {
    Copying,
    /// The VM may be paused, and the destination may be ready.
    Stopped,
    Committed,
    Aborted,
    Gone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum DestinationPhase {
    Receiving,
    Ready,
    Running,
    Dropped,
}

impl SourcePhase {
    /// After a cancel, an error, a lost link or a crash.
    pub fn interrupted(self) -> Self {
        match self {
            Self::Copying | Self::Stopped => Self::Aborted,
            decided => decided,
        }
    }

    /// What to tell the destination: whether to run its copy.
    pub fn verdict(self) -> Option<bool> {
        match self {
            Self::Copying | Self::Stopped => None,
            Self::Committed | Self::Gone => Some(true),
            Self::Aborted => Some(false),
        }
    }

    pub fn after_reply(self, fate: DestinationState) -> Self {
        match (self, fate) {
            (Self::Committed, DestinationState::Running) => Self::Gone,
            (Self::Committed, DestinationState::Dropped) => Self::Aborted,
            (phase, _) => phase,
        }
    }

    /// Whether the VM, and so its stored pages, are certainly this side's.
    pub fn owns_vm(self) -> bool {
        !matches!(self, Self::Committed | Self::Gone)
    }
}

impl DestinationPhase {
    /// After a lost link or a crash.
    pub fn interrupted(self) -> Self {
        if self == Self::Receiving { Self::Dropped } else { self }
    }

    /// After its QEMU has ended.
    pub fn after_qemu_exit(self) -> Self {
        if self == Self::Running { self } else { Self::Dropped }
    }

    pub fn after_verdict(self, commit: bool) -> Self {
        match (self, commit) {
            (Self::Ready, true) | (Self::Running, _) => Self::Running,
            _ => Self::Dropped,
        }
    }

    pub fn state(self) -> DestinationState {
        match self {
            Self::Running => DestinationState::Running,
            Self::Dropped => DestinationState::Dropped,
            Self::Receiving | Self::Ready => DestinationState::Unknown,
        }
    }

    pub fn owns_vm(self) -> bool {
        self == Self::Running
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    /// Messages stay in flight for ever, so that each can be lost, late or repeated.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    struct World {
        source: SourcePhase,
        destination: DestinationPhase,
        ready: bool,
        verdicts: [bool; 2],
        fates: [bool; 3],
    }

    fn successors(world: World) -> Vec<World> {
        let World { source, destination, .. } = world;
        let mut next = vec![
            World { source: source.interrupted(), ..world },
            World { destination: destination.interrupted(), ..world },
            World { destination: destination.after_qemu_exit(), ..world },
        ];
        if source == SourcePhase::Copying {
            next.push(World { source: SourcePhase::Stopped, ..world });
        }
        if source != SourcePhase::Copying && destination == DestinationPhase::Receiving {
            next.push(World { destination: DestinationPhase::Ready, ready: true, ..world });
        }
        if source == SourcePhase::Stopped && world.ready {
            next.push(World { source: SourcePhase::Committed, ..world });
        }
        if let Some(commit) = source.verdict() {
            let mut sent = world;
            sent.verdicts[usize::from(commit)] = true;
            next.push(sent);
        }
        for commit in
            [false, true].into_iter().filter(|&commit| world.verdicts[usize::from(commit)])
        {
            let mut told = World { destination: destination.after_verdict(commit), ..world };
            told.fates[told.destination.state() as usize] = true;
            next.push(told);
        }
        let fates =
            [DestinationState::Unknown, DestinationState::Running, DestinationState::Dropped]
                .into_iter();
        let fates = fates.filter(|&fate| world.fates[fate as usize]);
        next.extend(fates.map(|fate| World { source: source.after_reply(fate), ..world }));
        next
    }

    #[test]
    fn at_most_one_host_runs_the_vm_and_exactly_one_after_reconnecting() {
        let (source, destination) = (SourcePhase::Copying, DestinationPhase::Receiving);
        let mut pending = vec![World {
            source,
            destination,
            ready: false,
            verdicts: [false; 2],
            fates: [false; 3],
        }];
        let mut seen = HashSet::new();
        while let Some(world) = pending.pop() {
            assert!(!(world.source.owns_vm() && world.destination.owns_vm()), "{world:?}");
            let source = world.source.interrupted();
            let destination = world.destination.after_verdict(source.verdict().unwrap());
            assert!(
                source.after_reply(destination.state()).owns_vm() != destination.owns_vm(),
                "{world:?}"
            );
            pending.extend(successors(world).into_iter().filter(|&next| seen.insert(next)));
        }
        assert!(seen.iter().any(|world| world.source == SourcePhase::Gone));
    }
}
