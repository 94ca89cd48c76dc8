//! Puts the dials through kube-proxy's rules into a port's report, with the causes of those that have failed.

use std::mem::discriminant;

use super::kernel_case::Case;
use super::kernel_dials::{Attempt, Observed};
use super::site::Site;
use crate::admin::control::report::{Dial, Level, PortReport, Rule, ServiceDials};
use crate::diagnose::cause::SiteCause;
use crate::intercept::audit::{RoutedPaths, Sender, Translation};
use crate::model::PortKey;

pub fn of_port(
    port: &mut PortReport,
    observed: &Observed,
    site: &Site,
    mut rules: Option<&mut RoutedPaths>,
    has_proxy: bool,
) -> Vec<(Level, SiteCause)> {
    let key = PortKey {
        service: port.service.clone(),
        name: port.name.as_str().into(),
        protocol: port.protocol,
        family: port.family,
    };
    let mut causes = Vec::new();
    for sample in &observed.samples {
        let (address, index) = (sample.dialled.address, sample.dialled.frontend);
        let Some(client) = sample.dialled.source else {
            port.frontends[index].dials = summary(&sample.attempts, |_| true);
            SiteCause::NoRoute(address).add_to(&mut causes, Level::Fault);
            continue;
        };
        let sender = if site.host.owns(client) { Sender::Node } else { Sender::Pod(client) };
        let unread = Translation { exists: true, endpoints: Vec::new() };
        let mut translation = rules.as_deref_mut().map_or(unread, |rules| rules.translation(sender, &key, address));
        translation.exists |= sample.attempts.iter().any(|attempt| attempt.endpoint().is_some());
        if !has_proxy && rules.is_some() {
            port.frontends[index].rule = if translation.exists { Rule::Present } else { Rule::Missing };
        }
        let mut case = Case { port, sample, observed, site, rules: rules.as_deref_mut(), translation, client, sender };
        let mut found = case.of_dials();
        // A running proxy has reported the endpoints that fail its own dials.
        if !has_proxy {
            let further = case.of_other_endpoints(&mut found);
            found.extend(further);
        }
        port.frontends[index].dials = summary(&sample.attempts, |attempt| case.has_failed(attempt));
        for (level, cause) in found {
            if let SiteCause::Kernel(failure) = &cause
                && !port.frontends[index].causes.contains(&failure.cause.name())
            {
                port.frontends[index].causes.push(failure.cause.name());
            }
            cause.add_to(&mut causes, level);
        }
    }
    causes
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
