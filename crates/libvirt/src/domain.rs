//! Finding domains, and calling libvirt about one. Both survive a restart of libvirt.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::{Mutex, mpsc};

use crate::rpc::{Connection, Messages, Procedure, qemu, remote};
use crate::xdr::{Decoder, Encoder};
use crate::xml::{DomainConfig, LINK_ALIAS, LINK_XML};
use crate::{Error, Result, Uri};

const DEFINE_XML: Procedure = remote(11, "DefineXml");
const DESTROY: Procedure = remote(12, "Destroy");
const GET_XML_DESC: Procedure = remote(14, "GetXmlDesc");
const GET_AUTOSTART: Procedure = remote(15, "GetAutostart");
const LOOKUP_BY_NAME: Procedure = remote(23, "LookupByName");
const RESUME: Procedure = remote(28, "Resume");
const SET_AUTOSTART: Procedure = remote(29, "SetAutostart");
const IS_PERSISTENT: Procedure = remote(151, "IsPersistent");
const ATTACH_DEVICE_FLAGS: Procedure = remote(160, "AttachDeviceFlags");
const GET_STATE: Procedure = remote(212, "GetState");
const UNDEFINE_FLAGS: Procedure = remote(231, "UndefineFlags");
const LIST_ALL_DOMAINS: Procedure = remote(273, "ListAllDomains");
const DETACH_DEVICE_ALIAS: Procedure = remote(392, "DetachDeviceAlias");
const MONITOR_COMMAND: Procedure = qemu(1, "MonitorCommand");
const AGENT_COMMAND: Procedure = qemu(3, "AgentCommand");
const MONITOR_EVENT_REGISTER: Procedure = qemu(4, "MonitorEventRegister");
const MONITOR_EVENT: Procedure = qemu(6, "MonitorEvent");

const LIVE: u32 = 1;

/// A hung libvirt closes no socket, so it is pinged this often, and has this long to answer.
const PING_INTERVAL: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(8);

/// A domain as libvirt names it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct DomainRef {
    pub name: String,
    pub uuid: [u8; 16],
    /// The id of the domain's current run. Negative if it is not running.
    pub id: i32,
}

impl DomainRef {
    pub(crate) fn read(from: &mut Decoder) -> Result<Self> {
        Ok(Self { name: from.text()?, uuid: from.fixed()?, id: from.word()? as i32 })
    }

