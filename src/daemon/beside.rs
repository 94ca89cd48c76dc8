//! What the main loop does beside kube-proxy. It passes the watch thread's sightings to `fallback`, with what only the
//! listeners and NetworkPolicy can tell of them, and carries out the decisions.

mod context;
mod intent;
mod lease;
mod probes;
mod reports;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use context::Context;
use lease::Lease;
use probes::{Failure, Probed, Probes};
use tokio::sync::mpsc::{self, Receiver};
use tokio::time::{Interval, MissedTickBehavior};

use super::supervise;
use crate::config::Settings;
use crate::dataplane::Dataplane;
use crate::diagnose;
use crate::fallback::{EndpointState, Evidence, Fallbacks, Filters, NotTaken, likely_cause};
use crate::intercept::InterceptModes;
use crate::intercept::watch::{Inherited, Sighting, Watch};
use crate::listeners::Listeners;
use crate::model::{
    Clients, Coverage, Duty, FallbackCause, Family, FrontendKey, KernelPath, PortKey, Protocol, Traffic,
};
use crate::services::Changes;
use crate::stats;
use crate::sys::netlink::conntrack::Flow;

/// The watch thread waits if it gets this far ahead.
const QUEUED_SIGHTINGS: usize = 64;
/// How often a Service port's trials are looked at just after one has begun. Later, every tick will do.
const TRIAL_PERIOD: Duration = Duration::from_millis(100);
const FRESH_TRIAL: Duration = Duration::from_secs(5);

pub enum Event {
    Sighting(Sighting),
    Probed(Probed),
    TrialsDue,
}

pub struct Beside {
    pub fallbacks: Fallbacks,
    lease: Lease,
    /// There is one for each family whose kernel can show us unanswered connections.
    watches: Vec<Watch>,
    sightings: Receiver<Sighting>,
    failing_watches: BTreeSet<Family>,
    /// This waits for the first Service ports.
    inherited: Option<Inherited>,
    probes: Probes,
    /// The Service ports whose relay notes how clients on trial fare.
    on_trial: BTreeSet<PortKey>,
    /// Those of them that have a fresh trial, each with the time at which it began.
    fresh_trials: BTreeMap<PortKey, Instant>,
    trial_timer: Interval,
    /// The rules thread has been told of these, as it writes some rules only once they are needed.
    takes_udp: bool,
    takes_outsiders: bool,
    has_warned_of_limit: bool,
}

