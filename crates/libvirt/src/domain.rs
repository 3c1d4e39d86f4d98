//! Finding domains, and asking things of one. Both outlast a restart of libvirt.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::{Mutex, mpsc};

use crate::rpc::{Connection, Messages, Procedure, qemu, remote};
use crate::xdr::{In, Out};
use crate::xml::{LINK_ALIAS, LINK_XML, Makeup};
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

/// A libvirt that hangs closes no socket, so it is asked this often, and has this long to answer.
const PING_INTERVAL: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(8);

/// A domain as libvirt names it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Listed {
    pub name: String,
    pub uuid: [u8; 16],
    /// Of this run of it. Negative if there is none.
    pub id: i32,
}

impl Listed {
    pub(crate) fn read(from: &mut In) -> Result<Self> {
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
    Asleep,
    Off,
}

pub enum Notice {
    /// As QEMU's monitor gave it.
    Event(Value),
    /// Events go unseen from now on, and from now on they are seen again.
    Lost,
    Found,
}

pub struct Hypervisor {
    pub uri: Uri,
    connection: Mutex<Option<Arc<Connection>>>,
}

impl Hypervisor {
    /// It connects when it is used.
    pub fn new(uri: Uri) -> Self {
        Self { uri, connection: Mutex::default() }
    }

    pub(crate) async fn connection(&self) -> Result<Arc<Connection>> {
        let mut kept = self.connection.lock().await;
        match kept.clone().filter(|connection| connection.is_open()) {
            Some(connection) => Ok(connection),
            None => Ok(kept.insert(Connection::open(&self.uri).await?.0.into()).clone()),
        }
    }

    pub(crate) async fn call(&self, procedure: Procedure, arguments: Out) -> Result<In> {
        self.connection().await?.call(procedure, arguments).await
    }

    pub async fn running(&self) -> Result<Vec<Listed>> {
        const ACTIVE: u32 = 1;
        let mut answer = self.call(LIST_ALL_DOMAINS, Out::default().word(1).word(ACTIVE)).await?;
        let mut all =
            (0..answer.word()?).map(|_| Listed::read(&mut answer)).collect::<Result<Vec<_>>>()?;
        all.sort();
        Ok(all)
    }

    pub async fn find(&self, name: &str) -> Result<Listed> {
        Listed::read(&mut self.call(LOOKUP_BY_NAME, Out::default().bytes(name)).await?)
    }
}

/// libvirt goes by its UUID.
pub struct Domain {
    pub hypervisor: Hypervisor,
    pub listed: Listed,
    /// Whether we have begun a migration's last phase, and not ended it.
    pub(crate) is_leaving: std::sync::atomic::AtomicBool,
}

impl Domain {
    pub fn new(uri: Uri, listed: Listed) -> Self {
        Self { hypervisor: Hypervisor::new(uri), listed, is_leaving: false.into() }
    }

    /// The start of most calls' arguments.
    pub(crate) fn it(&self) -> Out {
        Out::default().bytes(&self.listed.name).fixed(&self.listed.uuid).word(self.listed.id as u32)
    }

    async fn tell(&self, procedure: Procedure, arguments: Out) -> Result<()> {
        self.hypervisor.call(procedure, arguments).await.map(drop)
    }

    /// From libvirt's own note of it, since the monitor is out of reach while a domain arrives.
    pub fn pid(&self) -> Result<u32> {
        let (file, uuid) =
            (self.hypervisor.uri.pid_file(&self.listed.name), self.listed.uuid_text());
        let is_it = |pid: &u32| {
            let words = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
            words.split(|&byte| byte == 0).any(|word| word == uuid.as_bytes())
        };
        let pid = std::fs::read_to_string(&file).ok().and_then(|text| text.trim().parse().ok());
        pid.filter(is_it).ok_or(Error::NoProcess(file))
    }

    pub async fn makeup(&self) -> Result<Makeup> {
        Makeup::parse(&self.hypervisor.call(GET_XML_DESC, self.it().word(0)).await?.text()?)
    }

    /// What it will be started from the next time, unless it is transient.
    pub(crate) async fn definition(&self) -> Result<Option<String>> {
        const SECURE_INACTIVE_MIGRATABLE: u32 = 1 | 2 | 8;
        if self.hypervisor.call(IS_PERSISTENT, self.it()).await?.word()? == 0 {
            return Ok(None);
        }
        let arguments = self.it().word(SECURE_INACTIVE_MIGRATABLE);
        self.hypervisor.call(GET_XML_DESC, arguments).await?.text().map(Some)
    }

    pub async fn define(&self, xml: &str) -> Result<()> {
        self.tell(DEFINE_XML, Out::default().bytes(xml)).await
    }

    pub(crate) async fn has_autostart(&self) -> Result<bool> {
        Ok(self.hypervisor.call(GET_AUTOSTART, self.it()).await?.word()? != 0)
    }

    /// It must be defined.
    pub async fn set_autostart(&self, autostart: bool) -> Result<()> {
        self.tell(SET_AUTOSTART, self.it().word(autostart.into())).await
    }

