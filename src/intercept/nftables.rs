//! The `nftables` way: in each family one table, with fixed rules and maps that hold the Services.

mod render;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;

use render::{FORMAT_CHAIN, Frame, MAPS, PROXY_PORTS};

use super::{Capabilities, Delta, Error, Interceptor, ProxyPort, Reach, Wanted, failed_to, keep_source, program};
use crate::model::{Capture, Family, Protocol, Way};
use crate::sys::netlink::nftables::{self, Table};
use crate::sys::netlink::{self, Netlink};

pub const TABLE: &str = "kube-splice";

pub struct Nftables {
    capabilities: Capabilities,
    /// The rules that were last written.
    frames: BTreeMap<Family, Frame>,
}

/// The elements of one family's table.
#[derive(Default)]
pub struct Contents {
    pub captures: BTreeMap<Capture, u16>,
    proxy_ports: BTreeSet<ProxyPort>,
}

impl Contents {
    /// What it would take to get from here to `wanted`.
    fn delta(&self, family: Family, wanted: &Wanted) -> Delta {
        let captures = wanted.captures.keys().filter(|capture| capture.family() == family).chain(self.captures.keys());
        let ports = wanted.proxy_ports.keys().filter(|port| port.family == family).chain(&self.proxy_ports);
        Delta {
            captures: captures.map(|capture| (*capture, self.captures.get(capture).copied())).collect(),
            proxy_ports: ports.map(|port| (*port, self.proxy_ports.contains(port))).collect(),
        }
    }
}

fn nft(arguments: &[&str], script: &str) -> Result<(), Error> {
    if script.is_empty() { Ok(()) } else { program::run("nft", &[arguments, &["-f", "-"]].concat(), script).map(drop) }
}

impl Nftables {
    /// With `--check` the kernel takes the whole transaction and then rolls it back.
    pub fn probe(families: &[Family]) -> Result<Self, Error> {
        Netlink::netfilter().map_err(failed_to("reach nf_tables"))?;
        let works = |families: &[Family], keep_source| {
            let script = families.iter().map(|family| render::probe(*family, keep_source));
            nft(&["--check"], &script.collect::<String>())
        };
        let (families, mut keep_source) = if works(families, true).is_ok() {
            (families.to_vec(), families.to_vec())
        } else {
            let (first, others) = families.split_at(families.len().min(1));
            works(first, false)?;
            let families: Vec<_> =
                first.iter().chain(others.iter().filter(|f| works(&[**f], false).is_ok())).copied().collect();
            (families.clone(), families.into_iter().filter(|family| works(&[*family], true).is_ok()).collect())
        };
        keep_source.retain(|family| keep_source::is_possible(*family));
        let capabilities = Capabilities {
            way: Way::Nftables,
            detail: "nft".into(),
            bypass: families.clone(),
            families,
            reach: Reach::Ports,
            keep_source,
            marks_input: true,
        };
        Ok(Self { capabilities, frames: BTreeMap::new() })
    }

    fn frames_for(&self, wanted: &Wanted) -> BTreeMap<Family, Frame> {
        let Capabilities { families, keep_source, .. } = &self.capabilities;
        families.iter().map(|f| (*f, Frame::new(*f, wanted, wanted.keep_source && keep_source.contains(f)))).collect()
    }
}

impl Interceptor for Nftables {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn read_back(&mut self) -> BTreeMap<Capture, u16> {
        captures_of(&self.capabilities.families)
    }

    fn in_force(&mut self, _: &Wanted) -> BTreeMap<Capture, u16> {
        let has_rules = |family: &&Family| {
            // Until our first write succeeds the rules are an earlier process's, and their number is not known.
            read_rules(**family).is_ok_and(|rules| {
                self.frames.get(family).is_none_or(|frame| rules.len() >= frame.rule_count())
                    && ["prerouting", "output"].iter().all(|hook| rules.iter().any(|rule| rule.chain == *hook))
            })
        };
        captures_of(self.capabilities.families.iter().filter(has_rules))
    }

    fn install(&mut self, wanted: &Wanted) -> Result<(), Error> {
        let frames = self.frames_for(wanted);
        let script = |gently: bool| {
            let of_family = |(family, frame): (&Family, &Frame)| {
                // Keeping a table that is there keeps its hooks, so no packet slips past during the change.
                let found = gently.then(|| read(*family).ok()).flatten();
                let start = if found.is_some() { render::flush(*family) } else { render::replace(*family) };
                let delta = found.unwrap_or_default().delta(*family, wanted);
                start + &frame.to_string() + &render::elements(wanted, &delta)
            };
            frames.iter().map(of_family).collect::<String>()
        };
        nft(&[], &script(true)).or_else(|_| nft(&[], &script(false)))?;
        self.frames = frames;
        Ok(())
    }

    fn update(&mut self, wanted: &Wanted, delta: &Delta) -> Result<(), Error> {
        let frames = self.frames_for(wanted);
        let changed = frames.iter().filter(|(family, frame)| self.frames.get(family) != Some(frame));
        let rules: String = changed.map(|(family, frame)| render::flush(*family) + &frame.to_string()).collect();
        nft(&[], &(rules + &render::elements(wanted, delta)))?;
        self.frames = frames;
        Ok(())
    }

    fn is_intact(&mut self, wanted: &Wanted, suspect: bool) -> bool {
        let check = |family: Family, frame: &Frame| -> io::Result<bool> {
            let rules = read_rules(family)?;
            let delta = read(family)?.delta(family, wanted);
            Ok(rules.len() == frame.rule_count() && render::elements(wanted, &delta).is_empty())
        };
        !suspect || self.frames.iter().all(|(family, frame)| check(*family, frame).unwrap_or(false))
    }
}

fn read_rules(family: Family) -> io::Result<Vec<nftables::Rule>> {
    nftables::rules(&mut Netlink::netfilter()?, &Table::new(family, TABLE), None)
}

fn captures_of<'a>(families: impl IntoIterator<Item = &'a Family>) -> BTreeMap<Capture, u16> {
    families.into_iter().filter_map(|family| read(*family).ok()).flat_map(|found| found.captures).collect()
}

/// Fails unless the table is in force and in this release's format.
pub fn read(family: Family) -> io::Result<Contents> {
    let (mut netlink, table) = (Netlink::netfilter()?, Table::new(family, TABLE));
    if nftables::is_active(&mut netlink, &table)? != Some(true)
        || !nftables::chains(&mut netlink)?.iter().any(|chain| chain.table == table && chain.name == FORMAT_CHAIN)
    {
        return Err(io::ErrorKind::NotFound.into());
    }
    // A key is an address, unless it is a node port's, then the protocol and the port.
    let parse = |key: &[u8]| {
        let (ip, rest) = key.split_at_checked(key.len().checked_sub(8)?)?;
        let address =
            SocketAddr::new(netlink::ip(ip).unwrap_or(family.unspecified()), netlink::network_u16(&rest[4..])?);
        Some((Protocol::from_number(rest[0])?, address))
    };
    let mut contents = Contents::default();
    for map in MAPS {
        nftables::elements(&mut netlink, &table, map.name, |key, value| {
            let capture = parse(key).map(|(protocol, address)| Capture { protocol, address, outside: map.outside });
            contents.captures.extend(capture.zip(netlink::network_u16(value)));
        })?;
    }
    nftables::elements(&mut netlink, &table, PROXY_PORTS, |key, _| {
        contents.proxy_ports.extend(parse(key).map(|(protocol, address)| ProxyPort {
            family,
            protocol,
            port: address.port(),
        }));
    })?;
    Ok(contents)
}
