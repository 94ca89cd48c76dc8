//! One real etcd and kube-apiserver, started by the first test that asks and shared by the rest.

use std::fs::{self, File};
use std::io;
use std::net::TcpStream;
use std::process::Command;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use serde_json::{Value, json};

use super::host::in_namespace;
use super::http::{Response, request};
use super::process::{Process, mortal, program};
use super::sandbox::isolate;
use super::{TIMEOUT, within};

/// Where every test's network has the API server.
pub const ADDRESS: &str = "192.0.2.1";
pub const PORT: u16 = 6443;
const ETCD_PORT: u16 = 2379;

/// Signs in as `system:kube-proxy`, whom Kubernetes itself gives kube-proxy's role.
pub const PROXY_TOKEN: &str = "proxy";

const CERTIFICATE: &str = "/run/certs/apiserver.crt";
const KEY: &str = "/run/certs/apiserver.key";

pub struct ApiServer {
    /// The certificates that a client must trust, as PEM.
    pub authority: String,
    tls: Arc<ClientConfig>,
    server: Process,
    _etcd: Process,
}

impl ApiServer {
    pub(super) fn shared() -> &'static Self {
        static SHARED: OnceLock<Option<ApiServer>> = OnceLock::new();
        let started = SHARED.get_or_init(|| thread::spawn(Self::start).join().ok());
        started.as_ref().expect("the API server did not start; the first test that needed it shows why")
    }

    fn start() -> Self {
        isolate();
        assert!(Command::new(program("ip")).args(["link", "set", "lo", "up"]).status().unwrap().success());
        let etcd_url = format!("http://127.0.0.1:{ETCD_PORT}");
        let mut etcd = mortal(program("etcd"));
        etcd.args(["--data-dir=/run/etcd", "--listen-client-urls", &etcd_url, "--advertise-client-urls", &etcd_url]);
        let etcd = Process::spawn(etcd, "/run/etcd.log".as_ref(), || ());

        fs::write("/run/tokens", format!("admin,admin,1,system:masters\n{PROXY_TOKEN},system:kube-proxy,2\n")).unwrap();
        let mut server = mortal(program("kube-apiserver"));
        server.args(["--etcd-servers", &etcd_url, "--bind-address=127.0.0.1", "--advertise-address", ADDRESS]);
        // It makes its own certificate first, and that key can sign tokens too.
        server.args(["--cert-dir=/run/certs", "--service-account-key-file", KEY]);
        server.args(["--service-account-signing-key-file", KEY, "--service-account-issuer=https://tests.invalid"]);
        server.args(["--token-auth-file=/run/tokens", "--authorization-mode=RBAC", "--allow-privileged"]);
        server.arg("--service-cluster-ip-range=10.96.0.0/16,fd00:96::/108");
        // Without this cache, a compaction expires the watches of slices at once.
        server.arg("--watch-cache-sizes=endpointslices.discovery.k8s.io#0");
        let server = Process::spawn(server, "/run/kube-apiserver.log".as_ref(), || ());

        let await_that = |what: &str, server: &Process, holds: &dyn Fn() -> bool| {
            within(Duration::from_secs(240), what, || {
                assert_eq!((etcd.status(), server.status()), (None, None), "etcd or kube-apiserver ended");
                holds()
            });
        };
        await_that("kube-apiserver has a certificate", &server, &|| fs::exists(KEY).unwrap());
        let authority = fs::read_to_string(CERTIFICATE).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(authority.as_bytes()).flatten());
        #[expect(deprecated, reason = "ring is the provider that the proxy is built with")]
        let builder = ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let tls = Arc::new(
            builder.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots).with_no_client_auth(),
        );
        for path in ["/readyz", "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes"] {
            await_that(&format!("kube-apiserver serves {path}"), &server, &|| {
                let stream = TcpStream::connect(("127.0.0.1", PORT));
                let reply = stream.and_then(|stream| call(&tls, stream, "admin", &format!("GET {path}"), &Value::Null));
                reply.is_ok_and(|reply| reply.status == 200)
            });
        }
        Self { authority, tls, server, _etcd: etcd }
    }

    pub(super) fn dial(&self, port: u16) -> TcpStream {
        let namespace = File::open(format!("/proc/{}/ns/net", self.server.id())).expect("kube-apiserver has ended");
        in_namespace(&namespace, || TcpStream::connect(("127.0.0.1", port))).unwrap()
    }

    /// A request over a connection that leads to the API server. `line` is the method and the path.
    pub fn call_over(&self, stream: TcpStream, token: &str, line: &str, body: &Value) -> Response {
        call(&self.tls, stream, token, line, body).unwrap_or_else(|error| panic!("{line}: {error}"))
    }

    pub fn call_as(&self, token: &str, line: &str, body: &Value) -> Response {
        self.call_over(self.dial(PORT), token, line, body)
    }

    /// A request by the administrator, which must succeed.
    #[track_caller]
    pub fn call(&self, line: &str, body: &Value) -> Value {
        let response = self.call_as("admin", line, body);
        assert!(response.status < 300, "{line}: {}\n{body}", response.body);
        response.json()
    }

    /// Makes etcd forget its history, so that no earlier watch of EndpointSlices can be resumed.
    pub fn compact(&self) {
        let post = |path: &str, body: Value| {
            let response = request(self.dial(ETCD_PORT), &format!("POST /v3/kv/{path}"), "", &body.to_string());
            response.ok().filter(|response| response.status == 200).expect("calling etcd").json()
        };
        let revision = post("range", json!({"key": "AA=="}))["header"]["revision"].take();
        post("compaction", json!({"revision": revision, "physical": true}));
    }
}

fn call(tls: &Arc<ClientConfig>, stream: TcpStream, token: &str, line: &str, body: &Value) -> io::Result<Response> {
    stream.set_read_timeout(Some(2 * TIMEOUT))?;
    let session = ClientConnection::new(tls.clone(), ADDRESS.try_into().unwrap()).unwrap();
    let headers = format!("Authorization: Bearer {token}\r\nContent-Type: application/json\r\n");
    let body = if body.is_null() { String::new() } else { body.to_string() };
    request(StreamOwned::new(session, stream), line, &headers, &body)
}
