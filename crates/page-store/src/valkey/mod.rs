//! Valkey or Redis as a store, single or Cluster.
//!
//! Format 1: a space is 64 hashes, `yagura:1:SPACE:N`, which spreads it over a cluster and lets it be found
//! without a scan. A page's field is its number and its version, as little-endian words. Each hash also has
//! the empty field, whose absence shows that the server has lost the hash.

mod address;

use std::net::ToSocketAddrs;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use redis::cluster::{ClusterClient, ClusterConnection, cluster_pipe};
use redis::{
    Cmd, Connection, ConnectionLike, ErrorKind, FromRedisValue, InfoDict, RedisError, RedisResult,
    Value, cmd,
};
use yagura_api::channel;
use yagura_wire::text::printable;

use self::address::Address;
pub use self::address::without_secrets;
use crate::{ATTEMPTS, Error, Instance, Key, Machine, PAGE, Result, Store, lock};

const HASHES: u64 = 64;
/// This many consecutive pages share a hash, and so a command.
const RUN: u64 = 64;
const PUT_PAGES: usize = 64;
/// The server's memory for one page: the allocator's next size class, and the hash entry.
const PAGE_COST: u64 = 5 * 1024 + 96;

pub struct Valkey {
    address: Address,
    timeout: Duration,
    idle: Mutex<Vec<Link>>,
    /// So that names are not resolved each time.
    last_instance: Mutex<Option<Instance>>,
}

enum Link {
    /// With the buffer for its requests.
    Single(Box<Connection>, Vec<u8>),
    Cluster(Box<ClusterConnection>),
}

impl From<RedisError> for Error {
    fn from(error: RedisError) -> Self {
        let words = printable(&error.to_string());
        match error {
            _ if words.contains("OOM") => Self::Full,
            error
                if error.kind() == ErrorKind::AuthenticationFailed
                    || words.contains("WRONGPASS") =>
            {
                Self::Refused(format!(
                    "{words}. Check the URL: the user name ends at the first `:`, and a `%` in \
                     the password must be written as %25"
                ))
            }
            error if error.is_timeout() => channel::Error::TimedOut.into(),
            error if error.is_io_error() => channel::Error::Io(std::io::Error::other(words)).into(),
            _ => Self::Refused(words),
        }
    }
}

fn hash(space: &str, number: u64) -> String {
    format!("yagura:1:{space}:{number}")
}

fn field(key: &Key) -> Vec<u8> {
    [key.page, key.version].map(u64::to_le_bytes).concat()
}

/// One command for each run of keys that share a hash. If there are `pages`, one follows each field.
fn by_hash(verb: &str, space: &str, keys: &[Key], pages: Option<&[u8]>) -> Vec<Cmd> {
    let page_bytes = pages.map_or(0, |_| PAGE);
    let mut pages = pages.unwrap_or_default().chunks_exact(PAGE);
    let command = |run: &[Key]| {
        let mut command =
            Cmd::with_capacity(2 * run.len() + 2, run.len() * (page_bytes + 16) + 128);
        command.arg(verb).arg(hash(space, run[0].page / RUN % HASHES));
        run.iter().for_each(|key| _ = command.arg(field(key)).arg(pages.next()));
        command
    };
    keys.chunk_by(|a, b| a.page / RUN == b.page / RUN).map(command).collect()
}

fn for_each_hash(
    verb: &str,
    space: &str,
    numbers: impl IntoIterator<Item = u64>,
    arguments: &[&str],
) -> Vec<Cmd> {
    numbers
        .into_iter()
        .map(|number| cmd(verb).arg(hash(space, number)).arg(arguments).take())
        .collect()
}

impl Link {
    fn run<T: FromRedisValue>(&mut self, commands: &[Cmd]) -> RedisResult<Vec<T>> {
        match self {
            // A pipeline would copy the pages twice more, into memory that is new each time.
            Self::Single(link, packed) => {
                packed.clear();
                commands.iter().for_each(|command| command.write_packed_command(packed));
                let answers = link.req_packed_commands(packed, 0, commands.len())?;
                let parse = |answer: Value| Ok(T::from_redis_value(answer.extract_error()?)?);
                answers.into_iter().map(parse).collect()
            }
            Self::Cluster(link) => commands
                .iter()
                .fold(&mut cluster_pipe(), |all, one| all.add_command(one.clone()))
                .query(link),
        }
    }
}

impl Valkey {
    /// From a URL. It connects when first used.
    pub fn new(address: &str) -> Result<Self> {
        Ok(Self::at(Address::parse(address)?, channel::TIMEOUT))
    }

    fn at(address: Address, timeout: Duration) -> Self {
        Self { address, timeout, idle: Mutex::default(), last_instance: Mutex::default() }
    }

    fn open(&self, address: &Address) -> Result<Connection> {
        let link = address.client()?.get_connection_with_timeout(self.timeout)?;
        link.set_read_timeout(Some(self.timeout))
            .and(link.set_write_timeout(Some(self.timeout)))?;
        Ok(link)
    }

