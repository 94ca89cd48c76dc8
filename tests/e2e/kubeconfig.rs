//! How the proxy finds the API server, reaches it and signs in.

mod certificates;

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use serde_json::json;

use crate::api_load::mock::{Mock, Request, Verb};
use crate::harness::{Cluster, Launch, Server};

const SERVER: &str = "192.0.2.1:6443";
const CLUSTER: &str = "certificate-authority: ca.crt, server: 'https://192.0.2.1:6443'";
const USER: &str = "tokenFile: token";

fn text(cluster: &str, user: &str) -> String {
    format!(
        "current-context: x\ncontexts:\n- name: x\n  context: {{cluster: c, user: u}}\n\
         clusters:\n- name: c\n  cluster: {{{cluster}}}\nusers:\n- name: u\n  user: {{{user}}}\n"
    )
}

fn with(c: &Cluster, cluster: &str, user: &str) -> Launch {
    fs::write(c.kubeconfig(), text(cluster, user)).unwrap();
    c.proxy()
}

/// `variables` are `NAME=value`.
fn env(launch: Launch, variables: &[&str]) -> Launch {
    launch.through("env", variables)
}

fn in_a_pod(c: &Cluster) -> Launch {
    let account = "/run/secrets/kubernetes.io/serviceaccount";
    fs::create_dir_all(account).unwrap();
    for (name, text) in [("token", "proxy\n"), ("namespace", "default"), ("ca.crt", &c.api().authority)] {
        fs::write(format!("{account}/{name}"), text).unwrap();
    }
    env(c.proxy().without("--kubeconfig"), &["KUBERNETES_SERVICE_HOST=192.0.2.1", "KUBERNETES_SERVICE_PORT=6443"])
}

/// The proxy is ready only once it has listed everything.
#[track_caller]
fn assert_connects(launch: Launch) {
    launch.start().kill();
}

#[track_caller]
fn assert_exits(launch: Launch, words: &[&str]) {
    let proxy = launch.spawn();
    assert_eq!(proxy.wait().code(), Some(1));
    proxy.await_log(words);
}

/// An HTTP and SOCKS5 proxy on the node's port 3128 that leads only to the API server.
struct ForwardProxy {
    requests: Arc<Mutex<Vec<String>>>,
    _server: Server,
}

impl ForwardProxy {
    fn new(c: &Cluster) -> Self {
        let requests = Arc::<Mutex<Vec<String>>>::default();
        let seen = requests.clone();
        let node = c.node.clone();
        let server = c.node.serve_tcp(3128, move |mut client| {
            let mut head = String::new();
            let mut byte = [0];
            let socks = client.peek(&mut byte).is_ok() && byte == [5];
            if socks {
                let mut request = [0; 10];
                let _ = client.read_exact(&mut [0; 3]);
                let _ = client.write_all(&[5, 0]);
                let _ = client.read_exact(&mut request);
                head = format!("SOCKS {:?}", &request[4..8]);
            }
            while !socks && !head.ends_with("\r\n\r\n") && client.read_exact(&mut byte).is_ok() {
                head.push(byte[0].into());
            }
            seen.lock().unwrap().push(head);
            let Ok(api) = node.enter(|| TcpStream::connect(SERVER)) else { return };
            let _ = client.write_all(if socks { b"\x05\0\0\x01\0\0\0\0\0\0" } else { b"HTTP/1.1 200 OK\r\n\r\n" });
            let pump = |mut from: &TcpStream, mut to: &TcpStream| {
                let _ = io::copy(&mut from, &mut to);
                let _ = to.shutdown(Shutdown::Both);
            };
            thread::scope(|scope| {
                scope.spawn(|| pump(&client, &api));
                pump(&api, &client);
            });
        });
        Self { requests, _server: server }
    }

    /// Returns what the forward proxy was asked while kube-splice started.
    #[track_caller]
    fn requests_of(&self, launch: Launch) -> String {
        assert_connects(launch);
        self.requests.lock().unwrap().drain(..).collect()
    }
}

