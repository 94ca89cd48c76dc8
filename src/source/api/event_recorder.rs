//! Posts Kubernetes Events on Services. The caller never waits: what the server does not take in time is lost.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio::time::sleep;

use super::backoff::Backoff;
use super::client::Client;
use super::error::Error;
use super::event_limit::{BURST, EventLimit, Limited};
use super::requests::is_worth_repeating;
use crate::model::{ObjectName, printable_within};

const REASON: &str = "KernelPathFailed";
const CONTROLLER: &str = "kube-splice";
/// The API's limits on the message and on `reportingInstance`.
const MAX_MESSAGE_BYTES: usize = 1024;
const MAX_INSTANCE_BYTES: usize = 128;
const MAX_ATTEMPTS: usize = 3;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);
const NOT_IN_A_NAMESPACE: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-');

pub struct ServiceEvent {
    service: ObjectName,
    uid: String,
    message: String,
    time: Timestamp,
}

pub struct EventRecorder {
    limit: RefCell<EventLimit>,
    queue: Sender<ServiceEvent>,
    has_logged_limit: Cell<bool>,
}

impl EventRecorder {
    /// The receiver is for [`post_all`].
    pub(super) fn new() -> (Self, Receiver<ServiceEvent>) {
        let (queue, receiver) = mpsc::channel(BURST as usize);
        let limit = EventLimit::default().into();
        (Self { limit, queue, has_logged_limit: false.into() }, receiver)
    }

    /// Queues a Warning that traffic of this Service got no answer through the kernel, unless a limit forbids it.
    pub fn kernel_path_failed(&self, service: &ObjectName, uid: &str, message: String) {
        // The queue is full only while the server is slow or away, which `post_all` logs.
        let Ok(place) = self.queue.try_reserve() else { return };
        match self.limit.borrow_mut().admit(service, Instant::now()) {
            Ok(()) => {
                let message = printable_within(message, MAX_MESSAGE_BYTES);
                place.send(ServiceEvent { service: service.clone(), uid: uid.into(), message, time: Timestamp::now() });
            }
            Err(Limited::Node) if !self.has_logged_limit.replace(true) => {
                tracing::info!("so many Services fail that only some get an Event; this log and the metrics have all");
            }
            Err(_) => {}
        }
    }
}

/// Posts one Event at a time, until the recorder has gone. Of failures in a row, only the first is a warning.
pub async fn post_all(client: Arc<Client>, node_name: String, mut queue: Receiver<ServiceEvent>) {
    let mut is_failing = false;
    while let Some(event) = queue.recv().await {
        let result = post(&client, &node_name, &event).await;
        match &result {
            Err(error) if is_failing => tracing::debug!("cannot post an Event on Service {}: {error}", event.service),
            Err(error) => tracing::warn!("cannot post an Event on Service {}: {error}", event.service),
            Ok(()) => {}
        }
        is_failing = result.is_err();
    }
}

async fn post(client: &Client, node_name: &str, event: &ServiceEvent) -> Result<(), Error> {
    let namespace = utf8_percent_encode(&event.service.namespace, NOT_IN_A_NAMESPACE);
    let path = format!("/api/v1/namespaces/{namespace}/events");
    let object = event.to_object(node_name);
    let mut backoff = Backoff::default();
    let mut attempts = 1;
    loop {
        match client.post(&path, &object).await {
            Ok(_) => return Ok(()),
            // The Event exists, so an earlier attempt arrived and only its answer was lost.
            Err(error) if error.code() == Some(409) => return Ok(()),
            Err(error) if attempts < MAX_ATTEMPTS && is_worth_repeating(&error) => {
                let asked = error.failure().and_then(|failure| failure.retry_after).unwrap_or_default();
                sleep(backoff.next_delay().max(asked.min(MAX_RETRY_AFTER))).await;
            }
            Err(error) => return Err(error),
        }
        attempts += 1;
    }
}

