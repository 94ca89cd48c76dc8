//! The time during which this process is the node's proxy.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::mpsc::{self, UnboundedReceiver};

use super::auditor::Auditor;
use super::cluster_state::ClusterState;
use super::drain::Drain;
use super::earlier_marks::EarlierMarks;
use super::inspect::surroundings;
use super::listeners::Listeners;
use super::lost_addresses::LostAddresses;
use super::neighbourhood::Neighbourhood;
use super::proxy_ports::ProxyPorts;
use super::successors::{await_successors, handover_failed};
use super::{Error, Signals, audit_subject, inspect, off_thread, supervise};
use crate::admin::{Admin, BindError, Phase};
use crate::config::{Intercept, Settings};
use crate::dataplane::{Abilities, Dataplane, Options};
use crate::handover::{Offer, StateDir, Successor};
use crate::intercept::{self, Capabilities, Engine, InterceptModes, Presence, Report, Running, tuning};
use crate::model::Family;
use crate::services::Changes;
use crate::stats;

const TICK: Duration = Duration::from_secs(1);
const DRAIN_POLL: Duration = Duration::from_millis(50);
/// While the rules keep failing, changes past this many are not timed.
const MAX_PENDING: usize = 1024;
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
    pub(super) listeners: Listeners,
    admin: Admin,
    pub(super) rules: Running,
    pub(super) rule_error: Option<String>,
    /// Only the rules thread holds the sender, so this closes if that thread ends.
    reports: UnboundedReceiver<Report>,
    pending: VecDeque<Pending>,
    pub(super) neighbourhood: Neighbourhood,
    auditor: Auditor,
    /// The Services, their endpoints or the host have changed since the auditor was last told.
    audit_is_due: bool,
    is_ready: bool,
    lost_addresses: LostAddresses,
    earlier_marks: EarlierMarks,
    lock: Option<OwnedFd>,
    started: SystemTime,
}

pub fn report(errors: Vec<BindError>) {
    errors.iter().for_each(|error| tracing::warn!("{error}; retrying"));
}

fn follow_modes(abilities: &mut Abilities, modes: &InterceptModes) {
    abilities.redirects = modes.families_with(Capabilities::uses_nat);
    abilities.bypass = modes.families_with(|mode| mode.bypass);
    abilities.keep_source = modes.families_with(|mode| mode.keep_source);
    for capabilities in modes.all() {
        stats::node::intercepting(capabilities.mode, capabilities.family);
    }
}

fn listeners(settings: &Settings, cluster: &ClusterState, engine: &mut Engine) -> io::Result<Listeners> {
    let modes = engine.modes().clone();
    let Settings { workers, splice, udp_idle_timeout, preserve_client_ip, .. } = *settings;
    let mut abilities =
        Abilities { dial_mark: settings.marks.dial(), has_mesh: engine.finds_mesh(), ..Abilities::default() };
    follow_modes(&mut abilities, &modes);
    if preserve_client_ip && abilities.keep_source.is_empty() {
        tracing::warn!(
            "--preserve-client-ip has no effect: it takes connection marks and policy routing, which {} does \
             not have here",
            modes.first().mode
        );
    } else if preserve_client_ip && cluster.host.pod_cidrs.is_empty() {
        tracing::warn!("--preserve-client-ip has no effect while the pods' range is unknown; set --cluster-cidr");
    }
    let translated = if abilities.redirects.is_empty() { Default::default() } else { intercept::translated_ports() };
    let dataplane = Dataplane::start(
        Options { workers, splice, udp_idle_timeout, preserve_client_ip },
        abilities,
        cluster.registry.clone(),
    )?;
    let ports = ProxyPorts::new(settings.proxy_ports.clone(), engine.inherit(), translated);
    Ok(Listeners::new(dataplane, modes, ports, cluster.host.clone(), preserve_client_ip))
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
    let rules = Running::start(engine, settings.sync_period, move |report| drop(sender.send(report)))?;
    Ok((rules, reports))
}

impl<'a> Proxy<'a> {
    pub fn afresh(
        settings: &'a Settings,
        cluster: &mut ClusterState,
        mut engine: Engine,
        admin: Admin,
        lock: Option<OwnedFd>,
    ) -> Result<Self, Error> {
        cluster.skip_changes();
        let listeners = listeners(settings, cluster, &mut engine)?;
        Self::new(settings, listeners, engine, admin, lock)
    }

