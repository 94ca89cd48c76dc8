//! What `explain` is asked: about which Service or address, and for which client.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::model::ObjectName;

/// What `explain` is asked about. Release 0.1.0 knows only the first two.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Target {
    Address(SocketAddr),
    Service(ObjectName),
    /// Every port that Services have at this address.
    Ip(IpAddr),
    ServicePort(ObjectName, u16),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidTarget {
    #[error(
        "write a Service as kube-system/kube-dns or kube-dns.kube-system.svc, or an address as 10.96.0.10, \
         10.96.0.10:53 or [fd00::a]:53"
    )]
    Malformed,
    #[error("it names another namespace than -n does; leave one of the two out")]
    TwoNamespaces,
}

impl Target {
    /// `namespace` is the value of `-n`.
    pub fn parse(text: &str, namespace: Option<&str>) -> Result<Self, InvalidTarget> {
        if let Ok(address) = text.parse::<SocketAddr>() {
            return Ok(Self::Address((address.ip().to_canonical(), address.port()).into()));
        }
        if let Ok(ip) = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text).parse::<IpAddr>()
        {
            return Ok(Self::Ip(ip.to_canonical()));
        }
        let (name, port) = match text.split_once(':') {
            Some((name, port)) => (name, Some(port.parse().or(Err(InvalidTarget::Malformed))?)),
            None => (text, None),
        };
        let service = match (name.split_once('/'), namespace) {
            // This is how kubectl writes it.
            (Some(("svc" | "service" | "services", name)), Some(namespace)) => {
                parse_name(&format!("{namespace}/{name}"))
            }
            (Some(_), _) => parse_name(name),
            (None, _) => parse_dns_name(name, namespace.unwrap_or("default")),
        };
        let service = service.ok_or(InvalidTarget::Malformed)?;
        if namespace.is_some_and(|namespace| namespace != &*service.namespace) {
            return Err(InvalidTarget::TwoNamespaces);
        }
        Ok(match port {
            Some(port) => Self::ServicePort(service, port),
            None => Self::Service(service),
        })
    }

    pub fn service(&self) -> Option<&ObjectName> {
        match self {
            Self::Service(name) | Self::ServicePort(name, _) => Some(name),
            Self::Address(_) | Self::Ip(_) => None,
        }
    }
}

fn parse_name(text: &str) -> Option<ObjectName> {
    match text.split('/').collect::<Vec<_>>()[..] {
        // A CIDR has the form of a name, but no namespace has a dot.
        [namespace, name]
            if !namespace.is_empty() && !namespace.contains('.') && !name.is_empty() && !text.contains(':') =>
        {
            Some(ObjectName::new(namespace, name))
        }
        _ => None,
    }
}

/// Reads `NAME[.NAMESPACE[.svc[.DOMAIN]]]`. No name server is asked, as that may be the Service that is broken.
fn parse_dns_name(text: &str, own_namespace: &str) -> Option<ObjectName> {
    let text = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    let labels: Vec<_> = text.split('.').collect();
    let is_label =
        |label: &&str| !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    // Digits and dots alone are a mistyped address.
    if !labels.iter().all(is_label) || !text.contains(|c: char| c.is_ascii_alphabetic()) {
        return None;
    }
    match labels[..] {
        [name] => parse_name(&format!("{own_namespace}/{name}")),
        [name, namespace] | [name, namespace, "svc", ..] => Some(ObjectName::new(namespace, name)),
        _ => None,
    }
}

/// Whose connections `explain --from` is asked about.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Client {
    Address(IpAddr),
    Pod(ObjectName),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("write a Pod as shop/web-0, or an address without a port as 10.244.1.5 or fd00::5")]
pub struct InvalidClient;

impl FromStr for Client {
    type Err = InvalidClient;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Ok(ip) = text.parse::<IpAddr>() {
            return Ok(Self::Address(ip.to_canonical()));
        }
        parse_name(text).map(Self::Pod).ok_or(InvalidClient)
    }
}

