//! Tries the intercept modes with real rules, leaves none of those behind, and takes for each family the best mode
//! that works.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::direct::{self, Direct};
use super::error::Error;
use super::interceptor::{Caveat, Interceptor};
use super::iptables::Iptables;
use super::kernel_version;
use super::modes::{InterceptModes, RejectedMode};
use super::nat::Nat;
use super::nftables::Nftables;
use crate::model::{Family, InterceptMode};
use crate::sys;
use crate::sys::netlink::route;

/// From this version on, the NAT chains of nftables and of iptables share one hook. Before it, the first of them to run
/// decided alone.
const FIRST_LINUX_FOR_NFTABLES: (u32, u32) = (4, 18);

pub struct Choice {
    /// There is one for each family that is served: at least one, and IPv4 first.
    interceptors: Vec<Box<dyn Interceptor>>,
    modes: InterceptModes,
}

impl Choice {
    /// `keep_direct` are the families in which a running proxy is going to hand over connections of the `direct` mode.
    pub fn best(keep_direct: &[Family]) -> Result<Self, Error> {
        let mut rejected = Vec::new();
        let mut interceptors = Vec::new();
        for family in families() {
            // NAT would break the connections that routes deliver, so an upgrade does not move on to a better mode.
            let modes: &[InterceptMode] = if keep_direct.contains(&family) {
                tracing::info!(
                    "keeping the running proxy's mode for {family}; a stop and a start, without a keeper, may find a \
                     better one"
                );
                &[InterceptMode::Direct]
            } else {
                &InterceptMode::ALL
            };
            interceptors.extend(best_of(modes, family, &mut rejected));
        }
        Self::new(interceptors, rejected)
    }

    pub fn only(mode: InterceptMode) -> Result<Self, Error> {
        let mut interceptors = Vec::new();
        let mut failures = Vec::new();
        for family in families() {
            match probe(mode, family) {
                Ok(interceptor) => interceptors.push(interceptor),
                Err(error) => failures.push((family, error)),
            }
        }
        // An IPv6 that works must not hide the failure of the mode that was asked for, unless the node has no IPv4.
        let fails_in_ipv4 = failures.iter().any(|(family, _)| *family == Family::V4);
        if !failures.is_empty() && (interceptors.is_empty() || (fails_in_ipv4 && has_ipv4_address())) {
            let (_, error) = failures.remove(0);
            return Err(Error::Unavailable { mode, source: error.into() });
        }
        let rejected = failures.into_iter().map(|(family, error)| RejectedMode { family, mode, cause: error.into() });
        Self::new(interceptors, rejected.collect())
    }

    fn new(interceptors: Vec<Box<dyn Interceptor>>, rejected: Vec<RejectedMode>) -> Result<Self, Error> {
        if interceptors.is_empty() {
            return Err(Error::NoRouting);
        }
        let chosen = interceptors.iter().map(|interceptor| interceptor.capabilities().clone()).collect();
        Ok(Self { interceptors, modes: InterceptModes { chosen, rejected } })
    }

    /// Prepares every mode to run beside kube-proxy.
    pub fn go_beside(&mut self) {
        for (interceptor, chosen) in self.interceptors.iter_mut().zip(&mut self.modes.chosen) {
            interceptor.go_beside();
            *chosen = interceptor.capabilities().clone();
        }
    }

    pub fn modes(&self) -> &InterceptModes {
        &self.modes
    }

    pub fn interceptors(&mut self) -> impl Iterator<Item = &mut Box<dyn Interceptor>> {
        self.interceptors.iter_mut()
    }

    pub fn interceptor(&mut self, family: Family) -> Option<&mut Box<dyn Interceptor>> {
        self.interceptors().find(|interceptor| interceptor.capabilities().family == family)
    }

    pub fn caveats(&self) -> BTreeSet<Caveat> {
        self.interceptors.iter().filter_map(|interceptor| interceptor.caveat()).collect()
    }

    /// Moves a family on to the best later mode that works, and returns whether there is one.
    pub fn fall_back(&mut self, family: Family, cause: &Arc<Error>, needs_nat: bool) -> bool {
        let Some(index) = self.modes.all().position(|chosen| chosen.family == family) else { return false };
        let mode = self.modes.chosen[index].mode;
        let mut later: Vec<_> = InterceptMode::ALL.into_iter().skip_while(|other| *other != mode).skip(1).collect();
        if needs_nat {
            later.retain(|mode| *mode != InterceptMode::Direct);
        }
        let mut rejected = vec![RejectedMode { family, mode, cause: cause.clone() }];
        let Some(mut next) = best_of(&later, family, &mut rejected) else { return false };
        if self.modes.is_beside() {
            next.go_beside();
        }
        self.modes.chosen[index] = next.capabilities().clone();
        self.modes.rejected.append(&mut rejected);
        self.interceptors[index] = next;
        true
    }

    pub fn log(&self) {
        for rejection in self.modes.rejections() {
            tracing::info!("{rejection}");
        }
        for (families, capabilities) in self.modes.grouped() {
            tracing::info!("intercepting with {} ({}) for {families}", capabilities.mode, capabilities.detail);
        }
        for caveat in self.caveats() {
            tracing::warn!("{caveat}");
        }
    }
}

/// The address families that the kernel has.
pub fn families() -> Vec<Family> {
    Family::ALL.into_iter().filter(|family| sys::has_family(*family)).collect()
}

/// The families in which the kernel has routes of the `direct` mode.
pub fn families_in_direct_mode() -> Vec<Family> {
    families().into_iter().filter(|family| direct::has_routes(*family)).collect()
}

fn probe(mode: InterceptMode, family: Family) -> Result<Box<dyn Interceptor>, Error> {
    Ok(match mode {
        InterceptMode::Nftables => Box::new(Nat::new(Nftables::probe(family)?)),
        InterceptMode::Iptables => Box::new(Nat::new(Iptables::probe(family)?)),
        InterceptMode::Direct => Box::new(Direct::probe(family)?),
    })
}

/// Probes a mode for `--intercept=auto`, which also rejects one that would harm other programs on this kernel.
pub fn probe_for_auto(mode: InterceptMode, family: Family) -> Result<Box<dyn Interceptor>, Error> {
    if mode == InterceptMode::Nftables && kernel_version::is_before(FIRST_LINUX_FOR_NFTABLES) {
        return Err(Error::KernelTooOld(kernel_version::release()));
    }
    probe(mode, family)
}

/// Returns the first of `modes` that works, and adds those before it to `rejected`.
fn best_of(modes: &[InterceptMode], family: Family, rejected: &mut Vec<RejectedMode>) -> Option<Box<dyn Interceptor>> {
    for &mode in modes {
        match probe_for_auto(mode, family) {
            Ok(interceptor) => return Some(interceptor),
            Err(error) => rejected.push(RejectedMode { family, mode, cause: error.into() }),
        }
    }
    None
}

fn has_ipv4_address() -> bool {
    let addresses = route::own_addresses();
    addresses.is_ok_and(|addresses| addresses.iter().any(|address| address.routable && address.ip.is_ipv4()))
}
