//! Gathers the evidence on one client's dials of one address through kube-proxy's rules, and has `fallback` name the
//! likely cause of each failure.

use std::net::{IpAddr, SocketAddr};

use super::kernel_dials::{Attempt, Observed, Sample};
use super::site::Site;
use crate::admin::control::report::{Dial, EndpointReport, Level, PortReport, Ruling, Verdict};
use crate::diagnose::cause::{Detail, KernelFailure, SiteCause, Sufferers};
use crate::diagnose::node_settings::node_settings;
use crate::diagnose::outline::as_model;
use crate::fallback::{EndpointState, Evidence, Filters, HairpinMode, NodeSettings, likely_cause};
use crate::intercept::audit::{Block, RoutedPaths, Sender, Stage, Translation};
use crate::model::{DNS_PORT, FallbackCause, FrontendKind, KernelPath, TrafficPolicy};

/// Of the endpoints that a dropped packet may have been for, so many are judged.
const MAX_SUSPECTS: usize = 512;

pub struct Case<'a, 'rules> {
    pub port: &'a PortReport,
    pub sample: &'a Sample,
    pub observed: &'a Observed,
    pub site: &'a Site,
    pub rules: Option<&'a mut RoutedPaths<'rules>>,
    pub translation: Translation,
    pub client: IpAddr,
    pub sender: Sender,
}

