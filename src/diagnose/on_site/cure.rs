//! Says whether kube-splice would cure a failure of kube-proxy's path.
//!
//! It relays over an ordinary connection from the node. So the node's own dials of the endpoints are a trial of it.

use std::net::IpAddr;

use super::site::Site;
use crate::admin::control::report::{Cure, Dial, EndpointReport, PortReport, Verdict};
use crate::diagnose::cause::{Detail, KernelFailure, SiteCause, Sufferers};
use crate::intercept::audit::{Block, Stage};
use crate::model::FallbackCause;

pub struct Prospects<'a> {
    /// The hosts that have answered the node on some port, which speaks for their silent UDP ports too.
    answering: Vec<IpAddr>,
    /// The hosts that the node has failed to reach on some port.
    unreached: Vec<IpAddr>,
    site: &'a Site,
}

impl<'a> Prospects<'a> {
    pub fn new(ports: &[PortReport], site: &'a Site) -> Self {
        let mut prospects = Self { answering: Vec::new(), unreached: Vec::new(), site };
        for endpoint in ports.iter().flat_map(|port| &port.endpoints) {
            match endpoint.dial {
                Dial::Answered { .. } => prospects.answering.push(endpoint.address.ip()),
                Dial::Timeout | Dial::NoRoute => prospects.unreached.push(endpoint.address.ip()),
                _ => {}
            }
        }
        prospects
    }

    pub fn of(&self, port: &PortReport, cause: &SiteCause) -> Cure {
        let failure = match cause {
            // Another node's dials must pass this node's FORWARD chains too.
            SiteCause::Kernel(KernelFailure { sufferers: Sufferers::OtherNodes, .. }) => return Cure::No,
            SiteCause::Kernel(failure) => failure,
            SiteCause::TakenForOutsider(_) | SiteCause::SilentNameServers(_) => return Cure::Unknown,
            _ => return Cure::No,
        };
        match (self.of_failure(port, failure), self.relay(port)) {
            (Cure::No, _) | (_, Cure::No) => Cure::No,
            (at_best, Cure::Yes) => at_best,
            _ => Cure::Unknown,
        }
    }

    /// The answer if the node reaches an endpoint.
    fn of_failure(&self, port: &PortReport, KernelFailure { cause, endpoints, detail, .. }: &KernelFailure) -> Cure {
        match (cause, detail) {
            (_, Some(Detail::Chain(Block { stage: Stage::BeforeNat, .. }))) => Cure::No,
            (FallbackCause::DeadEndpoint | FallbackCause::Overlay | FallbackCause::TargetPort, _) => Cure::Partly,
            (
                FallbackCause::Hairpin
                | FallbackCause::BridgeNetfilter
                | FallbackCause::Masquerade
                | FallbackCause::NoRule,
                _,
            ) => Cure::Yes,
            (FallbackCause::Unknown, _) => Cure::Unknown,
            (FallbackCause::Forward | FallbackCause::Firewall, _) => {
                // A policy that could not be read looks just the same, and kube-splice enforces it too.
                let is_hit = |endpoint: &&EndpointReport| endpoints.is_empty() || endpoints.contains(&endpoint.address);
                let fails_directly = port
                    .endpoints
                    .iter()
                    .filter(is_hit)
                    .any(|one| one.client_dial.as_ref().is_some_and(Dial::has_failed));
                let Site { knows_policies, programs, .. } = self.site;
                let may_be_meant = fails_directly && !knows_policies && !programs.neighbours.policy_plugins.is_empty();
                let is_certain = !matches!(detail, None | Some(Detail::Chain(Block { is_certain: false, .. })));
                if is_certain && !may_be_meant { Cure::Yes } else { Cure::Unknown }
            }
        }
    }

    /// Whether the node reaches some endpoint that the client may use.
    fn relay(&self, port: &PortReport) -> Cure {
        let mut answer = Cure::No;
        for endpoint in port.endpoints.iter().filter(|one| !one.used_for.is_empty() && one.verdict() != Verdict::Denied)
        {
            match endpoint.dial {
                Dial::Answered { .. } => return Cure::Yes,
                Dial::Silent if self.answering.contains(&endpoint.address.ip()) => return Cure::Yes,
                Dial::Silent if self.unreached.contains(&endpoint.address.ip()) => {}
                Dial::Silent | Dial::NotTried => answer = Cure::Unknown,
                // The proxy can dial with the client's address, where only that is let in.
                _ if endpoint.client_dial.as_ref().is_some_and(Dial::is_answered) => answer = Cure::Unknown,
                _ => {}
            }
        }
        answer
    }
}
