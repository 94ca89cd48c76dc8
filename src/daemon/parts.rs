//! Builds the parts that a proxy serves with, and fills them from a predecessor or a keeper if there is one.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::{Duration, Instant};

use socket2::Socket;

use super::attachment::Attachment;
use super::cluster_state::ClusterState;
use super::error::Error;
use super::sockets;
use crate::config::Settings;
use crate::connections::LogSender;
use crate::dataplane::{Dataplane, DialCapabilities, Options};
use crate::handover::{Kept, Predecessor};
use crate::intercept::{self, Capabilities, Engine, InterceptModes};
use crate::listeners::{Listeners, ProxyPorts, Sockets};
use crate::model::{Host, ListenerId};
use crate::policy::Affected;
use crate::state_dir::OfferedAddresses;
use crate::stats;

/// How long we wait for the keeper to close the copies that an earlier proxy gave it.
const OLD_COPIES_TIMEOUT: Duration = Duration::from_secs(2);

/// Where listeners come from. Those of a running proxy have followed the Services up to now, and the keeper's have not.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Giver {
    Predecessor,
    Keeper,
}

pub struct Parts {
    pub dataplane: Dataplane,
    pub listeners: Listeners,
    pub engine: Box<dyn Engine>,
    pub attachment: Attachment,
    /// The marks of a predecessor that differ from ours.
    pub earlier_dial_marks: BTreeSet<u32>,
}

impl Parts {
    /// Starts the workers. There are no listeners yet, and no rule is written.
    pub fn start(
        settings: &Settings,
        cluster: &mut ClusterState,
        mut engine: Box<dyn Engine>,
        attachment: Attachment,
        frozen_addresses: OfferedAddresses,
        log: Option<LogSender>,
    ) -> Result<Self, Error> {
        // The first sync takes every Service port, so the changes up to now don't matter.
        cluster.skip_changes();
        let modes = engine.modes().clone();
        if settings.preserve_client_ip {
            warn_if_client_ip_is_lost(&modes, &cluster.host);
        }
        let mut dial_capabilities = DialCapabilities {
            dial_mark: settings.marks.dial(),
            has_mesh: engine.finds_mesh(),
            ..DialCapabilities::default()
        };
        follow_modes(&mut dial_capabilities, &modes);
        let options = Options {
            workers: settings.workers,
            splice: settings.splice,
            udp_timeouts: settings.udp_timeouts,
            peer_timeout: settings.peer_timeout,
            socket_memory_limit: settings.socket_memory_limit,
            preserve_client_ip: settings.preserve_client_ip,
            network_policy: settings.network_policy,
        };
        let mut dataplane = Dataplane::start(options, dial_capabilities, cluster.registry.clone(), log)
            .map_err(Error::starting("the workers"))?;
        dataplane.frozen_addresses = frozen_addresses;
        dataplane.set_host(cluster.host.clone());
        dataplane.set_policies(cluster.policy_snapshot.clone(), &Affected::default());

        let proxy_ports = ProxyPorts::new(settings.proxy_ports.clone(), engine.inherit());
        let mut listeners = Listeners::new(modes.for_listeners(), proxy_ports, cluster.host.clone());
        listeners.next_batch().keep_source = settings.preserve_client_ip;
        Ok(Self { dataplane, listeners, engine, attachment, earlier_dial_marks: BTreeSet::new() })
    }

    /// Takes the predecessor's listeners, connections and flows. If that fails, no socket has been touched.
    pub fn take_over(
        &mut self,
        cluster: &ClusterState,
        predecessor: Predecessor,
        mut offered: BTreeMap<ListenerId, Socket>,
    ) -> Result<(), Error> {
        self.read_conntrack();
        let mut paused = self.dataplane.pause();
        self.listeners.follow_predecessor();
        let adopted = self.adopt_listeners(cluster, &mut offered, Giver::Predecessor).map_err(Error::Adopt);
        let count = match adopted.and_then(|()| Ok(predecessor.take(&mut self.dataplane, &mut paused)?)) {
            Ok(count) => count,
            Err(error) => {
                paused.abandon();
                return Err(error);
            }
        };
        self.attachment.attach_paused(&mut self.dataplane, &mut paused);
        drop(paused);
        tracing::info!("took over from the running kube-splice, with {count} connections and flows");
        stats::node::handover("received");
        self.engine.follow_running_proxy();
        self.follow_inherited_sockets();
        self.await_close_of_old_copies();
        Ok(())
    }

