//! The time during which this process is the node's proxy.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::mpsc::{self, Receiver, UnboundedReceiver};

use super::drain::Drain;
use super::proxy_ports::ProxyPorts;
use super::services::Services;
use super::world::World;
use super::{Error, Signals, inspect, off_thread, supervise, without_state};
use crate::admin::{Admin, BindError, Phase};
use crate::config::{Intercept, Settings};
use crate::dataplane::{Abilities, Dataplane, Options};
use crate::handover::{Offer, StateDir, Successor};
use crate::intercept::{self, Engine, Report, Running, tuning};
use crate::model::{Family, Way};
use crate::routing::Changes;
use crate::stats;

const TICK: Duration = Duration::from_secs(1);
const DRAIN_POLL: Duration = Duration::from_millis(50);
/// While the rules keep failing, changes past this many are not timed.
const MOST_PENDING: usize = 1024;
const RULES_THREAD: &str = "the thread that writes the rules";

#[derive(PartialEq, Eq)]
pub enum Outcome {
    Stopped,
    HandedOver,
}

/// A batch of changes whose rules have yet to be written.
struct Pending {
    sequence: u64,
    started: Instant,
    triggers: Vec<(Family, SystemTime)>,
}

pub struct Proxy<'a> {
    settings: &'a Settings,
    pub(super) services: Services,
    admin: Admin,
    pub(super) rules: Running,
    pub(super) rule_error: Option<String>,
    /// Only the rules thread holds the sender, so this closes if that thread ends.
    reports: UnboundedReceiver<Report>,
    pending: VecDeque<Pending>,
    lock: Option<OwnedFd>,
    started: SystemTime,
}

pub fn report(errors: Vec<BindError>) {
    errors.iter().for_each(|error| tracing::warn!("{error}; retrying"));
}

fn services(settings: &Settings, world: &World, engine: &mut Engine) -> io::Result<Services> {
    let capabilities = engine.capabilities().clone();
    let redirects = capabilities.way != Way::Direct;
    let Settings { workers, splice, udp_idle_timeout, preserve_client_ip, .. } = *settings;
    if preserve_client_ip && capabilities.keep_source.is_empty() {
        tracing::warn!(
            "--preserve-client-ip has no effect: it takes connection marks and policy routing, which {} does \
             not have here",
            capabilities.way
        );
    }
    let abilities =
        Abilities { redirects, bypass: capabilities.bypass.clone(), keep_source: capabilities.keep_source.clone() };
    let dataplane = Dataplane::start(
        Options { workers, splice, udp_idle_timeout, preserve_client_ip },
        abilities,
        world.registry.clone(),
    )?;
    let translated = redirects.then(intercept::translated_ports).unwrap_or_default();
    let ports = ProxyPorts::new(settings.proxy_ports.clone(), engine.inherit(), translated);
    Ok(Services::new(dataplane, capabilities, ports, world.host.clone(), preserve_client_ip))
}

/// `unread` are reports from before the engine was last stopped, which come first.
fn start_rules(
    settings: &Settings,
    engine: Engine,
    unread: impl IntoIterator<Item = Report>,
) -> io::Result<(Running, UnboundedReceiver<Report>)> {
    let (sender, reports) = mpsc::unbounded_channel();
    for report in unread {
        let _ = sender.send(report);
    }
    let rules = engine.start(settings.sync_period, move |report| drop(sender.send(report)))?;
    Ok((rules, reports))
}

impl<'a> Proxy<'a> {
    pub fn afresh(
        settings: &'a Settings,
        world: &mut World,
        mut engine: Engine,
        admin: Admin,
        lock: Option<OwnedFd>,
    ) -> Result<Self, Error> {
        world.skip_changes();
        let services = services(settings, world, &mut engine)?;
        Self::new(settings, services, engine, admin, lock)
    }

    pub fn succeeding(
        settings: &'a Settings,
        world: &mut World,
        mut engine: Engine,
        mut offer: Offer,
    ) -> Result<Self, Error> {
        world.skip_changes();
        let mut services = services(settings, world, &mut engine)?;
        let paused = services.dataplane.pause();
        if let Err(error) = services.adopt(&world.table.ports().cloned().collect::<Vec<_>>(), &mut offer.listeners) {
            paused.abandon();
            return Err(error.into());
        }
        let count = offer.predecessor.take(&mut services.dataplane, paused)?;
        tracing::info!("took over from the running kube-splice, with {count} connections and flows");
        stats::node::handover("received");
        world.admin.health().began_serving();
        Self::new(settings, services, engine, Admin::new(settings, world.admin.clone(), offer.admin), Some(offer.lock))
    }