    /// Leaves its firmware's variables and its TPM's state, which may be on shared storage.
    pub async fn undefine(&self) -> Result<()> {
        const METADATA_KEEP_NVRAM: u32 = 2 | 8 | 16;
        const KEEP_TPM: u32 = 64;
        const UNKNOWN_FLAG: u32 = 8;
        let undefine = |flags| self.tell(UNDEFINE_FLAGS, self.it().word(flags));
        let outcome = match undefine(METADATA_KEEP_NVRAM | KEEP_TPM).await {
            Err(Error::Refused { code: UNKNOWN_FLAG, .. }) => undefine(METADATA_KEEP_NVRAM).await,
            outcome => outcome,
        };
        outcome.or_else(|error| if error.is_moot() { Ok(()) } else { Err(error) })
    }

    pub async fn state(&self) -> Result<State> {
        let mut answer = self.hypervisor.call(GET_STATE, self.it().word(0)).await?;
        Ok(match (answer.word()?, answer.word()?) {
            (1 | 2, _) => State::Running,
            (3, 2..=4 | 9 | 11..=13) => State::InTransit,
            (3, 5) => State::IoError,
            (3, _) => State::Paused,
            (7, _) => State::Asleep,
            _ => State::Off,
        })
    }

    pub async fn resume(&self) -> Result<()> {
        match self.tell(RESUME, self.it()).await {
            Err(Error::Refused { .. }) if self.state().await? == State::Running => Ok(()),
            outcome => outcome,
        }
    }

    pub async fn destroy(&self) -> Result<()> {
        let outcome = self.tell(DESTROY, self.it()).await;
        outcome.or_else(|error| if error.is_moot() { Ok(()) } else { Err(error) })
    }

    /// For this run of it only.
    pub async fn plug_link(&self) -> Result<()> {
        let attach = |xml| self.tell(ATTACH_DEVICE_FLAGS, self.it().bytes(xml).word(LIVE));
        if !self.makeup().await?.has_serial_bus {
            attach("<controller type='virtio-serial'/>").await?;
        }
        attach(LINK_XML).await
    }

    pub async fn unplug_link(&self) -> Result<()> {
        self.tell(DETACH_DEVICE_ALIAS, self.it().bytes(LINK_ALIAS).word(LIVE)).await
    }

    /// Returns QEMU's whole reply.
    pub async fn monitor(&self, command: &Value) -> Result<Value> {
        let arguments = self.it().bytes(command.to_string()).word(0);
        let reply = self.hypervisor.call(MONITOR_COMMAND, arguments).await?.text()?;
        serde_json::from_str(&reply).map_err(|_| Error::Garbled)
    }

    /// Returns what the guest's agent returns, which may be anything.
    pub async fn agent(&self, command: &str, arguments: Value) -> Result<Value> {
        const SECONDS: u32 = 30;
        let command = json!({ "execute": command, "arguments": arguments }).to_string();
        let arguments = self.it().bytes(&command).word(SECONDS).word(0);
        let reply = self.hypervisor.call(AGENT_COMMAND, arguments).await?.optional_text()?;
        let mut reply: Value = serde_json::from_str(&reply).map_err(|_| Error::Garbled)?;
        Ok(reply.get_mut("return").map(Value::take).unwrap_or_default())
    }

    async fn subscribe(&self) -> Result<(Connection, Messages)> {
        let (connection, messages) = Connection::open(&self.hypervisor.uri).await?;
        let arguments = Out::default().word(1).fixed(&self.it().0).word(0).word(0);
        connection.call(MONITOR_EVENT_REGISTER, arguments).await.map(|_| (connection, messages))
    }

    /// Follows its monitor's events from now on, for as long as the receiver lives.
    pub async fn listen(self: &Arc<Self>) -> Result<mpsc::UnboundedReceiver<Notice>> {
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
                            event.flatten().map(|event| notify.send(Notice::Event(event)));
                        }
                    };
                    let ping = async {
                        let ask = || connection.call(GET_STATE, domain.it().word(0));
                        while tokio::time::timeout(PING_TIMEOUT, ask()).await.is_ok() {
                            tokio::time::sleep(PING_INTERVAL).await;
                        }
                    };
                    tokio::select! {
                        () = relay => {}
                        () = ping => {}
                    }
                    drop(connection);
                    let _ = notify.send(Notice::Lost);
                    subscription = loop {
                        tokio::time::sleep(Duration::from_millis(250)).await;
                        if let Ok(again) = domain.subscribe().await {
                            break again;
                        }
                    };
                    let _ = notify.send(Notice::Found);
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

fn read_event(mut body: In) -> Result<Value> {
    let (_, _, name) = (body.word()?, Listed::read(&mut body)?, body.text()?);
    let (seconds, microseconds) = (i64::from_be_bytes(body.fixed()?), body.word()?);
    let data: Value = serde_json::from_str(&body.optional_text()?).unwrap_or_default();
    let timestamp = json!({ "seconds": seconds, "microseconds": microseconds });
    Ok(json!({ "event": name, "data": data, "timestamp": timestamp }))
}
