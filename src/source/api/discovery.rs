//! Asks which kinds an API group has. Every account may do that.

use std::collections::BTreeMap;

use futures_util::future::try_join_all;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::body;
use super::client::Client;
use super::error::{AnswerError, Error};

/// An answer must not make us send any number of requests. Real groups have two or three versions.
const MAX_VERSIONS: usize = 8;

#[derive(Deserialize)]
struct Group {
    #[serde(default)]
    versions: Vec<Version>,
}

#[derive(Deserialize)]
struct Version {
    version: String,
}

#[derive(Deserialize)]
struct Resources {
    #[serde(default)]
    resources: Vec<Resource>,
}

#[derive(Deserialize)]
struct Resource {
    name: String,
    kind: String,
}

/// Returns each kind of the group with the path that lists it, and none if the server lacks the group.
pub async fn served_kinds(client: &Client, group: &str) -> Result<BTreeMap<String, String>, Error> {
    let Group { versions } = match get(client, format!("/apis/{group}")).await {
        Err(error) if error.code() == Some(404) => return Ok(BTreeMap::new()),
        answer => answer?,
    };
    // A kind need not be in every version of its group.
    let paths: Vec<_> =
        versions.iter().take(MAX_VERSIONS).map(|one| format!("/apis/{group}/{}", one.version)).collect();
    let answers = try_join_all(paths.iter().map(|path| get(client, path.clone()))).await?;
    let mut kinds = BTreeMap::new();
    for (path, Resources { resources }) in paths.iter().zip(answers) {
        // A subresource, such as `networkpolicies/status`, has its owner's kind.
        for Resource { name, kind } in resources.into_iter().filter(|resource| !resource.name.contains('/')) {
            kinds.entry(kind).or_insert(format!("{path}/{name}"));
        }
    }
    Ok(kinds)
}

async fn get<T: DeserializeOwned>(client: &Client, path: String) -> Result<T, Error> {
    let request = hyper::Request::get(path).body(());
    let request = request.map_err(|error| Error::Request(kube::core::request::Error::BuildRequest(error).into()))?;
    let json = body::read_all(client.send(request).await?.response.into_body(), body::MAX_OBJECT_BYTES).await?;
    Ok(serde_json::from_slice(&json).map_err(|error| AnswerError::Json(error.into()))?)
}
