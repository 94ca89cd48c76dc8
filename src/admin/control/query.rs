//! The queries of the control socket, and the route and body of each. Both ends share this file.

use super::report::{Detail, Target};

/// The name of the socket in the state directory.
pub const SOCKET: &str = "control.sock";

const EXPLAIN: &str = "/v1/explain";
const DOCTOR: &str = "/v1/doctor";
const TRAFFIC: &str = "/v1/traffic";

pub enum Query {
    Explain(Target),
    Doctor,
    Traffic(Detail),
}

impl Query {
    /// Returns the path and the body of the POST request that carries the query.
    pub(super) fn to_request(&self) -> serde_json::Result<(&'static str, String)> {
        Ok(match self {
            Self::Explain(target) => (EXPLAIN, serde_json::to_string(target)?),
            Self::Doctor => (DOCTOR, String::new()),
            Self::Traffic(detail) => (TRAFFIC, serde_json::to_string(detail)?),
        })
    }

    /// Returns `None` for a path that this release doesn't know.
    pub(super) fn from_request(path: &str, body: &[u8]) -> serde_json::Result<Option<Self>> {
        Ok(match path {
            EXPLAIN => Some(Self::Explain(serde_json::from_slice(body)?)),
            DOCTOR => Some(Self::Doctor),
            TRAFFIC => Some(Self::Traffic(serde_json::from_slice(body)?)),
            _ => None,
        })
    }
}
