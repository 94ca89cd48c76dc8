//! The queries of the control socket, and the route and body of each. Both ends share this file.

use serde::{Deserialize, Serialize};

use super::report::{Client, ConnectionsQuery, Counted, Detail, Target};

const EXPLAIN: &str = "/v1/explain";
/// This is a route of its own, so that a release without `--from` refuses it, and does not answer for any client.
const EXPLAIN_FROM: &str = "/v1/explain-from";
const DOCTOR: &str = "/v1/doctor";
const TRAFFIC: &str = "/v1/traffic";
const CONNECTIONS: &str = "/v1/connections";
const CLIENTS: &str = "/v1/clients";

#[derive(Serialize, Deserialize)]
struct ExplainFrom {
    target: Target,
    from: Client,
}

pub enum Query {
    Explain(Target, Option<Client>),
    Doctor,
    Traffic(Detail),
    Connections(ConnectionsQuery),
    Clients(Counted),
}

impl Query {
    /// Returns the path and the body of the POST request that carries the query.
    pub(super) fn to_request(&self) -> serde_json::Result<(&'static str, String)> {
        Ok(match self {
            Self::Explain(target, None) => (EXPLAIN, serde_json::to_string(target)?),
            Self::Explain(target, Some(from)) => {
                (EXPLAIN_FROM, serde_json::to_string(&ExplainFrom { target: target.clone(), from: from.clone() })?)
            }
            Self::Doctor => (DOCTOR, String::new()),
            Self::Traffic(detail) => (TRAFFIC, serde_json::to_string(detail)?),
            Self::Connections(query) => (CONNECTIONS, serde_json::to_string(query)?),
            Self::Clients(counted) => (CLIENTS, serde_json::to_string(counted)?),
        })
    }

    /// Returns `None` for a path that this release doesn't know.
    pub(super) fn from_request(path: &str, body: &[u8]) -> serde_json::Result<Option<Self>> {
        Ok(match path {
            EXPLAIN => Some(Self::Explain(serde_json::from_slice(body)?, None)),
            EXPLAIN_FROM => {
                let ExplainFrom { target, from } = serde_json::from_slice(body)?;
                Some(Self::Explain(target, Some(from)))
            }
            DOCTOR => Some(Self::Doctor),
            TRAFFIC => Some(Self::Traffic(serde_json::from_slice(body)?)),
            CONNECTIONS => Some(Self::Connections(serde_json::from_slice(body)?)),
            CLIENTS => Some(Self::Clients(serde_json::from_slice(body)?)),
            _ => None,
        })
    }
}
