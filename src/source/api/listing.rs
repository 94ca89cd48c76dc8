//! Lists objects once, for a command that runs without a proxy. A request that fails is not repeated.

use std::sync::Arc;

use kube::Resource;
use kube::core::params::ListParams;

use super::body;
use super::client::Client;
use super::error::{AnswerError, Error};
use super::kinds::WatchedKind;
use super::object::Compact;
use super::requests::MAX_LIST_BYTES;
use crate::model::{Node, ObjectName};
use crate::policy::objects::{Intake, NamespaceObject, PodObject, PolicyObject, Report, Update};
use crate::policy::{self, MissingNamespaces, Pod};
use crate::services::objects::{NodeObject, ServiceObject, SliceObject};
use crate::services::{self, Entry, Event};

/// Returns the Node of this name, or without a name all of them.
pub async fn list_nodes(client: &Client, name: Option<&str>) -> Result<Vec<(ObjectName, Node)>, Error> {
    let selector = name.map(|name| format!("metadata.name={name}"));
    let mut nodes = Vec::new();
    for (name, entry) in list::<NodeObject>(client, "", None, selector).await? {
        if let Entry::Present(node) = entry {
            nodes.push((name, node));
        }
    }
    Ok(nodes)
}

/// Returns the table that a proxy on this Node would have for the Services of one namespace, or of all.
pub async fn list_services(
    client: &Client,
    node_name: &str,
    node: Node,
    namespace: Option<&str>,
) -> Result<services::Table, Error> {
    let mut table = services::Table::default();
    table.apply(Event::Node(node));
    table.apply(Event::Services(list::<ServiceObject>(client, node_name, namespace, None).await?));
    table.apply(Event::Slices(list::<SliceObject>(client, node_name, namespace, None).await?));
    table.take_changes();
    Ok(table)
}

/// A Pod that has finished counts as none. This takes the right to list, as a proxy has none to get.
pub async fn list_pod(client: &Client, node_name: &str, name: &ObjectName) -> Result<Option<Arc<Pod>>, Error> {
    let selector = format!("metadata.name={}", name.name);
    let pods = list::<PodObject>(client, node_name, Some(&name.namespace), Some(selector)).await?;
    Ok(pods.into_iter().find_map(|(_, entry)| match entry {
        Entry::Present(reading) => Some(reading.value),
        Entry::Absent | Entry::Invalid(_) => None,
    }))
}

/// Pods and Namespaces are listed only if there is a policy.
pub async fn list_policies(client: &Client, node_name: &str) -> Result<policy::Snapshot, Error> {
    let mut table = policy::Table::new(MissingNamespaces::AreStillToCome);
    let mut intake = Intake::default();
    let policies = list::<PolicyObject>(client, node_name, None, None).await?;
    if !policies.is_empty() {
        let pods = list::<PodObject>(client, node_name, None, PodObject::selectors("").field_selector).await?;
        let namespaces = list::<NamespaceObject>(client, node_name, None, None).await?;
        intake.apply(Report::Pods(Update::All(pods)), &mut table);
        intake.apply(Report::Namespaces(Update::All(namespaces)), &mut table);
    }
    intake.apply(Report::Policies(Update::All(policies)), &mut table);
    Ok(table.take_changes().map(|(snapshot, _)| snapshot).unwrap_or_default())
}

async fn list<K: WatchedKind>(
    client: &Client,
    node_name: &str,
    namespace: Option<&str>,
    field_selector: Option<String>,
) -> Result<Vec<(ObjectName, Entry<K::Value>)>, Error> {
    let mut items = Vec::new();
    let path = Compact::<K>::url_path(&(), namespace.map(escaped).as_deref());
    let parameters =
        ListParams { label_selector: K::selectors("").label_selector, field_selector, ..Default::default() };
    let mut take = |json: &str| {
        let object = Compact::<K>::parse(json, node_name);
        items.push((object.name, object.entry));
    };
    for_each_item(client, path, &parameters, &mut take).await?;
    Ok(items)
}

/// This has no type parameter, so that the program holds its code once.
async fn for_each_item(
    client: &Client,
    path: String,
    parameters: &ListParams,
    take: &mut (dyn FnMut(&str) + Send),
) -> Result<(), Error> {
    let request = kube::core::Request::new(path).list(parameters).map_err(|error| Error::Request(error.into()))?;
    let answer = client.send(request.map(|_empty_body| ())).await?;
    let parse = |json: &[u8]| {
        take(&String::from_utf8_lossy(json));
        Ok(())
    };
    let page = body::read_page(answer.response.into_body(), MAX_LIST_BYTES, parse).await?;
    // A list that was cut short would pass for a cluster with fewer objects.
    serde_json::from_slice::<serde::de::IgnoredAny>(&page.envelope).map_err(|error| AnswerError::Json(error.into()))?;
    Ok(())
}

/// A namespace from the command line must stay one segment of the path.
fn escaped(namespace: &str) -> String {
    percent_encoding::utf8_percent_encode(namespace, percent_encoding::NON_ALPHANUMERIC).to_string()
}