    fn connect(&self) -> Result<Link> {
        let mut link = self.open(&self.address)?;
        if !is_cluster(&mut link)? {
            return Ok(Link::Single(link.into(), Vec::new()));
        }
        let mut cluster = ClusterClient::builder([self.address.login()?])
            .retries(3)
            .connection_timeout(self.timeout)
            .response_timeout(self.timeout);
        if let Some(certificates) = self.address.certificates()? {
            cluster = cluster.certs(certificates);
        }
        Ok(Link::Cluster(cluster.build()?.get_connection()?.into()))
    }

    fn with_link<T>(&self, work: impl Fn(&mut Link) -> RedisResult<T>) -> Result<T> {
        let attempt = |mut link: Link| work(&mut link).inspect(|_| lock(&self.idle).push(link));
        let pooled = lock(&self.idle).pop();
        match pooled.map(attempt) {
            Some(Ok(answers)) => Ok(answers),
            Some(Err(error)) if error.is_timeout() => {
                lock(&self.idle).clear();
                Err(error.into())
            }
            // An idle connection may have been closed meanwhile.
            _ => Ok(attempt(self.connect()?)?),
        }
    }

    /// In one round trip to each server.
    fn run<T: FromRedisValue>(&self, commands: &[Cmd]) -> Result<Vec<T>> {
        let answers = self.with_link(|link| link.run(commands))?;
        if answers.len() == commands.len() {
            Ok(answers)
        } else {
            Err(channel::Error::Malformed.into())
        }
    }

    /// The `INFO memory` of each server that may store pages, and whether it is a master.
    fn memory_info(&self) -> Result<Vec<(InfoDict, bool)>> {
        let mut link = self.open(&self.address)?;
        let memory = |link: &mut Connection| cmd("INFO").arg("memory").query(link);
        if !is_cluster(&mut link)? {
            return Ok(vec![(memory(&mut link)?, true)]);
        }
        let nodes: String = cmd("CLUSTER").arg("NODES").query(&mut link)?;
        let mut all = Vec::new();
        for (host, port, flags) in cluster_nodes(&nodes) {
            let info = match flags {
                _ if flags.contains("myself") => memory(&mut link)?,
                _ if flags.contains("fail") || flags.contains("noaddr") => continue,
                _ => memory(&mut self.open(&self.address.of_node(host, port))?)?,
            };
            all.push((info, flags.contains("master")));
        }
        Ok(all)
    }

    fn put_part(&self, space: &str, keys: &[Key], data: &[u8]) -> Result<()> {
        for _ in 0..ATTEMPTS {
            if self.try_put(space, keys, data)? {
                return Ok(());
            }
        }
        Err(channel::Error::Damaged.into())
    }

    /// Returns whether the server has the pages as they were sent.
    fn try_put(&self, space: &str, keys: &[Key], data: &[u8]) -> Result<bool> {
        let mut commands = by_hash("HSET", space, keys, Some(data));
        let (sets, is_used) = (commands.len(), |number: &u64| {
            keys.is_empty() || keys.iter().any(|key| key.page / RUN % HASHES == *number)
        });
        commands.extend(for_each_hash("HEXISTS", space, (0..HASHES).filter(is_used), &[""]));
        let tests = commands.len();
        // Without TLS, only reading the pages back detects corruption in transit.
        if !self.address.is_tls() {
            commands.extend(by_hash("HMGET", space, keys, None));
        }
        let answers = self.run::<Value>(&commands)?;
        if answers[sets..tests].contains(&Value::Int(0)) {
            return Err(Error::Unknown);
        }
        let mut read = answers[tests..].iter().filter_map(Value::as_sequence).flatten();
        let is_next =
            |page: &[u8]| matches!(read.next(), Some(Value::BulkString(copy)) if copy == page);
        Ok(self.address.is_tls() || data.chunks_exact(PAGE).all(is_next))
    }
}

/// Each node's host, port and flags, from the answer to `CLUSTER NODES`.
pub fn cluster_nodes(text: &str) -> impl Iterator<Item = (&str, u16, &str)> {
    text.lines().filter_map(|line| {
        let mut words = line.split(' ').skip(1);
        let (host, port) = words.next()?.split('@').next()?.rsplit_once(':')?;
        Some((host, port.parse().ok()?, words.next()?))
    })
}

fn is_cluster(link: &mut Connection) -> RedisResult<bool> {
    Ok(cmd("INFO").arg("cluster").query::<InfoDict>(link)?.get("cluster_enabled") == Some(1))
}

