//! Keeps the routes that make the landing addresses local. Without one, pods are served on the node's address.

use std::collections::BTreeMap;
use std::net::IpAddr;

use crate::intercept::interceptor::{CheckDepth, Condition};
use crate::intercept::landing;
use crate::intercept::wanted::Wanted;
use crate::model::Family;
use crate::sys::netlink::{Netlink, route};

/// What came of the last attempt to write a family's route.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Attempt {
    /// The node's own connections to the address get this source.
    Written {
        source: Option<IpAddr>,
    },
    Failed,
}

#[derive(Default)]
pub struct LandingRoutes(BTreeMap<Family, Attempt>);

impl LandingRoutes {
    /// Call it once the family's rules are written, as those have the guard. Returns whether the route has come or
    /// gone, so that the rules must follow.
    pub fn write(&mut self, wanted: &mut Wanted, family: Family) -> bool {
        let Some(landing) = wanted.landings.get_mut(&family) else { return false };
        let address = landing.address;
        let source = wanted.host.stable_ip(family);
        if self.0.get(&family) == Some(&Attempt::Written { source }) {
            return false;
        }
        let result = Netlink::route().and_then(|mut netlink| route::set_landing_route(&mut netlink, address, source));
        let previous =
            self.0.insert(family, if result.is_ok() { Attempt::Written { source } } else { Attempt::Failed });
        let has_changed = landing.has_route != result.is_ok();
        landing.has_route = result.is_ok();
        match result {
            Ok(()) if has_changed => {
                tracing::info!("{address} is now the landing address, where pods' traffic to Services arrives")
            }
            Err(error) if previous != Some(Attempt::Failed) => tracing::warn!(
                "cannot add a local route to the landing address {address}: {error}; until that works, a network plugin \
                 that filters INPUT may keep pods that have an egress policy from {family} Services"
            ),
            Ok(()) | Err(_) => {}
        }
        has_changed
    }

    pub fn check(&mut self, wanted: &Wanted, family: Family, depth: CheckDepth) -> Condition {
        let Some(landing) = wanted.landings.get(&family) else { return Condition::Intact };
        match self.0.get(&family) {
            Some(Attempt::Written { .. }) if !landing::is_routed(landing.address) => {
                self.0.remove(&family);
                Condition::Damaged
            }
            Some(Attempt::Failed) if depth == CheckDepth::Everything => Condition::Outdated,
            _ => Condition::Intact,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;
    use crate::sys::netlink::nftables::testing::in_new_namespace;

    #[test]
    fn no_rule_leads_to_an_address_whose_route_the_kernel_refuses() {
        in_new_namespace(|_| {
            let ip = |words: &str| assert!(Command::new("ip").args(words.split(' ')).status().unwrap().success());
            ip("link set lo up");
            let (mut wanted, mut routes) =
                (Wanted { judges_egress: true, ..Wanted::example() }, LandingRoutes::default());
            wanted.choose_landing(Family::V4);
            // The node lacks the address that the route names as its source.
            assert!(!routes.write(&mut wanted, Family::V4));
            assert_eq!(wanted.landing_in_use(Family::V4), None);
            assert_eq!(routes.check(&wanted, Family::V4, CheckDepth::Everything), Condition::Outdated);

            ip("address add 192.0.2.1/32 dev lo");
            assert!(routes.write(&mut wanted, Family::V4));
            assert_eq!(wanted.landing_in_use(Family::V4), "10.96.0.10".parse().ok());
            assert_eq!(landing::routed_address(Family::V4), wanted.landing_in_use(Family::V4));
            assert_eq!(routes.check(&wanted, Family::V4, CheckDepth::Everything), Condition::Intact);
        });
    }
}
