//! A real etcd and kube-apiserver in a network namespace of their own.
//!
//! Objects are written straight into etcd, where the API server finds them as if it had stored them itself. Through
//! the API, each Pod would take two requests, and 10,000 of them minutes.

use std::fs;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::host::Host;
use super::machine::Cores;
use super::process::Process;
use super::{Testbed, http, sandbox};

const ADDRESS: &str = "192.0.2.1";
/// Each node's link to the API server has an address from this /15.
const LINKS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);
const ETCD: &str = "127.0.0.1:2379";
/// etcd takes at most 128 operations and 1.5 MiB in one transaction.
const OBJECTS_PER_TRANSACTION: usize = 100;
/// The proxies' token, and their user's name.
const USER: &str = "proxy";

pub struct ApiServer {
    processes: Vec<Process>,
    host: Host,
    folder: PathBuf,
    links: AtomicU32,
}

impl ApiServer {
    /// Returns once the objects are served.
    pub fn start(objects: impl Iterator<Item = Value>, cores: Cores) -> Result<Self> {
        let (host, folder) = (Host::new()?, PathBuf::from(sandbox::SCRATCH).join("api-server"));
        fs::create_dir(&folder)?;
        host.ip(&format!("address add {ADDRESS}/32 dev lo"))?;
        let mut server = Self { processes: Vec::new(), host, folder, links: AtomicU32::new(0) };

        let etcd_url = format!("http://{ETCD}");
        let flags = format!("--data-dir=etcd --listen-client-urls={etcd_url} --advertise-client-urls={etcd_url}");
        let etcd = server.spawn("etcd", &flags, cores)?;
        etcd.wait_until("answer", || Ok(server.store(&[]).is_ok()))?;
        server.processes.push(etcd);
        let mut objects = objects.peekable();
        while objects.peek().is_some() {
            server.store(&objects.by_ref().take(OBJECTS_PER_TRANSACTION).collect::<Vec<_>>())?;
        }

        server.write_configuration()?;
        // It makes its own certificate first, and that key can sign tokens too.
        let flags = format!(
            "--etcd-servers={etcd_url} --advertise-address={ADDRESS} --service-cluster-ip-range=10.96.0.0/16
             --cert-dir=. --service-account-key-file=apiserver.key --service-account-signing-key-file=apiserver.key
             --service-account-issuer=https://loadtest.invalid --token-auth-file=tokens
             --audit-policy-file=audit-policy --audit-log-path=audit.log"
        );
        let api = server.spawn("kube-apiserver", &flags, cores)?;
        api.wait_until("become ready", || server.is_ready())?;
        server.processes.push(api);
        Ok(server)
    }

    fn spawn(&self, program: &str, flags: &str, cores: Cores) -> Result<Process> {
        let mut command = Command::new(program);
        command.current_dir(&self.folder).args(flags.split_whitespace());
        let log = self.folder.join(program).with_extension("log");
        let started = self.host.run(&[cores.client, cores.server], || Process::spawn(command, log));
        started.with_context(|| format!("put {program} on PATH, or run tests/run once, which installs it"))
    }

    fn write_configuration(&self) -> Result<()> {
        let audit_policy = json!({
            "apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["ResponseStarted", "ResponseComplete"],
            "rules": [{"level": "Metadata", "users": [USER], "resources": [{"resources": ["pods"]}]}],
        });
        let cluster = json!({"server": format!("https://{ADDRESS}:6443"), "certificate-authority": "apiserver.crt"});
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "loadtest",
            "clusters": [{"name": "loadtest", "cluster": cluster}],
            "users": [{"name": USER, "user": {"token": USER}}],
            "contexts": [{"name": "loadtest", "context": {"cluster": "loadtest", "user": USER}}],
        });
        fs::write(self.folder.join("tokens"), format!("{USER},{USER},1\n"))?;
        fs::write(self.folder.join("audit-policy"), audit_policy.to_string())?;
        Ok(fs::write(self.kubeconfig(), kubeconfig.to_string())?)
    }

    fn is_ready(&self) -> Result<bool> {
        // The server shares its core with this loop.
        sleep(Duration::from_millis(250));
        let mut curl = Command::new("curl");
        curl.current_dir(&self.folder).stdout(Stdio::null());
        curl.args(["--silent", "--fail", "--max-time", "5", "--noproxy", "*", "--cacert", "apiserver.crt"]);
        curl.args(["--oauth2-bearer", USER, &format!("https://{ADDRESS}:6443/readyz")]);
        self.host.run(&[], || Ok(curl.status().context("cannot run curl; loadtest/run installs it")?.success()))
    }

    /// Creates or replaces the objects.
    pub fn store(&self, objects: &[Value]) -> Result<()> {
        let mut puts = Vec::new();
        for object in objects {
            let (key, value) = (BASE64_STANDARD.encode(key(object)?), BASE64_STANDARD.encode(object.to_string()));
            puts.push(json!({"requestPut": {"key": key, "value": value}}));
        }
        let transaction = json!({"success": puts}).to_string();
        self.host.run(&[], || http::request(ETCD, "POST /v3/kv/txn", &transaction)).map(drop)
    }

    /// Gives the testbed's node a link to the API server.
    pub fn connect(&self, testbed: &Testbed) -> Result<()> {
        let number = 1 + self.links.fetch_add(1, Ordering::Relaxed);
        let (node_ip, path) = (Ipv4Addr::from_bits(LINKS.to_bits() + number), self.host.path());
        testbed.node.ip(&format!(
            "link add api up type veth peer name node{number} netns {path}
             address add {node_ip}/32 dev api
             route add {ADDRESS} dev api"
        ))?;
        self.host.ip(&format!("link set node{number} up\nroute add {node_ip} dev node{number}"))
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.folder.join("kubeconfig")
    }

    /// How many lists and watches of Pods the proxies have asked for so far.
    pub fn pod_requests(&self) -> Result<usize> {
        Ok(fs::read_to_string(self.folder.join("audit.log")).context("cannot read the audit log")?.lines().count())
    }
}

impl Drop for ApiServer {
    fn drop(&mut self) {
        self.processes.clear();
        // If this fails, the next server says that the folder is there.
        let _ = fs::remove_dir_all(&self.folder);
    }
}

/// Where the API server keeps the object in etcd.
fn key(object: &Value) -> Result<String> {
    let resource = match object["kind"].as_str() {
        Some("EndpointSlice") => "endpointslices",
        Some("Namespace") => "namespaces",
        Some("NetworkPolicy") => "networkpolicies",
        Some("Node") => "minions",
        Some("Pod") => "pods",
        Some("Service") => "services/specs",
        kind => bail!("the key of the kind {kind:?} is not known"),
    };
    let name = ["namespace", "name"].iter().filter_map(|field| object["metadata"][field].as_str());
    Ok(format!("/registry/{resource}/{}", name.collect::<Vec<_>>().join("/")))
}
