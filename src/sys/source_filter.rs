//! A classic socket filter that drops packets by source address. It needs no netfilter and no `bpf` system call.

use std::net::IpAddr;

use ipnet::IpNet;
use socket2::SockFilter;

const LOAD_WORD: u16 = (libc::BPF_LD | libc::BPF_W | libc::BPF_ABS) as u16;
const AND: u16 = (libc::BPF_ALU | libc::BPF_AND | libc::BPF_K) as u16;
const JUMP_IF_EQUAL: u16 = (libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K) as u16;
const RETURN: u16 = (libc::BPF_RET | libc::BPF_K) as u16;

/// Loads at this offset and above are relative to the IP header.
const NETWORK_HEADER: u32 = libc::SKF_NET_OFF.cast_unsigned();
const IPV4_SOURCE: u32 = NETWORK_HEADER + 12;
const IPV6_SOURCE: u32 = NETWORK_HEADER + 8;

/// A filter returns how many bytes of the packet to keep.
const KEEP_PACKET: u32 = u32::MAX;
const DROP_PACKET: u32 = 0;

/// Builds a filter that lets in only `sources`, which must all be of the socket's family.
pub fn source_filter(sources: &[IpNet]) -> Vec<SockFilter> {
    const INSTRUCTIONS_PER_WORD: usize = 3;
    let mut program = Vec::new();
    for net in sources {
        let source = if net.addr().is_ipv4() { IPV4_SOURCE } else { IPV6_SOURCE };
        let words: Vec<_> =
            words(net.network()).into_iter().zip(words(net.netmask())).filter(|(_, mask)| *mask != 0).collect();
        for (index, (word, mask)) in words.iter().enumerate() {
            // A word that differs skips the tests of the later words, and this range's return.
            let to_next_range = INSTRUCTIONS_PER_WORD * (words.len() - index - 1) + 1;
            let test: [_; INSTRUCTIONS_PER_WORD] = [
                SockFilter::new(LOAD_WORD, 0, 0, source + (index * size_of::<u32>()) as u32),
                SockFilter::new(AND, 0, 0, *mask),
                SockFilter::new(JUMP_IF_EQUAL, 0, to_next_range as u8, *word),
            ];
            program.extend(test);
        }
        program.push(SockFilter::new(RETURN, 0, 0, KEEP_PACKET));
    }
    program.push(SockFilter::new(RETURN, 0, 0, DROP_PACKET));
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
