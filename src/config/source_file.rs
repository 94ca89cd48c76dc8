//! Remembers what the configuration file said when it was read, as the proxy does not read it again.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

use super::kube_proxy::KubeProxyConfiguration;

#[derive(Clone, Debug, PartialEq)]
pub struct SourceFile {
    pub path: PathBuf,
    /// The value of each field before any flag was applied, so that comments and layout don't count.
    fields: Arc<[(&'static str, Value)]>,
}

impl SourceFile {
    pub(super) fn new(path: &Path, config: &KubeProxyConfiguration) -> Self {
        let fields = config.fields().filter_map(|field| Some((field.definition().path?, field.to_json())));
        Self { path: path.into(), fields: fields.collect() }
    }

    pub fn fields_that_differ(&self, other: &Self) -> Vec<&'static str> {
        self.fields.iter().zip(&*other.fields).filter(|(one, other)| one != other).map(|((path, _), _)| *path).collect()
    }
}