impl Beside {
    /// In kube-proxy's place no mode has a lease and no Service port is watched, so the result does nothing.
    pub fn start(settings: &Settings, modes: &InterceptModes) -> io::Result<Self> {
        reports::log_coverage(modes);
        let (sender, sightings) = mpsc::channel(QUEUED_SIGHTINGS);
        let mut inherited = Inherited::default();
        let mut watches = Vec::new();
        for family in modes.families_with(|mode| mode.coverage == Coverage::OnFailure) {
            let sender = sender.clone();
            let report = move |sighting| {
                let _ = sender.blocking_send(sighting);
            };
            watches.push(Watch::start(family, settings.sync_period, &mut inherited, report)?);
        }
        let mut trial_timer = tokio::time::interval(TRIAL_PERIOD);
        trial_timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Self {
            fallbacks: Fallbacks::default(),
            lease: Lease::new(settings.marks),
            watches,
            sightings,
            failing_watches: BTreeSet::new(),
            inherited: Some(inherited),
            probes: Probes::default(),
            on_trial: BTreeSet::new(),
            fresh_trials: BTreeMap::new(),
            trial_timer,
            takes_udp: false,
            takes_outsiders: false,
            has_warned_of_limit: false,
        })
    }

    pub fn lost_leases(&self) -> &BTreeSet<Family> {
        &self.lease.lost
    }

    /// A watch that fails in a family without Services does no harm.
    pub fn watch_works(&self, listeners: &Listeners) -> bool {
        !self.failing_watches.iter().any(|family| listeners.has_ports_in(*family))
    }

    /// Nothing is lost if the wait is given up.
    pub async fn next(&mut self) -> Event {
        if self.watches.is_empty() {
            return std::future::pending().await;
        }
        tokio::select! {
            sighting = self.sightings.recv() => match sighting {
                Some(sighting) => Event::Sighting(sighting),
                None => supervise::died("the thread that watches for unanswered connections"),
            },
            probed = self.probes.next() => Event::Probed(probed),
            _ = self.trial_timer.tick(), if !self.fresh_trials.is_empty() => Event::TrialsDue,
        }
    }

    pub fn on_event(&mut self, event: Event, context: Context<'_>) {
        match event {
            Event::Sighting(Sighting::Unanswered(flows)) => {
                for (flow, path) in flows {
                    self.on_unanswered(flow, path, &context);
                }
            }
            Event::Sighting(Sighting::AnsweredLate(flow)) => {
                if let Some(key) = self.port_at(FrontendKey { protocol: flow.protocol, address: flow.dialled }) {
                    self.fallbacks.note_late_answer(&key, flow.client.ip(), Instant::now());
                }
            }
            Event::Sighting(Sighting::Answering(frontends)) => self.note_answers(frontends),
            Event::Sighting(Sighting::Works(family, true)) => {
                self.failing_watches.remove(&family);
            }
            Event::Sighting(Sighting::Works(family, false)) => {
                self.failing_watches.insert(family);
            }
            Event::Probed(probed) => self.on_probed(probed, &context),
            Event::TrialsDue => self.advance(self.fresh_trials.keys().cloned().collect(), &context),
        }
        self.send_changes(context.listeners);
    }

    /// Call it after the listeners have had the same changes.
    pub fn apply(&mut self, changes: &Changes, context: Context<'_>) {
        if self.watches.is_empty() {
            return;
        }
        let (watched, others): (Vec<_>, Vec<_>) =
            changes.ports.iter().cloned().partition(|port| context.listeners.duty(port) == Some(Duty::OnFailure));
        let removed = changes.removed.iter().cloned().chain(others.iter().map(|port| port.key.clone()));
        self.fallbacks.update(&watched, &Vec::from_iter(removed), Instant::now());
        if let Some(Inherited { watched, taken }) = self.inherited.take() {
            self.note_answers(watched);
            self.fallbacks.inherit(taken, Instant::now());
            self.resume_trials(context.dataplane);
        }
        self.send_changes(context.listeners);
    }

    /// Call it when a family's rules have been written anew.
    pub fn on_rewritten(&mut self) {
        for watch in &mut self.watches {
            watch.sync();
        }
    }

    /// Call it once our rules and listeners serve, and then at least every second.
    pub fn renew_lease(&mut self, modes: &InterceptModes, context: &Context<'_>) {
        if !modes.is_beside() {
            return;
        }
        // A node may have IPv6 in its kernel and no loopback address for it, which matters only to Services in IPv6.
        let is_in_use = |family| context.listeners.has_ports_in(family);
        self.lease
            .renew(&modes.families_with(|mode| mode.coverage.has_lease() && is_in_use(mode.family)), context.dataplane);
        let can_fall_back = self.watch_works(context.listeners) && self.lease.lost.is_empty();
        context.cluster.admin.health().cannot_fall_back = !can_fall_back;
    }

    /// Renews the lease until it is dropped, for a handover. That pauses the workers, and has deadlines of its own.
    pub async fn keep_lease(&self) -> Infallible {
        self.lease.keep().await
    }

    pub fn on_tick(&mut self, context: Context<'_>) {
        self.advance(self.busy_keys(), &context);
        let now = Instant::now();
        self.forget_ended_trials(context.dataplane, now);
        let mut cured = 0;
        for service_port in self.fallbacks.busy_ports() {
            let causes =
                Vec::from_iter(self.fallbacks.of_port(&service_port.key, now).iter().filter_map(|one| one.cause));
            cured += causes.len();
            if service_port.key.protocol == Protocol::Udp && causes.contains(&FallbackCause::DeadEndpoint) {
                self.probes.patrol(service_port, &context, now);
            }
        }
        self.probes.forget_old_patrols(now);
        stats::node::active_fallbacks(cured);
        self.send_changes(context.listeners);
    }

    fn busy_keys(&self) -> BTreeSet<PortKey> {
        self.fallbacks.busy_ports().map(|service_port| service_port.key.clone()).collect()
    }

    fn port_at(&self, frontend: FrontendKey) -> Option<PortKey> {
        self.fallbacks.find(frontend.protocol, frontend.address).map(|(service_port, _)| service_port.key.clone())
    }

    fn note_answers(&mut self, frontends: impl IntoIterator<Item = FrontendKey>) {
        for frontend in frontends {
            if let Some(key) = self.port_at(frontend) {
                self.fallbacks.note_answer(&key);
            }
        }
    }

    fn on_unanswered(&mut self, flow: Flow, path: KernelPath, context: &Context<'_>) {
        let client = flow.client.ip();
        let Some((service_port, frontend)) = self.fallbacks.find(flow.protocol, flow.dialled) else { return };
        let service_port = Arc::clone(service_port);
        let key = &service_port.key;
        if !self.fallbacks.would_take(key, client) {
            return;
        }
        if let Some(reason) = intent::reason_to_leave(&service_port, frontend, client, path, context) {
            tracing::debug!("{key}: {client} got no answer, and stays with kube-proxy: {reason}");
            return;
        }
        match self.fallbacks.take(key, client, path, Instant::now()) {
            Ok(clients) => {
                self.begin_trial(key, clients, context.dataplane);
                self.probes.examine(&service_port, Failure { clients, client, path }, context);
            }
            Err(NotTaken::Full) if !self.has_warned_of_limit => {
                self.has_warned_of_limit = true;
                reports::warn_of_limit(key);
            }
            Err(NotTaken::Full | NotTaken::Known) => {}
        }
    }

    fn begin_trial(&mut self, key: &PortKey, clients: Clients, dataplane: &Dataplane) {
        if let Some(port) = dataplane.port(key) {
            port.trials.begin(clients);
            self.on_trial.insert(key.clone());
            self.fresh_trials.insert(key.clone(), Instant::now());
        }
    }

    fn resume_trials(&mut self, dataplane: &Dataplane) {
        for key in self.busy_keys() {
            for clients in self.clients_on_trial(&key) {
                self.begin_trial(&key, clients, dataplane);
            }
        }
    }

    fn clients_on_trial(&self, key: &PortKey) -> Vec<Clients> {
        let fallbacks = self.fallbacks.of_port(key, Instant::now()).into_iter();
        fallbacks.filter(|fallback| fallback.cause.is_none()).map(|fallback| fallback.clients).collect()
    }

    fn on_probed(&mut self, probed: Probed, context: &Context<'_>) {
        self.probes.eject_dead(&probed, context.dataplane);
        let Probed { service_port, failure: Some(failure), dead } = probed else { return };
        let is_dead = failure.path.endpoint().map_or(!dead.is_empty(), |endpoint| dead.contains(&endpoint));
        let cause = likely_cause(&Evidence {
            host: &context.cluster.host,
            endpoints: &service_port.endpoints,
            client: failure.client,
            path: failure.path,
            endpoint_state: if is_dead { EndpointState::Dead } else { EndpointState::Well },
            settings: &diagnose::node_settings(failure.client, &service_port.endpoints),
            // Reading all of the node's rules takes too long for a client that waits.
            filters: Filters::MayStop,
        });
        self.fallbacks.set_cause(&service_port.key, failure.clients, cause);
    }

    fn advance(&mut self, keys: BTreeSet<PortKey>, context: &Context<'_>) {
        let dataplane = context.dataplane;
        for key in keys {
            let progress = |clients| dataplane.port(&key).map(|port| port.trials.progress(clients)).unwrap_or_default();
            for (clients, outcome) in self.fallbacks.advance(&key, progress, Instant::now()) {
                reports::tell(&key, clients, outcome, context.cluster, dataplane);
            }
        }
    }

    fn forget_ended_trials(&mut self, dataplane: &Dataplane, now: Instant) {
        self.fresh_trials.retain(|_, began| now < *began + FRESH_TRIAL);
        for key in std::mem::take(&mut self.on_trial) {
            let on_trial = self.clients_on_trial(&key);
            if let Some(port) = dataplane.port(&key) {
                port.trials.retain(|clients| on_trial.contains(&clients));
            }
            if !on_trial.is_empty() {
                self.on_trial.insert(key);
            }
        }
    }

    fn send_changes(&mut self, listeners: &mut Listeners) {
        let changes = self.fallbacks.take_changes();
        if !self.takes_udp && changes.taken.keys().any(|traffic| traffic.frontend.protocol == Protocol::Udp) {
            self.takes_udp = true;
            listeners.next_batch().takes_udp = true;
        }
        let shows_outsiders = |traffic: &Traffic| {
            let found = self.fallbacks.find(traffic.frontend.protocol, traffic.frontend.address);
            found.is_some_and(|(service_port, _)| service_port.shows_outsiders())
        };
        if !self.takes_outsiders && changes.taken.keys().any(shows_outsiders) {
            self.takes_outsiders = true;
            listeners.next_batch().takes_outsiders = true;
        }
        if !changes.is_empty() {
            let changes = Arc::new(changes);
            for watch in &self.watches {
                watch.apply(changes.clone());
            }
        }
    }
}
