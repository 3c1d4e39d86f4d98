//! A request to migrate, checked and with its defaults filled in.

use std::path::Path;
use std::time::Duration;

use yagura_api::MigrateRequest;
use yagura_api::migrate_request::Keep;
use yagura_migration::MOST_STORES;
use yagura_migration::pager::LEAST_KEEP_BYTES;
use yagura_migration::policy::{Protect, Rules};
use yagura_qemu::files::Size;

use crate::Config;
use crate::error::Error;
use crate::record::Record;

const DOWNTIME: Duration = Duration::from_millis(50);
const REPLICAS: u32 = 2;
const MOST_STREAMS: usize = 64;
const LEAST_BANDWIDTH: u64 = 64 << 10;

pub struct Order {
    /// As it was called, and its address.
    pub host: String,
    pub to: String,
    /// Without it, the VM arrives whole.
    pub keep_bytes: Option<u64>,
    /// Those that the VM has already come first, in their order.
    pub stores: Vec<String>,
    pub replicas: u32,
    pub protect: Protect,
    pub dry_run: bool,
    pub bandwidth: Option<u64>,
    pub downtime: Duration,
    pub observe: Duration,
    pub streams: usize,
    pub sync_tracking: bool,
    pub random_eviction: bool,
}

impl Order {
    pub fn new(request: MigrateRequest, config: &Config, record: &Record) -> Result<Self, Error> {
        let require =
            |holds: bool, problem: &str| holds.then_some(()).ok_or(Error::BadOrder(problem.into()));
        let memory = record.spec.memory_bytes();
        let keep_bytes = request.keep.map(|keep| match keep {
            Keep::KeepBytes(bytes) => bytes,
            Keep::KeepPercent(percent) => (memory as f64 * percent / 100.0) as u64,
        });
        let range = format!(
            "--keep must be between {} and the VM's {}",
            Size(LEAST_KEEP_BYTES),
            Size(memory)
        );
        require(
            keep_bytes.is_none_or(|bytes| (LEAST_KEEP_BYTES..=memory).contains(&bytes)),
            &range,
        )?;
        require(keep_bytes.is_some() || request.stores.is_empty(), "--store needs --keep")?;

        let mut stores =
            record.split.as_ref().map(|split| split.stores.clone()).unwrap_or_default();
        let named = match request.stores.is_empty() && stores.is_empty() {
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
            keep_bytes.is_none() || stores.len() <= MOST_STORES,
            &format!("a VM can have {MOST_STORES} stores at most"),
        )?;

        require(keep_bytes.is_some() || request.replicas.is_none(), "--replicas needs --keep")?;
        let usual = record.split.as_ref().map_or(REPLICAS, |split| split.replicas);
        let replicas = request
            .replicas
            .map_or(Ok(usual), |replicas| crate::stores::check_replicas(replicas, &stores))?;

        let protect = match (&*request.protect, request.policy_path) {
            ("" | "all", None) => Protect::All,
            ("none", None) => Protect::None,
            ("selective", None) => Protect::Selective(Rules::standard()),
            ("selective", Some(path)) => {
                require(Path::new(&path).is_absolute(), "the policy file's path must be absolute")?;
                Protect::Selective(Rules::parse(path.as_ref(), &request.policy_contents)?)
            }
            (_, None) => {
                return Err(Error::BadOrder("--protect takes all, selective or none".into()));
            }
            (_, Some(_)) => {
                return Err(Error::BadOrder("--policy needs --protect selective".into()));
            }
        };
        let bandwidth = Some(request.bandwidth).filter(|&rate| rate != 0);
        require(
            bandwidth.is_none_or(|rate| rate >= LEAST_BANDWIDTH),
            &format!("--bandwidth must be at least {}", Size(LEAST_BANDWIDTH)),
        )?;
        require(
            request.streams as usize <= MOST_STREAMS,
            &format!("--streams must be at most {MOST_STREAMS}"),
        )?;

        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Ok(Self {
            to: config.host_address(&request.to)?,
            host: request.to,
            keep_bytes,
            stores,
            replicas,
            protect,
            dry_run: request.dry_run,
            bandwidth,
            downtime: if request.downtime_us == 0 {
                DOWNTIME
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
        })
    }
}
