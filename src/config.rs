//! One `Settings` from kube-proxy's flags and KubeProxyConfiguration.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::Value;

mod check;
mod fields;
mod file;
mod kind;
mod settings;
#[cfg(test)]
mod tests;
mod values;
pub mod yaml;

pub use fields::{FIELDS, Field};
pub use kind::{Kind, parse_bool};
pub use settings::*;
use values::Values;

const API_VERSION: &str = "kubeproxy.config.k8s.io/v1alpha1";
const KIND: &str = "KubeProxyConfiguration";

pub const DEFAULT_STATE_DIR: &str = "/run/kube-splice";
const DEFAULT_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_DEFAULT_WORKERS: usize = 8;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Unreadable(#[from] yaml::Error),
    #[error("{}: {problem}", path.display())]
    WrongKind { path: PathBuf, problem: String },
    /// `setting` is the flag, or the file and the field.
    #[error("{setting}: invalid value {value}: {problem}")]
    Invalid { setting: String, value: String, problem: String },
    #[error("cannot write {}: {problem}; check --write-config-to", path.display())]
    Write { path: PathBuf, problem: String },
}

/// The flags of `FIELDS` that were given, each with a value from `Kind::parse_flag`. List flags may repeat.
pub type Flags = Vec<(&'static Field, Value)>;

/// Logging is itself a setting, so what there is to say waits here until the caller has set it up.
#[derive(Debug)]
pub struct Loaded {
    pub settings: Settings,
    pub warnings: Vec<String>,
    /// The kernel mode that kube-proxy would run in. `None` for `userspace`.
    pub kernel_mode: Option<&'static str>,
}

/// Settings that kube-proxy doesn't have are left at their defaults.
pub fn load(file: Option<&Path>, flags: Flags) -> Result<Loaded, Error> {
    let mut warnings = Vec::new();
    let mut values = Values::default();
    let mut replaced = Vec::new();
    if let Some(path) = file {
        values = file::read(path, &mut warnings)?;
    }
    for (field, value) in flags {
        if file.is_none() || field.beats_file {
            values.set_flag(field, value);
        } else if !field.path.is_empty() {
            replaced.push(format!("--{}", field.flag));
        }
    }
    if !replaced.is_empty() {
        replaced.dedup();
        warnings.push(format!("--config replaces these flags; set them in the file: {}", replaced.join(", ")));
    }
    values.fill_defaults();
    let (settings, kernel_mode) = check::settings(values)?;
    Ok(Loaded { settings, warnings, kernel_mode })
}

impl Settings {
    /// What a command line without flags gives.
    pub fn defaults() -> Self {
        load(None, Flags::new()).expect("the defaults are valid").settings
    }

    pub fn write_config(&self, path: &Path) -> Result<(), Error> {
        let failed = |problem| Error::Write { path: path.to_owned(), problem };
        let text = serde_saphyr::to_string(&self.effective).map_err(|error| failed(error.to_string()))?;
        std::fs::write(path, text).map_err(|error| failed(error.to_string()))
    }
}
