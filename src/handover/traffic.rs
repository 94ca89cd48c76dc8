//! Between the paused workers' state and its form on the wire.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use socket2::Socket;

use super::{Error, unexpected, wire};
use crate::dataplane::{Break, ConnectionState, Dataplane, FlowState, Held, Paused, Port, SideState, SourcePort};
use crate::sys;

/// Held bytes count as one record for each this many.
const BYTES_PER_RECORD: usize = 1 << 10;

pub fn capture<'a>(dataplane: &'a Dataplane, paused: &'a Paused) -> (wire::Traffic, Vec<BorrowedFd<'a>>) {
    let (now, mut files) = (sys::now_millis(), Vec::new());
    let age = |time: u64| now.saturating_sub(time);
    // By identity: a Service that was deleted and made again has two ports of one name. Ports that have never had a
    // client are left out, which keeps the pause short among thousands of idle Services.
    let identity = |port: &Port| std::ptr::from_ref(port).addr();
    let used = dataplane.ports().filter(|port| !port.stats.counters().is_empty());
    let mut ports: BTreeMap<_, _> = used.map(|port| (identity(port), (&**port, true, Vec::new()))).collect();
    for (port, state) in paused.connections() {
        ports.entry(identity(port)).or_insert_with(|| (port, false, Vec::new())).2.push(state);
    }
    let mut traffic = wire::Traffic::default();
    for (port, is_current, connections) in ports.into_values() {
        let connection = |state| match state {
            ConnectionState::Dialling { client, ip, outside, policy } => {
                wire::Connection::Dialling { client: side_out(client, &mut files), ip, outside, policy }
            }
            ConnectionState::Up { sides, endpoint, left_at, armed } => wire::Connection::Up {
                sides: sides.map(|side| side_out(side, &mut files)),
                endpoint,
                left: left_at.map(age),
                armed,
            },
        };
        let sticky = if is_current { port.balancer.sticky_clients() } else { Vec::new() };
        traffic.ports.push(wire::Port {
            key: port.key.clone(),
            counters: if is_current { port.stats.counters() } else { BTreeMap::new() },
            connects: if is_current { port.stats.connects().into() } else { Vec::new() },
            turns: port.balancer.turns().map(|turn| turn as u64),
            affinity: sticky.into_iter().map(|(client, endpoint, since)| (client, endpoint, age(since))).collect(),
            drain_timeout: port.balancer.policies().drain_timeout.map(|timeout| timeout.as_millis() as u64),
            connections: connections.into_iter().map(connection).collect(),
        });
    }
    for (listener, flows) in paused.flows() {
        let flow =
            |FlowState { socket, client, local, endpoint, last_active, unanswered, retired }: FlowState<&'a Socket>| {
                files.push(socket.as_fd());
                wire::Flow { client, local, endpoint, idle: age(last_active), unanswered, retired }
            };
        traffic.flows.push((listener, flows.into_iter().map(flow).collect()));
    }
    for (SourcePort { port, endpoint }, until) in dataplane.resting_ports() {
        if until > now {
            traffic.resting.push((port, endpoint, until - now));
        }
    }
    (traffic, files)
}

/// How many things a successor must read and restore besides the files: sticky clients, resting ports and held bytes.
pub fn records(traffic: &wire::Traffic) -> usize {
    let mut count = traffic.resting.len();
    for port in &traffic.ports {
        count += port.affinity.len();
        for connection in &port.connections {
            let wire::Connection::Up { sides, .. } = connection else { continue };
            for side in sides {
                if let Some(wire::Held::Bytes { base64, .. }) = &side.held {
                    count += base64.len() / BYTES_PER_RECORD;
                }
            }
        }
    }
    count
}

fn side_out<'a>(side: SideState<&'a Socket, &'a Held>, files: &mut Vec<BorrowedFd<'a>>) -> wire::Side {
    files.push(side.socket.as_fd());
    let held = side.held.map(|held| match held {
        Held::Bytes { data, urgent } => wire::Held::Bytes { base64: BASE64_STANDARD.encode(data), urgent: *urgent },
        Held::Piped { pipe, length } => {
            files.extend([pipe.read.as_fd(), pipe.write.as_fd()]);
            wire::Held::Piped { length: *length }
        }
    });
    let broken = side.broken.map(|broken| match broken {
        Break::Reset => wire::Break::Reset,
        Break::AfterFin => wire::Break::AfterFin,
    });
    wire::Side { held, ended: side.ended, done: side.done, broken }
}

/// Returns the number of connections and flows.
pub fn restore(
    traffic: wire::Traffic,
    files: Vec<OwnedFd>,
    dataplane: &mut Dataplane,
    paused: &mut Paused,
) -> Result<usize, Error> {
    let (now, mut files, mut count) = (sys::now_millis(), files.into_iter(), 0);
    let time = |age: u64| now.saturating_sub(age);
    let mut file = || files.next().map_or_else(|| unexpected("another file"), Ok);
    for old in traffic.ports {
        let port = dataplane.port_or_orphan(&old.key, old.drain_timeout.map(Duration::from_millis));
        if !old.counters.is_empty() {
            port.balancer.set_turns(old.turns.map(|turn| turn as usize));
        }
        old.counters.into_iter().for_each(|(counter, value)| port.stats.add(counter, value));
        port.stats.add_connects(&old.connects);
        old.affinity.into_iter().for_each(|(client, endpoint, age)| port.balancer.settle(client, endpoint, time(age)));
        count += old.connections.len();
        for connection in old.connections {
            let state = match connection {
                wire::Connection::Dialling { client, ip, outside, policy } => {
                    ConnectionState::Dialling { client: side_in(client, &mut file, dataplane)?, ip, outside, policy }
                }
                wire::Connection::Up { sides: [client, backend], endpoint, left, armed } => {
                    let sides = [side_in(client, &mut file, dataplane)?, side_in(backend, &mut file, dataplane)?];
                    ConnectionState::Up { sides, endpoint, left_at: left.map(time), armed }
                }
            };
            paused.restore_connection(&port, state)?;
        }
    }
    for (listener, flows) in traffic.flows {
        count += flows.len();
        for wire::Flow { client, local, endpoint, idle, unanswered, retired } in flows {
            let state = FlowState {
                socket: file()?.into(),
                client,
                local,
                endpoint,
                last_active: time(idle),
                unanswered,
                retired,
            };
            paused.restore_flow(dataplane, &listener, state)?;
        }
    }
    for (port, endpoint, left) in traffic.resting {
        dataplane.restore_resting_port(SourcePort { port, endpoint }, now.saturating_add(left));
    }
    Ok(count)
}

fn side_in(
    side: wire::Side,
    file: &mut impl FnMut() -> Result<OwnedFd, Error>,
    dataplane: &Dataplane,
) -> Result<SideState<Socket, Held>, Error> {
    let socket = file()?.into();
    let held = match side.held {
        None => None,
        Some(wire::Held::Bytes { base64, urgent }) => {
            Some(Held::Bytes { data: BASE64_STANDARD.decode(base64).or_else(|_| unexpected("base64"))?, urgent })
        }
        Some(wire::Held::Piped { length }) => {
            Some(Held::Piped { pipe: dataplane.restore_pipe(file()?, file()?), length })
        }
    };
    let broken = side.broken.map(|broken| match broken {
        wire::Break::Reset => Break::Reset,
        wire::Break::AfterFin => Break::AfterFin,
    });
    Ok(SideState { socket, held, ended: side.ended, done: side.done, broken })
}