    pub fn uuid_text(&self) -> String {
        let hex = format!("{:032x}", u128::from_be_bytes(self.uuid));
        [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Running,
    Paused,
    /// It is starting, migrating or being saved.
    InTransit,
    IoError,
    Suspended,
    Off,
}

pub enum MonitorNotice {
    /// As QEMU's monitor gave it.
    Event(Value),
    /// Events are missed from now on.
    Disconnected,
    /// Events are delivered again.
    Reconnected,
}

pub struct Hypervisor {
    pub uri: Uri,
    connection: Mutex<Option<Arc<Connection>>>,
}

impl Hypervisor {
    /// Connects lazily, on first use.
    pub fn new(uri: Uri) -> Self {
        Self { uri, connection: Mutex::default() }
    }

    pub(crate) async fn connection(&self) -> Result<Arc<Connection>> {
        let mut cached = self.connection.lock().await;
        match cached.clone().filter(|connection| connection.is_open()) {
            Some(connection) => Ok(connection),
            None => Ok(cached.insert(Connection::open(&self.uri).await?.0.into()).clone()),
        }
    }

    pub(crate) async fn call(&self, procedure: Procedure, arguments: Encoder) -> Result<Decoder> {
        self.connection().await?.call(procedure, arguments).await
    }

    /// The user that libvirt's daemon runs as.
    pub async fn daemon_uid(&self) -> Result<u32> {
        Ok(self.connection().await?.uid)
    }

    pub async fn running(&self) -> Result<Vec<DomainRef>> {
        const ACTIVE: u32 = 1;
        let mut answer =
            self.call(LIST_ALL_DOMAINS, Encoder::default().word(1).word(ACTIVE)).await?;
        let mut all = (0..answer.word()?)
            .map(|_| DomainRef::read(&mut answer))
            .collect::<Result<Vec<_>>>()?;
        all.sort();
        Ok(all)
    }

    pub async fn find(&self, name: &str) -> Result<DomainRef> {
        DomainRef::read(&mut self.call(LOOKUP_BY_NAME, Encoder::default().bytes(name)).await?)
    }
}

/// A domain, which libvirt identifies by its UUID.
pub struct Domain {
    pub hypervisor: Hypervisor,
    pub listed: DomainRef,
    /// Whether we have begun a migration's last phase, and not ended it.
    pub(crate) has_migration_job: std::sync::atomic::AtomicBool,
}

impl Domain {
    pub fn new(uri: Uri, listed: DomainRef) -> Self {
        Self { hypervisor: Hypervisor::new(uri), listed, has_migration_job: false.into() }
    }

    /// The start of most calls' arguments.
    pub(crate) fn domain_args(&self) -> Encoder {
        Encoder::default()
            .bytes(&self.listed.name)
            .fixed(&self.listed.uuid)
            .word(self.listed.id as u32)
    }

    async fn call_for_effect(&self, procedure: Procedure, arguments: Encoder) -> Result<()> {
        self.hypervisor.call(procedure, arguments).await.map(drop)
    }

    /// QEMU's PID, from libvirt's pid file, since the monitor is blocked during an incoming migration.
    pub fn pid(&self) -> Result<u32> {
        let (file, uuid) =
            (self.hypervisor.uri.pid_file(&self.listed.name), self.listed.uuid_text());
        let has_our_uuid = |pid: &u32| {
            let words = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
            words.split(|&byte| byte == 0).any(|word| word == uuid.as_bytes())
        };
        let pid = std::fs::read_to_string(&file).ok().and_then(|text| text.trim().parse().ok());
        pid.filter(has_our_uuid).ok_or(Error::NoProcess(file))
    }

    pub async fn config(&self) -> Result<DomainConfig> {
        DomainConfig::parse(&self.live_xml().await?)
    }

    pub async fn live_xml(&self) -> Result<String> {
        self.hypervisor.call(GET_XML_DESC, self.domain_args().word(0)).await?.text()
    }

    /// The domain's persistent XML, or `None` if it is transient.
    pub async fn definition(&self) -> Result<Option<String>> {
        const SECURE_INACTIVE_MIGRATABLE: u32 = 1 | 2 | 8;
        if self.hypervisor.call(IS_PERSISTENT, self.domain_args()).await?.word()? == 0 {
            return Ok(None);
        }
        let arguments = self.domain_args().word(SECURE_INACTIVE_MIGRATABLE);
        self.hypervisor.call(GET_XML_DESC, arguments).await?.text().map(Some)
    }

    pub async fn define(&self, xml: &str) -> Result<()> {
        self.call_for_effect(DEFINE_XML, Encoder::default().bytes(xml)).await
    }

    pub async fn has_autostart(&self) -> Result<bool> {
        Ok(self.hypervisor.call(GET_AUTOSTART, self.domain_args()).await?.word()? != 0)
    }

    /// The domain must be defined.
    pub async fn set_autostart(&self, autostart: bool) -> Result<()> {
        self.call_for_effect(SET_AUTOSTART, self.domain_args().word(autostart.into())).await
    }

    /// Keeps the domain's NVRAM and TPM state, which may be on shared storage.
    pub async fn undefine(&self) -> Result<()> {
        const METADATA_KEEP_NVRAM: u32 = 2 | 8 | 16;
        const KEEP_TPM: u32 = 64;
        const UNKNOWN_FLAG: u32 = 8;
        let undefine = |flags| self.call_for_effect(UNDEFINE_FLAGS, self.domain_args().word(flags));
        let outcome = match undefine(METADATA_KEEP_NVRAM | KEEP_TPM).await {
            Err(Error::Refused { code: UNKNOWN_FLAG, .. }) => undefine(METADATA_KEEP_NVRAM).await,
            outcome => outcome,
        };
        outcome.or_else(|error| if error.is_missing_or_inactive() { Ok(()) } else { Err(error) })
    }

    pub async fn state(&self) -> Result<State> {
        let mut answer = self.hypervisor.call(GET_STATE, self.domain_args().word(0)).await?;
        Ok(match (answer.word()?, answer.word()?) {
            (1 | 2, _) => State::Running,
            (3, 2..=4 | 9 | 11..=13) => State::InTransit,
            (3, 5) => State::IoError,
            (3, _) => State::Paused,
            (7, _) => State::Suspended,
            _ => State::Off,
        })
    }

    pub async fn resume(&self) -> Result<()> {
        match self.call_for_effect(RESUME, self.domain_args()).await {
            Err(Error::Refused { .. }) if self.state().await? == State::Running => Ok(()),
            outcome => outcome,
        }
    }

    pub async fn destroy(&self) -> Result<()> {
        let outcome = self.call_for_effect(DESTROY, self.domain_args()).await;
        outcome.or_else(|error| if error.is_missing_or_inactive() { Ok(()) } else { Err(error) })
    }

    /// Hot-plugs the link into the running domain. The persistent definition is not changed.
    pub async fn plug_link(&self) -> Result<()> {
        let attach = |xml| {
            self.call_for_effect(ATTACH_DEVICE_FLAGS, self.domain_args().bytes(xml).word(LIVE))
        };
        if !self.config().await?.has_serial_bus {
            attach("<controller type='virtio-serial'/>").await?;
        }
        attach(LINK_XML).await
    }

    pub async fn unplug_link(&self) -> Result<()> {
        self.call_for_effect(DETACH_DEVICE_ALIAS, self.domain_args().bytes(LINK_ALIAS).word(LIVE))
            .await
    }

    /// Returns QEMU's whole reply.
    pub async fn monitor(&self, command: &Value) -> Result<Value> {
        let arguments = self.domain_args().bytes(command.to_string()).word(0);
        let reply = self.hypervisor.call(MONITOR_COMMAND, arguments).await?.text()?;
        serde_json::from_str(&reply).map_err(|_| Error::MalformedReply)
    }

    /// Returns what the guest's agent returns, which may be anything.
    pub async fn agent(&self, command: &str, arguments: Value) -> Result<Value> {
        const SECONDS: u32 = 30;
        let command = json!({ "execute": command, "arguments": arguments }).to_string();
        let arguments = self.domain_args().bytes(&command).word(SECONDS).word(0);
        let reply = self.hypervisor.call(AGENT_COMMAND, arguments).await?.optional_text()?;
        let mut reply: Value = serde_json::from_str(&reply).map_err(|_| Error::MalformedReply)?;
        Ok(reply.get_mut("return").map(Value::take).unwrap_or_default())
    }

    async fn subscribe(&self) -> Result<(Connection, Messages)> {
        let (connection, messages) = Connection::open(&self.hypervisor.uri).await?;
        let arguments = Encoder::default().word(1).fixed(&self.domain_args().0).word(0).word(0);
        connection.call(MONITOR_EVENT_REGISTER, arguments).await.map(|_| (connection, messages))
    }

    /// Follows its monitor's events from now on, for as long as the receiver lives.
    pub async fn listen(self: &Arc<Self>) -> Result<mpsc::UnboundedReceiver<MonitorNotice>> {
        let ((notify, notices), domain) = (mpsc::unbounded_channel(), self.clone());
        let mut subscription = self.subscribe().await?;
        tokio::spawn(async move {
            let follow = async {
                loop {
                    let (connection, mut messages) = subscription;
                    let relay = async {
                        while let Some((procedure, body)) = messages.recv().await {
                            let event =
                                (procedure == MONITOR_EVENT.0).then(|| read_event(body).ok());
                            event.flatten().map(|event| notify.send(MonitorNotice::Event(event)));
                        }
                    };
                    let ping = async {
                        let ask = || connection.call(GET_STATE, domain.domain_args().word(0));
                        while tokio::time::timeout(PING_TIMEOUT, ask()).await.is_ok() {
                            tokio::time::sleep(PING_INTERVAL).await;
                        }
                    };
                    tokio::select! {
                        () = relay => {}
                        () = ping => {}
                    }
                    drop(connection);
                    let _ = notify.send(MonitorNotice::Disconnected);
                    subscription = loop {
                        tokio::time::sleep(Duration::from_millis(250)).await;
                        if let Ok(again) = domain.subscribe().await {
                            break again;
                        }
                    };
                    let _ = notify.send(MonitorNotice::Reconnected);
                }
            };
            tokio::select! {
                _ = follow => {}
                () = notify.closed() => {}
            }
        });
        Ok(notices)
    }
}

fn read_event(mut body: Decoder) -> Result<Value> {
    let (_, _, name) = (body.word()?, DomainRef::read(&mut body)?, body.text()?);
    let (seconds, microseconds) = (i64::from_be_bytes(body.fixed()?), body.word()?);
    let data: Value = serde_json::from_str(&body.optional_text()?).unwrap_or_default();
    let timestamp = json!({ "seconds": seconds, "microseconds": microseconds });
    Ok(json!({ "event": name, "data": data, "timestamp": timestamp }))
}