impl Store for Valkey {
    /// A restart changes a master's run ID, and a failover or a full resynchronisation its replication ID.
    fn instance(&self) -> Result<Instance> {
        let (host, port) = self.address.host_and_port();
        let masters: Vec<(Option<String>, InfoDict)> = self.with_link(|link| match link {
            Link::Single(link, _) => Ok(vec![(None, cmd("INFO").query(&mut **link)?)]),
            Link::Cluster(link) => cmd("INFO").query(&mut **link),
        })?;
        let number = |info: &InfoDict, name| {
            u64::from_str_radix(info.get::<String>(name)?.get(..16)?, 16).ok()
        };
        let numbers = masters
            .iter()
            .flat_map(|(_, info)| ["run_id", "master_replid"].map(|name| number(info, name)));
        let id = Instance::new(numbers.flatten().fold(0, u64::wrapping_add), Machine::default()).id;
        if let Some(same) = lock(&self.last_instance).clone().filter(|last| last.id == id) {
            return Ok(same);
        }
        let resolved = masters.iter().flat_map(|(node, _)| match node {
            Some(node) => node.to_socket_addrs(),
            None => (host, port).to_socket_addrs(),
        });
        let machine = Machine::at(resolved.flatten().map(|address| address.ip()).collect(), None);
        Ok(lock(&self.last_instance).insert(Instance { id, machine }).clone())
    }

    /// Reports the memory that is free now, since Valkey has no reservations.
    fn room(&self, space: &str) -> Result<u64> {
        let mut free = 0u64;
        for (info, is_master) in self.memory_info()? {
            // The volatile policies drop only keys that expire, and ours do not.
            let policy: String = info.get("maxmemory_policy").unwrap_or_default();
            if policy != "noeviction" && !policy.starts_with("volatile-") {
                let why = format!(
                    "the server's maxmemory-policy is {policy:?}, which lets it drop pages. Set \
                     it to noeviction"
                );
                return Err(Error::Refused(printable(&why)));
            }
            let bytes = |name| info.get::<u64>(name).filter(|&bytes| bytes > 0);
            let limit = bytes("maxmemory").or(bytes("total_system_memory")).unwrap_or(0);
            free = free.saturating_add(
                u64::from(is_master) * limit.saturating_sub(bytes("used_memory").unwrap_or(0)),
            );
        }
        let stored = self.run::<u64>(&for_each_hash("HLEN", space, 0..HASHES, &[]))?;
        Ok(stored.into_iter().fold(free / PAGE_COST, u64::saturating_add))
    }

    fn reserve(&self, space: &str, pages: u64) -> Result<()> {
        if pages > self.room(space)? {
            return Err(Error::Full);
        }
        self.run::<()>(&for_each_hash("HSET", space, 0..HASHES, &["", ""])).map(drop)
    }

    fn put(&self, space: &str, keys: &[Key], data: &[u8]) -> Result<()> {
        // For larger parts, both sides' allocators fault in new buffers each time.
        let mut parts = keys.chunks(PUT_PAGES).zip(data.chunks(PUT_PAGES * PAGE));
        let outcome = match keys {
            [] => self.put_part(space, keys, data),
            _ => parts.try_for_each(|(keys, data)| self.put_part(space, keys, data)),
        };
        match outcome {
            // Some pages may have been stored, and nothing else would delete them.
            Err(error @ (Error::Unknown | Error::Full)) => self.delete(space, keys).and(Err(error)),
            outcome => outcome,
        }
    }

    fn get(&self, space: &str, keys: &[Key], data: &mut [u8]) -> Result<()> {
        let found = self.run::<Vec<Option<Vec<u8>>>>(&by_hash("HMGET", space, keys, None))?;
        let (mut found, mut missing) = (found.into_iter().flatten(), Vec::new());
        for (key, page) in keys.iter().zip(data.chunks_exact_mut(PAGE)) {
            match found.next().flatten().filter(|value| value.len() == PAGE) {
                Some(value) => page.copy_from_slice(&value),
                None => missing.push(key.page),
            }
        }
        if missing.is_empty() { Ok(()) } else { Err(Error::Missing(missing)) }
    }

    fn delete(&self, space: &str, keys: &[Key]) -> Result<()> {
        keys.chunks(4096)
            .try_for_each(|keys| self.run::<()>(&by_hash("HDEL", space, keys, None)).map(drop))
    }

    fn purge(&self, space: &str, versions: RangeInclusive<u64>) -> Result<()> {
        let key = |field: &Vec<u8>| match field.as_chunks() {
            (&[page, version], []) => {
                Some(Key { page: u64::from_le_bytes(page), version: u64::from_le_bytes(version) })
            }
            _ => None,
        };
        (0..HASHES).try_for_each(|number| {
            let fields = self.run::<Vec<Vec<u8>>>(&for_each_hash("HKEYS", space, [number], &[]))?;
            let purged = fields
                .iter()
                .flatten()
                .filter_map(key)
                .filter(|key| versions.contains(&key.version));
            self.delete(space, &purged.collect::<Vec<_>>())
        })
    }

    fn forget(&self, space: &str) -> Result<()> {
        self.run::<()>(&for_each_hash("UNLINK", space, 0..HASHES, &[])).map(drop)
    }

    fn with_timeout(&self, timeout: Duration) -> Option<Arc<dyn Store>> {
        Some(Arc::new(Self::at(self.address.clone(), timeout)))
    }
}
