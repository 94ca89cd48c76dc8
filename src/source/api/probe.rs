//! Single requests for `doctor`.

use hyper::Request;
use kube::Resource;
use kube::core::params::{ListParams, WatchParams};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::body;
use super::client::Client;
use super::error::{AnswerError, Error};
use super::kinds::WatchedKind;
use super::object::Compact;
use crate::policy::objects::{NamespaceObject, PodObject, PolicyObject};
use crate::services::objects::{NodeObject, ServiceObject, SliceObject};

/// What the log calls a kind, and whether listing and watching it worked.
type KindAccess = (&'static str, Result<(), Error>);

/// Lists and watches Services, EndpointSlices and the Node once.
pub async fn check_access(client: &Client, node_name: &str) -> Vec<KindAccess> {
    let results = tokio::join!(
        check::<ServiceObject>(client, node_name),
        check::<SliceObject>(client, node_name),
        check::<NodeObject>(client, node_name),
    );
    <[_; _]>::from(results).into()
}

/// Lists and watches NetworkPolicies, Pods and Namespaces once.
pub async fn check_policy_access(client: &Client) -> Vec<KindAccess> {
    let results = tokio::join!(
        check::<PolicyObject>(client, ""),
        check::<PodObject>(client, ""),
        check::<NamespaceObject>(client, ""),
    );
    <[_; _]>::from(results).into()
}

async fn check<K: WatchedKind>(client: &Client, node_name: &str) -> KindAccess {
    let selectors = K::selectors(node_name);
    let list = ListParams {
        label_selector: selectors.label_selector.clone(),
        field_selector: selectors.field_selector.clone(),
        limit: Some(1),
        ..Default::default()
    };
    let watch = WatchParams {
        label_selector: selectors.label_selector,
        field_selector: selectors.field_selector,
        timeout: Some(1),
        ..Default::default()
    };
    let resource = kube::core::Request::new(Compact::<K>::url_path(&(), None));
    let attempt = async {
        for request in [resource.list(&list), resource.watch(&watch, "0")] {
            let request: Request<_> = request.map_err(|error| Error::Request(error.into()))?;
            client.send(request.map(|_empty_body| ())).await?;
        }
        Ok(())
    };
    (K::NAME, attempt.await)
}

/// Whether a cluster has objects of some kind.
#[derive(Clone, Debug)]
pub enum Existence {
    Some,
    None,
    /// The server has no such kind, or not in that version.
    NotServed,
    Forbidden,
    Unknown(Error),
}

/// Lists at most one object at `path`, such as `/apis/networking.k8s.io/v1/networkpolicies`.
pub async fn any_exists(client: &Client, path: &str) -> Existence {
    #[derive(Deserialize)]
    struct Page {
        items: Option<Vec<IgnoredAny>>,
    }
    let attempt = async {
        let request = kube::core::Request::new(path).list(&ListParams::default().limit(1));
        let request = request.map_err(|error| Error::Request(error.into()))?;
        let answer = client.send(request.map(|_empty_body| ())).await?;
        let json = body::read_all(answer.response.into_body(), body::MAX_OBJECT_BYTES).await?;
        let page: Page = serde_json::from_slice(&json).map_err(|error| AnswerError::Json(error.into()))?;
        Ok::<_, Error>(page.items.unwrap_or_default())
    };
    match attempt.await {
        Ok(items) if items.is_empty() => Existence::None,
        Ok(_) => Existence::Some,
        Err(error) if error.code() == Some(404) => Existence::NotServed,
        Err(error) if error.code() == Some(403) => Existence::Forbidden,
        Err(error) => Existence::Unknown(error),
    }
}