impl ServiceEvent {
    /// The object is of the core group, as `events.k8s.io` refuses a `source` in a new Event.
    fn to_object(&self, node_name: &str) -> Value {
        let ObjectName { namespace, name } = &self.service;
        let time = format!("{:.0}", self.time);
        json!({
            "apiVersion": "v1",
            "kind": "Event",
            // client-go names an Event like this.
            "metadata": {"namespace": namespace, "name": format!("{name}.{:x}", self.time.as_nanosecond())},
            "involvedObject": {"apiVersion": "v1", "kind": "Service", "namespace": namespace, "name": name, "uid": self.uid},
            "type": "Warning",
            "reason": REASON,
            "message": self.message,
            "source": {"component": CONTROLLER, "host": node_name},
            "reportingComponent": CONTROLLER,
            "reportingInstance": node_name[..node_name.floor_char_boundary(MAX_INSTANCE_BYTES)],
            "firstTimestamp": time,
            "lastTimestamp": time,
            "count": 1,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::sync::Mutex;

    use http_body_util::{BodyExt, Full};
    use hyper::body::{Bytes, Incoming};
    use hyper::server::conn::http1;
    use hyper::service::service_fn;
    use hyper::{Request, Response};
    use hyper_util::rt::TokioIo;
    use tokio::net::TcpListener;

    use super::super::client::Purpose;
    use super::*;

    fn service(name: &str) -> ObjectName {
        ObjectName::new("shop", name)
    }

    /// Posts an Event on each Service, to a server that gives these statuses in turn. Returns the objects that it got.
    async fn posted(services: &[&str], statuses: &'static [u16]) -> Vec<Value> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let master = format!("http://{}", listener.local_addr().unwrap());
        let objects = Arc::new(Mutex::new(Vec::new()));
        let received = objects.clone();
        let answer = service_fn(move |request: Request<Incoming>| {
            let received = received.clone();
            async move {
                assert_eq!(request.uri(), "/api/v1/namespaces/shop/events");
                let body = request.collect().await.unwrap().to_bytes();
                let mut received = received.lock().unwrap();
                let response = Response::builder().status(statuses[received.len()]).body(Full::<Bytes>::default());
                received.push(serde_json::from_slice::<Value>(&body).unwrap());
                Ok::<_, Infallible>(response.unwrap())
            }
        });
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), answer.clone()));
            }
        });

        let kubeconfig = tempfile::NamedTempFile::new().unwrap();
        let text = "current-context: x\ncontexts: [{name: x, context: {cluster: c}}]\n\
                    clusters: [{name: c, cluster: {insecure-skip-tls-verify: true}}]";
        std::fs::write(&kubeconfig, text).unwrap();
        let client = Client::new(Some(kubeconfig.path().into()), Some(master), Purpose::Diagnosis).unwrap();
        let (recorder, queue) = EventRecorder::new();
        for name in services {
            recorder.kernel_path_failed(&service(name), "uid", "hairpin".into());
        }
        drop(recorder);
        post_all(client.into(), "node".into(), queue).await;
        objects.lock().unwrap().clone()
    }

    #[tokio::test]
    async fn an_overloaded_server_is_offered_the_same_event_again_and_a_refusing_one_is_not() {
        let objects = posted(&["refused", "repeated", "taken"], &[403, 503, 409, 201]).await;
        let services: Vec<_> = objects.iter().map(|object| &object["involvedObject"]["name"]).collect();
        assert_eq!(services, ["refused", "repeated", "repeated", "taken"]);
        assert_eq!(objects[1], objects[2]);
    }

    #[test]
    fn a_server_that_takes_nothing_holds_nobody_up_and_the_queue_stays_small() {
        let (recorder, queue) = EventRecorder::new();
        for number in 0..10_000 {
            recorder.kernel_path_failed(&service(&format!("web-{}", number / 4)), "uid", "hairpin".into());
        }
        assert_eq!(queue.len(), 10);
    }

    #[test]
    fn long_text_is_cut_between_characters() {
        let (recorder, mut queue) = EventRecorder::new();
        recorder.kernel_path_failed(&service("web"), "uid", "€".repeat(1000));
        let object = queue.try_recv().unwrap().to_object(&"€".repeat(80));
        let message = object["message"].as_str().unwrap();
        assert!((1000..=1024).contains(&message.len()) && message.contains("€[...]€"), "{message}");
        assert_eq!(object["reportingInstance"], "€".repeat(128 / 3));
    }
}
