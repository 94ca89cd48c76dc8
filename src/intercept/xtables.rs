//! The iptables programs in their flavours, and the text that they read and write.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use super::error::Error;
use super::program;
use crate::model::Family;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Flavour {
    Nft,
    Legacy,
    /// The programs without a flavour in their name, which are all there is before iptables 1.8.
    Plain,
}

/// Rules by table and chain, each without its `-A CHAIN`.
pub type Chains = BTreeMap<(String, String), Vec<String>>;

/// A rule in a built-in chain that leads to one of ours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Jump {
    pub table: &'static str,
    pub from: &'static str,
    pub to: &'static str,
}

impl Jump {
    /// Where it stands in its chain. A jump with a condition is not ours.
    pub fn position(&self, chains: &Chains) -> Option<usize> {
        let rules = chains.get(&(self.table.into(), self.from.into()))?;
        rules.iter().position(|rule| rule.strip_prefix("-j ") == Some(self.to))
    }
}

#[derive(Default)]
pub struct Saved {
    pub chains: Chains,
    /// The built-in chains whose policy is DROP.
    pub dropping: BTreeSet<(String, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Xtables {
    pub flavour: Flavour,
    pub family: Family,
}

impl Xtables {
    pub fn program(self) -> String {
        let flavour = match self.flavour {
            Flavour::Nft => "-nft",
            Flavour::Legacy => "-legacy",
            Flavour::Plain => "",
        };
        format!("{}{flavour}", self.family.pick("iptables", "ip6tables"))
    }

    /// Every table that is in use, or just one.
    pub fn save(self, table: Option<&str>) -> Result<Saved, Error> {
        let arguments: Vec<_> = table.into_iter().flat_map(|table| ["-t", table]).collect();
        Ok(parse(&program::run(&format!("{}-save", self.program()), &arguments, "")?))
    }

    /// The same from the plain programs, if the flavour's own are not installed. Returns which were used.
    pub fn save_or_plain(self, table: Option<&str>) -> Result<(Self, Saved), Error> {
        let plain = Self { flavour: Flavour::Plain, ..self };
        match self.save(table) {
            Err(missing @ Error::Missing(_)) if plain.real_flavour() == self.flavour => {
                plain.save(table).map(|saved| (plain, saved)).or(Err(missing))
            }
            saved => Ok((self, saved?)),
        }
    }

    /// Each flavour shows the other's tables as empty. Before 1.8 there is only legacy, and no `--version` here.
    pub fn real_flavour(self) -> Flavour {
        if self.flavour != Flavour::Plain {
            return self.flavour;
        }
        let version = program::run(&format!("{}-save", self.program()), &["--version"], "");
        if version.is_ok_and(|text| text.contains("nf_tables")) { Flavour::Nft } else { Flavour::Legacy }
    }

    pub fn restore(self, script: &Script) -> Result<(), Error> {
        if script.0.is_empty() {
            return Ok(());
        }
        program::run(&format!("{}-restore", self.program()), &["--noflush", "--wait"], &script.text()).map(drop)
    }
}

pub fn parse(text: &str) -> Saved {
    let (mut saved, mut table) = (Saved::default(), "");
    for line in text.lines() {
        let key = |chain: &str| (table.to_owned(), chain.to_owned());
        if let Some(name) = line.strip_prefix('*') {
            table = name;
        } else if let Some((chain, policy)) = line.strip_prefix(':').and_then(|rest| rest.split_once(' ')) {
            saved.chains.entry(key(chain)).or_default();
            saved.dropping.extend(policy.starts_with("DROP").then(|| key(chain)));
        } else if let Some(rest) = line.strip_prefix("-A ") {
            let (chain, rule) = rest.split_once(' ').unwrap_or((rest, ""));
            saved.chains.entry(key(chain)).or_default().push(rule.to_owned());
        }
    }
    saved
}

/// The chain that a rule jumps to, or its verdict if that takes no options.
pub fn target_of(rule: &str) -> Option<&str> {
    let mut words = rule.rsplit(' ');
    words.next().filter(|_| matches!(words.next(), Some("-j" | "-g")))
}

/// The chain `from`, and all to which jumps lead from it.
pub fn reached(found: &Chains, table: &str, from: &str) -> Chains {
    let (mut reached, mut next) = (Chains::new(), vec![from]);
    while let Some(chain) = next.pop() {
        let key = (table.to_owned(), chain.to_owned());
        if let Some(rules) = found.get(&key).filter(|_| !reached.contains_key(&key)) {
            next.extend(rules.iter().filter_map(|rule| target_of(rule)));
            reached.insert(key, rules.clone());
        }
    }
    reached
}

/// Input for `iptables-restore --noflush`: by table, the chains to make or empty, and the commands.
#[derive(Default)]
pub struct Script(BTreeMap<String, (Vec<String>, Vec<String>)>);

impl Script {
    fn command(&mut self, table: &str, command: String) {
        self.0.entry(table.into()).or_default().1.push(command);
    }

    pub fn set_chain(&mut self, table: &str, chain: &str, rules: &[String]) {
        self.0.entry(table.into()).or_default().0.push(chain.into());
        rules.iter().for_each(|rule| self.command(table, format!("-A {chain} {rule}")));
    }

    pub fn insert(&mut self, Jump { table, from, to }: Jump) {
        self.command(table, format!("-I {from} -j {to}"));
    }

    pub fn append(&mut self, Jump { table, from, to }: Jump) {
        self.command(table, format!("-A {from} -j {to}"));
    }

    pub fn delete(&mut self, Jump { table, from, to }: Jump) {
        self.command(table, format!("-D {from} -j {to}"));
    }

    /// Removes the chains that `doomed` picks, with the jumps to them from built-in chains. One that somebody else's
    /// chain refers to is only emptied.
    pub fn remove(&mut self, found: &Chains, doomed: impl Fn(&str, &str) -> bool) {
        let mut referred_to = BTreeSet::new();
        for ((table, chain), rules) in found.iter().filter(|((table, chain), _)| !doomed(table, chain)) {
            for (rule, target) in
                rules.iter().filter_map(|rule| Some((rule, target_of(rule).filter(|to| doomed(table, to))?)))
            {
                if ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"].contains(&chain.as_str()) {
                    self.command(table, format!("-D {chain} {rule}"));
                } else {
                    referred_to.insert((table, target));
                }
            }
        }
        for (table, chain) in found.keys().filter(|(table, chain)| doomed(table, chain)) {
            self.set_chain(table, chain, &[]);
            if !referred_to.contains(&(table, chain)) {
                self.command(table, format!("-X {chain}"));
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        for (table, (chains, commands)) in &self.0 {
            let _ = writeln!(text, "*{table}");
            text.extend(chains.iter().map(|chain| format!(":{chain} - [0:0]\n")));
            text.extend(commands.iter().flat_map(|command| [command, "\n"]));
            text.push_str("COMMIT\n");
        }
        text
    }
}
