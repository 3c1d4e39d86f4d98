//! `yagura store serve`.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use tokio::signal::unix::{SignalKind, signal};
use yagura_api::identity::{Identity, SYSTEM_STORE};
use yagura_lab::Lab;
use yagura_page_store::{Folder, PAGE};
use yagura_qemu::files::Size;
use yagura_wire::places::dir_from_env;

const LEAST_CAPACITY: Size = Size(2 << 20);

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, value_name = "ADDRESS:PORT")]
    listen: String,
    #[arg(long, value_name = "SIZE")]
    capacity: Size,
    /// Where the pages are, and stay through a restart [default: /dev/shm/yagura-store-PORT]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// Where pages on a tmpfs are saved when the store is stopped, so that they survive a reboot
    /// [default: /var/lib/yagura-store, or ~/.local/state/yagura-store for users other than root]
    #[arg(long, value_name = "DIR")]
    save_dir: Option<PathBuf>,
    /// From `yagura enrol --store` [default: /etc/yagura/store.pem, or the lab's]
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

/// For a folder that may not exist yet: the nearest that does.
fn existing(dir: &Path) -> &Path {
    dir.ancestors().find(|dir| dir.exists()).unwrap_or(dir)
}

fn is_in_memory(dir: &Path) -> bool {
    const RAMFS_MAGIC: i64 = 0x8584_58f6;
    rustix::fs::statfs(existing(dir))
        .is_ok_and(|its| [libc::TMPFS_MAGIC, RAMFS_MAGIC].contains(&its.f_type))
}

pub fn serve(Args { listen, capacity, dir, save_dir, identity }: Args) -> Result<()> {
    ensure!(capacity.0 >= LEAST_CAPACITY.0, "--capacity must be at least {LEAST_CAPACITY}");
    let default = || Lab::from_env().map_or(SYSTEM_STORE.into(), |lab| lab.store_identity());
    let identity = Identity::load(&identity.unwrap_or_else(default))?;
    let listener = TcpListener::bind(&listen)
        .map_err(|error| anyhow!("cannot listen on {listen}: {error}"))?;
    crate::log::start();
    // Each host that pages keeps a few connections for each of its VMs.
    yagura_daemon::raise_file_limit();
    let address = listener.local_addr()?;
    let dir = std::path::absolute(
        dir.unwrap_or(format!("/dev/shm/yagura-store-{}", address.port()).into()),
    )?;
    // Under the folder's own path, so that stores can share a --save-dir.
    let saved = is_in_memory(&dir).then(|| {
        let base = save_dir
            .or_else(default_save_dir)
            .context("there is no home folder. Pass --save-dir")?;
        anyhow::Ok(std::path::absolute(base)?.join(dir.strip_prefix("/")?))
    });
    let saved = saved.transpose()?;
    let folder = Folder::restore(&dir, capacity.0, saved.as_deref());
    let folder = Arc::new(folder.map_err(|error| anyhow!("{}: {error}", dir.display()))?);
    let free = |dir| yagura_guest_ram::free_bytes(existing(dir)).unwrap_or(u64::MAX);
    if free(&dir).saturating_add((folder.pages() * PAGE) as u64) < capacity.0 {
        tracing::warn!(free = %Size(free(&dir)), "its folder has less room than --capacity promises");
    }
    if let Some(saved) =
        saved.as_ref().filter(|saved| free(saved) < capacity.0 || is_in_memory(saved))
    {
        tracing::warn!(dir = %saved.display(), "its --save-dir could not keep all of --capacity through a reboot");
    }
    crate::block_on(async {
        let [mut terminate, mut interrupt] =
            [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
        // At a shutdown, systemd sends it right after SIGTERM to what was started from a terminal.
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
        // Also if only the store is stopped, since its machine may go down before it is started again.
        let Some(saved) = saved else { return Ok(()) };
        tracing::info!(dir = %saved.display(), pages = folder.pages(), "saving its pages");
        folder.save(&saved).map_err(|error| {
            anyhow!(
                "cannot save the pages in {}, so a reboot would lose them: {error}",
                saved.display()
            )
        })
    })
}
