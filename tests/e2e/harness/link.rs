//! One test's way to the shared API server, which the test can break without harming the others.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use super::api_server::{ApiServer, PORT};
use super::{Host, Server};

struct Relay {
    ends: [TcpStream; 2],
    muted: AtomicBool,
}

impl Relay {
    fn pump(&self, from: usize) {
        let mut buffer = vec![0; 1 << 14];
        while let Ok(length @ 1..) = (&self.ends[from]).read(&mut buffer) {
            if !self.muted.load(Ordering::Relaxed) && (&self.ends[1 - from]).write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        if !self.muted.load(Ordering::Relaxed) {
            self.close();
        }
    }

    fn close(&self) {
        for end in &self.ends {
            let _ = end.shutdown(Shutdown::Both);
        }
    }
}

pub struct Link {
    gateway: Host,
    server: Mutex<Option<Server>>,
    relays: Arc<Mutex<Vec<Arc<Relay>>>>,
}

impl Link {
    pub(super) fn new(gateway: &Host) -> Self {
        let link = Self { gateway: gateway.clone(), server: Mutex::default(), relays: Arc::default() };
        link.restore();
        link
    }

    /// Ends every connection and refuses new ones.
    pub fn cut(&self) {
        self.server.lock().unwrap().take();
        self.relays.lock().unwrap().drain(..).for_each(|relay| relay.close());
    }

    pub fn restore(&self) {
        let relays = self.relays.clone();
        *self.server.lock().unwrap() = Some(self.gateway.serve_tcp(PORT, move |client| {
            let relay = Arc::new(Relay { ends: [client, ApiServer::shared().dial(PORT)], muted: false.into() });
            relays.lock().unwrap().push(relay.clone());
            thread::scope(|scope| {
                scope.spawn(|| relay.pump(0));
                relay.pump(1);
            });
        }));
    }

    /// The open connections stay open and carry nothing more, as behind a stuck load balancer. New ones work.
    pub fn mute(&self) {
        self.relays.lock().unwrap().iter().for_each(|relay| relay.muted.store(true, Ordering::Relaxed));
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.cut();
    }
}
