//! The kernel's table of tracked connections.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};

use super::{ACK, DUMP, Message, NESTED, Netlink, address_family, find, ip, network_u16, network_u32};
use crate::model::{Family, Protocol};

const SUBSYSTEM: u16 = 1;
const GET: u16 = 1;
const DELETE: u16 = 2;
const HEADER: usize = 4;

const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const STATUS: u16 = 3;
const MARK: u16 = 8;
const ZONE: u16 = 18;
const SEEN_REPLY: u32 = 1 << 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    pub protocol: Protocol,
    pub client: IpAddr,
    /// What the client asked for.
    pub asked: SocketAddr,
    /// Where its packets go, after any translation.
    pub reached: SocketAddr,
    pub answered: bool,
    pub mark: u32,
}

/// Deletes the entries that `stale` picks, and says how many.
pub fn delete_where(mut stale: impl FnMut(&Flow) -> bool) -> io::Result<usize> {
    let mut netlink = Netlink::netfilter()?;
    let mut doomed = Vec::new();
    netlink.ask(Message::netfilter(SUBSYSTEM, GET, DUMP, 0), |body| {
        if let (Some(flow), Some(tuple)) = (parse(body).filter(&mut stale), find(body, HEADER, &[ORIGINAL])) {
            let family = address_family(Family::of(flow.asked.ip()));
            let message = Message::netfilter(SUBSYSTEM, DELETE, ACK, family).with(ORIGINAL | NESTED, tuple);
            doomed
                .push(find(body, HEADER, &[ZONE]).into_iter().fold(message, |message, zone| message.with(ZONE, zone)));
        }
    })?;
    let count = doomed.len();
    for message in doomed {
        match netlink.ask(message, |_| {}) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    Ok(count)
}

/// Lists the entries, through `/proc` on kernels without ctnetlink.
pub fn for_each(mut each: impl FnMut(&Flow)) -> io::Result<()> {
    let request = Message::netfilter(SUBSYSTEM, GET, DUMP, 0);
    let dump = Netlink::netfilter()
        .and_then(|mut netlink| netlink.ask(request, |body| parse(body).iter().for_each(&mut each)));
    if dump.is_err() {
        for line in BufReader::new(File::open("/proc/net/nf_conntrack")?).lines() {
            parse_line(&line?).iter().for_each(&mut each);
        }
    }
    Ok(())
}

fn parse(body: &[u8]) -> Option<Flow> {
    // `end` is 1 for a tuple's source and 2 for its destination.
    let address = |tuple, end: u16| {
        let ip = [end, end + 2].iter().find_map(|kind| find(body, HEADER, &[tuple, 1, *kind])).and_then(ip)?;
        Some(SocketAddr::new(ip, network_u16(find(body, HEADER, &[tuple, 2, end + 1])?)?))
    };
    Some(Flow {
        protocol: Protocol::from_number(*find(body, HEADER, &[ORIGINAL, 2, 1])?.first()?)?,
        client: address(ORIGINAL, 1)?.ip(),
        asked: address(ORIGINAL, 2)?,
        reached: address(REPLY, 1)?,
        answered: network_u32(find(body, HEADER, &[STATUS])?)? & SEEN_REPLY != 0,
        mark: find(body, HEADER, &[MARK]).and_then(network_u32).unwrap_or(0),
    })
}

fn parse_line(line: &str) -> Option<Flow> {
    let field = |key, nth| line.split_whitespace().filter_map(|word| word.strip_prefix(key)).nth(nth);
    let address =
        |ip, port, nth| Some(SocketAddr::new(field(ip, nth)?.parse::<IpAddr>().ok()?, field(port, nth)?.parse().ok()?));
    Some(Flow {
        protocol: Protocol::from_number(line.split_whitespace().nth(3)?.parse().ok()?)?,
        client: address("src=", "sport=", 0)?.ip(),
        asked: address("dst=", "dport=", 0)?,
        reached: address("src=", "sport=", 1)?,
        answered: !line.contains("[UNREPLIED]"),
        mark: field("mark=", 0).and_then(|mark| mark.parse().ok()).unwrap_or(0),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_a_line_of_proc() {
        let line = "ipv4 2 udp 17 28 src=10.0.0.4 dst=10.96.0.10 sport=4000 dport=53 [UNREPLIED] \
                    src=10.0.0.1 dst=10.0.0.4 sport=61002 dport=4000 mark=8 zone=0 use=2";
        let (asked, reached) = ("10.96.0.10:53".parse().unwrap(), "10.0.0.1:61002".parse().unwrap());
        let (protocol, client) = (Protocol::Udp, "10.0.0.4".parse().unwrap());
        assert_eq!(parse_line(line), Some(Flow { protocol, client, asked, reached, answered: false, mark: 8 }));
        assert_eq!(parse_line("ipv4 2 icmp 1 29 src=10.0.0.4 dst=10.0.0.1 type=8"), None);
    }
}
