//! The client against the server on loopback, directly and through relays that damage the replies.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use clap::ValueEnum;

use super::*;

type Damage = fn(&mut Vec<u8>);
const FLIP_A_BIT: Damage = |bytes| bytes[70] ^= 1;
const LOSE_THE_MIDDLE: Damage = |bytes| drop(bytes.drain(70..80));
const LOSE_THE_END: Damage = |bytes| bytes.truncate(99);
const ADD_A_BYTE: Damage = |bytes| bytes.push(7);

fn server(shape: Shape) -> SocketAddr {
    let server = Server::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = server.address(shape.is_udp());
    thread::spawn(move || server.serve());
    address
}

/// Relays one connection, and hands the first 100 bytes of the reply to `damage`.
fn tcp_relay(damage: Damage) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || -> io::Result<u64> {
        let (mut client, mut backend) = (listener.accept()?.0, TcpStream::connect(server(Shape::Requests))?);
        let (mut from, mut to) = (client.try_clone()?, backend.try_clone()?);
        thread::spawn(move || io::copy(&mut from, &mut to).and_then(|_| to.shutdown(Shutdown::Write)));
        let mut head = vec![0; 100];
        backend.read_exact(&mut head)?;
        damage(&mut head);
        client.write_all(&head)?;
        io::copy(&mut backend, &mut client)
    });
    address
}

fn udp_echo(damage: Damage) -> SocketAddr {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let address = socket.local_addr().unwrap();
    thread::spawn(move || {
        let mut bytes = vec![0; 100];
        let client = socket.recv_from(&mut bytes)?.1;
        damage(&mut bytes);
        socket.send_to(&bytes, client)
    });
    address
}

/// Answers one request for a batch in datagrams of `size`, and leaves out the one at the index `lost`.
fn batch_sender(size: usize, lost: Option<usize>) -> SocketAddr {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let address = socket.local_addr().unwrap();
    thread::spawn(move || -> io::Result<()> {
        let mut request = [0; 100];
        let (len, client) = socket.recv_from(&mut request)?;
        for (index, datagram) in batch::requested_by(&request[..len]).unwrap().chunks(size).enumerate() {
            if Some(index) != lost {
                socket.send_to(datagram, client)?;
            }
        }
        Ok(())
    });
    address
}

/// Corrupt replies, timeouts and errors of one request.
fn one_request(shape: Shape, target: SocketAddr, timeout: Duration) -> (u64, u64, u64) {
    let tally = Client::new(target, Load { timeout, ..Load::new(shape, 1, 100) }).unwrap().sweep().unwrap();
    assert_eq!(tally.replies + tally.failures.total(), 1);
    (tally.failures.corrupt, tally.failures.timeouts, tally.failures.errors)
}

const PATIENT: Duration = Duration::from_secs(30);
const IMPATIENT: Duration = Duration::from_millis(100);

#[test]
fn every_shape_runs_clean_against_the_server() {
    for &shape in Shape::value_variants() {
        let size = if shape.is_udp() { 1200 } else { shape.largest_message() };
        let mut client = Client::new(server(shape), Load { timeout: PATIENT, ..Load::new(shape, 4, size) }).unwrap();
        let checked = client.run_for(Duration::from_millis(50)).unwrap();
        client.spot_check_streams();
        let tallies = [checked, client.run_for(Duration::from_millis(50)).unwrap(), client.finish().unwrap()];
        assert!(tallies.iter().all(|tally| tally.failures.total() == 0), "{shape:?}");
        assert!(tallies.iter().any(|tally| tally.operations() > 0.0), "{shape:?}");
    }
}

#[test]
fn a_sweep_asks_once_on_each_connection() {
    let load = Load { timeout: PATIENT, ..Load::new(Shape::Requests, 50, 100) };
    let mut client = Client::new(server(Shape::Requests), load).unwrap();
    assert_eq!([client.sweep().unwrap().replies, client.sweep().unwrap().replies], [50, 50]);
}

#[test]
fn damaged_replies_are_corrupt() {
    assert_eq!(one_request(Shape::Requests, tcp_relay(|_| {}), PATIENT), (0, 0, 0));
    assert_eq!(one_request(Shape::Udp, udp_echo(|_| {}), PATIENT), (0, 0, 0));
    for damage in [FLIP_A_BIT, LOSE_THE_MIDDLE, ADD_A_BYTE] {
        assert_eq!(one_request(Shape::Requests, tcp_relay(damage), PATIENT), (1, 0, 0));
    }
    for damage in [FLIP_A_BIT, LOSE_THE_END, ADD_A_BYTE, Vec::clear] {
        assert_eq!(one_request(Shape::Udp, udp_echo(damage), PATIENT), (1, 0, 0));
    }
}

#[test]
fn a_batch_must_come_whole_and_in_datagrams_of_its_size() {
    assert_eq!(one_request(Shape::UdpBulk, batch_sender(1200, None), PATIENT), (0, 0, 0));
    for (size, lost) in [(600, None), (2400, None), (1200, Some(7))] {
        assert_eq!(one_request(Shape::UdpBulk, batch_sender(size, lost), PATIENT), (1, 0, 0));
    }
    assert_eq!(one_request(Shape::UdpBulk, batch_sender(1200, Some(39)), IMPATIENT), (0, 1, 0));
}

#[test]
fn missing_replies_time_out() {
    assert_eq!(one_request(Shape::Requests, tcp_relay(LOSE_THE_END), IMPATIENT), (0, 1, 0));
    let silent = UdpSocket::bind("127.0.0.1:0").unwrap();
    assert_eq!(one_request(Shape::Dns, silent.local_addr().unwrap(), IMPATIENT), (0, 1, 0));
}

#[test]
fn a_connection_that_ends_early_is_an_error() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || drop(listener.accept()));
    assert_eq!(one_request(Shape::Connections, address, PATIENT), (0, 0, 1));
}

#[test]
fn damaged_streams_are_corrupt_and_spot_checks_still_see_a_loss() {
    for (damage, spot_check) in [(FLIP_A_BIT, false), (LOSE_THE_END, false), (LOSE_THE_END, true), (ADD_A_BYTE, true)] {
        let load = Load { timeout: PATIENT, ..Load::new(Shape::Bulk, 1, 1) };
        let mut client = Client::new(tcp_relay(damage), load).unwrap();
        if spot_check {
            client.spot_check_streams();
        }
        let (began, mut failures) = (Instant::now(), Failures::default());
        while failures.total() == 0 && began.elapsed() < PATIENT {
            failures = client.run_for(Duration::from_millis(5)).unwrap().failures;
        }
        assert_eq!(failures.corrupt, 1);
    }
}

#[test]
fn an_impossible_size_is_refused() {
    let error = Client::new(([127, 0, 0, 1], 1).into(), Load::new(Shape::Udp, 1, 70_000)).err().unwrap();
    assert_eq!(error.to_string(), "the size must be from 1 to 65507 bytes, not 70000");
}
