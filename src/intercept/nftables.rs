//! The `nftables` way: in each family one table, with fixed rules and maps that hold the Services.

mod elements;
mod frame;

use std::collections::BTreeMap;
use std::io;

pub use elements::read;
use frame::{Features, Frame};

use super::error::{Error, failed_to};
use super::modes::{AddressSupport, Capabilities};
use super::names::TABLE;
use super::nat_rules::{Condition, NatRules};
use super::wanted::{Delta, Wanted};
use super::{keep_source, program};
use crate::model::{Family, InterceptMode, RedirectMatch};
use crate::sys::netlink::Netlink;
use crate::sys::netlink::nftables::{self, Chain, Table};

pub struct Nftables {
    capabilities: Capabilities,
    features: Features,
    /// The rules that were last written, and the form that `nft` gave them in the kernel.
    written: Option<(Frame, Reading)>,
}

/// Our table's chains, with their hooks and policies, and the content of each rule.
#[derive(Default, PartialEq)]
struct Reading {
    chains: Vec<Chain>,
    rules: Vec<(String, Vec<u8>)>,
}

impl Reading {
    fn take(family: Family) -> io::Result<Self> {
        let mut netlink = Netlink::netfilter()?;
        let table = Table::new(family, TABLE);
        let chains = nftables::chains(&mut netlink)?.into_iter().filter(|chain| chain.table == table).collect();
        let rules = nftables::rules(&mut netlink, &table, None)?;
        Ok(Self { chains, rules: rules.into_iter().map(|rule| (rule.chain.clone(), rule.content())).collect() })
    }
}

impl Nftables {
    /// With `--check` the kernel takes the whole transaction and then rolls it back.
    pub fn probe(family: Family) -> Result<Self, Error> {
        Netlink::netfilter().map_err(failed_to("reach nf_tables"))?;
        let works = |features| program::run("nft", &["--check", "-f", "-"], &frame::trial(family, features));
        let all = Features { connection_marks: true, keep_source: true, socket: true, fib: true };
        let mut features = all;
        if works(all).is_err() {
            let bare = Features::default();
            works(bare)?;
            let connection_marks = works(Features { connection_marks: true, ..bare }).is_ok();
            features = Features {
                connection_marks,
                keep_source: connection_marks,
                socket: connection_marks && works(Features { fib: false, ..all }).is_ok(),
                fib: works(Features { fib: true, ..bare }).is_ok(),
            };
        }
        features.keep_source &= keep_source::is_possible(family);
        let capabilities = Capabilities {
            family,
            mode: InterceptMode::Nftables,
            detail: "nft".into(),
            address_support: AddressSupport::Ports,
            bypass: true,
            keep_source: features.keep_source,
            flavour: None,
        };
        Ok(Self { capabilities, features, written: None })
    }

    /// Notes the form that the kernel has given the rules. If it can't be read, or somebody has been quicker, an empty
    /// reading makes the next check write them again.
    fn remember(&mut self, frame: Frame) {
        let reading = Reading::take(self.capabilities.family).ok();
        let reading = reading.filter(|reading| reading.rules.len() == frame.rule_count()).unwrap_or_default();
        self.written = Some((frame, reading));
    }

    fn has_our_rules(&self) -> io::Result<bool> {
        let found = Reading::take(self.capabilities.family)?;
        Ok(match &self.written {
            Some((_, reading)) => found == *reading,
            // Until our first write succeeds the rules are an earlier process's, and their content is not known.
            None => ["prerouting", "output"].iter().all(|hook| found.rules.iter().any(|(chain, _)| chain == hook)),
        })
    }
}

impl NatRules for Nftables {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn read_back(&mut self) -> BTreeMap<RedirectMatch, u16> {
        read(self.capabilities.family).unwrap_or_default().redirects
    }

    fn in_force(&mut self, _: &Wanted) -> BTreeMap<RedirectMatch, u16> {
        if self.has_our_rules().unwrap_or(false) { self.read_back() } else { BTreeMap::new() }
    }

    fn install(&mut self, wanted: &Wanted) -> Result<(), Error> {
        let family = self.capabilities.family;
        let frame = Frame::new(family, self.features, wanted);
        // Keeping a table that is there keeps its hooks, so no packet slips past during the change.
        let in_place = read(family).ok().zip(Reading::take(family).ok()).and_then(|(contents, reading)| {
            Some(
                frame.in_place_of(&reading.chains)? + &elements::edits(family, wanted, &contents.delta(family, wanted)),
            )
        });
        if in_place.is_none_or(|script| program::nft(&script).is_err()) {
            let everything = elements::Contents::default().delta(family, wanted);
            program::nft(&(frame.in_a_new_table() + &elements::edits(family, wanted, &everything)))?;
        }
        self.remember(frame);
        Ok(())
    }

    fn update(&mut self, wanted: &Wanted, delta: &Delta) -> Result<u32, Error> {
        let family = self.capabilities.family;
        let frame = Frame::new(family, self.features, wanted);
        let rules = match &self.written {
            Some((written, _)) if *written == frame => String::new(),
            Some((_, reading)) => frame.in_place_of(&reading.chains).ok_or(Error::OddName)?,
            None => frame.in_place_of(&[]).ok_or(Error::OddName)?,
        };
        let script = rules.clone() + &elements::edits(family, wanted, delta);
        if script.is_empty() {
            return Ok(0);
        }
        program::nft(&script)?;
        if !rules.is_empty() {
            self.remember(frame);
        }
        Ok(1)
    }

    fn check(&mut self, wanted: &Wanted) -> Condition {
        let family = self.capabilities.family;
        let has_our_elements = || Ok(elements::edits(family, wanted, &read(family)?.delta(family, wanted)).is_empty());
        match self.has_our_rules().and_then(|has_rules| if has_rules { has_our_elements() } else { Ok(false) }) {
            Ok(true) => Condition::Intact,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => Condition::Unknown,
            Ok(false) | Err(_) => Condition::Damaged,
        }
    }
}