    fn new(
        settings: &'a Settings,
        services: Services,
        engine: Engine,
        admin: Admin,
        lock: Option<OwnedFd>,
    ) -> Result<Self, Error> {
        stats::node::intercepting(services.capabilities.way, &services.capabilities.families);
        let (rules, reports) = start_rules(settings, engine, [])?;
        let (pending, started) = (VecDeque::new(), SystemTime::now());
        Ok(Self { settings, services, admin, rules, rule_error: None, reports, pending, lock, started })
    }

    pub async fn serve(
        mut self,
        world: &mut World,
        signals: &mut Signals,
        state_dir: Option<&StateDir>,
    ) -> Result<Outcome, Error> {
        world.admin.health().families.clone_from(&self.services.capabilities.families);
        world.heartbeat();
        // Before the first sync, which may be long: a predecessor has stopped answering health checks by now.
        self.reconcile_admin(world);
        self.sync(world, Changes::default(), true);
        let mut successors = await_successors(self.settings, state_dir);
        let mut queries = inspect::listen(self.settings, state_dir);
        let mut drain: Option<Drain> = None;
        let mut tick = tokio::time::interval(TICK);
        tick.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                () = world.next() => {
                    let changes = world.take_changes();
                    self.sync(world, changes, false);
                }
                report = self.reports.recv() => match report {
                    Some(report) => self.on_report(world, report),
                    None => supervise::died(RULES_THREAD),
                },
                _ = tick.tick() => self.on_tick(world),
                query = queries.recv() => match query {
                    Some(query) => inspect::answer(self.settings, &self, world, query),
                    None => supervise::died("the task that serves the control socket"),
                },
                successor = successors.recv() => {
                    let Some(successor) = successor else { supervise::died("the task that waits for successors") };
                    match self.hand_over(world, successor).await? {
                        Some(proxy) => self = proxy,
                        None => return Ok(if drain.is_some() { Outcome::Stopped } else { Outcome::HandedOver }),
                    }
                }
                () = signals.next() => drain = Some(self.begin_drain(world, drain.is_some())),
                () = tokio::time::sleep(DRAIN_POLL), if drain.is_some() => {}
            }
            world.heartbeat();
            let dataplane = &self.services.dataplane;
            let open = dataplane.open_connections();
            if let Some(drain) = &mut drain
                && drain.is_over(Instant::now(), open, || dataplane.pause().awaits_udp_answers())
            {
                dataplane.pause().reset_all();
                tracing::info!("stopped, with {open} connections reset; the rules stay in place");
                return Ok(Outcome::Stopped);
            }
        }
    }

    /// New clients are still served, as nobody else would. A second signal ends the wait.
    fn begin_drain(&self, world: &World, again: bool) -> Drain {
        let time = if again { Duration::ZERO } else { self.settings.shutdown_timeout };
        tracing::info!(
            "stopping: waiting up to {time:?} for {} open connections, and for UDP answers under way",
            self.services.dataplane.open_connections()
        );
        world.admin.health().phase = Phase::Draining;
        Drain::until(Instant::now() + time)
    }

    fn sync(&mut self, world: &World, mut changes: Changes, everything: bool) {
        let started = Instant::now();
        let host_changed = self.services.set_host(&world.host);
        if everything || (host_changed && self.services.capabilities.way == Way::Direct) {
            changes.ports = world.table.ports().cloned().collect();
            changes.ports.sort_by(|a, b| a.key.cmp(&b.key));
        }
        self.services.apply(&changes.ports, &changes.removed);
        // Only now, or a load balancer could send clients to a listener that still drops them.
        world.publish_health_checks(&changes);
        if host_changed || !changes.health_checks.is_empty() {
            self.reconcile_admin(world);
        }
        changes.triggers.retain(|(_, time)| *time >= self.started);
        stats::node::queued(&self.services.capabilities.families);
        // A change that needs no rule is in force already, whatever other changes wait for.
        if !self.flush(world, started, &mut changes.triggers) {
            stats::node::synced(&self.services.capabilities.families, started.elapsed(), &changes.triggers);
            if self.pending.is_empty() && self.rule_error.is_none() {
                world.admin.health().updated(None);
            }
        }
    }

    fn reconcile_admin(&mut self, world: &World) {
        report(self.admin.reconcile(&world.host));
        self.services.set_health_ports(self.admin.health_ports());
    }

    /// Sends the changes of rules that have piled up, and returns whether there were any.
    fn flush(&mut self, world: &World, started: Instant, triggers: &mut Vec<(Family, SystemTime)>) -> bool {
        let Some(batch) = self.services.take_batch() else { return false };
        if self.pending.len() < MOST_PENDING {
            self.pending.push_back(Pending { sequence: batch.sequence, started, triggers: std::mem::take(triggers) });
        }
        world.admin.health().waiting_since.get_or_insert(started);
        self.rules.apply(batch);
        true
    }

    fn on_report(&mut self, world: &World, report: Report) {
        match report {
            Report::Swept(sequence, pinned) => {
                self.services.proxy_ports.swept(sequence, &pinned);
                self.services.retry();
            }
            Report::Applied(sequence) => {
                self.services.applied(sequence);
                self.services.set_rules_failing(false);
                while let Some(done) = self.pending.pop_front_if(|pending| pending.sequence <= sequence) {
                    stats::node::synced(&self.services.capabilities.families, done.started.elapsed(), &done.triggers);
                }
                world.admin.health().updated(self.pending.front().map(|pending| pending.started));
                world.admin.health().began_serving();
                self.rule_error = None;
            }
            Report::Failed(error) => {
                self.services.set_rules_failing(true);
                world.admin.health().waiting_since.get_or_insert_with(Instant::now);
                self.rule_error = Some(error);
            }
            Report::TookOver => self.become_ready(world),
        }
        self.flush(world, Instant::now(), &mut Vec::new());
    }

    fn become_ready(&self, world: &World) {
        tracing::info!("serving {} Service ports on {} workers", world.table.ports().count(), self.settings.workers);
        if self.settings.intercept != Intercept::LocalAddresses {
            tuning::apply(&self.settings.conntrack);
        }
        write_ready_file(self.settings);
        crate::sys::release_free_memory();
    }

    fn on_tick(&mut self, world: &World) {
        self.services.dataplane.refresh_file_limit(self.admin.sockets().len());
        self.services.dataplane.refresh_pipe_quota();
        let (used, limit) = self.services.dataplane.files();
        stats::node::files(used, limit);
        stats::node::upkeep();
        self.services.dataplane.count_drops();
        self.services.retry();
        if self.admin.has_failures() {
            self.reconcile_admin(world);
        }
        self.flush(world, Instant::now(), &mut Vec::new());
    }

    /// Returns itself if the successor failed, and everything goes on as before.
    async fn hand_over(self, world: &World, successor: Successor) -> Result<Option<Self>, Error> {
        let admin: io::Result<Vec<_>> =
            self.admin.sockets().map(|(address, socket)| Ok((address, socket.try_clone_to_owned()?))).collect();
        let Self { services, rules, mut reports, lock, .. } = self;
        let (result, services, engine, lock) = off_thread(world, move || {
            // The successor reads the rules back, so they must hold still.
            let engine = rules.stop();
            let held = lock
                .as_ref()
                .ok_or_else(|| io::Error::from(io::ErrorKind::NotFound))
                .and_then(|lock| Ok((lock, admin?)));
            let result = held
                .map_err(Into::into)
                .and_then(|(lock, admin)| successor.give(lock.as_fd(), &services.dataplane, &admin));
            (result, services, engine, lock)
        })
        .await?;
        match result {
            Ok(pause) => {
                tracing::info!(
                    "handed over to a new process; traffic paused for {pause:.1?}. Standing by until SIGTERM"
                );
                stats::node::handover("given");
                write_ready_file(self.settings);
                Ok(None)
            }
            Err(error) => {
                handover_failed(&error);
                let Some(engine) = engine else { supervise::died(RULES_THREAD) };
                let unread = std::iter::from_fn(|| reports.try_recv().ok());
                let (rules, reports) = start_rules(self.settings, engine, unread)?;
                Ok(Some(Self { services, rules, reports, lock, ..self }))
            }
        }
    }
}

