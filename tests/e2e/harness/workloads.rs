//! Pods, Namespaces and NetworkPolicies in the test's source.
//!
//! Every test's hosts have the same addresses, and a proxy sees the Pods and policies of the whole API server. So the
//! tests that use these objects there take turns, and each deletes its own at its end.

use std::net::IpAddr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Condvar, Mutex};

use serde_json::{Value, json};

use super::source::{Source, merge, path};
use super::{Cluster, Host, Launch, eventually};

static IS_RESERVED: Mutex<bool> = Mutex::new(false);
static RELEASED: Condvar = Condvar::new();

impl Source {
    fn reserve_workloads(&self) {
        if self.api.is_some() && !self.has_workloads.swap(true, Ordering::Relaxed) {
            *RELEASED.wait_while(IS_RESERVED.lock().unwrap(), |is_reserved| *is_reserved).unwrap() = true;
        }
    }

    pub(super) fn release_workloads(&self) {
        let Some(api) = self.api.filter(|_| self.has_workloads.swap(false, Ordering::Relaxed)) else { return };
        // A failure here must not keep the other tests waiting, or abort a test that is failing already.
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            for object in self.objects() {
                if object["kind"] == "Pod" || object["kind"] == "NetworkPolicy" {
                    api.call_as("admin", &format!("DELETE {}", path(&object)), &Value::Null);
                }
            }
        }));
        *IS_RESERVED.lock().unwrap() = false;
        RELEASED.notify_one();
    }

    fn write_workload(&self, kind: &str, namespace: &str, name: &str, object: Option<Value>) {
        self.reserve_workloads();
        self.write(&format!("{kind} {namespace}/{name}"), Vec::from_iter(object));
    }
}

/// A Pod as a value. Each method returns a changed copy; `apply` publishes one.
#[derive(Clone)]
pub struct Pod {
    object: Value,
    source: Arc<Source>,
}

impl Pod {
    /// Merges into the Pod object. The API server lets a published Pod change its labels and its status, and little
    /// else.
    pub fn with(&self, patch: Value) -> Self {
        let mut copy = self.clone();
        merge(&mut copy.object, patch);
        copy
    }

    /// Makes it another Pod, with the label `pod: NAME`.
    pub fn named(&self, name: &str) -> Self {
        self.with(json!({"metadata": {"name": name, "labels": {"pod": name}}}))
    }

    pub fn in_namespace(&self, namespace: &str) -> Self {
        self.with(json!({"metadata": {"namespace": namespace}}))
    }

    /// Merges into its labels, where `null` removes one.
    pub fn labelled(&self, labels: Value) -> Self {
        self.with(json!({"metadata": {"labels": labels}}))
    }

    /// Each port is a name, `TCP` or `UDP`, and a number.
    pub fn ports(&self, ports: &[(&str, &str, u16)]) -> Self {
        let ports: Vec<_> = ports
            .iter()
            .map(|(name, protocol, number)| json!({"name": name, "protocol": protocol, "containerPort": number}))
            .collect();
        self.with(json!({"spec": {"containers": [{"name": "app", "image": "app", "ports": ports}]}}))
    }

    /// Make such a Pod of a node, whose addresses it then has.
    pub fn host_network(&self) -> Self {
        self.with(json!({"spec": {"hostNetwork": true}}))
    }

    pub fn phase(&self, phase: &str) -> Self {
        self.with(json!({"status": {"phase": phase}}))
    }

    /// With none, it is a Pod whose addresses the kubelet has yet to report.
    pub fn addresses(&self, ips: &[IpAddr]) -> Self {
        let entries: Vec<_> = ips.iter().map(|ip| json!({"ip": ip})).collect();
        self.with(json!({"status": {"podIP": ips.first(), "podIPs": entries}}))
    }

    fn write(&self, object: Option<Value>) {
        let [namespace, name] = ["namespace", "name"].map(|field| self.object["metadata"][field].as_str().unwrap());
        if let Some(api) = self.source.api {
            // No controller makes the account that a Pod needs. It is there already for all but the first.
            let line = format!("POST /api/v1/namespaces/{namespace}/serviceaccounts");
            api.call_as("admin", &line, &json!({"metadata": {"name": "default"}}));
        }
        self.source.write_workload("Pod", namespace, name, object);
    }

    /// Publishes it, in place of the last Pod of this name. With manifests, a running proxy has it after
    /// `Proxy::settle`. An API server's watches are not in step with each other, so there a test waits for the effect.
    pub fn apply(&self) -> Self {
        self.write(Some(self.object.clone()));
        self.clone()
    }

    pub fn delete(&self) {
        self.write(None);
    }
}

