//! The thread that the engine runs on, and the daemon's handle to it.

use std::collections::BTreeMap;
use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::{Engine, Report};
use crate::intercept::wanted::Batch;
use crate::model::RedirectMatch;

/// How often the kernel is asked whether anything has changed, and a failed update is tried again.
const TICK: Duration = Duration::from_millis(500);

enum Command {
    Apply(Batch),
    ReadBack(Box<dyn FnOnce(BTreeMap<RedirectMatch, u16>) + Send>),
}

pub struct Running {
    commands: Sender<Command>,
    thread: JoinHandle<Engine>,
}

impl Running {
    /// `sync_period` is how often the rules are read back even if nothing seems to have changed.
    pub fn start(
        mut engine: Engine,
        sync_period: Duration,
        report: impl Fn(Report) + Send + 'static,
    ) -> io::Result<Self> {
        let (commands, inbox) = mpsc::channel();
        let thread = std::thread::Builder::new().name("rules".into()).spawn(move || {
            run(&mut engine, &inbox, sync_period, &report);
            engine
        })?;
        Ok(Self { commands, thread })
    }

    pub fn apply(&self, batch: Batch) {
        let _ = self.commands.send(Command::Apply(batch));
    }

    /// Calls `answer`, on the engine's thread, with the captures that are really in force.
    pub fn read_back(&self, answer: impl FnOnce(BTreeMap<RedirectMatch, u16>) + Send + 'static) {
        let _ = self.commands.send(Command::ReadBack(Box::new(answer)));
    }

    /// Returns once every batch has been tried and nothing more will be written.
    pub fn stop(self) -> Option<Engine> {
        drop(self.commands);
        self.thread.join().ok()
    }
}

fn run(engine: &mut Engine, inbox: &Receiver<Command>, sync_period: Duration, report: &dyn Fn(Report)) {
    let mut next_tick = Instant::now() + TICK;
    let mut last_thorough_check = Instant::now();
    loop {
        let due = engine.next_sweep().map_or(next_tick, |sweep| sweep.min(next_tick));
        let first = match inbox.recv_timeout(due.saturating_duration_since(Instant::now())) {
            Err(RecvTimeoutError::Disconnected) => return,
            received => received.ok(),
        };
        let mut batches = Vec::new();
        let mut readers = Vec::new();
        for command in first.into_iter().chain(inbox.try_iter()) {
            match command {
                Command::Apply(batch) => batches.push(batch),
                Command::ReadBack(answer) => readers.push(answer),
            }
        }
        if !batches.is_empty() {
            engine.apply(batches, report);
        }
        for answer in readers {
            answer(engine.redirects_in_force());
        }
        if Instant::now() >= next_tick {
            let thorough = last_thorough_check.elapsed() >= sync_period;
            if thorough {
                last_thorough_check = Instant::now();
            }
            let started = Instant::now();
            let needs_write = engine.check(thorough, report);
            // However large the rules and however busy their other writers, checking takes a tenth of a core.
            let pause = (started.elapsed() * 10).clamp(TICK, sync_period.max(TICK));
            if needs_write {
                engine.repair(report);
            }
            next_tick = Instant::now() + pause;
        }
        if engine.next_sweep().is_some_and(|due| Instant::now() >= due) {
            engine.sweep(report);
        }
    }
}
