//! A classic socket filter that drops packets by source address. It needs no netfilter and no `bpf` system call.

use std::net::IpAddr;

use ipnet::IpNet;
use socket2::SockFilter;

const LOAD_WORD: u16 = 0x20;
const AND: u16 = 0x54;
const JUMP_IF_EQUAL: u16 = 0x15;
const RETURN: u16 = 0x06;
/// Loads at this offset and above are relative to the IP header.
const NETWORK_HEADER: u32 = (-0x10_0000i32).cast_unsigned();

/// Lets in only `sources`, which are all of the socket's family.
pub fn source_filter(sources: &[IpNet]) -> Vec<SockFilter> {
    let mut program = Vec::new();
    for net in sources {
        let offset = if net.addr().is_ipv4() { 12 } else { 8 };
        let words: Vec<_> =
            words(net.network()).into_iter().zip(words(net.netmask())).filter(|(_, mask)| *mask != 0).collect();
        for (index, (word, mask)) in words.iter().enumerate() {
            let rest_of_this_range = 3 * (words.len() - index - 1) + 1;
            program.extend([
                SockFilter::new(LOAD_WORD, 0, 0, NETWORK_HEADER + offset + 4 * index as u32),
                SockFilter::new(AND, 0, 0, *mask),
                SockFilter::new(JUMP_IF_EQUAL, 0, rest_of_this_range as u8, *word),
            ]);
        }
        program.push(SockFilter::new(RETURN, 0, 0, u32::MAX));
    }
    program.push(SockFilter::new(RETURN, 0, 0, 0));
    program
}

fn words(ip: IpAddr) -> Vec<u32> {
    match ip {
        IpAddr::V4(ip) => vec![ip.to_bits()],
        IpAddr::V6(ip) => [96, 64, 32, 0].map(|shift| (ip.to_bits() >> shift) as u32).into(),
    }
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_kernel_drops_other_sources() {
        let server = UdpSocket::bind("127.0.0.1:0").unwrap();
        server.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
        let sources = ["127.1.0.0/16", "127.3.0.7/32"].map(|net| net.parse().unwrap());
        socket2::SockRef::from(&server).attach_filter(&source_filter(&sources)).unwrap();
        for source in ["127.2.0.1", "127.3.0.6", "127.3.0.7", "127.0.0.1", "127.1.9.9"] {
            UdpSocket::bind((source, 0)).unwrap().send_to(b"x", server.local_addr().unwrap()).unwrap();
        }
        let mut seen = [(); 2].map(|()| server.recv_from(&mut [0]).unwrap().1.ip().to_string());
        seen.sort();
        assert_eq!(seen, ["127.1.9.9", "127.3.0.7"]);
    }
}