fn write_ready_file(settings: &Settings) {
    if let Some(path) = &settings.ready_file
        && let Err(error) = std::fs::write(path, "")
    {
        tracing::warn!("cannot write --ready-file {}: {error}; readiness probes will fail", path.display());
    }
}

fn handover_failed(error: &crate::handover::Error) {
    tracing::warn!("a new process did not take over, and we go on serving: {error}");
    stats::node::handover("failed");
}

/// Greets those who call, apart from the main loop, so that one who says nothing holds up nobody.
fn await_successors(settings: &Settings, state_dir: Option<&StateDir>) -> Receiver<Successor> {
    let (sender, receiver) = mpsc::channel(1);
    let listener =
        state_dir.and_then(|dir| dir.listen_for_successors().inspect_err(|error| without_state(settings, error)).ok());
    tokio::spawn(async move {
        // The channel stays open, as its closing tells the main loop that this task has died.
        let Some(listener) = listener else { return sender.closed().await };
        let mut greetings = tokio::task::JoinSet::new();
        loop {
            tokio::select! {
                () = sender.closed() => return,
                call = listener.accept(), if greetings.len() < 4 => match call.and_then(|(s, _)| s.into_std()) {
                    Ok(stream) => drop(greetings.spawn_blocking(|| Successor::greet(stream))),
                    Err(_) => tokio::time::sleep(DRAIN_POLL).await,
                },
                Some(Ok(greeted)) = greetings.join_next() => match greeted {
                    Ok(successor) => drop(sender.send(successor).await),
                    Err(error) => handover_failed(&error),
                },
            }
        }
    });
    receiver
}
