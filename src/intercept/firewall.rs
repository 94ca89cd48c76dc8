//! Gets captured traffic past the host's firewall.
//!
//! An accept in our own table would not override a reject in another, so one rule goes into each of the host's input
//! chains. It accepts only packets that our rules have marked.

use std::collections::BTreeSet;
use std::io;

use super::xtables::{Flavour, Jump, OUR_PREFIX, Outline, Script, Xtables, blocks, has_legacy_table, target_of};
use super::{Capabilities, Error, nftables::TABLE, program};
use crate::model::mark::DELIVER;
use crate::model::{Family, Way};
use crate::sys::netlink::Netlink;
use crate::sys::netlink::nftables::{self, Chain};

pub const ACCEPT_CHAIN: &str = "KUBE-SPLICE-ACCEPT";
/// Stands on our rule in a native nftables chain.
pub const COMMENT: &str = "kube-splice";
const JUMP: Jump = Jump { table: "filter", from: "INPUT", to: ACCEPT_CHAIN };

/// A host chain that may block input and does not have our rule.
pub enum Obstacle {
    /// Only iptables may write to its tables: it can't read every rule that `nft` makes.
    Iptables {
        tool: Xtables,
        has_jump: bool,
    },
    /// A legacy INPUT that has rules, and no program to read them.
    Unread(Xtables),
    Native(Chain),
}

impl Obstacle {
    pub fn name(&self) -> String {
        match self {
            Self::Iptables { tool, .. } | Self::Unread(tool) => format!("INPUT of {}", tool.program()),
            Self::Native(Chain { table, name, .. }) => {
                format!("{} {} {}", table.family_keyword(), table.name.escape_debug(), name.escape_debug())
            }
        }
    }

    /// A command that accepts what we capture.
    pub fn remedy(&self, capabilities: &Capabilities) -> String {
        let (iptables, nft) = match (capabilities.marks_input, capabilities.way) {
            (true, _) => (accept_marked(), format!("meta mark and {DELIVER:#x} != 0 accept")),
            (false, Way::Direct) => ("-d SERVICE_CIDR -j ACCEPT".into(), "ip daddr SERVICE_CIDR accept".into()),
            (false, _) => ("-m conntrack --ctstate DNAT -j ACCEPT".into(), "ct status dnat accept".into()),
        };
        let command = match self {
            Self::Iptables { tool, .. } | Self::Unread(tool) => format!("{} -I INPUT {iptables}", tool.program()),
            Self::Native(_) => format!("nft insert rule {} {nft}", self.name()),
        };
        match capabilities.way {
            Way::Direct => format!("`{command}`, and the same for node ports and external IPs"),
            _ => format!("`{command}`"),
        }
    }

    /// Without marks, the iptables way accepts by port in its own flavour.
    pub fn is_opened_by_port(&self, capabilities: &Capabilities) -> bool {
        matches!(self, Self::Iptables { tool, .. } if Xtables { family: Family::V4, ..*tool }.program() == capabilities.detail)
    }

    fn open(&self) -> Result<(), Error> {
        match self {
            Self::Iptables { tool, has_jump } => {
                let mut script = Script::default();
                script.set_chain(JUMP.table, ACCEPT_CHAIN, &[accept_marked()]);
                if !has_jump {
                    script.insert(JUMP);
                }
                tool.restore(&script)
            }
            Self::Unread(tool) => Err(Error::Missing(format!("{}-save", tool.program()))),
            Self::Native(Chain { table, name, .. }) => {
                if !(table.name.clone() + name).chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c)) {
                    return Err(Error::Failed {
                        program: "nft".into(),
                        message: "the chain's name can't be written safely".into(),
                    });
                }
                let rule =
                    format!("insert rule {} meta mark & {DELIVER:#x} != 0 accept comment \"{COMMENT}\"\n", self.name());
                program::run("nft", &["-f", "-"], &rule).map(drop)
            }
        }
    }
}

fn accept_marked() -> String {
    format!("-m mark --mark {DELIVER:#x}/{DELIVER:#x} -j ACCEPT")
}

pub fn obstacles(families: &[Family]) -> Vec<Obstacle> {
    let mut found = in_nftables(families).unwrap_or_default();
    for family in families.iter().copied().filter(|family| has_legacy_table(*family, JUMP.table)) {
        let legacy = Xtables { flavour: Flavour::Legacy, family };
        let filters = || Outline::of(family, JUMP.table).is_some_and(|table| table.has_rules(libc::NF_INET_LOCAL_IN));
        let (tool, saved) = match legacy.save_or_plain(Some(JUMP.table)) {
            Ok(read) => read,
            Err(error) => {
                found.extend((matches!(error, Error::Missing(_)) && filters()).then_some(Obstacle::Unread(legacy)));
                continue;
            }
        };
        let key = |chain: &str| (JUMP.table.to_owned(), chain.to_owned());
        let has_rules = |chain| saved.chains.get(&key(chain)).is_some_and(|rules| !rules.is_empty());
        let has_jump = JUMP.is_in(&saved.chains);
        if (has_rules(JUMP.from) || saved.dropping.contains(&key(JUMP.from))) && !(has_jump && has_rules(ACCEPT_CHAIN))
        {
            found.push(Obstacle::Iptables { tool, has_jump });
        }
    }
    found
}

