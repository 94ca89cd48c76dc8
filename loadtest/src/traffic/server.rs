//! Echoes TCP and UDP, or sends the pattern to a client that asks for it: without end over TCP, a batch over UDP.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::Duration;

use nix::errno::Errno;
use nix::libc::{SOCK_CLOEXEC, SOCK_NONBLOCK};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::socket::{MsgFlags, recv};
use socket2::{Domain, Socket, Type};

use super::{STREAM_REQUEST, batch, pattern};

// A connection's token is its file descriptor.
const LISTENER: u64 = u64::MAX;
const DATAGRAMS: u64 = u64::MAX - 1;
/// Accepts or datagrams in a row before the other sockets get their turn.
const BATCH: usize = 64;

pub struct Server {
    epoll: Epoll,
    listener: Socket,
    udp: UdpSocket,
    connections: Vec<Option<Connection>>,
    buffer: Vec<u8>,
}

struct Connection {
    socket: Socket,
    state: State,
}

enum State {
    New,
    Echoing,
    /// Part of an echo did not fit. Nothing is read until it has gone, so this is at most one buffer.
    Blocked(Vec<u8>),
    Streaming(u64),
}

impl Server {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let listener = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        listener.set_reuse_address(true)?;
        listener.set_tcp_nodelay(true)?;
        listener.bind(&address.into())?;
        listener.listen(i32::MAX)?;
        let udp = UdpSocket::bind(address)?;
        udp.set_nonblocking(true)?;
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(&listener, EpollEvent::new(EpollFlags::EPOLLIN, LISTENER))?;
        epoll.add(&udp, EpollEvent::new(EpollFlags::EPOLLIN, DATAGRAMS))?;
        Ok(Self { epoll, listener, udp, connections: Vec::new(), buffer: vec![0; pattern::MAX_SLICE] })
    }

    #[cfg(test)]
    pub fn address(&self, udp: bool) -> SocketAddr {
        if udp { self.udp.local_addr().unwrap() } else { self.listener.local_addr().unwrap().as_socket().unwrap() }
    }

    /// Returns only if epoll fails.
    pub fn serve(mut self) -> io::Result<()> {
        let mut events = [EpollEvent::empty(); 256];
        loop {
            let ready = match self.epoll.wait(&mut events, EpollTimeout::NONE) {
                Err(Errno::EINTR) => 0,
                other => other?,
            };
            for event in &events[..ready] {
                match event.data() {
                    LISTENER => self.accept()?,
                    DATAGRAMS => self.answer_datagrams(),
                    token => self.advance(token as usize),
                }
            }
        }
    }

    fn accept(&mut self) -> io::Result<()> {
        for _ in 0..BATCH {
            let socket = match self.listener.accept4(SOCK_NONBLOCK | SOCK_CLOEXEC) {
                Ok((socket, _)) => socket,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                // Out of files. The listener stays readable, so trying again at once would spin.
                Err(_) => {
                    std::thread::sleep(Duration::from_millis(1));
                    break;
                }
            };
            let token = socket.as_raw_fd() as usize;
            self.epoll.add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, token as u64))?;
            if self.connections.len() <= token {
                self.connections.resize_with(token + 1, || None);
            }
            self.connections[token] = Some(Connection { socket, state: State::New });
        }
        Ok(())
    }

    fn answer_datagrams(&mut self) {
        for _ in 0..BATCH {
            let Ok((len, client)) = self.udp.recv_from(&mut self.buffer) else { break };
            // The client counts a reply that could not be sent as a timeout.
            let _ = match batch::requested_by(&self.buffer[..len]) {
                Some(bytes) => batch::send(&self.udp, bytes, client),
                None => self.udp.send_to(&self.buffer[..len], client),
            };
        }
    }

    fn advance(&mut self, token: usize) {
        let Some(connection) = &mut self.connections[token] else { return };
        if connection.advance(&self.epoll, &mut self.buffer).is_err_and(|error| error.kind() != ErrorKind::WouldBlock) {
            self.connections[token] = None;
        }
    }
}

impl Connection {
    fn advance(&mut self, epoll: &Epoll, buffer: &mut [u8]) -> io::Result<()> {
        match &mut self.state {
            State::Streaming(position) => {
                *position += self.socket.send(pattern::slice(*position, pattern::MAX_SLICE))? as u64;
            }
            State::Blocked(rest) => {
                rest.drain(..self.socket.send(rest)?);
                if rest.is_empty() {
                    self.enter(State::Echoing, EpollFlags::EPOLLIN, epoll)?;
                }
            }
            State::New | State::Echoing => {
                let len = recv(self.socket.as_raw_fd(), buffer, MsgFlags::empty())?;
                if len == 0 {
                    return Err(ErrorKind::UnexpectedEof.into());
                }
                if matches!(self.state, State::New) && buffer[0] == STREAM_REQUEST {
                    return self.enter(State::Streaming(0), EpollFlags::EPOLLOUT, epoll);
                }
                self.state = State::Echoing;
                let sent = match self.socket.send(&buffer[..len]) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
                    other => other?,
                };
                if sent < len {
                    self.enter(State::Blocked(buffer[sent..len].to_vec()), EpollFlags::EPOLLOUT, epoll)?;
                }
            }
        }
        Ok(())
    }

    fn enter(&mut self, state: State, interest: EpollFlags, epoll: &Epoll) -> io::Result<()> {
        self.state = state;
        Ok(epoll.modify(&self.socket, &mut EpollEvent::new(interest, self.socket.as_raw_fd() as u64))?)
    }
}