    /// Goes on with what the keeper has held, or else only makes it close that. Whatever fails here is reset.
    pub fn resume(&mut self, cluster: &ClusterState, kept: Option<Kept>) {
        match kept {
            Some(kept) => self.restore(cluster, kept),
            None => {
                let mut paused = self.dataplane.pause();
                self.attachment.attach_paused(&mut self.dataplane, &mut paused);
            }
        }
        self.await_close_of_old_copies();
        self.read_conntrack();
    }

    fn restore(&mut self, cluster: &ClusterState, mut kept: Kept) {
        let mut paused = self.dataplane.pause();
        if let Err(error) = self.adopt_listeners(cluster, &mut kept.listeners, Giver::Keeper) {
            tracing::warn!(
                "cannot use all listeners that the keeper holds, so their waiting clients are reset: {error}"
            );
        }
        let restored = kept.restore(&mut self.dataplane, &mut paused);
        self.attachment.attach_paused(&mut self.dataplane, &mut paused);
        kept.supersede();
        drop(paused);
        tracing::info!(
            "going on with {} connections and {} flows from the keeper",
            restored.connections,
            restored.flows
        );
        for (doubt, count) in &restored.reset {
            tracing::warn!("{count} connections from the keeper are reset, because {doubt}");
        }
        stats::node::restored_connections(restored.connections, restored.reset.values().sum());
        if restored.connections + restored.flows > 0 {
            self.follow_inherited_sockets();
        }
    }

    /// This takes a while on a busy node, so it is done while the traffic flows.
    fn read_conntrack(&mut self) {
        if self.engine.modes().all().any(Capabilities::uses_nat) {
            self.listeners.quarantine_earlier(intercept::translated_ports());
        }
    }

    fn follow_inherited_sockets(&mut self) {
        self.earlier_dial_marks = self.engine.follow_sockets(&|| self.dataplane.pause().dial_marks().collect());
    }

    /// Those copies hold the addresses of listeners that we have not taken on, and keep closed sockets open.
    fn await_close_of_old_copies(&self) {
        let deadline = Instant::now() + OLD_COPIES_TIMEOUT;
        let is_frozen = self
            .dataplane
            .keeper()
            .is_some_and(|session| session.sync(deadline).is_err_and(|error| error.would_block()));
        if is_frozen || !self.dataplane.frozen_addresses.is_empty() {
            self.dataplane.pause().note_copies();
        }
    }

    /// The sockets that no Service port needs are left in `offered`.
    fn adopt_listeners(
        &mut self,
        cluster: &ClusterState,
        offered: &mut BTreeMap<ListenerId, Socket>,
        giver: Giver,
    ) -> io::Result<()> {
        for service_port in cluster.table.ports() {
            self.dataplane.set_service_port(service_port);
            for plan in self.listeners.plans(service_port) {
                let id = ListenerId { port: service_port.key.clone(), role: plan.role };
                let Some(socket) = offered.remove(&id) else { continue };
                if giver == Giver::Predecessor
                    || self.listeners.may_keep_port(&self.dataplane, &plan, sockets::port_of(&socket)?)
                {
                    let port = sockets::adopt(&mut self.dataplane, &id, &plan, socket)?;
                    self.listeners.adopt(&mut self.dataplane, service_port, &plan, port);
                }
            }
        }
        Ok(())
    }
}

/// Tells the dialer and the metrics which intercept modes are in use.
pub fn follow_modes(dial_capabilities: &mut DialCapabilities, modes: &InterceptModes) {
    dial_capabilities.redirects = modes.families_with(Capabilities::uses_nat);
    dial_capabilities.bypass = modes.families_with(|mode| mode.bypass);
    dial_capabilities.keep_source = modes.families_with(|mode| mode.keep_source);
    for capabilities in modes.all() {
        stats::node::intercepting(capabilities.mode, capabilities.family);
    }
}

fn warn_if_client_ip_is_lost(modes: &InterceptModes, host: &Host) {
    if !modes.all().any(|mode| mode.keep_source) {
        tracing::warn!(
            "--preserve-client-ip has no effect: it takes connection marks and policy routing, which {} does not have \
             here",
            modes.first().mode
        );
    } else if host.pod_cidrs.is_empty() && host.node_pod_cidrs.is_empty() {
        tracing::warn!("--preserve-client-ip has no effect while the Node has no pod CIDRs; set --cluster-cidr");
    }
}
