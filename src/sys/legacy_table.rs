//! What the kernel tells of a table of iptables-legacy without the help of a program.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::fd::AsFd;

use super::netlink::nftables::Hook;
use super::raw;
use crate::model::{Family, Protocol};

/// A larger table is not copied twice a second; only its outline is compared.
const MAX_DIGESTED_BYTES: u32 = 256 << 10;

pub struct LegacyTable {
    pub family: Family,
    pub name: String,
    /// `struct ipt_getinfo`.
    info: [u8; 84],
}

impl LegacyTable {
    /// The tables that are loaded. Asking the kernel about any other would load it.
    pub fn loaded(family: Family) -> Vec<Self> {
        let path = family.pick("/proc/net/ip_tables_names", "/proc/net/ip6_tables_names");
        let read = |name: &str| {
            let socket = super::socket(family, Protocol::Udp).ok()?;
            let info = raw::legacy_table_info(socket.as_fd(), family, name).ok()?;
            Some(Self { family, name: name.into(), info })
        };
        std::fs::read_to_string(path).unwrap_or_default().lines().filter_map(read).collect()
    }

    pub fn named(family: Family, name: &str) -> Option<Self> {
        Self::loaded(family).into_iter().find(|table| table.name == name)
    }

    /// After the name come the mask of hooks, where each of the five chains starts, where each has its policy, the
    /// number of entries and their size.
    fn word(&self, index: usize) -> u32 {
        u32::from_ne_bytes(self.info[32..].as_chunks().0[index])
    }

    fn size(&self) -> u32 {
        self.word(12)
    }

    /// Whether the built-in chain at this hook has any.
    pub fn has_rules(&self, hook: Hook) -> bool {
        let hook = hook as usize;
        self.word(0) & 1 << hook != 0 && self.word(1 + hook) != self.word(6 + hook)
    }

    /// The names of the chains that are not built in.
    pub fn chain_names(&self) -> Vec<String> {
        let bytes = self.entries().unwrap_or_default();
        split(self.family, &bytes).filter_map(|entry| entry.chain_name()).collect()
    }

    /// A number that changes when a rule is added, removed, replaced or moved, and not when one counts a packet.
    pub fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.info.hash(&mut hasher);
        if self.size() <= MAX_DIGESTED_BYTES {
            for entry in split(self.family, &self.entries().unwrap_or_default()) {
                (entry.selectors, entry.matches, entry.target).hash(&mut hasher);
            }
        }
        hasher.finish()
    }

    fn entries(&self) -> io::Result<Vec<u8>> {
        let socket = super::socket(self.family, Protocol::Udp)?;
        raw::legacy_table_entries(socket.as_fd(), self.family, &self.name, self.size())
    }
}

/// A `struct ipt_entry` or `ip6t_entry`, without its counters.
struct Entry<'a> {
    selectors: &'a [u8],
    matches: &'a [u8],
    target: &'a [u8],
}

impl Entry<'_> {
    /// A chain begins with an entry whose target is `ERROR`, with the name as its data. So does the table's end.
    fn chain_name(&self) -> Option<String> {
        let text =
            |bytes: &[u8]| Some(std::ffi::CStr::from_bytes_until_nul(bytes).ok()?.to_string_lossy().into_owned());
        let name = text(self.target.get(32..)?)?;
        (text(self.target.get(2..)?)? == "ERROR" && name != "ERROR").then_some(name)
    }
}

fn split(family: Family, mut bytes: &[u8]) -> impl Iterator<Item = Entry<'_>> {
    // The selectors are followed by the offsets of the target and of the next entry, a word for the kernel's own use,
    // and two counters of 64 bits.
    let offsets_at: usize = family.pick(88, 140);
    let matches_at = (offsets_at + 8).next_multiple_of(align_of::<u64>()) + 16;
    std::iter::from_fn(move || {
        let offset = |at: usize| Some(usize::from(u16::from_ne_bytes(*bytes.get(at..)?.first_chunk()?)));
        let target_at = offset(offsets_at)?;
        let next_at = offset(offsets_at + 2)?;
        let entry = Entry {
            selectors: &bytes[..offsets_at],
            matches: bytes.get(matches_at..target_at)?,
            target: bytes.get(target_at..next_at)?,
        };
        bytes = &bytes[next_at..];
        Some(entry)
    })
}