impl<'a> Case<'a, '_> {
    fn used(&self) -> impl Iterator<Item = &'a EndpointReport> + use<'a> {
        self.port.used_by(&self.port.frontends[self.sample.dialled.frontend])
    }

    fn listed(&self, address: SocketAddr) -> Option<&'a EndpointReport> {
        self.port.endpoints.iter().find(|endpoint| endpoint.address == address)
    }

    fn was_chosen(&self, endpoint: &EndpointReport) -> bool {
        self.sample.attempts.iter().any(|attempt| attempt.endpoint() == Some(endpoint.address))
    }

    /// Silence is a failure if the datagram never left for an endpoint, or that endpoint answers one sent to it directly.
    pub fn has_failed(&self, attempt: &Attempt) -> bool {
        if attempt.dial != Dial::Silent {
            return attempt.dial.has_failed();
        }
        match attempt.path() {
            KernelPath::Untranslated | KernelPath::AnswerDropped { .. } => true,
            KernelPath::Sent { endpoint, .. } => self.listed(endpoint).is_none_or(answers_directly),
            // Without an entry for any dial, conntrack may just be blind to them.
            KernelPath::Dropped => {
                self.used().all(answers_directly) || self.sample.attempts.iter().any(|other| other.entry.is_some())
            }
        }
    }

    /// The causes of the dials that have failed, or have gone astray.
    pub fn of_dials(&mut self) -> Vec<(Level, SiteCause)> {
        if !self.translation.exists {
            return Vec::from_iter(self.without_rule());
        }
        let attempts = &self.sample.attempts;
        let mut paths = Vec::new();
        for attempt in attempts {
            let is_astray = attempt.endpoint().is_some_and(|endpoint| self.listed(endpoint).is_none());
            if (is_astray || self.has_failed(attempt)) && !paths.contains(&attempt.path()) {
                paths.push(attempt.path());
            }
        }
        let mut causes = Vec::new();
        let mut unlisted = Vec::new();
        for path in paths {
            match (path, path.endpoint()) {
                (KernelPath::Untranslated, _) => causes.push(self.no_rule(Vec::new())),
                (_, None) => causes.extend(self.of_dropped()),
                (_, Some(address)) => match self.listed(address) {
                    Some(endpoint) => causes.push(self.cause_at(endpoint, path)),
                    None => unlisted.push(address),
                },
            }
        }
        if !unlisted.is_empty() {
            causes.push(self.no_rule(unlisted));
        }
        // One first packet may be lost by chance, as when an ARP request is.
        let is_only_delayed = attempts.iter().all(|one| one.dial == Dial::Delayed || !self.has_failed(one));
        let level =
            |cause: &SiteCause| if is_only_delayed && !is_founded(cause) { Level::Warning } else { Level::Fault };
        causes.into_iter().map(|cause| (level(&cause), cause)).collect()
    }

    fn without_rule(&self) -> Option<(Level, SiteCause)> {
        let attempts = &self.sample.attempts;
        // Something that has no rules may serve the address, such as a proxy in eBPF.
        let may_be_served = attempts.iter().any(|attempt| attempt.dial.is_answered())
            || (!attempts.iter().any(|attempt| self.has_failed(attempt)) && !self.site.programs.has_kube_proxy_rules());
        (!may_be_served).then(|| (Level::Fault, self.no_rule(Vec::new())))
    }

    /// A packet that left no entry was for one of the endpoints that no other dial reached. Chance alone keeps dials
    /// from some of those, so only the ones against which something is known are blamed.
    fn of_dropped(&mut self) -> Vec<SiteCause> {
        let mut suspects: Vec<_> = self.used().filter(|endpoint| !self.was_chosen(endpoint)).collect();
        if suspects.is_empty() {
            suspects.extend(self.used());
        }
        let suspects = suspects.into_iter().take(MAX_SUSPECTS);
        let mut causes: Vec<_> = suspects.map(|endpoint| self.cause_at(endpoint, KernelPath::Dropped)).collect();
        let is_in_use = |address: &SocketAddr| self.listed(*address).is_some_and(|endpoint| endpoint.serving);
        let stale: Vec<_> = self.translation.endpoints.iter().copied().filter(|address| !is_in_use(address)).collect();
        if !stale.is_empty() {
            causes.push(self.no_rule(stale));
        }
        if causes.iter().any(is_founded) {
            causes.retain(is_founded);
            return causes;
        }
        let frontend = &self.port.frontends[self.sample.dialled.frontend];
        let is_local_only =
            self.port.external_policy == TrafficPolicy::Local && frontend.kind != FrontendKind::ClusterIp;
        if is_local_only && self.sender != Sender::Node && !self.used().any(|endpoint| endpoint.local) {
            return vec![SiteCause::TakenForOutsider(self.sample.dialled.address)];
        }
        for endpoints in causes.iter_mut().filter_map(SiteCause::endpoints) {
            endpoints.clear();
        }
        causes
    }

    /// What else is known against the endpoints: those that no dial went to, and those with a second fault.
    pub fn of_other_endpoints(&mut self, found: &mut [(Level, SiteCause)]) -> Vec<(Level, SiteCause)> {
        let attempts = &self.sample.attempts;
        // Without conntrack's word, any endpoint may have been the one that answered.
        let is_blind = attempts.iter().any(|one| one.dial.is_answered() && one.endpoint().is_none());
        let is_silent = attempts.iter().all(|one| one.dial == Dial::Silent && one.entry.is_none());
        let mut causes = Vec::new();
        for endpoint in self.used().take(MAX_SUSPECTS) {
            let is_answered =
                attempts.iter().any(|one| one.dial.is_answered() && one.endpoint() == Some(endpoint.address));
            if is_answered || found.iter_mut().any(|(_, cause)| explains_direct_dial(cause, endpoint.address)) {
                continue;
            }
            let mut cause = match self.state_of(endpoint).fault() {
                Some(fault) if endpoint.verdict() != Verdict::Denied => self.failure(fault, endpoint.address, None),
                _ if self.was_chosen(endpoint) || is_blind || !found.is_empty() => continue,
                _ => self.cause_at(endpoint, KernelPath::Dropped),
            };
            // Silence and a next hop that is silent too prove nothing, unless an answer is due.
            let is_proven = (is_silent || self.was_chosen(endpoint))
                && (endpoint.dial != Dial::Silent || self.port.port == DNS_PORT);
            let is_dropped_here = is_silent && self.state_of(endpoint) == EndpointState::Well;
            let level = if is_proven || is_dropped_here { Level::Fault } else { Level::Warning };
            if let SiteCause::Kernel(failure) = &mut cause
                && level == Level::Warning
            {
                failure.sufferers = Sufferers::Client;
            }
            if is_founded(&cause) {
                causes.push((level, cause));
            }
        }
        causes
    }

    fn state_of(&self, endpoint: &EndpointReport) -> EndpointState {
        if answers_directly(endpoint) {
            EndpointState::Well
        } else if endpoint.dial == Dial::Refused {
            EndpointState::Refuses
        } else if self.observed.way_to(endpoint.address).is_some_and(|way| way.is_broken) {
            EndpointState::CutOff
        } else if endpoint.dial.has_failed() {
            EndpointState::Dead
        } else {
            EndpointState::Well
        }
    }

    fn cause_at(&mut self, endpoint: &EndpointReport, path: KernelPath) -> SiteCause {
        let address = endpoint.address;
        // A plugin that enforces the policy stops the client's direct dial too.
        if let Some(assessment) = &endpoint.network_policy
            && assessment.verdict == Verdict::Denied
            && !endpoint.client_dial.as_ref().unwrap_or(&endpoint.dial).is_answered()
        {
            let denying =
                [&assessment.egress, &assessment.ingress].into_iter().filter(|one| one.ruling == Ruling::Denied);
            let policies = denying.flat_map(|grounds| grounds.policies.clone()).collect();
            return SiteCause::Denied { endpoints: vec![address], policies };
        }
        let (sender, protocol, dialled) = (self.sender, self.port.protocol, self.sample.dialled.address);
        let block =
            self.rules.as_deref_mut().and_then(|rules| rules.through_service(sender, protocol, dialled, address));
        // With an entry in conntrack, the first packet has passed all filters, unless it comes back in through loopback.
        let is_looped_back = sender == Sender::Node && self.site.host.owns(address.ip());
        let block = block.filter(|block| path == KernelPath::Dropped || block.hits_replies || is_looped_back);
        let endpoints = [as_model(endpoint)];
        let settings = node_settings(self.client, &endpoints);
        let cause = likely_cause(&Evidence {
            host: &self.site.host,
            endpoints: &endpoints,
            client: self.client,
            path,
            endpoint_state: self.state_of(endpoint),
            settings: &settings,
            filters: if self.rules.is_some() { filters(block.as_ref()) } else { Filters::MayStop },
        });
        self.failure(cause, address, self.detail_of_node(cause, block, settings))
    }

    fn detail_of_node(&self, cause: FallbackCause, block: Option<Block>, settings: NodeSettings) -> Option<Detail> {
        match (cause, settings.hairpin) {
            (FallbackCause::Forward, _) if !settings.forwards && self.sender != Sender::Node => {
                Some(Detail::ForwardingOff(self.port.family))
            }
            (FallbackCause::Forward | FallbackCause::Firewall | FallbackCause::Unknown, _) => block.map(Detail::Chain),
            (FallbackCause::Hairpin, HairpinMode::Off { port, .. }) => port.map(Detail::BridgePort),
            (FallbackCause::Masquerade, _) => Some(Detail::Source(self.client)),
            _ => None,
        }
    }

    fn failure(&self, cause: FallbackCause, endpoint: SocketAddr, mut detail: Option<Detail>) -> SiteCause {
        if matches!(cause, FallbackCause::Overlay | FallbackCause::DeadEndpoint) {
            detail = self.observed.way_to(endpoint).map(|way| way.detail.clone());
        }
        SiteCause::Kernel(KernelFailure { sufferers: Sufferers::Dials, cause, endpoints: vec![endpoint], detail })
    }

    /// `endpoints` are those that the rules have, and the Service no longer does.
    fn no_rule(&self, endpoints: Vec<SocketAddr>) -> SiteCause {
        let programs = &self.site.programs;
        let has_rules = programs.has_kube_proxy_rules();
        let detail = Some(Detail::KubeProxy { has_rules, running: *programs.running_kube_proxy });
        SiteCause::Kernel(KernelFailure {
            sufferers: Sufferers::Dials,
            cause: FallbackCause::NoRule,
            endpoints,
            detail,
        })
    }
}

