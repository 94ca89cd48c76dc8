//! The server's side of TCP and UDP.

use std::io::{Read, Write};
use std::net::{Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use socket2::{Domain, Socket, Type};

use super::{Connection, Host, TIMEOUT, Target};

/// Stops listening when dropped. Open connections go on.
#[must_use]
pub struct Server(Vec<(Socket, JoinHandle<()>)>);

impl Drop for Server {
    fn drop(&mut self) {
        for (socket, thread) in self.0.drain(..) {
            // This wakes the thread, although on a UDP socket it reports an error.
            let _ = socket.shutdown(Shutdown::Both);
            let _ = thread.join();
        }
    }
}

/// Hands each connection to the test, which plays the backend.
pub struct Acceptor {
    accepted: mpsc::Receiver<TcpStream>,
    _server: Server,
}

impl Acceptor {
    #[track_caller]
    pub fn accept(&self) -> Connection {
        Connection::new(self.accepted.recv_timeout(TIMEOUT).expect("no connection reached the backend"))
    }

    /// Both ends of a new connection: the client's and the backend's.
    #[track_caller]
    pub fn pair(&self, client: &Host, target: Target) -> (Connection, Connection) {
        (client.connect(target), self.accept())
    }
}

impl Host {
    /// A socket on the wildcard address of both families.
    pub fn bind(&self, kind: Type, port: u16) -> Socket {
        let socket = self.enter(|| Socket::new(Domain::IPV6, kind, None)).unwrap();
        socket.set_only_v6(false).unwrap();
        socket.set_reuse_address(kind == Type::STREAM).unwrap();
        let bound = socket.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)).into());
        bound.unwrap_or_else(|error| panic!("{} cannot bind port {port}: {error}", self.name));
        socket
    }

    /// Runs `handle` on a new thread for each connection.
    pub fn serve_tcp(&self, port: u16, handle: impl Fn(TcpStream) + Send + Sync + 'static) -> Server {
        let socket = self.bind(Type::STREAM, port);
        socket.set_tcp_nodelay(true).unwrap();
        socket.listen(4096).unwrap();
        let (listener, handle) = (TcpListener::from(socket.try_clone().unwrap()), Arc::new(handle));
        let thread = thread::spawn(move || {
            while let Ok((stream, _)) = listener.accept() {
                let handle = handle.clone();
                thread::Builder::new().stack_size(256 << 10).spawn(move || handle(stream)).unwrap();
            }
        });
        Server(vec![(socket, thread)])
    }

    /// Runs `handle` for each datagram, with the socket to answer on and the sender.
    pub fn serve_udp(&self, port: u16, handle: impl Fn(&UdpSocket, SocketAddr, &[u8]) + Send + 'static) -> Server {
        let socket = self.bind(Type::DGRAM, port);
        let own = UdpSocket::from(socket.try_clone().unwrap());
        let thread = thread::spawn(move || {
            let mut buffer = vec![0; 1 << 16];
            // After a shutdown there is no sender.
            while let Ok((length, _, Some(sender))) =
                rustix::net::recvfrom(&own, &mut buffer[..], rustix::net::RecvFlags::empty())
            {
                let Ok(sender) = sender.try_into() else { break };
                handle(&own, sender, &buffer[..length]);
            }
        });
        Server(vec![(socket, thread)])
    }

    pub fn acceptor(&self, port: u16) -> Acceptor {
        let (sender, accepted) = mpsc::channel();
        Acceptor { accepted, _server: self.serve_tcp(port, move |stream| drop(sender.send(stream))) }
    }

    /// The standard backend, on TCP and UDP. It sends a line with the host's name and the client's
    /// address, then echoes.
    pub fn serve(&self, port: u16) -> Server {
        let name = self.name.clone();
        let greeting = move |client: SocketAddr| format!("{name} {}\n", client.ip().to_canonical()).into_bytes();
        let greet = greeting.clone();
        let mut server = self.serve_tcp(port, move |stream| {
            let _ = stream.peer_addr().and_then(|client| echo(&stream, &greet(client)));
        });
        let mut udp = self.serve_udp(port, move |socket, client, datagram| {
            let _ = socket.send_to(&[&greeting(client), datagram].concat(), client);
        });
        server.0.append(&mut udp.0);
        server
    }
}

fn echo(mut stream: &TcpStream, greeting: &[u8]) -> std::io::Result<()> {
    stream.write_all(greeting)?;
    let mut buffer = vec![0; 1 << 16];
    loop {
        match stream.read(&mut buffer)? {
            0 => return Ok(()),
            length => stream.write_all(&buffer[..length])?,
        }
    }
}
