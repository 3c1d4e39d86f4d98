//! The daemon's own files: JSON with a format number, replaced in one step.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use yagura_config::atomic::{AtomicFile, Durability};

use crate::host::error::{Context, Error};

pub fn save(
    path: &Path,
    format: u32,
    value: &impl Serialize,
    durability: Durability,
) -> Result<(), Error> {
    let write = || -> io::Result<()> {
        let mut json = serde_json::to_value(value)?;
        json["format"] = format.into();
        let bytes = serde_json::to_vec_pretty(&json)?;
        AtomicFile::new(path, durability).write(|file| file.write_all(&bytes))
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
