//! What stands in for pods: web servers that answer with their name, and a UDP echo.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::LazyLock;
use std::thread;
use std::time::Duration;

pub const NAMES: [&str; 3] = ["pod-a", "pod-b", "pod-c"];
pub const BULK_PATH: &str = "/bulk";
pub const BULK_BLOCKS: usize = 512;
/// What a bulk answer repeats. Random, so that lost or misplaced bytes show.
pub static BLOCK: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut block = vec![0; 1 << 20];
    rand::fill(&mut block[..]);
    block
});

/// Each serves one client at a time; browsers open up to six connections.
const THREADS_EACH: usize = 8;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REQUEST_BYTES: u64 = 64 << 10;

pub struct Backends {
    web: Vec<TcpListener>,
    echo: UdpSocket,
}

impl Backends {
    pub fn bind(web: [SocketAddr; NAMES.len()], echo: SocketAddr) -> io::Result<Self> {
        Ok(Self {
            web: web.into_iter().map(TcpListener::bind).collect::<Result<_, _>>()?,
            echo: UdpSocket::bind(echo)?,
        })
    }

    /// Until the process ends.
    pub fn serve(self) -> io::Result<()> {
        for (listener, name) in self.web.iter().zip(NAMES) {
            for _ in 0..THREADS_EACH {
                let listener = listener.try_clone()?;
                thread::Builder::new().name(name.into()).spawn(move || {
                    loop {
                        match listener.accept() {
                            // A client that hangs up early is its own business.
                            Ok((client, _)) => drop(answer(&client, name)),
                            // Out of files, most likely, which takes time to pass.
                            Err(_) => thread::sleep(Duration::from_millis(100)),
                        }
                    }
                })?;
            }
        }
        thread::Builder::new().name("echo".into()).spawn(move || echo(&self.echo)).map(drop)
    }
}

fn answer(mut client: &TcpStream, name: &str) -> io::Result<()> {
    client.set_read_timeout(Some(CLIENT_TIMEOUT))?;
    client.set_write_timeout(Some(CLIENT_TIMEOUT))?;
    let head = read_head(&mut BufReader::new(client.take(MAX_REQUEST_BYTES)))?;
    let greeting = format!("{name}\n");
    let (block, count, kind) = match head.split(' ').nth(1) {
        Some(BULK_PATH) => (&BLOCK[..], BULK_BLOCKS, "application/octet-stream"),
        _ => (greeting.as_bytes(), 1, "text/plain"),
    };
    let length = block.len() * count;
    let head =
        format!("HTTP/1.1 200 OK\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n");
    client.write_all(head.as_bytes())?;
    (0..count).try_for_each(|_| client.write_all(block))
}

/// Reads an HTTP message up to its body, and returns the first line.
pub fn read_head(message: &mut impl BufRead) -> io::Result<String> {
    let lines: Vec<_> =
        message.lines().take_while(|line| !line.as_ref().is_ok_and(String::is_empty)).collect::<Result<_, _>>()?;
    lines.into_iter().next().ok_or_else(|| io::Error::other("the connection ended without a message"))
}

fn echo(socket: &UdpSocket) -> io::Result<()> {
    let mut datagram = vec![0; 1 << 16];
    loop {
        let (length, client) = socket.recv_from(&mut datagram)?;
        // A datagram may be lost; the next one still gets its answer.
        let _ = socket.send_to(&datagram[..length], client);
    }
}
