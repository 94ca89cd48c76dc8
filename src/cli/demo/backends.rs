//! The servers that stand in for pods: web servers that answer with their name, and a UDP echo server.

use std::io::{self, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::LazyLock;
use std::thread;
use std::time::Duration;

use super::http;

pub const NAMES: [&str; 3] = ["pod-a", "pod-b", "pod-c"];
pub const BULK_PATH: &str = "/bulk";
pub const BULK_BLOCKS: usize = 512;
/// The answer to `BULK_PATH` repeats this block. It is random, so that lost or misplaced bytes show.
pub static BLOCK: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut block = vec![0; 1 << 20];
    rand::fill(&mut block[..]);
    block
});

/// A thread serves one client at a time, and a browser opens up to six connections.
const THREADS_PER_BACKEND: usize = 8;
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

    /// Starts threads that serve until the process ends.
    pub fn serve(self) -> io::Result<()> {
        for (listener, name) in self.web.iter().zip(NAMES) {
            for _ in 0..THREADS_PER_BACKEND {
                let listener = listener.try_clone()?;
                thread::Builder::new().name(name.into()).spawn(move || serve_web(&listener, name))?;
            }
        }
        thread::Builder::new().name("echo".into()).spawn(move || echo(&self.echo))?;
        Ok(())
    }
}

fn serve_web(listener: &TcpListener, name: &str) {
    loop {
        match listener.accept() {
            Ok((client, _)) => {
                // An error means that this client hung up or stalled, which doesn't concern the next one.
                let _ = answer(&client, name);
            }
            // The likely error is `EMFILE`, which would recur at once.
            Err(_) => thread::sleep(Duration::from_millis(100)),
        }
    }
}

fn answer(mut client: &TcpStream, name: &str) -> Result<(), http::Error> {
    client.set_read_timeout(Some(http::TIMEOUT))?;
    client.set_write_timeout(Some(http::TIMEOUT))?;
    let request_line = http::read_head(&mut BufReader::new(client.take(MAX_REQUEST_BYTES)))?;
    let path = request_line.split(' ').nth(1);
    let greeting = format!("{name}\n");
    let (block, count, content_type) = match path {
        Some(BULK_PATH) => (&BLOCK[..], BULK_BLOCKS, "application/octet-stream"),
        _ => (greeting.as_bytes(), 1, "text/plain"),
    };
    let length = block.len() * count;
    let head = format!(
        "HTTP/1.1 200 OK\r\nContent-Type: {content_type}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n"
    );
    client.write_all(head.as_bytes())?;
    for _ in 0..count {
        client.write_all(block)?;
    }
    Ok(())
}

fn echo(socket: &UdpSocket) -> io::Result<()> {
    let mut datagram = vec![0; 1 << 16];
    loop {
        let (length, client) = socket.recv_from(&mut datagram)?;
        // A datagram may be lost; the next one still gets its answer.
        let _ = socket.send_to(&datagram[..length], client);
    }
}
