//! A small blocking netlink client. Routing, conntrack and nf_tables share it, so none of them needs a program.

pub mod conntrack;
pub mod nftables;
pub mod route;

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::model::Family;

const HEADER_LENGTH: usize = 16;
const ERROR: u16 = 2;
const DONE: u16 = 3;

const REQUEST: u16 = 0x1;
const ACK: u16 = 0x4;
const DUMP_INTERRUPTED: u16 = 0x10;
const DUMP: u16 = 0x300;
const CREATE: u16 = 0x400;
const EXCLUSIVE: u16 = 0x200;
const REPLACE: u16 = 0x100;
const NESTED: u16 = 0x8000;

/// How often a dump is begun before a kernel that never holds still counts as an error.
const DUMP_ATTEMPTS: usize = 8;

pub struct Netlink {
    socket: OwnedFd,
    sequence: u32,
    buffer: Vec<u8>,
}

impl Netlink {
    pub fn route() -> io::Result<Self> {
        Self::open(None)
    }

    pub fn netfilter() -> io::Result<Self> {
        Self::open(Some(net::netlink::NETFILTER))
    }

    fn open(protocol: Option<net::Protocol>) -> io::Result<Self> {
        let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?;
        set_socket_timeout(&socket, Timeout::Recv, Some(Duration::from_secs(10)))?;
        // The kernel never makes a part of a dump larger than this.
        Ok(Self { socket, sequence: 0, buffer: vec![0; 32 << 10] })
    }

    /// Sends `request` and gives `each` the body of every answer.
    fn ask(&mut self, request: Message, each: impl FnMut(&[u8])) -> io::Result<()> {
        self.ask_all([request], each)
    }

