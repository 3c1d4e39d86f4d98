//! The daemon: a registry of VMs, the control API, the socket that shims attach to, and the
//! listener for incoming migrations.
//!
//! Nothing that a VM needs exists only in the daemon. QEMU runs detached, and what is needed to
//! find it again is on disk before it starts.
#![forbid(unsafe_code)]

mod access;
mod adopt;
mod clocks;
mod config;
mod console;
mod deliver;
mod doctor;
mod drain;
mod error;
mod file_cache;
pub mod introspection;
mod jobs;
mod keeper;
mod launch;
mod lease;
mod metrics;
mod migration;
mod paging;
mod peer_listener;
mod preflight;
mod record;
mod registry;
mod sched;
mod service;
mod shutdown;
mod sockets;
mod stored;
mod stores;
pub mod systemd;
mod tool_sessions;
mod tools;
mod users;
mod viewer;
mod vm;
mod watch;

use std::fs::File;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::Handle;
use tokio::signal::unix::{SignalKind, signal};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnixListenerStream;
use yagura_api::control_server::ControlServer;
use yagura_wire::endpoints::{CONTROL_SOCKET, TOOL_SOCKET};

pub use config::Config;
pub use doctor::doctor;
use error::Context;
pub use error::Error;
pub use keeper::run_keeper;
use registry::Registry;
pub use sched::MeterCommand;
pub use watch::MonitorCommand;

/// Creates a command that runs this build of `yagura`.
pub type SelfCommand = fn() -> Command;

/// Runs until SIGTERM or SIGINT, and reloads its config on SIGHUP. VMs keep running afterwards,
/// unless the host is shutting down. The process must then exit.
///
/// `keeper` is a command that calls [`run_keeper`] with the one argument that is added to it.
pub async fn run(
    config: Config,
    keeper: Command,
    meter: MeterCommand,
    monitor: MonitorCommand,
    self_command: SelfCommand,
) -> Result<(), Error> {
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
    let mut terminate = signal(SignalKind::terminate()).map_err(Error::Serve)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(Error::Serve)?;
    let mut hangup = signal(SignalKind::hangup()).map_err(Error::Serve)?;
    let operators = config.group_id()?;
    config.make_dirs()?;
    let _run_lock = lock_file(&config.run_dir.join("run.lock"), Duration::ZERO).await?;
    let state_lock =
        lock_file(&config.state_dir.join(keeper::STATE_LOCK), 2 * keeper::MAX_LOCK_TIME).await?;
    // Keep both until the process exits: a job's thread can still commit a migration after this
    // function has returned.
    std::mem::forget((state_lock, keeper::start(keeper, &config.state_dir).map_err(Error::Serve)?));
    // Each attached tool needs four file descriptors.
    raise_file_limit();
    yagura_migration::return_large_buffers();

    let config = Arc::new(config);
    let port = config
        .listen
        .as_ref()
        .map(|address| peer_listener::PeerListener::open(&config, address))
        .transpose()?;
    let registry = Registry::recover(config.clone(), meter, monitor, self_command).await?;
    port.map(|port| port.serve(registry.clone())).transpose()?;
    tokio::spawn(adopt::follow::follow(registry.clone()));
    let (tools, tool_file) = sockets::listen(&config, TOOL_SOCKET)?;
    let (control, control_file) = sockets::listen(&config, CONTROL_SOCKET)?;
    config.metrics.clone().map(|address| tokio::spawn(metrics::serve(address, registry.clone())));
    tracing::info!(run_dir = %config.run_dir.display(), "ready");
    systemd::ready();
    // The probe shows that tasks are still scheduled and that the registry is not deadlocked. No
    // guest or store can block it.
    let (runtime, probed) = (Handle::current(), registry.clone());
    systemd::feed_watchdog(move || {
        let registry = probed.clone();
        let _ = runtime.block_on(runtime.spawn(async move { registry.records() }));
    });

    let service = ControlServer::new(service::Service(registry.clone()));
    let incoming = UnixListenerStream::new(control)
        .map(|socket| sockets::AuthenticatedStream::new(socket?, operators));
    let reloads = async {
        while hangup.recv().await.is_some() {
            reload(&config, [&tool_file, &control_file]);
        }
    };
    tokio::select! {
        served = tonic::transport::Server::builder().serve_with_incoming(service, incoming) => {
            served.map_err(|error| Error::Serve(std::io::Error::other(error)))?;
        }
        () = lease::serve(tools, registry.clone(), operators) => {}
        never = tools::run(&registry) => match never {},
        () = reloads => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    systemd::stopping();
    registry.tools.save();
    match systemd::is_shutting_down().await {
        true => shutdown::stop_guests(&registry).await,
        false => tracing::info!("stopping; VMs keep running"),
    }
    registry.detach_all().await;
    Ok(())
}

fn reload(config: &Config, sockets: [&sockets::SocketFile; 2]) {
    let fixed = match config.reload() {
        Ok(fixed) => fixed,
        Err(error) => return tracing::error!(%error, "cannot reload; keeping the config unchanged"),
    };
    if let Err(error) = sockets.into_iter().try_for_each(|socket| socket.apply_grants(config)) {
        tracing::error!(%error, "cannot apply the new grants to the sockets");
    }
    if !fixed.is_empty() {
        tracing::warn!(
            keys = fixed.join(", "),
            "some changed keys only take effect after a restart of the daemon"
        );
    }
    tracing::info!("reloaded the config");
}

/// Raises the soft limit on open files to the hard limit.
pub fn raise_file_limit() {
    let max = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: max, maximum: max });
}

/// Takes a lock file that keeps a second daemon from starting.
async fn lock_file(path: &Path, time_limit: Duration) -> Result<File, Error> {
    let (file, deadline) = (File::create(path).at(path)?, Instant::now() + time_limit);
    while file.try_lock().is_err() {
        if Instant::now() >= deadline {
            return Err(Error::AlreadyRunning(path.into()));
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(file)
}

/// For threads that have entered the runtime but are not its workers.
fn block_on<F: Future>(future: F) -> F::Output {
    Handle::current().block_on(future)
}

/// Ignores poisoning, since no invariant here spans a panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