#[test]
fn the_proxy_variables_are_honoured() {
    let c = Cluster::with_api();
    let forwarder = ForwardProxy::new(&c);
    let proxy = "HTTPS_PROXY=http://127.0.0.1:3128";
    for launch in [c.proxy(), in_a_pod(&c), in_a_pod(&c).flag(&format!("--master={SERVER}"))] {
        for exempt in ["NO_PROXY=.svc,192.0.2.0/24,", "no_proxy=192.0.2.1:6443"] {
            assert_eq!(forwarder.requests_of(env(launch.clone(), &[proxy, exempt])), "", "{exempt}");
        }
    }
    assert_eq!(forwarder.requests_of(env(c.proxy(), &["HTTP_PROXY=127.0.0.1:3128", "HTTPS_PROXY="])), "");
    assert_eq!(forwarder.requests_of(env(c.proxy(), &["HTTPS_PROXY=not a URL", "NO_PROXY=*"])), "");
    for launch in [c.proxy(), in_a_pod(&c), in_a_pod(&c).flag(&format!("--master={SERVER}"))] {
        let requests = forwarder.requests_of(env(launch, &[proxy, "NO_PROXY=127.0.0.1,192.0.2.1:443,"]));
        assert!(requests.contains(&format!("CONNECT {SERVER} ")), "{requests}");
    }
    env(c.proxy(), &["https_proxy=me:secret@127.0.0.1:3129"]).spawn().await_log(&["through the proxy 127.0.0.1:3129"]);
}

#[test]
fn proxy_url_beats_the_variables() {
    let c = Cluster::with_api();
    let forwarder = ForwardProxy::new(&c);
    let launch = with(&c, &format!("{CLUSTER}, proxy-url: 'http://me:p%40ss@127.0.0.1:3128'"), USER);
    let requests = forwarder.requests_of(env(launch, &["HTTPS_PROXY=127.0.0.1:3129", "NO_PROXY=*"]));
    assert!(requests.contains("Proxy-Authorization: Basic bWU6cEBzcw=="), "{requests}");
    let requests = forwarder.requests_of(with(&c, &format!("{CLUSTER}, proxy-url: 'socks5://127.0.0.1:3128'"), USER));
    assert!(requests.contains("SOCKS [192, 0, 2, 1]"), "{requests}");
}

