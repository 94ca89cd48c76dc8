//! The setting `--network-policy`.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PolicyMode {
    /// No NetworkPolicy is read.
    #[default]
    Off,
    /// The clients that `Enforce` would turn away are counted, and served.
    Audit,
    Enforce,
}

impl PolicyMode {
    pub const ALL: [Self; 3] = [Self::Off, Self::Audit, Self::Enforce];

    pub fn name(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Audit => "audit",
            Self::Enforce => "enforce",
        }
    }
}

impl fmt::Display for PolicyMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
