//! The QMP commands that we send, the fields that we read of their replies, and the events that we follow.
//!
//! The types that `qapi-qmp` generates do not serve, because they fit one version of QEMU and we support all
//! from 5.0 on. Their enums reject a value that a later QEMU adds, and their structs require fields that an
//! earlier one lacks, such as `precopy-bytes` in `query-migrate`. Here, an enum in a reply is a string, an
//! unknown field is ignored, and a field that is missing or has another type takes its default.

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};

/// A command, which serializes as its arguments.
pub trait Command: Serialize {
    const NAME: &str;
    type Reply: DeserializeOwned + Default;

    fn arguments(&self) -> Value {
        json!(self)
    }
}

pub fn parse<T: DeserializeOwned + Default>(value: &Value) -> T {
    T::deserialize(value).unwrap_or_default()
}

fn or_default<'de, D: Deserializer<'de>, T: DeserializeOwned + Default>(
    from: D,
) -> Result<T, D::Error> {
    Value::deserialize(from).map(|value| parse(&value))
}

/// Each entry is `"name" Type { arguments } -> Reply;`. Without a reply type, the reply is ignored.
macro_rules! commands {
    (@reply) => { IgnoredAny };
    (@reply $reply:ty) => { $reply };
    ($($name:literal $command:ident $(<$life:lifetime>)?
        { $($(#[$meta:meta])* $field:ident: $kind:ty),* $(,)? } $(-> $reply:ty)?;)*) => {$(
        #[derive(Serialize)]
        #[serde(rename_all = "kebab-case")]
        pub struct $command $(<$life>)? { $($(#[$meta])* pub $field: $kind),* }

        impl $(<$life>)? Command for $command $(<$life>)? {
            const NAME: &'static str = $name;
            type Reply = commands!(@reply $($reply)?);
        }
    )*};
}

/// Declares the objects in replies and events.
macro_rules! objects {
    ($($object:ident { $($(#[$meta:meta])* $field:ident: $kind:ty),* $(,)? })*) => {$(
        #[derive(Debug, Default, Deserialize)]
        #[serde(default, rename_all = "kebab-case")]
        pub struct $object {
            $($(#[$meta])* #[serde(deserialize_with = "or_default")] pub $field: $kind),*
        }
    )*};
}

commands! {
    "qmp_capabilities" QmpCapabilities {};
    "getfd" Getfd<'a> { fdname: &'a str };
    "human-monitor-command" HumanMonitorCommand<'a> { command_line: &'a str } -> String;
    "query-version" QueryVersion {} -> VersionInfo;
    "query-kvm" QueryKvm {} -> KvmInfo;
    "qom-list" QomList<'a> { path: &'a str } -> Vec<PropertyInfo>;
    "qom-get" QomGet<'a> { path: &'a str, property: &'a str } -> Scalar;

    "query-status" QueryStatus {} -> StatusInfo;
    "stop" Stop {};
    "cont" Cont {};
    "system_reset" SystemReset {};
    "system_powerdown" SystemPowerdown {};
    "set-action" SetAction<'a> { reboot: &'a str };

    "query-cpus-fast" QueryCpusFast {} -> Vec<CpuInfo>;
    "query-stats" QueryStats<'a> { target: &'a str, providers: &'a [StatsRequest<'a>] }
        -> Vec<StatsResult>;
    "query-memdev" QueryMemdev {} -> Vec<Memdev>;
    "query-memory-devices" QueryMemoryDevices {} -> Vec<MemoryDeviceInfo>;

    "query-block" QueryBlock {} -> Vec<BlockInfo>;
    "query-named-block-nodes" QueryNamedBlockNodes { flat: bool } -> Vec<BlockNode>;
    "blockdev-add" BlockdevAdd<'a> { driver: &'a str, node_name: &'a str, read_only: bool };
    "blockdev-add" NbdAdd<'a> {
        driver: &'a str, node_name: &'a str, server: NbdServer<'a>, discard: &'a str,
    };
    "blockdev-mirror" BlockdevMirror<'a> {
        job_id: &'a str, device: &'a str, target: &'a str, sync: &'a str, copy_mode: &'a str,
        speed: u64, auto_dismiss: bool,
    };
    "query-block-jobs" QueryBlockJobs {} -> Vec<BlockJob>;
    "block-job-cancel" BlockJobCancel<'a> { device: &'a str, force: bool };
    "job-dismiss" JobDismiss<'a> { id: &'a str };
    "blockdev-del" BlockdevDel<'a> { node_name: &'a str };

    "chardev-add" ChardevAdd<'a> { id: &'a str, backend: ChardevBackend<'a> };
    "chardev-remove" ChardevRemove<'a> { id: &'a str };
    "device_add" DeviceAdd<'a> {
        id: &'a str,
        #[serde(skip_serializing_if = "Option::is_none")] bus: Option<&'a str>,
        #[serde(flatten)] driver: Driver<'a>,
    };
    "device_del" DeviceDel<'a> { id: &'a str };

    "query-migrate" QueryMigrate {} -> MigrationInfo;
    "query-migrate-capabilities" QueryMigrateCapabilities {} -> Vec<CapabilityStatus>;
    "query-migrate-parameters" QueryMigrateParameters {} -> MigrationParameters;
    "migrate-set-capabilities" MigrateSetCapabilities<'a> { capabilities: Vec<Capability<'a>> };
    "migrate-set-parameters" MigrateSetParameters<'a> { #[serde(flatten)] parameter: Parameter<'a> };
    "migrate" Migrate { uri: String };
    "migrate-incoming" MigrateIncoming { uri: String };
    "migrate-continue" MigrateContinue<'a> { state: &'a str };
    "migrate_cancel" MigrateCancel {};
    "announce-self" AnnounceSelf { initial: u32, max: u32, rounds: u32, step: u32 };
}

