//! The two IP families, and helpers for addresses of either.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Family {
    #[serde(rename = "IPv4")]
    V4,
    #[serde(rename = "IPv6")]
    V6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub fn name(self) -> &'static str {
        self.pick("IPv4", "IPv6")
    }

    pub fn unspecified(self) -> IpAddr {
        self.pick(Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into())
    }

    pub fn loopback(self) -> IpAddr {
        self.pick(Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into())
    }

    pub fn loopback_net(self) -> IpNet {
        IpNet::new_assert(self.loopback(), self.pick(8, 128)).trunc()
    }

    /// Whether `net` is of this family.
    pub fn holds(self, net: &IpNet) -> bool {
        Self::of(net.addr()) == self
    }

    /// The name that `nft` uses for the family.
    pub fn keyword(self) -> &'static str {
        self.pick("ip", "ip6")
    }

    /// Returns the argument that is meant for this family.
    pub fn pick<T>(self, v4: T, v6: T) -> T {
        match self {
            Self::V4 => v4,
            Self::V6 => v6,
        }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

pub fn any_contains(nets: &[IpNet], ip: IpAddr) -> bool {
    nets.iter().any(|net| net.contains(&ip))
}

/// Drops the leading zeros of each number in an address, with or without a port or a prefix length. Kubernetes
/// reads `010.0.0.1` as decimal, and Rust refuses it.
pub fn without_leading_zeros(text: &str) -> String {
    let parts = text.split_inclusive(['.', ':', '/']).map(|mut part| {
        while let [b'0', b'0'..=b'9', ..] = part.as_bytes() {
            part = &part[1..];
        }
        part
    });
    parts.collect()
}