    pub fn succeeding(
        settings: &'a Settings,
        cluster: &mut ClusterState,
        mut engine: Engine,
        mut offer: Offer,
    ) -> Result<Self, Error> {
        cluster.skip_changes();
        let mut listeners = listeners(settings, cluster, &mut engine)?;
        let paused = listeners.dataplane.pause();
        if let Err(error) = listeners.adopt(&cluster.table.ports().cloned().collect::<Vec<_>>(), &mut offer.listeners) {
            paused.abandon();
            return Err(error.into());
        }
        let count = offer.predecessor.take(&mut listeners.dataplane, paused)?;
        tracing::info!("took over from the running kube-splice, with {count} connections and flows");
        let marks = engine.succeeds(|| listeners.dataplane.pause().dial_marks().collect());
        stats::node::handover("received");
        cluster.admin.health().began_serving();
        let admin = Admin::new(settings, cluster.admin.clone(), offer.admin);
        let proxy = Self::new(settings, listeners, engine, admin, Some(offer.lock))?;
        Ok(Self { earlier_marks: EarlierMarks::new(marks, Instant::now()), ..proxy })
    }

    fn new(
        settings: &'a Settings,
        listeners: Listeners,
        engine: Engine,
        admin: Admin,
        lock: Option<OwnedFd>,
    ) -> Result<Self, Error> {
        let (rules, reports) = start_rules(settings, engine, [])?;
        Ok(Self {
            settings,
            listeners,
            admin,
            rules,
            rule_error: None,
            reports,
            pending: VecDeque::new(),
            neighbourhood: Neighbourhood::default(),
            auditor: Auditor::start(settings.sync_period)?,
            audit_is_due: true,
            is_ready: false,
            lost_addresses: LostAddresses::default(),
            earlier_marks: EarlierMarks::new(Default::default(), Instant::now()),
            lock,
            started: SystemTime::now(),
        })
    }

