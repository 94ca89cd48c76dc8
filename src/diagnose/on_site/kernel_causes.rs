//! Gathers the evidence on each failed dial through kube-proxy's rules, and has `fallback` name its likely cause.

use std::mem::discriminant;
use std::net::{IpAddr, SocketAddr};

use super::kernel_dials::{Attempt, Observed, Sample};
use crate::admin::control::report::{Dial, EndpointReport, Level, PortReport, Rule, Ruling, ServiceDials, Verdict};
use crate::diagnose::cause::{Detail, KernelFailure, SiteCause, Sufferers};
use crate::diagnose::node_settings::node_settings;
use crate::fallback::{EndpointState, Evidence, Filters, HairpinMode, NodeSettings, likely_cause};
use crate::intercept::audit::{Block, RoutedPaths, Sender, Stage};
use crate::intercept::diagnosis;
use crate::model::{Endpoint, FallbackCause, FrontendKind, Host, KernelPath, TrafficPolicy};
use crate::sys::netlink::{Netlink, route};

/// Of the endpoints that a dropped packet may have been for, so many are judged.
const MAX_SUSPECTS: usize = 32;

/// Also writes the dials, and what kube-proxy has for each address, into the report.
pub fn of_port(
    port: &mut PortReport,
    observed: &Observed,
    host: &Host,
    mut rules: Option<&mut RoutedPaths>,
    has_proxy: bool,
) -> Vec<(Level, SiteCause)> {
    let mut causes = Vec::new();
    for sample in &observed.samples {
        let (address, index) = (sample.dialled.address, sample.dialled.frontend);
        let Some(client) = sample.dialled.source else {
            port.frontends[index].dials = summary(&sample.attempts, |_| true);
            add(&mut causes, Level::Fault, SiteCause::NoRoute(address));
            continue;
        };
        let sender = if host.owns(client) { Sender::Node } else { Sender::Pod(client) };
        let is_translated = sample.attempts.iter().any(|attempt| attempt.endpoint().is_some())
            || rules.as_deref_mut().is_none_or(|rules| rules.translates(sender, port.protocol, address));
        if !has_proxy && rules.is_some() {
            port.frontends[index].rule = if is_translated { Rule::Present } else { Rule::Missing };
        }
        let mut case = Case { port, sample, observed, host, rules: rules.as_deref_mut(), client, sender };
        let mut found = if is_translated { case.of_failures() } else { case.without_rule() };
        // A running proxy has reported the endpoints that fail its own dials.
        if found.is_empty() && !has_proxy {
            found = case.of_unchosen();
        }
        port.frontends[index].dials = summary(&sample.attempts, |attempt| case.has_failed(attempt));
        for (level, cause) in found {
            if let SiteCause::Kernel(failure) = &cause
                && !port.frontends[index].causes.contains(&failure.cause.name())
            {
                port.frontends[index].causes.push(failure.cause.name());
            }
            add(&mut causes, level, cause);
        }
    }
    causes
}

/// Adds a cause, or its endpoints to an earlier one that is the same but for those.
pub fn add(causes: &mut Vec<(Level, SiteCause)>, level: Level, cause: SiteCause) {
    for (_, known) in causes.iter_mut() {
        let (list, more) = match (&mut *known, &cause) {
            (SiteCause::Kernel(known), SiteCause::Kernel(new)) if known.is_like(new) => {
                (&mut known.endpoints, &new.endpoints)
            }
            (SiteCause::Denied { endpoints, policies }, SiteCause::Denied { endpoints: more, policies: same })
                if policies == same =>
            {
                (endpoints, more)
            }
            (known, _) if *known == cause => return,
            _ => continue,
        };
        for endpoint in more {
            if !list.contains(endpoint) {
                list.push(*endpoint);
            }
        }
        return;
    }
    causes.push((level, cause));
}

fn summary(attempts: &[Attempt], has_failed: impl Fn(&Attempt) -> bool) -> Vec<ServiceDials> {
    let mut groups: Vec<ServiceDials> = Vec::new();
    for attempt in attempts {
        let dial = if attempt.dial == Dial::Silent && has_failed(attempt) { &Dial::Timeout } else { &attempt.dial };
        let known = groups.iter().position(|group| discriminant(&group.dial) == discriminant(dial));
        let index = known.unwrap_or_else(|| {
            groups.push(ServiceDials { dial: dial.clone(), count: 0, endpoints: Vec::new() });
            groups.len() - 1
        });
        let group = &mut groups[index];
        group.count += 1;
        if let Some(endpoint) = attempt.endpoint()
            && let Err(place) = group.endpoints.binary_search(&endpoint)
        {
            group.endpoints.insert(place, endpoint);
        }
    }
    groups
}

