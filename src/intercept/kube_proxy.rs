//! Lives with kube-proxy: leaves its rules alone while it runs, and removes them once it has gone.

mod detector;
mod presence;
mod rules;

use std::time::Instant;

pub use detector::{Detector, Evidence};
pub use presence::Presence;
use presence::{Sighting, TIME_TO_SHOW_ITSELF};
pub use rules::{TABLE, Traces, steers_services};

use super::{stacks, tables};
use crate::sys::netlink::{Netlink, route};

pub struct Watch {
    detector: Detector,
    presence: Presence,
    traces: Traces,
    /// What a removal has left: chains that others refer to are only emptied.
    remains: Traces,
    removed_unseen: bool,
}

impl Watch {
    pub fn new(detector: Detector) -> Self {
        let presence = Presence::Unknown;
        Self { detector, presence, traces: Traces::default(), remains: Traces::default(), removed_unseen: false }
    }

    /// A predecessor of ours would have removed stale rules, and has held the ports by which kube-proxy shows itself.
    /// So any rules count as new.
    pub fn follows_predecessor(&mut self) {
        self.presence = Presence::Absent;
    }

    pub fn presence(&self) -> Presence {
        self.presence
    }

    /// `traces` is `None` if no rule has changed since the last call.
    pub fn look(&mut self, traces: Option<Traces>) {
        let is_expected_to_change = matches!(self.presence, Presence::Running(_) | Presence::Suspected(_));
        match traces {
            Some(traces) => self.traces = traces,
            None if is_expected_to_change => {}
            None => return,
        }
        let has_rules = !self.traces.is_empty() && self.traces != self.remains;
        let last = if let Presence::Running(evidence) = self.presence { Some(evidence) } else { None };
        let evidence = if has_rules { self.detector.look(last) } else { None };
        let next = self.presence.after(Sighting {
            has_rules,
            evidence,
            removed_unseen: self.removed_unseen,
            now: Instant::now(),
        });
        match (self.presence, next) {
            (Presence::Suspected(_), Presence::Stopped) => self.removed_unseen = true,
            (_, Presence::Running(_)) => self.removed_unseen = false,
            _ => {}
        }
        if std::mem::discriminant(&next) != std::mem::discriminant(&self.presence) {
            self.announce(next);
        }
        self.presence = next;
    }

    fn announce(&self, presence: Presence) {
        let places = self.traces.places().join(" and ");
        match presence {
            Presence::Running(evidence) => tracing::warn!(
                "kube-proxy is running here {evidence}, so its rules in {places} stay, and it serves the Services that \
                 it knows; stop it on this node, and we take over"
            ),
            Presence::Suspected(_) => tracing::warn!(
                "kube-proxy's rules have appeared in {places}; leaving our metrics port to it for \
                 {TIME_TO_SHOW_ITSELF:?}, to learn whether it runs"
            ),
            Presence::Hidden => tracing::warn!(
                "kube-proxy's rules are back in {places}, so it runs here where we can't see it, and they stay; stop \
                 it on this node, then restart kube-splice"
            ),
            Presence::Unknown | Presence::Absent | Presence::Stopped | Presence::Unremovable => {}
        }
    }

    /// Call it only while our own rules are in place. Returns whether it had anything to do.
    pub fn remove_stale_rules(&mut self) -> bool {
        if self.presence != Presence::Stopped {
            return false;
        }
        let places = self.traces.places().join(" and ");
        match self.traces.remove() {
            Ok(()) => {
                tracing::info!("removed the rules of kube-proxy from {places}, as it does not run");
                self.presence = Presence::Absent;
                let chains = tables::chains();
                self.remains = Traces::find(&chains, &stacks::chain_names(&chains));
            }
            Err(error) => {
                tracing::warn!(
                    "rules of kube-proxy may be left and steer traffic: {error}; remove them with its --cleanup"
                );
                self.presence = Presence::Unremovable;
            }
        }
        true
    }
}

pub fn ipvs_warning() -> Option<&'static str> {
    route::interface_index(&mut Netlink::route().ok()?, "kube-ipvs0").map(|_| {
        "kube-proxy's IPVS mode has left the interface kube-ipvs0, which makes Service IPs local addresses; \
         once it has stopped, run `kube-proxy --cleanup`, or `ipvsadm --clear; ip link delete kube-ipvs0`"
    })
}