#[test]
fn white_space_is_no_part_of_a_token() {
    let c = Cluster::with_api();
    c.set_token("proxy\r\n");
    assert_connects(with(&c, CLUSTER, "token: '', tokenFile: token"));
    assert_connects(with(&c, CLUSTER, r#"token: "proxy\n""#));
    assert_exits(with(&c, CLUSTER, r#"token: "a\nb""#), &["token", "one line"]);
}

#[test]
fn credentials_beat_each_other_as_in_client_go() {
    let c = Cluster::new();
    let mock = Mock::new(&c, Request::usual_reply);
    c.set_token("from-file");
    for (user, sent) in [
        ("token: inline, tokenFile: token", "Bearer from-file"),
        ("token: inline, tokenFile: missing", "Bearer inline"),
        ("tokenFile: token, username: '', password: '', exec: {command: /bin/false}", "Bearer from-file"),
        ("username: me, password: secret, exec: {command: /bin/false}", "Basic bWU6c2VjcmV0"),
        ("auth-provider: {name: oidc, config: {id-token: from-oidc}}", "Bearer from-oidc"),
        ("auth-provider: {name: gcp, config: {access-token: from-gcp}}", "Bearer from-gcp"),
    ] {
        assert_connects(mock.proxy_with(&c, "insecure-skip-tls-verify: true", user));
        let lists = mock.await_requests("services", Verb::List, 1);
        assert_eq!(lists.last().unwrap().header("authorization"), Some(sent), "{user}");
    }
}

#[test]
fn a_bad_kubeconfig_is_fatal_and_its_secrets_stay_out_of_the_log() {
    let c = Cluster::with_api();
    assert_exits(with(&c, CLUSTER, "exec: {command: no-such-plugin}"), &[c.kubeconfig(), "no-such-plugin"]);
    assert_exits(with(&c, CLUSTER, "auth-provider: {name: gcp}"), &[c.kubeconfig(), "`exec` plugin"]);
    assert_exits(with(&c, CLUSTER, "tokenFile: missing"), &[c.kubeconfig(), "/run/missing"]);
    let proxy = with(&c, CLUSTER, "token: hunter2, exec: 7").spawn();
    assert_eq!(proxy.wait().code(), Some(1));
    assert!(proxy.log().contains("does not parse") && !proxy.log().contains("hunter2"), "{}", proxy.log());
    fs::write(c.kubeconfig(), b"\xff\xfea").unwrap();
    assert_exits(c.proxy(), &[c.kubeconfig(), "does not parse"]);
    fs::write(c.kubeconfig(), text(CLUSTER, USER).replace("current-context: ", "current-context:\u{a0}")).unwrap();
    assert_exits(c.proxy(), &[c.kubeconfig(), r"line 1 reads `current-context:\u{a0}x`"]);
}

#[test]
fn an_odd_server_is_completed_or_named() {
    let c = Cluster::with_api();
    assert_connects(with(&c, &CLUSTER.replace("https://", ""), USER));
    assert_exits(with(&c, "server: /api", USER), &[c.kubeconfig(), "server \"/api\""]);
    assert_exits(c.proxy().flag("--master=192.0.2.1:99999"), &["--master", "https://HOST:PORT"]);
}

#[test]
fn master_stands_in_for_the_server() {
    let c = Cluster::with_api();
    let master = format!("--master={SERVER}");
    assert_connects(with(&c, "certificate-authority: ca.crt, server: 'not a URL'", USER).flag(&master));
    assert_connects(with(&c, "certificate-authority: ca.crt", USER).flag(&master));
    assert_exits(c.proxy(), &["has no server", "--master"]);
}

#[test]
fn the_certificate_is_verified_as_told() {
    let c = Cluster::with_api();
    with(&c, &format!("{CLUSTER}, tls-server-name: other.test"), USER).spawn().await_log(&["not valid for name"]);
    // The server's own certificate comes first in the bundle.
    let own = c.api().authority.split_inclusive("-----END CERTIFICATE-----\n").next().unwrap();
    fs::write("/run/ca.crt", own).unwrap();
    with(&c, CLUSTER, USER).spawn().await_log(&["UnknownIssuer", "certificate-authority must"]);
    assert_connects(with(&c, &format!("server: '{SERVER}', insecure-skip-tls-verify: true"), USER));
}

#[test]
fn a_plugin_can_give_the_token() {
    let c = Cluster::with_api();
    let version = "client.authentication.k8s.io/v1";
    let reply = json!({"apiVersion": version, "kind": "ExecCredential", "status": {"token": "proxy"}});
    let script = format!("case $KUBERNETES_EXEC_INFO in *{SERVER}*) echo '{reply}';; esac");
    let exec = json!({"apiVersion": version, "command": "/bin/sh", "args": ["-c", script], "provideClusterInfo": true});
    assert_connects(with(&c, CLUSTER, &format!("exec: {exec}")));
}

#[test]
fn a_file_saved_on_windows_works() {
    let c = Cluster::with_api();
    let windows = format!("\u{feff}{}", text(CLUSTER, USER).replace('\n', "\r\n"));
    fs::write("/run/ca.crt", c.api().authority.replace('\n', "\r\n")).unwrap();
    let latin_1 = [b"# caf\xe9\r\n", text(CLUSTER, USER).as_bytes()].concat();
    for bytes in [windows.encode_utf16().flat_map(u16::to_le_bytes).collect(), windows.into_bytes(), latin_1] {
        fs::write(c.kubeconfig(), bytes).unwrap();
        assert_connects(c.proxy());
    }
}
