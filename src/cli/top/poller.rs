//! Asks the proxy for reports on a thread of its own, so that keys work while the proxy is slow.

use std::io;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use super::report::{Report, Request};
use crate::admin::control;

const REFRESH_INTERVAL: Duration = Duration::from_secs(1);

pub struct Reading {
    pub time: Instant,
    pub report: Result<Report, control::Error>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum When {
    Now,
    AtNextRefresh,
}

/// The thread ends when this is dropped.
pub struct Poller {
    requests: Sender<(Request, When)>,
    readings: Receiver<Reading>,
}

impl Poller {
    pub fn start(state_dir: PathBuf, mut request: Request) -> io::Result<Self> {
        let (requests, requested) = mpsc::channel();
        let (sender, readings) = mpsc::sync_channel(1);
        std::thread::Builder::new().spawn(move || {
            let mut due = Instant::now() + REFRESH_INTERVAL;
            loop {
                match requested.recv_timeout(due.saturating_duration_since(Instant::now())) {
                    Ok((latest, when)) => {
                        request = latest;
                        if when == When::Now {
                            due = Instant::now();
                        }
                    }
                    Err(RecvTimeoutError::Timeout) => {
                        let report = request.send(&state_dir);
                        let _ = sender.send(Reading { time: Instant::now(), report });
                        due = Instant::now() + REFRESH_INTERVAL;
                    }
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        })?;
        Ok(Self { requests, readings })
    }

    /// Changes what the next report and all later ones hold.
    pub fn request(&self, request: Request, when: When) {
        let _ = self.requests.send((request, when));
    }

    /// Returns a reading if one has arrived, without waiting.
    pub fn try_read(&self) -> Option<Reading> {
        self.readings.try_recv().ok()
    }
}
