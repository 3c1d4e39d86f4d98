//! The `[[grant]]` tables of the config, which give a group access to some VMs.

use nix::unistd::Group;
use serde::Deserialize;
use yagura_scheduler::Pattern;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Level {
    ReadOnly,
    Full,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    pub group: GroupId,
    pub vm: Pattern,
    pub access: Level,
}

#[derive(Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct GroupId(pub u32);

impl TryFrom<String> for GroupId {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let known = Group::from_name(&name).ok().flatten().map(|group| group.gid.as_raw());
        let id = known.or(name.parse().ok()).filter(|&id| id != u32::MAX);
        id.map(Self).ok_or(format!(
            "group {name} does not exist. Create it, or give an existing group's name or ID"
        ))
    }
}
