//! A request to migrate, checked and with its defaults filled in.

pub(super) mod survey;

use std::path::{Path, PathBuf};
use std::time::Duration;

use yagura_api::MigrateRequest;
use yagura_api::migrate_request::Keep;
use yagura_config::Size;
use yagura_migration::pager::MIN_KEEP_BYTES;
use yagura_migration::policy::{Protect, Rules};
use yagura_migration::protocol::CHECKING;
use yagura_migration::{MAX_STORES, Progress};

use self::survey::Survey;
use crate::host::config::Config;
use crate::host::error::Error;
use crate::vm::record::Record;

const DEFAULT_DOWNTIME: Duration = Duration::from_millis(50);
pub const DEFAULT_REPLICAS: u32 = 2;
/// How long a store that a split can do without gets to answer.
const OPTIONAL_STORE_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_STREAMS: usize = 64;
const MIN_BANDWIDTH: u64 = 64 << 10;

pub struct MigrateOptions {
    /// The destination as the user named it. `to` is its address.
    pub host: String,
    pub to: String,
    /// How much memory the destination keeps resident. With `None`, the VM is not split there.
    pub keep_bytes: Option<u64>,
    /// The VM's existing stores come first, in their current order.
    pub stores: Vec<String>,
    /// Whether `stores` is all that the daemon knows, since neither the user nor the VM has any.
    has_default_stores: bool,
    pub replicas: u32,
    pub protect: Protect,
    pub dry_run: bool,
    pub bandwidth: Option<u64>,
    pub downtime: Duration,
    pub observe: Duration,
    pub streams: usize,
    pub sync_tracking: bool,
    pub random_eviction: bool,
    pub delete_old_disks: bool,
    pub copy_shared_disks: bool,
    pub overwrite_disks: Vec<PathBuf>,
}

impl MigrateOptions {
    pub fn new(request: MigrateRequest, config: &Config, record: &Record) -> Result<Self, Error> {
        let require = |condition: bool, problem: &str| {
            condition.then_some(()).ok_or(Error::InvalidRequest(problem.into()))
        };
        let memory = record.spec.memory_bytes();
        let keep_bytes = request.keep.map(|keep| match keep {
            Keep::KeepBytes(bytes) => bytes,
            Keep::KeepPercent(percent) => (memory as f64 * percent / 100.0) as u64,
        });
        let range = format!(
            "--keep must be between {} and the VM's {}",
            Size(MIN_KEEP_BYTES),
            Size(memory)
        );
        require(keep_bytes.is_none_or(|bytes| (MIN_KEEP_BYTES..=memory).contains(&bytes)), &range)?;
        require(keep_bytes.is_some() || request.stores.is_empty(), "--store needs --keep")?;

        let mut stores =
            record.split.as_ref().map(|split| split.stores.clone()).unwrap_or_default();
        let has_default_stores = request.stores.is_empty() && stores.is_empty();
        let named = match has_default_stores {
            true => config.stores.get().keys().cloned().collect(),
            false => request.stores,
        };
        for store in named {
            let address = config.store_address(&store)?;
            if !stores.contains(&address) {
                stores.push(address);
            }
        }
        require(
            keep_bytes.is_none() || !stores.is_empty(),
            "--keep needs a --store, or [stores] in the daemon's config",
        )?;
        require(
            keep_bytes.is_none() || has_default_stores || stores.len() <= MAX_STORES,
            &format!("a VM can have at most {MAX_STORES} stores"),
        )?;

        require(keep_bytes.is_some() || request.replicas.is_none(), "--replicas needs --keep")?;
        let default_replicas =
            record.split.as_ref().map_or(DEFAULT_REPLICAS, |split| split.replicas);
        let replicas = request.replicas.map_or(Ok(default_replicas), |replicas| {
            super::stores::check_replicas(replicas, &stores)
        })?;

        let protect = match (&*request.protect, request.policy_path) {
            ("" | "all", None) => Protect::All,
            ("none", None) => Protect::None,
            ("selective", None) => Protect::Selective(Rules::standard()),
            ("selective", Some(path)) => {
                require(Path::new(&path).is_absolute(), "the policy file's path must be absolute")?;
                Protect::Selective(Rules::parse(path.as_ref(), &request.policy_contents)?)
            }
            (_, None) => {
                return Err(Error::InvalidRequest("--protect takes all, selective or none".into()));
            }
            (_, Some(_)) => {
                return Err(Error::InvalidRequest("--policy needs --protect selective".into()));
            }
        };
        let bandwidth = Some(request.bandwidth).filter(|&rate| rate != 0);
        require(
            bandwidth.is_none_or(|rate| rate >= MIN_BANDWIDTH),
            &format!("--bandwidth must be at least {}", Size(MIN_BANDWIDTH)),
        )?;
        require(
            request.streams as usize <= MAX_STREAMS,
            &format!("--streams must be at most {MAX_STREAMS}"),
        )?;

        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Ok(Self {
            to: config.host_address(&request.to)?,
            host: request.to,
            keep_bytes,
            stores,
            has_default_stores,
            replicas,
            protect,
            dry_run: request.dry_run,
            bandwidth,
            downtime: if request.downtime_us == 0 {
                DEFAULT_DOWNTIME
            } else {
                Duration::from_micros(request.downtime_us)
            },
            observe: Duration::from_micros(request.observe_us),
            streams: if request.streams == 0 {
                cores.clamp(2, 8)
            } else {
                request.streams as usize
            },
            sync_tracking: request.sync_tracking,
            random_eviction: request.random_eviction,
            delete_old_disks: request.delete_old_disks,
            copy_shared_disks: request.copy_shared_disks,
            overwrite_disks: request.overwrite_disks.into_iter().map(Into::into).collect(),
        })
    }

    /// Reduces the default stores to those that are worth using. It blocks.
    pub fn choose_stores(&mut self, config: &Config, progress: &Progress) {
        let replicas = self.replicas as usize;
        let has_choice = self.stores.len() > replicas.min(MAX_STORES);
        if !self.has_default_stores || self.keep_bytes.is_none() || !has_choice {
            return;
        }
        progress.phase(CHECKING);
        let survey = Survey::of(config, &self.stores, OPTIONAL_STORE_TIMEOUT);
        let (mut stores, is_enough) = (Vec::new(), survey.machines() >= replicas);
        for (address, why) in survey.failed {
            match is_enough {
                true => progress.warn(survey::not_used(config, &address, &why)),
                // The migration asks it again with the full timeout, and fails with its error.
                false => stores.push(address),
            }
        }
        stores.splice(..0, survey.usable.into_iter().map(|store| store.address));
        stores.truncate(MAX_STORES);
        self.stores = stores;
    }
}
