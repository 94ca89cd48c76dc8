//! Reads the tables of iptables-legacy from the kernel, without the help of a program.
//!
//! The `repr(C)` structs mirror those of `linux/netfilter_ipv4/ip_tables.h` and its IPv6 twin. They are never built,
//! and only give the sizes and offsets at which bytes are read.

use std::ffi::CStr;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::mem::offset_of;
use std::os::fd::AsFd;

use super::netlink::nftables::Hook;
use super::raw::{self, LegacyTableOption};
use super::sockets::socket;
use crate::model::{Family, Protocol};

/// The rules of a larger table are not copied twice a second. Only its [`GetInfo`] is compared.
const MAX_DIGESTED_BYTES: u32 = 256 << 10;

const XT_TABLE_MAXNAMELEN: usize = 32;
const XT_EXTENSION_MAXNAMELEN: usize = 29;
const XT_ERROR_TARGET: &str = "ERROR";
const NF_INET_NUMHOOKS: usize = libc::NF_INET_NUMHOOKS as usize;

/// `struct ipt_getinfo` describes a table as a whole.
#[repr(C)]
struct GetInfo {
    name: [u8; XT_TABLE_MAXNAMELEN],
    /// The mask has a bit for each hook at which the table has a built-in chain.
    valid_hooks: u32,
    /// The offset of the first entry of each built-in chain.
    hook_entry: [u32; NF_INET_NUMHOOKS],
    /// The offset of the last entry of each built-in chain, which is its policy.
    underflow: [u32; NF_INET_NUMHOOKS],
    num_entries: u32,
    /// The number of bytes that all entries take.
    size: u32,
}

/// `struct ipt_get_entries` is followed by the entries, whose counters give it its alignment.
#[repr(C)]
struct GetEntries {
    name: [u8; XT_TABLE_MAXNAMELEN],
    size: u32,
    entries: [u64; 0],
}

/// `struct ipt_entry` or `ip6t_entry` begins each rule, and is followed by its matches and its target.
#[repr(C)]
struct EntryHeader<Selectors> {
    selectors: Selectors,
    nfcache: u32,
    target_offset: u16,
    next_offset: u16,
    comefrom: u32,
    counters: [u64; 2],
}

/// `struct ipt_ip` has the addresses, interfaces and protocol that an IPv4 rule asks for.
#[repr(C)]
struct Ipv4Selectors {
    addresses_and_masks: [libc::in_addr; 4],
    interfaces_and_masks: [[u8; libc::IFNAMSIZ]; 4],
    proto: u16,
    flags: u8,
    invflags: u8,
}

/// `struct ip6t_ip6` has the same for an IPv6 rule.
#[repr(C)]
struct Ipv6Selectors {
    addresses_and_masks: [libc::in6_addr; 4],
    interfaces_and_masks: [[u8; libc::IFNAMSIZ]; 4],
    proto: u16,
    tos: u8,
    flags: u8,
    invflags: u8,
}

/// `struct xt_entry_target` is followed by the target's data.
#[repr(C)]
struct TargetHeader {
    target_size: u16,
    name: [u8; XT_EXTENSION_MAXNAMELEN],
    revision: u8,
}

pub struct LegacyTable {
    pub family: Family,
    pub name: String,
    info: [u8; size_of::<GetInfo>()],
}

impl LegacyTable {
    /// Returns the tables that are loaded. Asking the kernel about any other would load it.
    pub fn loaded(family: Family) -> Vec<Self> {
        let path = family.pick("/proc/net/ip_tables_names", "/proc/net/ip6_tables_names");
        let names = std::fs::read_to_string(path).unwrap_or_default();
        names.lines().filter_map(|name| Self::read(family, name).ok()).collect()
    }

    /// Returns the table of this name, if it is loaded.
    pub fn named(family: Family, name: &str) -> Option<Self> {
        Self::loaded(family).into_iter().find(|table| table.name == name)
    }

    fn read(family: Family, name: &str) -> io::Result<Self> {
        let mut info = [0; size_of::<GetInfo>()];
        ask_kernel(family, name, LegacyTableOption::Info, &mut info)?;
        Ok(Self { family, name: name.into(), info })
    }

    fn info_field(&self, offset: usize) -> u32 {
        u32::from_ne_bytes(std::array::from_fn(|index| self.info[offset + index]))
    }

    fn size(&self) -> u32 {
        self.info_field(offset_of!(GetInfo, size))
    }

