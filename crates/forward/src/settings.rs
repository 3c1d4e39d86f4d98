//! Settings from the environment. `yagura bpf` sets them, and so can a user who preloads the shim
//! directly.

use std::env;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::OnceLock;

use yagura_wire::endpoints;
use yagura_wire::tables::paths;

pub mod names {
    pub const VM: &str = "YAGURA_VM";
    /// If set to 1, the tool gets no access to guest RAM.
    pub const COPY: &str = "YAGURA_COPY";
    /// If set to 1, copies are refreshed only on wake-ups. For eBPF programs that force wake-ups,
    /// this saves the guest most calls.
    pub const SPARING: &str = "YAGURA_SPARING";
    pub const EXPLAIN: &str = "YAGURA_EXPLAIN";
    pub const HOOK: &str = "YAGURA_HOOK";
    /// This and the next two are colon-separated lists.
    pub const GUEST_PATHS: &str = "YAGURA_GUEST_PATHS";
    pub const HOST_PATHS: &str = "YAGURA_HOST_PATHS";
    pub const HIDDEN_PATHS: &str = "YAGURA_HIDDEN_PATHS";
    /// In a sandbox, the socket to use instead of the daemon's. A sandbox's clocks already match
    /// the guest's.
    pub const BROKER: &str = "YAGURA_BROKER";
    /// Set by `yagura bpf --no-sandbox`.
    pub const NO_SANDBOX: &str = "YAGURA_NO_SANDBOX";
    /// The name of a symlink beside the shim's file, which leads to the `yagura` program.
    pub const LAUNCHER_LINK: &str = "yagura";
    /// The guest's kernel release.
    pub const KERNEL: &str = "YAGURA_KERNEL";
    /// If set to 1, the tool sees the host's time of day rather than the guest's.
    pub const HOST_TIME: &str = "YAGURA_HOST_TIME";
    /// How many nanoseconds to add to the time of day, until the shim has compared the clocks.
    pub const TIME_SHIFT: &str = "YAGURA_TIME_SHIFT";
    /// The working directory, if it is in the guest. Passed on across exec.
    pub const FOLDER: &str = "YAGURA_FOLDER";
    /// A static program, to be run in place of [`super::CARRIER`].
    pub const LOAD: &str = "YAGURA_LOAD";
}

/// The program that is executed to load a static one. Any small, dynamically linked,
/// position-independent program would do.
pub const CARRIER: &str = "/bin/true";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Host,
    Guest,
    Hidden,
}

impl Side {
    pub fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Guest => "guest",
            Self::Hidden => "hidden",
        }
    }
}

pub(crate) struct Settings {
    pub vm: String,
    pub copy: bool,
    pub refreshes_only_on_wakeup: bool,
    pub explain: bool,
    /// `None` if the tool keeps the host's time of day.
    pub time_shift: Option<i64>,
    pub socket: PathBuf,
    pub is_sandboxed: bool,
    /// Sorted by length, longest first.
    pub overrides: Vec<(Vec<u8>, Side)>,
}

static SETTINGS: OnceLock<Settings> = OnceLock::new();

pub(crate) fn settings() -> &'static Settings {
    SETTINGS.get_or_init(|| {
        let is_on = |name| env::var(name).is_ok_and(|value| !matches!(&*value, "" | "0"));
        let mut overrides = Vec::new();
        for (name, side) in [
            (names::HIDDEN_PATHS, Side::Hidden),
            (names::HOST_PATHS, Side::Host),
            (names::GUEST_PATHS, Side::Guest),
        ] {
            let list = env::var_os(name).unwrap_or_default().into_vec();
            let absolute = list.split(|&byte| byte == b':').filter(|path| path.starts_with(b"/"));
            overrides.extend(absolute.map(|path| (paths::normalise(path), side)));
        }
        overrides.sort_by_key(|(path, _)| std::cmp::Reverse(path.len()));
        let broker = endpoints::dir_from_env(names::BROKER);
        Settings {
            vm: env::var(names::VM).unwrap_or_default(),
            copy: is_on(names::COPY),
            refreshes_only_on_wakeup: is_on(names::SPARING),
            explain: is_on(names::EXPLAIN),
            time_shift: (!is_on(names::HOST_TIME)).then(|| {
                env::var(names::TIME_SHIFT).ok().and_then(|ns| ns.parse().ok()).unwrap_or(0)
            }),
            is_sandboxed: broker.is_some(),
            socket: broker
                .unwrap_or_else(|| endpoints::default_run_dir().join(endpoints::TOOL_SOCKET)),
            overrides,
        }
    })
}