impl Client {
    /// With `namespace`, which is the value of `-n`, a Pod's name will do alone.
    pub fn parse(text: &str, namespace: Option<&str>) -> Result<Self, InvalidClient> {
        text.parse().or_else(|error| namespace.ok_or(error).and_then(|namespace| format!("{namespace}/{text}").parse()))
    }
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(ip) => ip.fmt(f),
            Self::Pod(name) => write!(f, "Pod {name}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn clients() {
        assert_eq!("::ffff:10.244.1.5".parse(), Ok(Client::Address([10, 244, 1, 5].into())));
        assert_eq!("shop/web.0".parse(), Ok(Client::Pod(ObjectName::new("shop", "web.0"))));
        for bad in ["", "web", "10.244.1.5:80", "10.244.1.0/24", "fd00::/64", "/web", "a/b/c"] {
            assert_eq!(bad.parse::<Client>(), Err(InvalidClient), "{bad}");
        }
        assert_eq!(Client::parse("web-0", Some("shop")), Client::parse("shop/web-0", Some("other")));
        assert_eq!(Client::parse("10.244.1.0/24", Some("shop")), Err(InvalidClient));
    }

    #[test]
    fn addresses() {
        let parse = |text| Target::parse(text, None);
        assert_eq!(parse("[fd00::a]:53"), Ok(Target::Address("[fd00::a]:53".parse().unwrap())));
        assert_eq!(parse("[::ffff:10.96.0.1]:443"), Ok(Target::Address(([10, 96, 0, 1], 443).into())));
        assert_eq!(parse("10.96.0.1"), Ok(Target::Ip([10, 96, 0, 1].into())));
        assert_eq!(
            [parse("fd00::a"), parse("[fd00::a]")],
            [(); 2].map(|()| Ok(Target::Ip("fd00::a".parse().unwrap())))
        );
    }

    #[test]
    fn names() {
        let web = || ObjectName::new("shop", "web");
        for (text, namespace) in [
            ("shop/web", None),
            ("shop/web", Some("shop")),
            ("web", Some("shop")),
            ("svc/web", Some("shop")),
            ("web.shop", None),
            ("web.shop.svc", None),
            ("Web.Shop.svc.cluster.local.", None),
        ] {
            assert_eq!(Target::parse(text, namespace), Ok(Target::Service(web())), "{text}");
            assert_eq!(Target::parse(&format!("{text}:80"), namespace), Ok(Target::ServicePort(web(), 80)), "{text}");
        }
        assert_eq!(Target::parse("web", None), Ok(Target::Service(ObjectName::new("default", "web"))));
        assert_eq!(Target::parse("web.shop", Some("other")), Err(InvalidTarget::TwoNamespaces));
    }

    #[test]
    fn what_is_neither_is_refused() {
        for bad in [
            "",
            "10.96.0",
            "10.96.0.256",
            "10.96.0.1:65536",
            "10.96.0.1:53/udp",
            "10.96.0.0/12",
            "/web",
            "shop/",
            "a/b/c",
            "web:http",
            "www.example.com",
            "web..svc",
            "http://web",
        ] {
            assert_eq!(Target::parse(bad, None), Err(InvalidTarget::Malformed), "{bad}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_name_that_is_taken_is_one_segment_of_a_path(
            parts in prop::collection::vec(prop::sample::select(&["a", "1", ".", "/", ":", "svc", "-", "é", "[", "]"][..]), 0..7),
            namespace in prop::sample::select(&[None, Some("a"), Some(""), Some("a/b")][..]),
        ) {
            if let Some(name) = Target::parse(&parts.concat(), namespace).ok().as_ref().and_then(Target::service) {
                for part in [&name.namespace, &name.name] {
                    prop_assert!(!part.is_empty() && !part.contains(['/', ':']), "{name}");
                }
            }
        }
    }
}
