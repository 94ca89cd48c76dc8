//! Tries the ways with real rules, leaves none of them behind, and takes for each family the best that works.

use super::direct::Direct;
use super::error::Error;
use super::iptables::Iptables;
use super::modes::{AddressSupport, InterceptModes, RejectedMode};
use super::nat_rules::NatRules;
use super::nftables::Nftables;
use crate::config::Intercept;
use crate::model::{Family, InterceptMode};
use crate::sys;

/// From then on, the NAT chains of nftables and of iptables share one hook. Before, the first to run decided alone.
const FIRST_LINUX_FOR_NFTABLES: (u32, u32) = (4, 18);

pub struct Choice {
    /// Never empty, and IPv4 first.
    pub interceptors: Vec<Box<dyn NatRules>>,
    pub rejected: Vec<RejectedMode>,
}

pub fn families() -> Vec<Family> {
    Family::ALL.into_iter().filter(|family| sys::has_family(*family)).collect()
}

fn is_before(release: &str, version: (u32, u32)) -> bool {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map_while(|digits| digits.parse().ok());
    numbers.next().zip(numbers.next()).is_some_and(|found| found < version)
}

fn probe(mode: InterceptMode, family: Family) -> Result<Box<dyn NatRules>, Error> {
    Ok(match mode {
        InterceptMode::Nftables => Box::new(Nftables::probe(family)?),
        InterceptMode::Iptables => Box::new(Iptables::probe(family)?),
        InterceptMode::Direct => Box::new(Direct::probe(family)?),
    })
}

/// The same as a part of `auto`, which also leaves a way alone that would harm other programs here.
pub fn probe_for_auto(mode: InterceptMode, family: Family) -> Result<Box<dyn NatRules>, Error> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    if mode == InterceptMode::Nftables && is_before(&release, FIRST_LINUX_FOR_NFTABLES) {
        return Err(Error::KernelTooOld(release));
    }
    probe(mode, family)
}

/// The first of `ways` that works. Those before it are added to `rejected`.
pub fn best_of(modes: &[InterceptMode], family: Family, rejected: &mut Vec<RejectedMode>) -> Option<Box<dyn NatRules>> {
    for &mode in modes {
        match probe_for_auto(mode, family) {
            Ok(interceptor) => return Some(interceptor),
            Err(error) => rejected.push(RejectedMode { family, mode, cause: error.to_string() }),
        }
    }
    None
}

impl Choice {
    pub fn make(intercept: Intercept) -> Result<Self, Error> {
        let mut choice = Self { interceptors: Vec::new(), rejected: Vec::new() };
        let mut first_error = None;
        for family in families() {
            match intercept {
                Intercept::LocalAddresses => choice.interceptors.push(Box::new(Direct::local_only(family))),
                Intercept::Auto => {
                    choice.interceptors.extend(best_of(&InterceptMode::ALL, family, &mut choice.rejected))
                }
                Intercept::Only(mode) => match probe(mode, family) {
                    Ok(interceptor) => choice.interceptors.push(interceptor),
                    Err(error) => {
                        choice.rejected.push(RejectedMode { family, mode, cause: error.to_string() });
                        first_error.get_or_insert(Error::Unavailable { mode, source: error.into() });
                    }
                },
            }
        }
        // An IPv6 that works must not hide the failure of the way that was asked for, unless the node has no IPv4.
        let serves_first = choice.interceptors.first().is_some_and(|first| first.capabilities().family == Family::V4);
        match first_error {
            Some(error) if choice.interceptors.is_empty() || (!serves_first && has_ipv4_address()) => Err(error),
            _ if choice.interceptors.is_empty() => Err(Error::NoRouting),
            _ => Ok(choice),
        }
    }
}

fn has_ipv4_address() -> bool {
    let addresses = sys::netlink::Netlink::route().and_then(|mut netlink| sys::netlink::route::addresses(&mut netlink));
    addresses.is_ok_and(|addresses| addresses.iter().any(|address| address.routable && address.ip.is_ipv4()))
}

pub fn announce(modes: &InterceptModes) {
    for sentence in modes.why_rejected() {
        tracing::info!("{sentence}");
    }
    for (families, capabilities) in modes.grouped() {
        tracing::info!("intercepting with {} ({}) for {families}", capabilities.mode, capabilities.detail);
    }
    if modes.all().any(|one| one.address_support == AddressSupport::WholeClusterIps) {
        tracing::warn!(
            "this kernel has no routing rules by port, so each cluster IP becomes a local address as a whole, and \
             host daemons that listen on all addresses answer on it too"
        );
    }
    if modes.all().any(|one| one.mode == InterceptMode::Direct && one.address_support == AddressSupport::Ports) {
        tracing::warn!(
            "a UDP fragment has no port to route by, so fragmented datagrams to a cluster IP that has a UDP port can \
             also reach host daemons that listen on all addresses"
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_compare_by_their_numbers() {
        for (release, is_old) in [
            ("3.10.0-1160.el7", true),
            ("4.9.337", true),
            ("4.18.0-553.el8", false),
            ("10.0-rc1", false),
            ("odd", false),
        ] {
            assert_eq!(is_before(release, FIRST_LINUX_FOR_NFTABLES), is_old, "{release}");
        }
    }
}