    /// Whether the built-in chain at this hook has any rule besides its policy.
    pub fn has_rules(&self, hook: Hook) -> bool {
        let hook = hook as usize;
        let has_chain = self.info_field(offset_of!(GetInfo, valid_hooks)) & (1 << hook) != 0;
        let first_entry = self.info_field(offset_of!(GetInfo, hook_entry) + hook * size_of::<u32>());
        let policy_entry = self.info_field(offset_of!(GetInfo, underflow) + hook * size_of::<u32>());
        has_chain && first_entry != policy_entry
    }

    /// Returns the names of the chains that are not built in.
    pub fn chain_names(&self) -> Vec<String> {
        let bytes = self.read_entries().unwrap_or_default();
        split_entries(self.family, &bytes).filter_map(|entry| entry.chain_name()).collect()
    }

    /// Returns a number that changes when a rule is added, removed, replaced or moved, and not when one counts a
    /// packet.
    pub fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.info.hash(&mut hasher);
        if self.size() <= MAX_DIGESTED_BYTES {
            for entry in split_entries(self.family, &self.read_entries().unwrap_or_default()) {
                entry.hash(&mut hasher);
            }
        }
        hasher.finish()
    }

    /// Reads the rules as the kernel stores them. It fails if their size has changed since the table was read.
    fn read_entries(&self) -> io::Result<Vec<u8>> {
        let mut buffer = vec![0; size_of::<GetEntries>() + self.size() as usize];
        buffer[offset_of!(GetEntries, size)..][..size_of::<u32>()].copy_from_slice(&self.size().to_ne_bytes());
        ask_kernel(self.family, &self.name, LegacyTableOption::Entries, &mut buffer)?;
        Ok(buffer.split_off(offset_of!(GetEntries, entries)))
    }
}

/// Both requests begin with the table's name, which must end with a zero byte.
fn ask_kernel(family: Family, table: &str, option: LegacyTableOption, request: &mut [u8]) -> io::Result<()> {
    let length = table.len().min(XT_TABLE_MAXNAMELEN - 1);
    request[..length].copy_from_slice(&table.as_bytes()[..length]);
    raw::read_legacy_table(socket(family, Protocol::Udp)?.as_fd(), family, option, request)
}

/// One rule, without its counters.
#[derive(Hash)]
struct Entry<'a> {
    selectors: &'a [u8],
    matches: &'a [u8],
    target: &'a [u8],
}

impl Entry<'_> {
    /// A chain begins with an entry whose target is `ERROR`, with the chain's name as its data. The table ends with
    /// such an entry too, whose data is `ERROR` again.
    fn chain_name(&self) -> Option<String> {
        let text_at = |offset| Some(CStr::from_bytes_until_nul(self.target.get(offset..)?).ok()?.to_string_lossy());
        let target = text_at(offset_of!(TargetHeader, name))?;
        let data = text_at(size_of::<TargetHeader>())?;
        (target == XT_ERROR_TARGET && data != XT_ERROR_TARGET).then(|| data.into_owned())
    }
}

fn split_entries(family: Family, mut bytes: &[u8]) -> impl Iterator<Item = Entry<'_>> {
    std::iter::from_fn(move || match family {
        Family::V4 => take_entry::<Ipv4Selectors>(&mut bytes),
        Family::V6 => take_entry::<Ipv6Selectors>(&mut bytes),
    })
}

/// Takes the first entry off `bytes`.
fn take_entry<'a, Selectors>(bytes: &mut &'a [u8]) -> Option<Entry<'a>> {
    let all = *bytes;
    let field = |offset: usize| Some(usize::from(u16::from_ne_bytes(*all.get(offset..)?.first_chunk()?)));
    let target_offset = field(offset_of!(EntryHeader<Selectors>, target_offset))?;
    let next_offset = field(offset_of!(EntryHeader<Selectors>, next_offset))?;
    let entry = Entry {
        selectors: &all[..offset_of!(EntryHeader<Selectors>, target_offset)],
        matches: all.get(size_of::<EntryHeader<Selectors>>()..target_offset)?,
        target: all.get(target_offset..next_offset)?,
    };
    *bytes = &all[next_offset..];
    Some(entry)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_structs_have_the_kernels_sizes() {
        assert_eq!(size_of::<GetInfo>(), 84);
        assert_eq!(size_of::<GetEntries>(), 40);
        assert_eq!(size_of::<TargetHeader>(), 32);
        assert_eq!(offset_of!(EntryHeader<Ipv4Selectors>, target_offset), 88);
        assert_eq!(size_of::<EntryHeader<Ipv4Selectors>>(), 112);
        assert_eq!(offset_of!(EntryHeader<Ipv6Selectors>, target_offset), 140);
        assert_eq!(size_of::<EntryHeader<Ipv6Selectors>>(), 168);
    }
}
