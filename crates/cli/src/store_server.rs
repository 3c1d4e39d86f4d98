//! `yagura store serve`.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use tokio::signal::unix::{SignalKind, signal};
use yagura_api::identity::{Identity, SYSTEM_STORE};
use yagura_config::Size;
use yagura_lab::Lab;
use yagura_page_store::{Folder, PAGE};
use yagura_wire::endpoints::dir_from_env;

pub const MIN_CAPACITY: Size = Size(2 << 20);

#[derive(clap::Args)]
pub struct Args {
    /// Address and TCP port to listen on, such as 0.0.0.0:7472
    #[arg(long, value_name = "ADDRESS:PORT")]
    listen: String,
    /// Maximum total size of the stored pages, such as 64GiB (at least 2MiB)
    #[arg(long, value_name = "SIZE")]
    capacity: Size,
    /// Directory for the stored pages, which survive a restart of the store [default:
    /// /dev/shm/yagura-store-PORT]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// Directory to save the pages to when the store stops, so that they survive a reboot. Used
    /// only if --dir is on a tmpfs [default: /var/lib/yagura-store, or ~/.local/state/yagura-store
    /// for users other than root]
    #[arg(long, value_name = "DIR")]
    save_dir: Option<PathBuf>,
    /// The store's certificate file, from `yagura enrol --store` [default: /etc/yagura/store.pem,
    /// or the lab's if $YAGURA_LAB is set]
    #[arg(long, value_name = "FILE")]
    identity: Option<PathBuf>,
}

fn default_save_dir() -> Option<PathBuf> {
    let of_user = || match rustix::process::geteuid().is_root() {
        true => Some("/var/lib".into()),
        false => dir_from_env("XDG_STATE_HOME")
            .or_else(|| Some(std::env::home_dir()?.join(".local/state"))),
    };
    (Lab::from_env().ok().map(|lab| lab.saved_pages()))
        .or_else(|| dir_from_env("STATE_DIRECTORY"))
        .or_else(|| Some(of_user()?.join("yagura-store")))
}

/// Returns `dir`, or its nearest existing ancestor if `dir` does not exist yet.
fn nearest_existing(dir: &Path) -> &Path {
    dir.ancestors().find(|dir| dir.exists()).unwrap_or(dir)
}

fn is_in_memory(dir: &Path) -> bool {
    const RAMFS_MAGIC: i64 = 0x8584_58f6;
    rustix::fs::statfs(nearest_existing(dir))
        .is_ok_and(|stats| [libc::TMPFS_MAGIC, RAMFS_MAGIC].contains(&stats.f_type))
}

pub fn serve(Args { listen, capacity, dir, save_dir, identity }: Args) -> Result<()> {
    ensure!(capacity.0 >= MIN_CAPACITY.0, "--capacity must be at least {MIN_CAPACITY}");
    let default =
        || Lab::from_env().map_or(SYSTEM_STORE.into(), |lab| lab.store_certificate_file());
    let identity = Identity::load(&identity.unwrap_or_else(default))?;
    let listener = TcpListener::bind(&listen).map_err(|error| {
        anyhow!(
            "cannot listen on {listen}: {error}. Give --listen an ADDRESS:PORT of this machine \
             that is not in use."
        )
    })?;
    crate::log::start();
    // Each host keeps several connections open for each of its split VMs.
    yagura_daemon::raise_file_limit();
    let address = listener.local_addr()?;
    let dir = std::path::absolute(
        dir.unwrap_or(format!("/dev/shm/yagura-store-{}", address.port()).into()),
    )?;
    // Append the path of --dir, so that several stores can share a --save-dir.
    let saved = is_in_memory(&dir).then(|| {
        let base = save_dir.or_else(default_save_dir).context(
            "cannot choose where to save pages: this user has no home directory. Pass --save-dir.",
        )?;
        anyhow::Ok(std::path::absolute(base)?.join(dir.strip_prefix("/")?))
    });
    let saved = saved.transpose()?;
    let folder = Folder::restore(&dir, capacity.0, saved.as_deref());
    let folder = Arc::new(folder.map_err(|error| anyhow!("{}: {error}", dir.display()))?);
    let free = |dir| yagura_guest_ram::free_bytes(nearest_existing(dir)).unwrap_or(u64::MAX);
    if free(&dir).saturating_add((folder.pages() * PAGE) as u64) < capacity.0 {
        tracing::warn!(free = %Size(free(&dir)), "the file system of --dir has less free space \
             than --capacity. Enlarge it, or lower --capacity");
    }
    if let Some(saved) =
        saved.as_ref().filter(|saved| free(saved) < capacity.0 || is_in_memory(saved))
    {
        tracing::warn!(dir = %saved.display(), "pages may be lost at a reboot: --save-dir is on \
             a tmpfs, or has less free space than --capacity. Give --save-dir a directory on a \
             disk with enough room");
    }
    crate::block_on(async {
        let [mut terminate, mut interrupt] =
            [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
        // Ignore SIGHUP: at shutdown, systemd sends it right after SIGTERM to processes that were
        // started from a terminal.
        let _ignored = signal(SignalKind::hangup())?;
        let (served, probed) = (folder.clone(), folder.clone());
        std::thread::spawn(move || yagura_page_store::serve(&listener, &identity, served));
        tracing::info!(%address, %capacity, dir = %dir.display(), pages = folder.pages(), "ready");
        yagura_daemon::systemd::ready();
        yagura_daemon::systemd::feed_watchdog(move || _ = probed.pages());
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        yagura_daemon::systemd::stopping();
        // Save on every stop, because the machine may reboot before the store is started again.
        let Some(saved) = saved else { return Ok(()) };
        tracing::info!(dir = %saved.display(), pages = folder.pages(), "saving the stored pages to disk");
        folder.save(&saved).map_err(|error| {
            anyhow!(
                "cannot save the pages in {}, so a reboot would lose them: {error}. Make room \
                 there or change --save-dir, and then start and stop the store again.",
                saved.display()
            )
        })
    })
}