#[derive(Serialize)]
pub struct StatsRequest<'a> {
    pub provider: &'a str,
    pub names: &'a [&'a str],
}

#[derive(Serialize)]
#[serde(tag = "type", content = "data", rename_all = "kebab-case")]
pub enum ChardevBackend<'a> {
    Socket { addr: SocketAddress<'a>, server: bool, wait: bool },
}

#[derive(Serialize)]
#[serde(tag = "type", content = "data", rename_all = "kebab-case")]
pub enum SocketAddress<'a> {
    /// The name that [`Getfd`] has given to a descriptor.
    Fd { str: &'a str },
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum NbdServer<'a> {
    Unix { path: &'a str },
}

#[derive(Serialize)]
#[serde(tag = "driver", rename_all = "kebab-case")]
pub enum Driver<'a> {
    VirtioSerialPci { max_ports: u32 },
    Virtserialport { chardev: &'a str, name: &'a str },
}

#[derive(Serialize)]
pub struct Capability<'a> {
    pub capability: &'a str,
    pub state: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Parameter<'a> {
    TlsCreds(&'a str),
    MaxBandwidth(u64),
    /// In milliseconds.
    DowntimeLimit(u64),
}

objects! {
    VersionInfo { qemu: Version }
    Version { major: u32, minor: u32 }
    KvmInfo { enabled: bool }
    PropertyInfo { name: String, #[serde(rename = "type")] kind: String }
    StatusInfo { status: String }

    CpuInfo { thread_id: Option<u32>, qom_path: String }
    StatsResult { stats: Vec<Stat> }
    Stat { name: String, value: Scalar }
    Memdev { id: String, size: u64, share: bool, prealloc: bool }
    MemoryDeviceInfo { data: MemoryDevice }
    // A DIMM has `addr`, and a virtio device has `memaddr`. Only virtio-mem has `max-size`.
    MemoryDevice {
        memdev: String, addr: Option<u64>, memaddr: Option<u64>, size: Option<u64>, max_size: Option<u64>,
    }

    BlockInfo { qdev: String, inserted: BlockNode }
    BlockNode { node_name: String, drv: String, file: String, ro: bool, image: Option<Image> }
    Image {
        filename: String, format: String, backing_image: Option<Box<Image>>, virtual_size: u64,
        cluster_size: Option<u64>, encrypted: bool, snapshots: Vec<IgnoredAny>,
        format_specific: FormatSpecific,
    }
    FormatSpecific { data: Qcow2Info }
    Qcow2Info { data_file: Option<String>, bitmaps: Vec<IgnoredAny> }
    BlockJob { device: String, status: String, offset: u64, ready: bool, error: Option<String> }

    MigrationInfo { status: String, error_desc: Option<String>, blocked_reasons: Vec<String> }
    CapabilityStatus { capability: String, state: bool }
    MigrationParameters { tls_creds: String }

    EventMessage { event: EventName, data: EventData, timestamp: Timestamp }
    // `reason` is from SHUTDOWN, `status` from MIGRATION, and the others from VSERPORT_CHANGE.
    EventData { reason: String, status: String, id: String, open: Option<bool> }
    Timestamp { seconds: u64, microseconds: u64 }
}

/// The value of a QOM property or of a statistic.
#[derive(Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(untagged)]
pub enum Scalar {
    Bool(bool),
    Number(u64),
    Text(String),
    #[default]
    Other,
}

#[derive(Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum EventName {
    Shutdown,
    Reset,
    Stop,
    Resume,
    Migration,
    AcpiDeviceOst,
    DeviceDeleted,
    MemoryDeviceSizeChange,
    VserportChange,
    #[default]
    Other,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replies_and_events_of_other_qemu_versions_parse() {
        let info: MigrationInfo =
            parse(&json!({ "status": "new-state", "new-field": 1, "error-desc": {} }));
        assert_eq!((&*info.status, info.error_desc), ("new-state", None));
        assert!(info.blocked_reasons.is_empty());

        let event = |name| parse::<EventMessage>(&json!({ "event": name, "data": { "id": 1 } }));
        assert_eq!(event("VSERPORT_CHANGE").event, EventName::VserportChange);
        assert_eq!(event("NEW_EVENT").event, EventName::Other);
    }

    #[test]
    fn nested_arguments_have_qemus_form() {
        assert_eq!(Stop {}.arguments(), json!({}));
        let driver = Driver::VirtioSerialPci { max_ports: 2 };
        assert_eq!(
            DeviceAdd { id: "a", bus: None, driver }.arguments(),
            json!({ "driver": "virtio-serial-pci", "id": "a", "max_ports": 2 })
        );
        assert_eq!(
            MigrateSetParameters { parameter: Parameter::TlsCreds("") }.arguments(),
            json!({ "tls-creds": "" })
        );
    }
}