    /// Collects what `parse` makes of each answer to a dump. A dump comes in parts, and if somebody makes a change
    /// between two of them, items are skipped or repeated. The kernel flags that, and the dump is then begun again.
    fn dump<I: IntoIterator>(&mut self, request: &Message, parse: impl Fn(&[u8]) -> I) -> io::Result<Vec<I::Item>> {
        for _ in 0..DUMP_ATTEMPTS {
            let mut found = Vec::new();
            match self.ask(request.clone(), |body| found.extend(parse(body))) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result.map(|()| found),
            }
        }
        Err(io::ErrorKind::Interrupted.into())
    }

    /// The same as `ask` for messages that go together, of which only one asks for an answer.
    fn ask_all(&mut self, requests: impl IntoIterator<Item = Message>, mut each: impl FnMut(&[u8])) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut bytes = Vec::new();
        for Message(mut request) in requests {
            let length = request.len() as u32;
            request[..4].copy_from_slice(&length.to_ne_bytes());
            request[8..12].copy_from_slice(&self.sequence.to_ne_bytes());
            bytes.append(&mut request);
        }
        net::send(&self.socket, &bytes, SendFlags::empty())?;
        let mut was_interrupted = false;
        loop {
            let (received, _) = retry_on_intr(|| net::recv(&self.socket, &mut self.buffer[..], RecvFlags::empty()))?;
            let mut rest = &self.buffer[..received];
            while let Some(length) = native_u32(rest).map(|length| length as usize) {
                let body = rest.get(HEADER_LENGTH..length).ok_or(io::ErrorKind::InvalidData)?;
                let is_ours = native_u32(&rest[8..]) == Some(self.sequence);
                was_interrupted |= is_ours && u16::from_ne_bytes([rest[6], rest[7]]) & DUMP_INTERRUPTED != 0;
                match u16::from_ne_bytes([rest[4], rest[5]]) {
                    _ if !is_ours => {}
                    ERROR | DONE => {
                        return match native_u32(body).map(u32::cast_signed) {
                            Some(code) if code < 0 => Err(io::Error::from_raw_os_error(code.saturating_neg())),
                            _ if was_interrupted => Err(io::ErrorKind::Interrupted.into()),
                            _ => Ok(()),
                        };
                    }
                    _ => each(body),
                }
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

/// Tells that something has changed in the kernel's routing state, not what.
pub struct Notifications(OwnedFd);

impl Notifications {
    fn open(groups: u32) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
        net::bind(&socket, &SocketAddrNetlink::new(0, groups))?;
        Ok(Self(socket))
    }

    /// Whether any came since the last call.
    pub fn take(&self) -> bool {
        let mut any = false;
        while matches!(net::recv(&self.0, &mut [0; 16], RecvFlags::empty()), Ok(_) | Err(Errno::NOBUFS)) {
            any = true;
        }
        any
    }

    pub fn wait(&self) {
        while !self.take() {
            let _ = poll(&mut [PollFd::new(&self.0, PollFlags::IN)], None);
        }
    }
}

#[derive(Clone)]
struct Message(Vec<u8>);

impl Message {
    fn new(kind: u16, flags: u16, header: &[u8]) -> Self {
        let mut bytes = vec![0; HEADER_LENGTH];
        bytes[4..6].copy_from_slice(&kind.to_ne_bytes());
        bytes[6..8].copy_from_slice(&(flags | REQUEST).to_ne_bytes());
        bytes.extend(header);
        Self(bytes)
    }

    fn netfilter(subsystem: u16, kind: u16, flags: u16, family: u8) -> Self {
        Self::new(subsystem << 8 | kind, flags, &[family, 0, 0, 0])
    }

    fn with(mut self, kind: u16, value: &[u8]) -> Self {
        self.0.extend((value.len() as u16 + 4).to_ne_bytes());
        self.0.extend(kind.to_ne_bytes());
        self.0.extend(value);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    fn with_text(self, kind: u16, text: &str) -> Self {
        self.with(kind, &[text.as_bytes(), &[0]].concat())
    }

    fn with_ip(self, kind: u16, ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(ip) => self.with(kind, &ip.octets()),
            IpAddr::V6(ip) => self.with(kind, &ip.octets()),
        }
    }
}

fn attributes(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let &[l0, l1, k0, k1] = bytes.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([l0, l1]));
        let value = bytes.get(4..length)?;
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((u16::from_ne_bytes([k0, k1]) & 0x3fff, value))
    })
}

/// The attribute at `path`, among those that follow a header of `skip` bytes.
fn find<'a>(body: &'a [u8], skip: usize, path: &[u16]) -> Option<&'a [u8]> {
    path.iter().try_fold(body.get(skip..)?, |bytes, step| Some(attributes(bytes).find(|(kind, _)| kind == step)?.1))
}

fn native_u32(bytes: &[u8]) -> Option<u32> {
    bytes.first_chunk().copied().map(u32::from_ne_bytes)
}

fn network_u32(bytes: &[u8]) -> Option<u32> {
    bytes.first_chunk().copied().map(u32::from_be_bytes)
}

pub fn network_u16(bytes: &[u8]) -> Option<u16> {
    bytes.first_chunk().copied().map(u16::from_be_bytes)
}

pub fn ip(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}

/// Netfilter uses the same numbers.
fn address_family(family: Family) -> u8 {
    family.pick(libc::AF_INET, libc::AF_INET6) as u8
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_cut_message_gives_a_prefix_of_its_attributes(
            written in prop::collection::vec((0..0x3fffu16, prop::collection::vec(any::<u8>(), 0..9)), 0..6),
            cut in 0..40usize,
        ) {
            let message = written.iter().fold(Message(vec![]), |message, (kind, value)| message.with(*kind, value));
            let read = |bytes| attributes(bytes).map(|(kind, value)| (kind, value.to_vec())).collect::<Vec<_>>();
            prop_assert_eq!(&read(&message.0), &written);
            prop_assert!(written.starts_with(&read(&message.0[..cut.min(message.0.len())])));
        }
    }
}
