//! The steps of the demo. Each makes real connections, prints what came back, and judges it.

use std::collections::HashSet;
use std::io::{self, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use clap::builder::styling::{AnsiColor, Style};
use socket2::{Domain, Socket, Type};

use super::backends::{BLOCK, BULK_BLOCKS, BULK_PATH, NAMES, read_head};
use super::layout::Layout;

const TIMEOUT: Duration = Duration::from_secs(10);
const CLIENT: Ipv4Addr = Ipv4Addr::LOCALHOST;
const STICKY_CLIENTS: [Ipv4Addr; 2] = [CLIENT, Ipv4Addr::new(127, 0, 0, 2)];
/// Twice round the backends.
const REQUESTS: usize = 2 * NAMES.len();

/// Adds what it saw to the lines, and fails with what was wrong.
type Step = fn(&Layout, &mut Vec<String>) -> io::Result<()>;

/// Returns how many steps failed.
pub fn run(layout: &Layout, out: &mut impl Write, colour: bool, interrupted: &AtomicBool) -> io::Result<usize> {
    let Layout { web, sticky, echo, metrics, .. } = layout;
    let steps: [(_, _, Step); 5] = [
        ("Round robin", format!("Service demo/web at {web}"), round_robin),
        ("Session affinity", format!("Service demo/sticky at {sticky}"), affinity),
        ("UDP", format!("Service demo/echo at {echo}"), udp),
        ("Zero-copy splice", format!("Service demo/web at {web}"), splice),
        ("Metrics", format!("http://{metrics}/metrics"), counters),
    ];
    let [bold, good, bad] = [Style::new(), AnsiColor::Green.on_default(), AnsiColor::Red.on_default()]
        .map(|style| if colour { style.bold() } else { Style::new() });
    writeln!(out, "The proxy is running on loopback, in front of three built-in backends: {}.", NAMES.join(", "))?;
    let mut failed = 0;
    for (number, (title, place, step)) in (1..).zip(steps) {
        writeln!(out, "\n{bold}{number}. {title}{bold:#}: {place}")?;
        let mut lines = Vec::new();
        let result = step(layout, &mut lines);
        if interrupted.load(Relaxed) {
            break;
        }
        lines.iter().try_for_each(|line| writeln!(out, "   {line}"))?;
        failed += usize::from(result.is_err());
        match result {
            Ok(()) => writeln!(out, "   {good}ok{good:#}")?,
            Err(error) => writeln!(out, "   {bad}FAILED{bad:#}: {error}")?,
        }
    }
    Ok(failed)
}

fn round_robin(layout: &Layout, lines: &mut Vec<String>) -> io::Result<()> {
    let pods = ask_names(CLIENT, layout.web)?;
    lines.push(format!("{REQUESTS} connections reached {}", pods.join(" ")));
    let (first, second) = pods.split_at(NAMES.len());
    ensure(first == second && HashSet::<_>::from_iter(first).len() == NAMES.len(), "the backends did not take turns")
}

fn affinity(layout: &Layout, lines: &mut Vec<String>) -> io::Result<()> {
    STICKY_CLIENTS.into_iter().try_for_each(|client| {
        let pods = ask_names(client, layout.sticky)?;
        lines.push(format!("client {client} reached {}", pods.join(" ")));
        ensure(pods.iter().all(|pod| *pod == pods[0]), "the client did not stay with one backend")
    })
}

fn udp(layout: &Layout, lines: &mut Vec<String>) -> io::Result<()> {
    let socket = UdpSocket::bind((CLIENT, 0))?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    let mut answer = vec![0; 1 << 16];
    [&b"hello"[..], &BLOCK[..60_000]].into_iter().try_for_each(|datagram| {
        socket.send_to(datagram, layout.echo)?;
        let (length, sender) = socket.recv_from(&mut answer)?;
        lines.push(format!("sent {} bytes, and {length} came back from {sender}", datagram.len()));
        ensure(answer[..length] == *datagram, "the answer differs from the datagram")?;
        ensure(sender == layout.echo, "the answer came from another address than the Service's")
    })
}

fn splice(layout: &Layout, lines: &mut Vec<String>) -> io::Result<()> {
    let mut block = vec![0; BLOCK.len()];
    let started = Instant::now();
    let mut body = get(CLIENT, layout.web, BULK_PATH)?;
    for _ in 0..BULK_BLOCKS {
        body.read_exact(&mut block)?;
        ensure(block == *BLOCK, "the bytes differ from those sent")?;
    }
    ensure(body.read(&mut block)? == 0, "more bytes came than were sent")?;
    let (bytes, seconds) = (BULK_BLOCKS * BLOCK.len(), started.elapsed().as_secs_f64());
    let rate = bytes as f64 * 8.0 / 1e9 / seconds;
    lines.push(format!("{} MiB in {seconds:.2} s: {rate:.1} Gbit/s, every byte checked", bytes >> 20));

    let metrics = scrape(layout)?;
    let spliced = series(&metrics, "kube_splice_spliced_bytes_total", "web").map(value).sum::<f64>() / bytes as f64;
    lines.push(format!("{:.1}% of it stayed in the kernel, never copied into the proxy", spliced * 100.0));
    ensure(spliced > 0.0, "the proxy had to copy; the kernel or a sandbox denies it pipes or splice(2)")
}

fn counters(layout: &Layout, lines: &mut Vec<String>) -> io::Result<()> {
    let metrics = scrape(layout)?;
    let made = [("web", REQUESTS + 1), ("sticky", REQUESTS * STICKY_CLIENTS.len())];
    let mut agree = true;
    for (service, connections) in made {
        let counted: Vec<_> = series(&metrics, "kube_splice_connections_total", service).collect();
        // At least, because somebody may have been quick with curl.
        agree &= counted.iter().copied().map(value).sum::<f64>() >= connections as f64;
        lines.extend(counted.into_iter().map(String::from));
    }
    lines.extend(series(&metrics, "kube_splice_spliced_bytes_total", "web").map(String::from));
    ensure(agree, "fewer connections were counted than made")
}

fn ensure(holds: bool, otherwise: &str) -> io::Result<()> {
    if holds { Ok(()) } else { Err(io::Error::other(otherwise)) }
}

/// Who answers, on a new connection each time.
fn ask_names(client: Ipv4Addr, service: SocketAddr) -> io::Result<Vec<String>> {
    (0..REQUESTS).map(|_| Ok(io::read_to_string(get(client, service, "/")?)?.trim().to_owned())).collect()
}

fn scrape(layout: &Layout) -> io::Result<String> {
    io::read_to_string(get(CLIENT, layout.metrics, "/metrics")?)
}

fn series<'a>(metrics: &'a str, name: &str, service: &str) -> impl Iterator<Item = &'a str> {
    let (start, label) = (format!("{name}{{"), format!("service=\"{service}\""));
    metrics.lines().filter(move |line| line.starts_with(&start) && line.contains(&label))
}

fn value(series: &str) -> f64 {
    series.rsplit(' ').next().and_then(|number| number.parse().ok()).unwrap_or_default()
}

/// The body of the answer. HTTP/1.0 has it come without chunks, and end with the connection.
fn get(client: Ipv4Addr, server: SocketAddr, path: &str) -> io::Result<impl Read + use<>> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.bind(&SocketAddr::from((client, 0)).into())?;
    socket.connect_timeout(&server.into(), TIMEOUT)?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    let mut stream = TcpStream::from(socket);
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: {server}\r\n\r\n").as_bytes())?;
    let mut answer = BufReader::new(stream);
    let status = read_head(&mut answer)?;
    ensure(status.split(' ').nth(1) == Some("200"), &format!("{server} answered {status:?}"))?;
    Ok(answer)
}