    pub async fn serve(
        mut self,
        cluster: &mut ClusterState,
        signals: &mut Signals,
        state_dir: Option<&StateDir>,
    ) -> Result<Outcome, Error> {
        cluster.admin.health().families = self.listeners.modes.families();
        cluster.heartbeat();
        // Before the first sync, which may be long: a predecessor has stopped answering health checks by now.
        self.reconcile_admin(cluster);
        self.sync(cluster, Changes::default(), true);
        let mut successors = await_successors(self.settings, state_dir);
        let mut queries = inspect::listen(self.settings, state_dir);
        let mut drain: Option<Drain> = None;
        let mut tick = tokio::time::interval(TICK);
        tick.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                () = cluster.next() => {
                    let changes = cluster.take_changes();
                    self.sync(cluster, changes, false);
                }
                report = self.reports.recv() => match report {
                    Some(report) => self.on_report(cluster, report),
                    None => supervise::died(RULES_THREAD),
                },
                result = self.auditor.results.changed() => match result {
                    Ok(()) => self.on_audit(cluster),
                    Err(_) => supervise::died("the thread that audits the node's rules"),
                },
                _ = tick.tick() => self.on_tick(cluster),
                query = queries.recv() => match query {
                    Some(query) => inspect::answer(self.settings, &self, cluster, query),
                    None => supervise::died("the task that serves the control socket"),
                },
                successor = successors.recv() => {
                    let Some(successor) = successor else { supervise::died("the task that waits for successors") };
                    match self.hand_over(cluster, successor).await? {
                        Some(proxy) => self = proxy,
                        None => return Ok(if drain.is_some() { Outcome::Stopped } else { Outcome::HandedOver }),
                    }
                }
                () = signals.next() => drain = Some(self.begin_drain(cluster, drain.is_some())),
                () = tokio::time::sleep(DRAIN_POLL), if drain.is_some() => {}
            }
            cluster.heartbeat();
            let dataplane = &self.listeners.dataplane;
            let open = dataplane.open_connections();
            if let Some(drain) = &mut drain
                && drain.is_over(Instant::now(), open, || dataplane.pause().awaits_udp_answers())
            {
                dataplane.pause().reset_all();
                if let Some(engine) = self.rules.stop() {
                    engine.stand_down();
                }
                tracing::info!("stopped, with {open} connections reset; the rules stay in place");
                return Ok(Outcome::Stopped);
            }
        }
    }

    /// New clients are still served, as nobody else would. A second signal ends the wait.
    fn begin_drain(&self, cluster: &ClusterState, again: bool) -> Drain {
        let time = if again { Duration::ZERO } else { self.settings.shutdown_timeout };
        tracing::info!(
            "stopping: waiting up to {time:?} for {} open connections, and for UDP answers under way",
            self.listeners.dataplane.open_connections()
        );
        cluster.admin.health().phase = Phase::Draining;
        Drain::until(Instant::now() + time)
    }

    fn sync(&mut self, cluster: &ClusterState, mut changes: Changes, everything: bool) {
        let started = Instant::now();
        let old_host = self.listeners.host().clone();
        let host_changed = self.listeners.set_host(&cluster.host);
        if host_changed {
            self.lost_addresses.note_change(&old_host, &cluster.host, started);
        }
        self.audit_is_due |= host_changed || !changes.ports.is_empty() || !changes.removed.is_empty();
        if everything || (host_changed && !self.listeners.modes.all().all(Capabilities::uses_nat)) {
            changes.ports = cluster.table.ports().cloned().collect();
            changes.ports.sort_by(|a, b| a.key.cmp(&b.key));
        }
        self.listeners.apply(&changes.ports, &changes.removed);
        // Only now, or a load balancer could send clients to a listener that still drops them.
        cluster.publish_health_checks(&changes);
        if host_changed || !changes.health_checks.is_empty() {
            self.reconcile_admin(cluster);
        }
        changes.triggers.retain(|(_, time)| *time >= self.started);
        stats::node::queued(&self.listeners.modes.families());
        // A change that needs no rule is in force already, whatever other changes wait for.
        if !self.flush(cluster, started, &mut changes.triggers) {
            stats::node::synced(&self.listeners.modes.families(), started.elapsed(), &changes.triggers);
            if self.pending.is_empty() && self.rule_error.is_none() {
                cluster.admin.health().updated(None);
            }
        }
    }

    fn reconcile_admin(&mut self, cluster: &ClusterState) {
        report(self.admin.reconcile(&cluster.host));
        self.listeners.set_health_ports(self.admin.health_ports());
    }

    /// Sends the changes of rules that have piled up, and returns whether there were any.
    fn flush(&mut self, cluster: &ClusterState, started: Instant, triggers: &mut Vec<(Family, SystemTime)>) -> bool {
        let Some(batch) = self.listeners.take_batch() else { return false };
        if self.pending.len() < MAX_PENDING {
            self.pending.push_back(Pending { sequence: batch.sequence, started, triggers: std::mem::take(triggers) });
        }
        cluster.admin.health().waiting_since.get_or_insert(started);
        self.rules.apply(batch);
        true
    }

    fn on_report(&mut self, cluster: &ClusterState, report: Report) {
        match report {
            Report::Swept(sequence, pinned) => {
                self.listeners.proxy_ports.swept(sequence, &pinned);
                self.listeners.retry();
            }
            Report::Written(sequence, failures) => self.on_written(cluster, sequence, failures),
            Report::TookOver => self.become_ready(cluster),
            Report::NewModes(modes) => {
                for old in self.listeners.modes.all() {
                    stats::node::no_longer_intercepting(old.mode);
                }
                self.listeners.dataplane.change_abilities(|abilities| follow_modes(abilities, &modes));
                self.listeners.change_modes(modes);
            }
            Report::Mesh(has_mesh) => {
                self.listeners.dataplane.change_abilities(|abilities| abilities.has_mesh = has_mesh)
            }
            Report::KubeProxy(presence) => {
                self.neighbourhood.kube_proxy = presence;
                self.admin.yields_metrics_port = matches!(presence, Presence::Suspected(_));
                self.reconcile_admin(cluster);
            }
            Report::Displaced(chain) => {
                if self.neighbourhood.note_displacer(chain.clone(), Instant::now()) {
                    surroundings::log(&surroundings::displaced(&chain));
                }
            }
        }
        self.flush(cluster, Instant::now(), &mut Vec::new());
    }

    fn on_written(&mut self, cluster: &ClusterState, sequence: u64, failures: BTreeMap<Family, String>) {
        self.listeners.written(sequence, failures.keys().copied().collect());
        let now = Instant::now();
        let is_served = |family: &Family| !failures.contains_key(family) && self.listeners.has_ports_in(*family);
        let mut health = cluster.admin.health();
        if failures.is_empty() || self.listeners.modes.families().iter().any(is_served) {
            let in_step = self.listeners.modes.families_with(|mode| !failures.contains_key(&mode.family));
            while let Some(mut done) = self.pending.pop_front_if(|pending| pending.sequence <= sequence) {
                done.triggers.retain(|(family, _)| in_step.contains(family));
                stats::node::synced(&in_step, done.started.elapsed(), &done.triggers);
            }
            health.updated(self.pending.front().map(|pending| pending.started));
            health.began_serving();
        } else {
            health.waiting_since.get_or_insert(now);
        }
        health.failing_families.retain(|family, _| failures.contains_key(family));
        for family in failures.keys().filter(|family| self.listeners.has_ports_in(**family)) {
            health.failing_families.entry(*family).or_insert(now);
        }
        self.rule_error = failures.into_iter().next().map(|(family, cause)| format!("{cause} ({family})"));
    }

    fn on_audit(&mut self, cluster: &ClusterState) {
        let audit = self.auditor.results.borrow_and_update();
        let certain = audit.obstructions.iter().filter(|obstruction| obstruction.is_certain);
        stats::node::blocking_rules(certain.count() + audit.outranked.len());
        cluster.admin.health().is_blocked = audit.blocks_all_clients || audit.blocks_all_dials;
    }

    fn become_ready(&mut self, cluster: &ClusterState) {
        self.is_ready = true;
        tracing::info!("serving {} Service ports on {} workers", cluster.table.ports().count(), self.settings.workers);
        if self.settings.intercept != Intercept::LocalAddresses {
            tuning::apply(&self.settings.conntrack);
        }
        write_ready_file(self.settings);
        crate::sys::release_free_memory();
    }

    fn on_tick(&mut self, cluster: &ClusterState) {
        self.listeners.dataplane.refresh_file_limit(self.admin.sockets().len());
        self.listeners.dataplane.refresh_pipe_quota();
        let (used, limit) = self.listeners.dataplane.files();
        stats::node::files(used, limit);
        stats::node::upkeep();
        self.listeners.dataplane.count_drops();
        self.listeners.retry();
        let lost = self.lost_addresses.take_due(Instant::now());
        if !lost.is_empty() {
            tracing::info!("the node has lost the addresses {lost:?}; resetting the connections that need them");
            self.listeners.dataplane.abandon_addresses(lost.into());
        }
        let is_on_a_socket = |mark| self.listeners.dataplane.pause().dial_marks().any(|found| found == mark);
        if let Some(left) = self.earlier_marks.prune(Instant::now(), is_on_a_socket) {
            self.listeners.set_earlier_dial_marks(left);
        }
        // The demo's traffic never leaves loopback, and the machine's rules are not its concern.
        if self.is_ready
            && self.settings.intercept != Intercept::LocalAddresses
            && std::mem::take(&mut self.audit_is_due)
        {
            let service_ports = cluster.table.ports().map(|service_port| &**service_port);
            self.auditor.audit(audit_subject::of(self.settings, &self.listeners, service_ports, |_| true));
        }
        if self.admin.has_failures() {
            self.reconcile_admin(cluster);
        }
        self.flush(cluster, Instant::now(), &mut Vec::new());
    }

    /// Returns itself if the successor failed, and everything goes on as before.
    async fn hand_over(self, cluster: &ClusterState, successor: Successor) -> Result<Option<Self>, Error> {
        let admin: io::Result<Vec<_>> =
            self.admin.sockets().map(|(address, socket)| Ok((address, socket.try_clone_to_owned()?))).collect();
        let Self { listeners, rules, mut reports, lock, .. } = self;
        let (result, listeners, engine, lock) = off_thread(cluster, move || {
            // The successor reads the rules back, so they must hold still.
            let engine = rules.stop();
            let held = lock
                .as_ref()
                .ok_or_else(|| io::Error::from(io::ErrorKind::NotFound))
                .and_then(|lock| Ok((lock, admin?)));
            let result = held
                .map_err(Into::into)
                .and_then(|(lock, admin)| successor.give(lock.as_fd(), &listeners.dataplane, &admin));
            (result, listeners, engine, lock)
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
                Ok(Some(Self { listeners, rules, reports, lock, ..self }))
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
