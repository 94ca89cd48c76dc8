//! Where the proxy gets its objects: a manifest file, or the real API server.

use std::collections::BTreeMap;
use std::fs;
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering};
use std::sync::{Mutex, PoisonError};

use serde_json::{Value, json};

use super::api_server::{self, ApiServer};

pub struct Source {
    pub api: Option<&'static ApiServer>,
    /// The Kubernetes namespace of this test's objects.
    pub namespace: String,
    /// Sets this test's addresses, ports and Nodes apart from others in the shared API server.
    pub block: u16,
    /// It is this test's turn to have Pods and policies in the shared API server.
    pub(super) has_workloads: AtomicBool,
    allocated: AtomicU16,
    /// Objects that are written and deleted together, by the name of their group.
    groups: Mutex<BTreeMap<String, Vec<Value>>>,
}

pub const MANIFESTS: &str = "/run/manifests";
pub const KUBECONFIG: &str = "/run/kubeconfig";
pub const TOKEN_FILE: &str = "/run/token";

/// Replaces a file in one step, so that no reader sees half of it.
pub fn replace_file(path: &str, text: &str) {
    let draft = format!("/run/draft-{}", rand::random::<u64>());
    fs::write(&draft, text).unwrap();
    fs::rename(draft, path).unwrap();
}

impl Source {
    pub fn new(api: Option<&'static ApiServer>) -> Self {
        static NEXT_BLOCK: AtomicU16 = AtomicU16::new(1);
        let block = api.map_or(0, |_| NEXT_BLOCK.fetch_add(1, Ordering::Relaxed));
        let namespace = api.map_or("default".into(), |_| format!("test-{block}"));
        fs::create_dir(MANIFESTS).unwrap();
        if let Some(api) = api {
            api.call("POST /api/v1/namespaces", &json!({"metadata": {"name": namespace}}));
            fs::write("/run/ca.crt", &api.authority).unwrap();
            fs::write(TOKEN_FILE, api_server::PROXY_TOKEN).unwrap();
            let server = format!("https://{}:{}", api_server::ADDRESS, api_server::PORT);
            let kubeconfig = json!({
                "apiVersion": "v1", "kind": "Config", "current-context": "test",
                "clusters": [{"name": "test", "cluster": {"server": server, "certificate-authority": "/run/ca.crt"}}],
                "users": [{"name": "test", "user": {"tokenFile": TOKEN_FILE}}],
                "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            });
            fs::write(KUBECONFIG, kubeconfig.to_string()).unwrap();
        }
        Self {
            api,
            namespace,
            block,
            has_workloads: false.into(),
            allocated: AtomicU16::new(1),
            groups: Mutex::default(),
        }
    }

    /// The flag that points the proxy here.
    pub fn flag(&self) -> String {
        self.api.map_or(format!("--manifests={MANIFESTS}"), |_| format!("--kubeconfig={KUBECONFIG}"))
    }

    /// A number that no other Service of this source has.
    pub fn allocate(&self) -> u16 {
        let own = self.allocated.fetch_add(1, Ordering::Relaxed);
        assert!(self.api.is_none() || own < 32, "a test may have at most 31 Services in the shared API server");
        self.block * 32 + own
    }

    /// The first of three node ports for the Service with this number. The API server has 922 such triples for all tests.
    pub fn allocate_node_ports(&self, number: u16) -> u16 {
        static NEXT_IN_API: AtomicU16 = AtomicU16::new(0);
        let index = if self.api.is_some() { NEXT_IN_API.fetch_add(1, Ordering::Relaxed) } else { number };
        30_000 + index % 900 * 3
    }

    /// All that is published, or was about to be when a write failed.
    pub(super) fn objects(&self) -> Vec<Value> {
        self.groups.lock().unwrap_or_else(PoisonError::into_inner).values().flatten().cloned().collect()
    }

    /// Makes these the objects of the group, and deletes those that it no longer has.
    pub fn write(&self, group: &str, objects: Vec<Value>) {
        let mut groups = self.groups.lock().unwrap();
        let before = groups.insert(group.into(), objects.clone()).unwrap_or_default();
        let Some(api) = self.api else {
            let documents: Vec<_> = groups.values().flatten().map(|object| format!("---\n{object}\n")).collect();
            return replace_file(&format!("{MANIFESTS}/objects.yaml"), &documents.concat());
        };
        for object in objects.iter().filter(|object| !before.contains(object)) {
            let own = path(object);
            if before.iter().any(|old| path(old) == own) {
                api.call(&format!("PUT {own}"), object);
            } else {
                api.call(&format!("POST {}", own.rsplit_once('/').unwrap().0), object);
            }
            if object.get("status").is_some() {
                api.call(&format!("PUT {own}/status"), object);
            }
        }
        for gone in before.iter().map(path).filter(|old| objects.iter().all(|object| path(object) != *old)) {
            api.call(&format!("DELETE {gone}"), &Value::Null);
        }
    }
}

pub(super) fn path(object: &Value) -> String {
    let text = |pointer| object.pointer(pointer).and_then(Value::as_str);
    let version = text("/apiVersion").unwrap();
    let root = if version == "v1" { "api" } else { "apis" };
    let scope = text("/metadata/namespace").map_or(String::new(), |namespace| format!("/namespaces/{namespace}"));
    let plural = format!("{}s", text("/kind").unwrap().to_lowercase()).replace("policys", "policies");
    format!("/{root}/{version}{scope}/{plural}/{}", text("/metadata/name").unwrap())
}

/// A JSON merge patch: objects are merged, `null` removes, anything else replaces.
pub fn merge(target: &mut Value, patch: Value) {
    match (target, patch) {
        (Value::Object(target), Value::Object(patch)) => {
            for (key, value) in patch {
                if value.is_null() {
                    target.remove(&key);
                } else {
                    merge(target.entry(key).or_insert(Value::Null), value);
                }
            }
        }
        (target, patch) => *target = patch,
    }
}
