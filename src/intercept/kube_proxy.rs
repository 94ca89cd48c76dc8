//! Lives with kube-proxy: leaves its rules alone while it runs, and removes them once it has gone.

mod detector;
mod ipvs;
mod maps;
mod presence;
mod rules;

use std::time::Instant;

pub use detector::{Detector, Evidence};
pub use ipvs::{IpvsInterface, find_ipvs_interface};
pub use maps::{ServiceMaps, endpoint_of_chain};
pub use presence::Presence;
use presence::{DETECTION_TIMEOUT, Observation};
pub use rules::{KubeProxyTraces, TABLE, steers_services};

use super::{iptables_stores, tables};

/// Follows whether kube-proxy runs on this node, and where it has rules.
pub struct Watch {
    detector: Detector,
    presence: Presence,
    /// Where kube-proxy had rules when they were last read.
    traces: KubeProxyTraces,
    /// What our last removal has left, which does not count as rules: chains that others refer to are only emptied.
    left_by_removal: KubeProxyTraces,
    /// We have removed rules that appeared while we served, and no kube-proxy has been detected since.
    removed_undetected: bool,
}

impl Watch {
    pub fn new(detector: Detector) -> Self {
        Self {
            detector,
            presence: Presence::Unknown,
            traces: KubeProxyTraces::default(),
            left_by_removal: KubeProxyTraces::default(),
            removed_undetected: false,
        }
    }

    /// Takes note that a running proxy has handed over to us. It would have removed stale rules, and it has held the
    /// ports by which kube-proxy is detected. So any rules count as new.
    pub fn follows_predecessor(&mut self) {
        self.presence = Presence::Absent;
    }

    pub fn presence(&self) -> Presence {
        self.presence
    }

    /// Updates the presence. `traces` is `None` if no rule has changed since the last call.
    pub fn update(&mut self, traces: Option<KubeProxyTraces>) {
        let is_expected_to_change = matches!(self.presence, Presence::Running(_) | Presence::Suspected(_));
        match traces {
            Some(traces) => self.traces = traces,
            None if is_expected_to_change => {}
            None => return,
        }
        let has_rules = !self.traces.is_empty() && self.traces != self.left_by_removal;
        let last_evidence = match self.presence {
            Presence::Running(evidence) => Some(evidence),
            _ => None,
        };
        let evidence = if has_rules { self.detector.detect(last_evidence) } else { None };
        let next = self.presence.after(Observation {
            has_rules,
            evidence,
            removed_undetected: self.removed_undetected,
            now: Instant::now(),
        });
        match (self.presence, next) {
            (Presence::Suspected(_), Presence::Stopped) => self.removed_undetected = true,
            (_, Presence::Running(_)) => self.removed_undetected = false,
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
                 {DETECTION_TIMEOUT:?}, to learn whether it runs"
            ),
            Presence::Hidden => tracing::warn!(
                "kube-proxy's rules are back in {places}, so it runs here where we can't see it, and they stay; stop \
                 it on this node, then restart kube-splice"
            ),
            Presence::Unknown | Presence::Absent | Presence::Stopped | Presence::Unremovable => {}
        }
    }

    /// Removes the rules of a kube-proxy that has stopped, and returns whether there were any. Call it only while our
    /// own rules are in place.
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
                self.left_by_removal = KubeProxyTraces::find(&chains, &iptables_stores::chain_names(&chains));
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
