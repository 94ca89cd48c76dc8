//! Makes one `Settings` from kube-proxy's flags and its KubeProxyConfiguration.
//!
//! `kube_proxy` declares each setting once, with its type, default, path in the file and flag. `load` fills these in
//! from the file and the flags, and `check` turns them into the `Settings` that the rest of the program reads.

use std::io;
use std::path::Path;

mod beside;
mod check;
mod document;
mod error;
mod field;
mod file;
mod flag;
mod go_syntax;
mod kube_proxy;
mod problem;
mod settings;
mod source_file;
#[cfg(test)]
mod tests;
mod value;
mod warning;
mod without_effect;
pub mod yaml;

pub use error::Error;
pub use flag::{Flag, FlagForm, FlagValue};
pub use go_syntax::parse_bool;
use kube_proxy::KubeProxyConfiguration;
pub use settings::*;
pub use source_file::SourceFile;
pub use warning::Warning;

#[derive(Debug)]
pub struct Loaded {
    pub settings: Settings,
    /// Logging is itself a setting, so the warnings wait here until the caller has set it up.
    pub warnings: Vec<Warning>,
    /// The kernel mode that kube-proxy would run in. It is `None` for the mode `userspace`.
    pub kernel_mode: Option<KernelMode>,
}

/// Returns the flag of each of kube-proxy's settings that has one, in the order of `--help`.
pub fn flags() -> Vec<Flag> {
    KubeProxyConfiguration::default().fields().filter_map(|field| field.to_flag()).collect()
}

/// Reads the file, if there is one, and applies the flags. Settings that kube-proxy doesn't have keep their defaults.
pub fn load(file: Option<&Path>, flags: Vec<FlagValue>) -> Result<Loaded, Error> {
    load_for(false, file, flags)
}

/// Does what [`load`] does, for a proxy that runs beside kube-proxy and must leave it its ports and sysctls.
pub fn load_beside(file: Option<&Path>, flags: Vec<FlagValue>) -> Result<Loaded, Error> {
    load_for(true, file, flags)
}

fn load_for(beside_kube_proxy: bool, file: Option<&Path>, flags: Vec<FlagValue>) -> Result<Loaded, Error> {
    let mut warnings = Vec::new();
    let mut config = match file {
        Some(path) => file::read(path, &mut warnings)?,
        None => KubeProxyConfiguration::default(),
    };
    let source_file = file.map(|path| SourceFile::new(path, &config));
    config.is_beside_kube_proxy = beside_kube_proxy;
    apply_flags(&mut config, &flags, &mut warnings)?;
    if beside_kube_proxy {
        beside::narrow_node_ports(&mut config);
        warnings.extend(beside::clear_conntrack(&mut config));
    }
    let kernel_mode = check::kernel_mode(&config).map_err(|invalid| invalid.into_error(file))?;
    let settings = check::settings(config, kernel_mode).map_err(|invalid| invalid.into_error(file))?;
    Ok(Loaded { settings: Settings { source_file, ..settings }, warnings, kernel_mode })
}

/// As in kube-proxy, a file replaces nearly every flag, even where it omits the field.
fn apply_flags(
    config: &mut KubeProxyConfiguration,
    flags: &[FlagValue],
    warnings: &mut Vec<Warning>,
) -> Result<(), Error> {
    let (has_file, is_beside) = (config.is_from_file, config.is_beside_kube_proxy);
    let mut replaced = Vec::new();
    for field in config.fields_mut() {
        let definition = field.definition();
        let beats_file = definition.beats_file || (is_beside && beside::is_server_flag(definition));
        for flag in flags.iter().filter(|flag| definition.flag == Some(flag.name())) {
            if has_file && !beats_file {
                if definition.path.is_some() && !replaced.contains(&flag.name()) {
                    replaced.push(flag.name());
                }
                continue;
            }
            // `--hostname-override=$(UNSET)` gives an empty value, which must not hide the one in the file.
            if definition.beats_file && flag.text().is_empty() {
                continue;
            }
            field.set_from_flag(flag.text()).map_err(|invalid| invalid.into_error(None))?;
        }
    }
    if !replaced.is_empty() {
        warnings.push(Warning::FlagsReplaced(replaced));
    }
    Ok(())
}

impl Settings {
    /// Returns the settings of a command line without flags.
    pub fn defaults() -> Self {
        load(None, Vec::new()).expect("the defaults are valid").settings
    }

    /// Writes the effective KubeProxyConfiguration as YAML.
    pub fn write_config(&self, path: &Path) -> Result<(), Error> {
        let failed = |cause| Error::Write { path: path.to_owned(), cause };
        let text = serde_saphyr::to_string(&self.effective).map_err(|error| failed(io::Error::other(error)))?;
        std::fs::write(path, text).map_err(failed)
    }
}