/// A peer of a rule, or the head of a policy's spec, that selects the Pods of these hosts by their label `pod`.
pub fn selecting(hosts: &[&Host]) -> Value {
    let names: Vec<_> = hosts.iter().map(|host| &host.name).collect();
    json!({"podSelector": {"matchExpressions": [{"key": "pod", "operator": "In", "values": names}]}})
}

impl Cluster {
    /// Waits until no other test has Pods or policies in the API server, and keeps it so until this test ends. All that
    /// is in this file does so by itself. A test that starts an enforcing proxy in another way calls this first.
    pub fn reserve_workloads(&self) {
        self.source.reserve_workloads();
    }

    /// A running Pod, not yet published, in the test's namespace. It has the host's name, addresses and node, and the
    /// label `pod: NAME`.
    pub fn pod_of(&self, host: &Host) -> Pod {
        let object = json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"namespace": self.namespace()},
            "spec": {
                "nodeName": host.node_name, "serviceAccountName": "default", "automountServiceAccountToken": false,
                // No kubelet is there to confirm a deletion.
                "terminationGracePeriodSeconds": 0,
            },
        });
        Pod { object, source: self.source.clone() }.named(&host.name).ports(&[]).phase("Running").addresses(&host.ips())
    }

    /// Publishes [`Self::pod_of`] for each host.
    pub fn add_pods(&self, hosts: &[&Host]) {
        for host in hosts {
            self.pod_of(host).apply();
        }
    }

    /// Publishes a further Namespace, or replaces its labels. Returns its name, which ends in `suffix`.
    pub fn set_namespace(&self, suffix: &str, labels: Value) -> String {
        let name = format!("{}-{suffix}", self.namespace());
        let object = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}});
        self.source.write_workload("Namespace", "", &name, Some(object));
        name
    }

    /// Publishes or replaces a NetworkPolicy in the test's namespace.
    pub fn set_policy(&self, name: &str, spec: Value) {
        self.set_policy_in(self.namespace(), name, spec);
    }

    pub fn set_policy_in(&self, namespace: &str, name: &str, spec: Value) {
        let object = json!({
            "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
            "metadata": {"name": name, "namespace": namespace}, "spec": spec,
        });
        self.source.write_workload("NetworkPolicy", namespace, name, Some(object));
    }

    pub fn delete_policy(&self, name: &str) {
        self.delete_policy_in(self.namespace(), name);
    }

    pub fn delete_policy_in(&self, namespace: &str, name: &str) {
        self.source.write_workload("NetworkPolicy", namespace, name, None);
    }

    /// From now on the kubeconfig signs in as an account of this test, which has kube-proxy's role and may list and
    /// watch Pods, Namespaces and NetworkPolicies. Other tests' proxies gain nothing by it.
    pub fn grant_policy_rights(&self) {
        self.reserve_workloads();
        let (api, namespace) = (self.api(), self.namespace());
        let name = format!("{namespace}-policy");
        let rbac = "rbac.authorization.k8s.io";
        let mut objects = vec![
            json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name, "namespace": namespace}}),
            json!({
                "apiVersion": format!("{rbac}/v1"), "kind": "ClusterRole", "metadata": {"name": name},
                "rules": [
                    {"apiGroups": [""], "resources": ["pods", "namespaces"], "verbs": ["list", "watch"]},
                    {"apiGroups": ["networking.k8s.io"], "resources": ["networkpolicies"], "verbs": ["list", "watch"]},
                ],
            }),
        ];
        for (suffix, role) in [("proxier", "system:node-proxier"), ("reader", &name)] {
            objects.push(json!({
                "apiVersion": format!("{rbac}/v1"), "kind": "ClusterRoleBinding",
                "metadata": {"name": format!("{name}-{suffix}")},
                "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": role},
                "subjects": [{"kind": "ServiceAccount", "namespace": namespace, "name": name}],
            }));
        }
        self.publish("policy rights", objects);
        let line = format!("POST /api/v1/namespaces/{namespace}/serviceaccounts/{name}/token");
        let reply = api.call(&line, &json!({"spec": {}}));
        let token = reply["status"]["token"].as_str().unwrap();
        eventually("the rights are in force", || {
            api.call_as(token, "GET /api/v1/pods?limit=1", &Value::Null).status == 200
        });
        self.set_token(token);
    }

    /// The proxy on `node` with `--network-policy=MODE`, and with the rights for it if it watches the API server.
    pub fn policy_proxy(&self, mode: &str) -> Launch {
        self.policy_proxy_on(&self.node, mode)
    }

    pub fn policy_proxy_on(&self, node: &Host, mode: &str) -> Launch {
        if self.source.api.is_some() {
            self.grant_policy_rights();
        }
        self.proxy_on(node).flag(&format!("--network-policy={mode}"))
    }
}
