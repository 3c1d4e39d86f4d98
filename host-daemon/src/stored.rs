//! The daemon's own files: JSON with a format number, replaced in one step.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Context, Error};

/// Which crash a write must survive: the daemon's, or the host's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    Daemon,
    Host,
}

pub fn save(
    path: &Path,
    format: u32,
    value: &impl Serialize,
    durability: Durability,
) -> Result<(), Error> {
    let write = || -> io::Result<()> {
        let (mut json, draft) = (serde_json::to_value(value)?, path.with_added_extension("new"));
        json["format"] = format.into();
        let mut file = File::create(&draft)?;
        file.write_all(&serde_json::to_vec_pretty(&json)?)?;
        if durability == Durability::Daemon {
            return fs::rename(&draft, path);
        }
        file.sync_all()?;
        fs::rename(&draft, path)?;
        File::open(path.with_file_name(""))?.sync_all()
    };
    write().at(path)
}

pub fn load<T: DeserializeOwned>(path: &Path, format: u32) -> Result<T, Error> {
    let unreadable = |why: String| Error::Record(path.into(), why);
    let json: serde_json::Value = serde_json::from_slice(&fs::read(path).at(path)?)
        .map_err(|error| unreadable(error.to_string()))?;
    if json["format"] != format {
        return Err(unreadable(format!(
            "its format is {}, but this daemon reads format {format}",
            json["format"]
        )));
    }
    serde_json::from_value(json).map_err(|error| unreadable(error.to_string()))
}