fn answers_directly(endpoint: &EndpointReport) -> bool {
    endpoint.dial.is_answered() || endpoint.client_dial.as_ref().is_some_and(Dial::is_answered)
}

/// Whether the cause also tells why this endpoint fails when it is dialled directly.
fn explains_direct_dial(cause: &mut SiteCause, endpoint: SocketAddr) -> bool {
    use FallbackCause::{DeadEndpoint, Firewall, Overlay, TargetPort};
    let is_of_that_kind = match cause {
        SiteCause::Kernel(failure) => matches!(failure.cause, DeadEndpoint | Firewall | Overlay | TargetPort),
        _ => true,
    };
    is_of_that_kind && cause.endpoints().is_some_and(|endpoints| endpoints.contains(&endpoint))
}

/// Whether the cause rests on more than that a packet was lost.
fn is_founded(cause: &SiteCause) -> bool {
    let SiteCause::Kernel(KernelFailure { cause, detail, .. }) = cause else { return true };
    match (cause, detail) {
        (_, Some(Detail::Chain(block))) => block.is_certain,
        (FallbackCause::Unknown | FallbackCause::Forward, None) => false,
        _ => true,
    }
}

fn filters(block: Option<&Block>) -> Filters {
    match block {
        None => Filters::Pass,
        Some(Block { is_certain: false, .. }) => Filters::MayStop,
        Some(Block { stage: Stage::Forward, .. }) => Filters::StopInForward,
        Some(_) => Filters::StopElsewhere,
    }
}