/// Without the program, a chain with iptables' names is one that was written with `nft`.
fn has_iptables(family: Family) -> bool {
    program::exists(&format!("{}-restore", Xtables { flavour: Flavour::Nft, family }.program()))
}

fn in_nftables(families: &[Family]) -> io::Result<Vec<Obstacle>> {
    let (mut netlink, mut found) = (Netlink::netfilter()?, Vec::new());
    for chain in
        nftables::chains(&mut netlink)?.into_iter().filter(|chain| chain.filters_input && chain.table.name != TABLE)
    {
        let rules = nftables::rules(&mut netlink, &chain.table, Some(&chain.name))?;
        if (rules.is_empty() && !chain.drops_by_default) || rules.iter().any(|rule| rule.comment == COMMENT) {
            continue;
        }
        match chain.table.family {
            Some(family) if !families.contains(&family) => {}
            Some(family) if chain.name == JUMP.from && chain.table.name == JUMP.table && has_iptables(family) => {
                let has_jump = rules.iter().any(|rule| rule.jumps_to.as_deref() == Some(ACCEPT_CHAIN));
                if !has_jump || nftables::rules(&mut netlink, &chain.table, Some(ACCEPT_CHAIN))?.is_empty() {
                    found.push(Obstacle::Iptables { tool: Xtables { flavour: Flavour::Nft, family }, has_jump });
                }
            }
            Some(_) if chain.name == JUMP.from && ["mangle", "security"].contains(&chain.table.name.as_str()) => {}
            _ => found.push(Obstacle::Native(chain)),
        }
    }
    Ok(found)
}

/// The names of the host's input chains in which a rule that drops or rejects stands before ours.
pub fn overruled(families: &[Family]) -> Vec<String> {
    let is_ours = |target: Option<&str>| target.is_some_and(|chain| chain.starts_with(OUR_PREFIX));
    let in_legacy = |&family: &Family| {
        let (tool, saved) = Xtables { flavour: Flavour::Legacy, family }.save_or_plain(Some(JUMP.table)).ok()?;
        let rules = saved.chains.get(&(JUMP.table.into(), JUMP.from.into()))?;
        let ours = rules.iter().position(|rule| is_ours(target_of(rule)))?;
        rules[..ours].iter().any(|rule| blocks(rule)).then_some(Obstacle::Iptables { tool, has_jump: true })
    };
    let mut found: Vec<_> =
        families.iter().filter(|family| has_legacy_table(**family, JUMP.table)).filter_map(in_legacy).collect();
    if let Ok(mut netlink) = Netlink::netfilter() {
        let chains = nftables::chains(&mut netlink).unwrap_or_default();
        found.extend(chains.into_iter().filter(|chain| chain.filters_input).filter_map(|chain| {
            let rules = nftables::rules(&mut netlink, &chain.table, Some(&chain.name)).ok()?;
            let ours = rules.iter().position(|rule| rule.comment == COMMENT || is_ours(rule.jumps_to.as_deref()))?;
            rules[..ours].iter().any(|rule| rule.blocks).then_some(match chain.table.family {
                Some(family) if chain.table.name == JUMP.table && rules[ours].jumps_to.is_some() => {
                    Obstacle::Iptables { tool: Xtables { flavour: Flavour::Nft, family }, has_jump: true }
                }
                _ => Obstacle::Native(chain),
            })
        }));
    }
    found.iter().map(Obstacle::name).collect()
}

#[derive(Default)]
pub struct Firewall {
    /// Chains that we could not open, and have said so.
    warned: BTreeSet<String>,
}

impl Firewall {
    pub fn open(&mut self, capabilities: &Capabilities) {
        let mut closed = BTreeSet::new();
        for obstacle in obstacles(&capabilities.families) {
            let name = obstacle.name();
            let cause = match (capabilities.marks_input, &obstacle) {
                (true, _) => match obstacle.open() {
                    Ok(()) => {
                        tracing::info!("the host's chain {name} now accepts the traffic of Services");
                        continue;
                    }
                    Err(error) => error.to_string(),
                },
                (false, _) if obstacle.is_opened_by_port(capabilities) => continue,
                (false, _) => "packets can't be marked in this way to intercept".into(),
            };
            if !self.warned.contains(&name) {
                let remedy = obstacle.remedy(capabilities);
                tracing::warn!(
                    "the host's chain {name} may block Services, and we can't open it ({cause}); if it does, \
                     run {remedy}"
                );
            }
            closed.insert(name);
        }
        self.warned = closed;
    }
}
