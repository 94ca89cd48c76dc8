//! The result of one of `explain`'s dials.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "result", rename_all = "camelCase")]
pub enum Dial {
    Answered {
        micros: u64,
    },
    /// A UDP endpoint said nothing, which a server that is well may do too.
    Silent,
    Refused,
    NoRoute,
    Timeout,
    Loop,
    Failed {
        error: String,
    },
    /// The time for all dials ran out first.
    NotTried,
    /// The first packet was lost. When it was sent again it went elsewhere, and was answered.
    Delayed,
    /// The proxy took the connection, and nothing showed whether an endpoint did.
    Accepted,
    /// The proxy took the connection, and then reset it.
    Reset,
}

impl Dial {
    pub fn is_answered(&self) -> bool {
        matches!(self, Self::Answered { .. })
    }

    /// Silence is no failure by itself.
    pub fn has_failed(&self) -> bool {
        !matches!(self, Self::Answered { .. } | Self::Accepted | Self::Silent | Self::NotTried)
    }
}