/// One client's dials of one address.
struct Case<'a, 'rules> {
    port: &'a PortReport,
    sample: &'a Sample,
    observed: &'a Observed,
    host: &'a Host,
    rules: Option<&'a mut RoutedPaths<'rules>>,
    client: IpAddr,
    sender: Sender,
}

impl<'a> Case<'a, '_> {
    fn used(&self) -> impl Iterator<Item = &'a EndpointReport> + use<'a> {
        self.port.used_by(&self.port.frontends[self.sample.dialled.frontend])
    }

    fn unchosen(&self) -> Vec<&'a EndpointReport> {
        let was_chosen = |address| self.sample.attempts.iter().any(|attempt| attempt.endpoint() == Some(address));
        self.used().filter(|endpoint| !was_chosen(endpoint.address)).take(MAX_SUSPECTS).collect()
    }

    /// Silence is a failure if the datagram never left for an endpoint, or that endpoint answers one sent to it directly.
    fn has_failed(&self, attempt: &Attempt) -> bool {
        let is_known_to_answer = |endpoint: &EndpointReport| {
            endpoint.dial.is_answered() || endpoint.client_dial.as_ref().is_some_and(Dial::is_answered)
        };
        match (&attempt.dial, attempt.entry) {
            (Dial::Silent, Some(entry)) if entry.is_translated() => {
                entry.has_seen_reply
                    || self.used().find(|one| one.address == entry.reached).is_none_or(is_known_to_answer)
            }
            (Dial::Silent, Some(_)) => true,
            // Without an entry for any dial, conntrack may just be blind to them.
            (Dial::Silent, None) => {
                self.used().all(is_known_to_answer) || self.sample.attempts.iter().any(|other| other.entry.is_some())
            }
            (dial, _) => dial.has_failed(),
        }
    }

    fn without_rule(&self) -> Vec<(Level, SiteCause)> {
        let attempts = &self.sample.attempts;
        let is_silent_to_all = self.used().all(|endpoint| endpoint.dial == Dial::Silent);
        // Something that has no rules serves the address, such as a proxy in eBPF, or may.
        if attempts.iter().any(|attempt| attempt.dial.is_answered())
            || (is_silent_to_all
                && diagnosis::neighbours().kube_proxy.is_empty()
                && attempts.iter().all(|one| one.entry.is_none()))
        {
            return Vec::new();
        }
        vec![(Level::Fault, no_rule(Vec::new()))]
    }

    fn of_failures(&mut self) -> Vec<(Level, SiteCause)> {
        let mut causes = Vec::new();
        let mut paths = Vec::new();
        for attempt in self.sample.attempts.iter().filter(|attempt| self.has_failed(attempt)) {
            if !paths.contains(&attempt.path()) {
                paths.push(attempt.path());
            }
        }
        for path in paths {
            let endpoint = path.endpoint().map(|address| self.used().find(|one| one.address == address).ok_or(address));
            match (path, endpoint) {
                (KernelPath::Untranslated, _) => causes.push(no_rule(Vec::new())),
                (_, Some(Ok(endpoint))) => causes.push(self.cause_at(endpoint, path)),
                (_, Some(Err(unlisted))) => causes.push(no_rule(vec![unlisted])),
                (_, None) => causes.extend(self.of_dropped()),
            }
        }
        // A first packet may also be lost by chance, as when an ARP request is.
        let is_only_delayed = self.sample.attempts.iter().all(|one| one.dial == Dial::Delayed || !self.has_failed(one));
        let level =
            |cause: &SiteCause| if is_only_delayed && !is_founded(cause) { Level::Warning } else { Level::Fault };
        causes.into_iter().map(|cause| (level(&cause), cause)).collect()
    }

    /// A packet that left no trace was for one of the endpoints that no other dial reached. Chance alone keeps dials
    /// from some of those, so only the ones against which something is known are blamed.
    fn of_dropped(&mut self) -> Vec<SiteCause> {
        let mut suspects = self.unchosen();
        if suspects.is_empty() {
            suspects = self.used().take(MAX_SUSPECTS).collect();
        }
        let mut causes: Vec<_> = suspects.into_iter().map(|one| self.cause_at(one, KernelPath::Dropped)).collect();
        if causes.iter().any(is_founded) {
            causes.retain(is_founded);
            return causes;
        }
        let frontend = &self.port.frontends[self.sample.dialled.frontend];
        let drops_outsiders = self.port.frontends.iter().any(|other| {
            other.address == frontend.address
                && other.policy == TrafficPolicy::Local
                && self.port.used_by(other).next().is_none()
        });
        if frontend.kind != FrontendKind::ClusterIp && drops_outsiders && self.sender != Sender::Node {
            return vec![SiteCause::TakenForOutsider(self.sample.dialled.address)];
        }
        for cause in &mut causes {
            if let SiteCause::Kernel(failure) = cause {
                failure.endpoints.clear();
            }
        }
        causes
    }

    /// All dials were answered, or none can tell. What would become of one to an endpoint that was not chosen?
    fn of_unchosen(&mut self) -> Vec<(Level, SiteCause)> {
        let mut causes = Vec::new();
        // Without conntrack's word, any endpoint may have been the one that answered.
        let is_blind = self.sample.attempts.iter().any(|one| one.dial.is_answered() && one.endpoint().is_none());
        let is_silent = self.sample.attempts.iter().all(|one| one.dial == Dial::Silent && one.entry.is_none());
        for endpoint in self.unchosen() {
            let mut cause = self.cause_at(endpoint, KernelPath::Dropped);
            if !is_founded(&cause) || (is_blind && self.state_of(endpoint) == EndpointState::Well) {
                continue;
            }
            if is_silent {
                causes.push((Level::Fault, cause));
                continue;
            }
            if let SiteCause::Kernel(failure) = &mut cause {
                failure.sufferers = Sufferers::Client;
            }
            causes.push((Level::Warning, cause));
        }
        causes
    }

    fn state_of(&self, endpoint: &EndpointReport) -> EndpointState {
        let dials = || [Some(&endpoint.dial), endpoint.client_dial.as_ref()].into_iter().flatten();
        if dials().any(Dial::is_answered) || !endpoint.dial.has_failed() {
            EndpointState::Well
        } else if dials().any(|dial| *dial == Dial::Refused) {
            EndpointState::Refuses
        } else if self.observed.cut_off.contains(&endpoint.address) {
            EndpointState::CutOff
        } else {
            EndpointState::Dead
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
        let is_looped_back = sender == Sender::Node && self.host.owns(address.ip());
        let block = block.filter(|block| path == KernelPath::Dropped || block.hits_replies || is_looped_back);
        let endpoints = [as_model(endpoint)];
        let settings = node_settings(self.client, &endpoints);
        let cause = likely_cause(&Evidence {
            host: self.host,
            endpoints: &endpoints,
            client: self.client,
            path,
            endpoint_state: self.state_of(endpoint),
            settings: &settings,
            filters: if self.rules.is_some() { filters(block.as_ref()) } else { Filters::MayStop },
        });
        let detail = self.detail(cause, address, block, settings);
        SiteCause::Kernel(KernelFailure { sufferers: Sufferers::Dials, cause, endpoints: vec![address], detail })
    }

    fn detail(
        &self,
        cause: FallbackCause,
        endpoint: SocketAddr,
        block: Option<Block>,
        settings: NodeSettings,
    ) -> Option<Detail> {
        match (cause, settings.hairpin) {
            (FallbackCause::Forward, _) if !settings.forwards && self.sender != Sender::Node => {
                Some(Detail::ForwardingOff(self.port.family))
            }
            (FallbackCause::Forward | FallbackCause::Firewall | FallbackCause::Unknown, _) => block.map(Detail::Chain),
            (FallbackCause::Hairpin, HairpinMode::Off { port }) => port.map(Detail::BridgePort),
            (FallbackCause::Masquerade, _) => Some(Detail::Source(self.client)),
            (FallbackCause::Overlay, _) => Some(way_out(endpoint.ip()).unwrap_or(Detail::NoRouteToEndpoint)),
            _ => None,
        }
    }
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

fn no_rule(endpoints: Vec<SocketAddr>) -> SiteCause {
    let has_rules = !diagnosis::neighbours().kube_proxy.is_empty();
    let detail = Some(Detail::KubeProxy { has_rules, running: diagnosis::running_kube_proxy() });
    SiteCause::Kernel(KernelFailure { sufferers: Sufferers::Dials, cause: FallbackCause::NoRule, endpoints, detail })
}

fn way_out(endpoint: IpAddr) -> Option<Detail> {
    let mut netlink = Netlink::route().ok()?;
    let hop = route::next_hop(&mut netlink, endpoint).ok()?;
    let link = route::links(&mut netlink).ok()?.into_iter().find(|link| link.index == hop.interface)?;
    Some(Detail::Interface { name: link.name, kind: link.kind })
}

pub fn as_model(endpoint: &EndpointReport) -> Endpoint {
    Endpoint {
        address: endpoint.address,
        pod: None,
        local: endpoint.local,
        has_node: !endpoint.external,
        ready: endpoint.serving && !endpoint.terminating,
        serving: endpoint.serving,
        terminating: endpoint.terminating,
        in_cluster_set: endpoint.used_for.contains(&TrafficPolicy::Cluster),
        in_local_set: endpoint.used_for.contains(&TrafficPolicy::Local),
    }
}
