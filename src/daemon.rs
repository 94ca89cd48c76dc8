//! Wires the parts: start, apply changes, hand over, stop.

mod audit_subject;
mod auditor;
mod cleanup;
mod cluster_state;
mod drain;
mod earlier_marks;
mod inspect;
mod listeners;
mod lost_addresses;
mod neighbourhood;
mod presence;
mod proxy;
mod proxy_ports;
mod successors;
mod supervise;

use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::spawn_blocking;

pub use cleanup::cleanup;
use cluster_state::ClusterState;
pub use inspect::doctor;
use proxy::{Outcome, Proxy};

use crate::admin::{self, Admin, Phase};
use crate::config::{Intercept, Settings};
use crate::handover::{self, Claim, Predecessor, StateDir};
use crate::intercept::{self, Engine, tuning};
use crate::source::{api, manifests};
use crate::{stats, sys};

/// How often a process that has handed over looks whether its successor is still there.
const STANDBY_POLL: Duration = Duration::from_millis(200);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
/// How long the main loop may wait for another thread before it counts as stuck. A handover's deadlines add up to less.
const OFF_THREAD_TIMEOUT: Duration = Duration::from_secs(90);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Api(#[from] api::Error),
    #[error(transparent)]
    Manifests(#[from] manifests::Error),
    #[error(transparent)]
    Intercept(#[from] intercept::Error),
    #[error(transparent)]
    Admin(#[from] admin::BindError),
    #[error("cannot take over from the running kube-splice, which goes on serving: {0}")]
    Handover(#[from] handover::Error),
    #[error("cannot get the threads or files to start: {0}")]
    Start(#[from] io::Error),
}

/// Serves until SIGTERM or SIGINT.
pub fn run(settings: Settings) -> Result<(), Error> {
    supervise::exit_on_panic();
    sys::keep_no_large_blocks();
    settings.ready_file.iter().for_each(|path| drop(std::fs::remove_file(path)));
    sys::process::raise_file_limit();
    // While there is one thread, this costs nothing.
    sys::process::grow_file_table(32 << 10);
    settings.oom_score_adj.into_iter().for_each(tuning::set_oom_score);
    stats::node::install();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(live(&settings));
    runtime.shutdown_background();
    result
}

pub fn init_only(settings: &Settings) {
    tuning::apply(&settings.conntrack);
}

struct Signals([Signal; 2]);

impl Signals {
    fn new() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

/// Runs blocking work without holding up the watches.
async fn off_thread<T: Send + 'static>(
    cluster: &ClusterState,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    cluster.admin.health().expect_heartbeat_by(Instant::now() + OFF_THREAD_TIMEOUT);
    let result = spawn_blocking(work).await;
    cluster.heartbeat();
    result.map_err(io::Error::other)
}

async fn live(settings: &Settings) -> Result<(), Error> {
    let mut signals = Signals::new()?;
    // The demo writes no rules, so it and a cleanup can't harm each other.
    if settings.intercept != Intercept::LocalAddresses {
        tokio::select! {
            () = cleanup::exclude() => {}
            () = signals.next() => return Ok(()),
        }
    }
    let mut cluster = ClusterState::start(settings)?;
    let mut state_dir = StateDir::open(&settings.state_dir).inspect_err(|error| without_state(settings, error)).ok();
    let mut lock = None;
    loop {
        let proxy = tokio::select! {
            proxy = begin(settings, &mut cluster, &mut state_dir, lock.take()) => proxy?,
            () = signals.next() => return Ok(()),
        };
        if proxy.serve(&mut cluster, &mut signals, state_dir.as_ref()).await? == Outcome::Stopped {
            return Ok(());
        }
        // Exiting would make the kubelet start us again, and we would take everything back.
        while lock.is_none() {
            tokio::select! {
                () = signals.next() => return Ok(()),
                () = cluster.follow_for(STANDBY_POLL) => {}
            }
            lock = freed_lock(state_dir.as_ref());
        }
        tracing::warn!("our successor has gone; serving again");
    }
}

fn freed_lock(state_dir: Option<&StateDir>) -> Option<OwnedFd> {
    match state_dir?.claim() {
        Ok(Claim::Ours(lock)) => Some(lock),
        Ok(Claim::Taken) | Err(_) => None,
    }
}

fn without_state(settings: &Settings, cause: &dyn std::fmt::Display) {
    tracing::warn!(
        "cannot use {}: {cause}; upgrades will end open connections, and explain and top can't reach this process",
        settings.state_dir.display()
    );
}

/// Becomes the node's proxy: afresh if there is none, or else by taking over from it.
async fn begin<'a>(
    settings: &'a Settings,
    cluster: &mut ClusterState,
    state_dir: &mut Option<StateDir>,
    mut lock: Option<OwnedFd>,
) -> Result<Proxy<'a>, Error> {
    let (mut admin, mut engine, mut waiting_since) = (None, None::<Engine>, Some(Instant::now()));
    let mut backoff = STANDBY_POLL;
    let mut control = None;
    loop {
        if lock.is_none() {
            match state_dir.as_ref().map(StateDir::claim) {
                Some(Ok(Claim::Ours(ours))) => lock = Some(ours),
                Some(Err(error)) => {
                    without_state(settings, &error);
                    *state_dir = None;
                }
                Some(Ok(Claim::Taken)) | None => {}
            }
        }
        let owner = state_dir.as_ref().filter(|_| lock.is_none());
        if owner.is_none() {
            if admin.is_none() {
                // Until now another process may have served the node, and answered its health checks.
                cluster.admin.health().phase = Phase::Starting(Instant::now());
            }
            // Liveness probes pass while the API server is away.
            let admin = admin.get_or_insert_with(|| Admin::new(settings, cluster.admin.clone(), Default::default()));
            let mut errors = admin.reconcile(&cluster.host);
            if let Some(index) = errors.iter().position(|error| error.is_configured && settings.bind_hard_fail) {
                return Err(errors.swap_remove(index).into());
            }
            proxy::report(errors);
        }
        // Only now that health checks are answered: a credential plugin or a large manifest may take a while.
        cluster.start_source(settings)?;
        let chosen = match engine.take() {
            Some(engine) => engine,
            None => {
                let settings = settings.clone();
                off_thread(cluster, move || Engine::choose(&settings)).await??
            }
        };
        if !cluster.table.is_complete() {
            if lock.is_some() {
                control.get_or_insert_with(|| inspect::while_waiting(settings, state_dir.as_ref(), &chosen));
            }
            engine = Some(chosen);
            cluster.follow_until_complete(Duration::from_secs(1)).await;
            waiting_since = Some(Instant::now());
            continue;
        }
        let (Some(owner), None) = (owner, &admin) else {
            let admin = admin.unwrap_or_else(|| Admin::new(settings, cluster.admin.clone(), Default::default()));
            return Proxy::afresh(settings, cluster, chosen, admin, lock);
        };
        let offer = match owner.call_owner() {
            Ok(stream) => off_thread(cluster, || Predecessor::ask(stream)).await?,
            Err(error) => Err(error.into()),
        };
        let taken = match offer {
            Ok(offer) => {
                // Each of these tries pauses all traffic.
                backoff = (backoff * 4).min(LONGEST_BACKOFF);
                Proxy::succeeding(settings, cluster, chosen, offer)
            }
            Err(error) => {
                engine = Some(chosen);
                Err(error.into())
            }
        };
        match taken {
            Err(Error::Handover(error @ handover::Error::OtherNetwork)) => {
                without_state(settings, &format!("another kube-splice has it, but {error}"));
                *state_dir = None;
            }
            // The owner may be starting, stopping or busy with another successor.
            Err(Error::Handover(handover::Error::Io(error))) => {
                if waiting_since.take_if(|since| since.elapsed() > Duration::from_secs(5)).is_some() {
                    tracing::warn!("another kube-splice runs here and does not hand over ({error}); still trying");
                }
                let since = Instant::now();
                while since.elapsed() < backoff && lock.is_none() {
                    cluster.follow_for(STANDBY_POLL).await;
                    lock = freed_lock(state_dir.as_ref());
                }
            }
            taken => return taken,
        }
    }
}
