//! Asks the proxy for traffic reports on a thread of its own, so that keys work while the proxy is slow.

use std::io;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use crate::admin::control::report::{Detail, Traffic};
use crate::admin::control::{self, Query};

const REFRESH_INTERVAL: Duration = Duration::from_secs(1);

pub struct Reading {
    pub time: Instant,
    pub traffic: Result<Traffic, control::Error>,
}

/// The thread ends when this is dropped.
pub struct Poller {
    requests: Sender<Detail>,
    readings: Receiver<Reading>,
}

impl Poller {
    pub fn start(state_dir: PathBuf) -> io::Result<Self> {
        let (requests, requested) = mpsc::channel();
        let (sender, readings) = mpsc::sync_channel(1);
        std::thread::Builder::new().spawn(move || {
            let mut detail = Detail::Only(Vec::new());
            loop {
                match requested.recv_timeout(REFRESH_INTERVAL) {
                    Ok(request) => detail = requested.try_iter().last().unwrap_or(request),
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return,
                }
                let traffic = control::ask(&state_dir, &Query::Traffic(detail.clone()));
                let _ = sender.send(Reading { time: Instant::now(), traffic });
            }
        })?;
        Ok(Self { requests, readings })
    }

    /// Asks for a report at once, and changes which Services' endpoints it and later reports list.
    pub fn request(&self, detail: Detail) {
        let _ = self.requests.send(detail);
    }

    /// Returns a reading if one has arrived, without waiting.
    pub fn try_read(&self) -> Option<Reading> {
        self.readings.try_recv().ok()
    }
}
