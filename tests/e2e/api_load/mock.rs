//! An API server on the node's loopback that answers as a test tells it, and records what it was asked.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use rustls::pki_types::CertificateDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

use crate::harness::{Cluster, Launch, Server, eventually};

const PORT: u16 = 6443;
/// The resource version of a list, unless a test gives another.
pub const LIST_VERSION: &str = "5";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    List,
    Watch,
}

#[derive(Clone, Debug)]
pub struct Request {
    /// The last part of the path, such as `services`. A POST counts as a list.
    pub resource: String,
    pub verb: Verb,
    /// How many requests of this resource and verb came before.
    pub number: usize,
    pub time: Instant,
    pub certificate: Option<CertificateDer<'static>>,
    query: BTreeMap<String, String>,
    headers: BTreeMap<String, String>,
}

impl Request {
    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.query.get(name).map(String::as_str)
    }

    /// `name` is in lower case.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }

    /// Returns what tests match on: the resource, the verb and the number.
    pub fn key(&self) -> (&str, Verb, usize) {
        (&self.resource, self.verb, self.number)
    }

    /// Answers with an empty list, or a quiet watch.
    pub fn usual_reply(&self) -> Reply {
        match self.verb {
            Verb::List => Reply::list(&[]),
            Verb::Watch => Reply::lines(&[]).held_open(),
        }
    }
}

pub struct Reply {
    code: u16,
    headers: String,
    pub body: Vec<u8>,
    stays_open: bool,
}

impl Reply {
    pub fn new(code: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { code, headers: String::new(), body: body.into(), stays_open: false }
    }

    pub fn list(items: &[Value]) -> Self {
        Self::page(items, "")
    }

    pub fn page(items: &[Value], next: &str) -> Self {
        let page = json!({"metadata": {"resourceVersion": LIST_VERSION, "continue": next}, "items": items});
        Self::new(200, page.to_string())
    }

    pub fn lines(lines: &[String]) -> Self {
        Self::new(200, lines.iter().map(|line| format!("{line}\n")).collect::<String>())
    }

    pub fn failure(code: u16) -> Self {
        Self::new(code, status(code).to_string())
    }

    pub fn header(mut self, line: &str) -> Self {
        self.headers += &format!("{line}\r\n");
        self
    }

    pub fn held_open(self) -> Self {
        Self { stays_open: true, ..self }
    }
}

pub fn status(code: u16) -> Value {
    json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "message": "the mock says no"})
}

/// Makes a line of a watch.
pub fn event(kind: &str, object: Value) -> String {
    json!({"type": kind, "object": object}).to_string()
}

pub fn at_version(mut object: Value, version: &str) -> Value {
    object["metadata"]["resourceVersion"] = version.into();
    object
}

pub struct Mock {
    requests: Arc<Mutex<Vec<Request>>>,
    scheme: &'static str,
    _server: Server,
}

impl Mock {
    pub fn new(c: &Cluster, answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        Self::with_tls(c, None, answer)
    }

    pub fn with_tls(
        c: &Cluster,
        tls: Option<Arc<ServerConfig>>,
        answer: impl Fn(&Request) -> Reply + Send + Sync + 'static,
    ) -> Self {
        let requests = Arc::<Mutex<Vec<Request>>>::default();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let log = requests.clone();
        // An error here is the proxy hanging up, which tests see in other ways.
        let server = c.node.serve_tcp(PORT, move |mut stream| {
            let Some(tls) = &tls else {
                let _ = serve(&mut stream, None, &log, &answer);
                return;
            };
            let mut session = ServerConnection::new(tls.clone()).unwrap();
            if session.complete_io(&mut stream).is_ok() {
                let certificate = session.peer_certificates().map(|chain| chain[0].clone());
                let mut stream = StreamOwned::new(session, stream);
                let _ = serve(&mut stream, certificate, &log, &answer);
                stream.conn.send_close_notify();
                let _ = stream.flush();
            }
        });
        Self { requests, scheme, _server: server }
    }

    /// Gives a proxy whose kubeconfig leads here. `cluster` and `user` are further fields, in YAML's flow style.
    pub fn proxy_with(&self, c: &Cluster, cluster: &str, user: &str) -> Launch {
        let text = format!(
            "current-context: x\ncontexts: [{{name: x, context: {{cluster: c, user: u}}}}]\n\
             clusters: [{{name: c, cluster: {{server: '{}://127.0.0.1:{PORT}', {cluster}}}}}]\n\
             users: [{{name: u, user: {{{user}}}}}]\n",
            self.scheme
        );
        fs::write(c.kubeconfig(), text).unwrap();
        c.proxy().without("--manifests").flag(&format!("--kubeconfig={}", c.kubeconfig()))
    }

    pub fn proxy(&self, c: &Cluster) -> Launch {
        self.proxy_with(c, "insecure-skip-tls-verify: true", "")
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }

    /// Returns the requests of a resource and verb, once there are at least `count`.
    #[track_caller]
    pub fn await_requests(&self, resource: &str, verb: Verb, count: usize) -> Vec<Request> {
        let mut found = Vec::new();
        eventually(&format!("{count} requests to {verb:?} {resource}"), || {
            found = self.requests();
            found.retain(|request| request.resource == resource && request.verb == verb);
            found.len() >= count
        });
        found
    }
}

fn serve(
    stream: &mut (impl Read + Write),
    certificate: Option<CertificateDer<'static>>,
    log: &Mutex<Vec<Request>>,
    answer: &impl Fn(&Request) -> Reply,
) -> io::Result<()> {
    let mut reader = BufReader::new(&mut *stream);
    let mut lines = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let Some(first) = lines.next() else { return Ok(()) };
    let target = first.split(' ').nth(1).unwrap();
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let query: BTreeMap<_, _> = form_urlencoded::parse(query.as_bytes()).into_owned().collect();
    let mut headers = BTreeMap::new();
    for line in lines {
        let (name, value) = line.split_once(": ").unwrap();
        headers.insert(name.to_lowercase(), value.into());
    }
    // Closing with a body unread would reset the connection.
    let length = headers.get("content-length").map_or(0, |length: &String| length.parse().unwrap());
    io::copy(&mut reader.take(length), &mut io::sink())?;
    let resource = path.rsplit('/').next().unwrap().to_owned();
    let verb = if query.contains_key("watch") { Verb::Watch } else { Verb::List };

    let mut log = log.lock().unwrap();
    let number = log.iter().filter(|earlier| earlier.resource == resource && earlier.verb == verb).count();
    let request = Request { resource, verb, number, time: Instant::now(), certificate, query, headers };
    log.push(request.clone());
    drop(log);

    let reply = answer(&request);
    write!(stream, "HTTP/1.1 {} Mock\r\nConnection: close\r\n{}\r\n", reply.code, reply.headers)?;
    stream.write_all(&reply.body)?;
    stream.flush()?;
    if reply.stays_open {
        io::copy(stream, &mut io::sink())?;
    }
    Ok(())
}
