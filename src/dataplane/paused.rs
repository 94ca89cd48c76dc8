//! Paused workers, whose connections and flows can be read out for a successor or filled in from a predecessor.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::Instant;

use socket2::Socket;

use super::keeping::Backlog;
use super::listener::Listener;
use super::tcp::{Connection, NewConnection};
use super::udp::{FlowState, UdpFlow};
use super::worker::{Interruption, Worker, WorkerCommand, WorkerHandle};
use crate::balance::Millis;
use crate::keeper::{self, Session};
use crate::model::ListenerId;
use crate::sys;

struct LentWorker {
    worker: Box<Worker>,
    give_back: Sender<Box<Worker>>,
}

/// The workers go on when this is dropped.
pub struct Paused(Vec<LentWorker>);

impl Paused {
    pub(super) fn new(handles: &[WorkerHandle]) -> Self {
        // All are asked before the first is waited for, so that they stop together.
        let mut asked = Vec::new();
        for handle in handles {
            let (lend, lent) = mpsc::channel();
            let (give_back, take_back) = mpsc::channel();
            handle.send(WorkerCommand::Interrupt(Interruption::Pause { lend, take_back }));
            asked.push((lent, give_back));
        }
        let mut paused = Self(Vec::new());
        for (lent, give_back) in asked {
            if let Ok(worker) = lent.recv() {
                paused.0.push(LentWorker { worker, give_back });
            }
        }
        // A worker may have passed a client to one that had stopped already.
        paused.catch_up();
        paused
    }

    fn workers(&self) -> impl Iterator<Item = &Worker> {
        self.0.iter().map(|lent| &*lent.worker)
    }

    fn workers_mut(&mut self) -> impl Iterator<Item = &mut Worker> {
        self.0.iter_mut().map(|lent| &mut *lent.worker)
    }

    /// Carries out the commands sent since the pause.
    pub fn catch_up(&mut self) {
        for worker in self.workers_mut() {
            worker.run_commands();
        }
    }

    /// Says that the sockets are about to be shared with a process that may never take them over.
    pub fn note_copies(&mut self) {
        for worker in self.workers_mut() {
            worker.context.others_have_copies = true;
        }
    }

    /// Prepares the UDP sockets for a successor that reads only plain datagrams.
    pub fn simplify_udp_sockets(&mut self) {
        for worker in self.workers_mut() {
            worker.simplify_udp_sockets();
        }
    }

    /// Gives the keeper every listener and every connection, however young, and makes the journal exact.
    pub fn keep_all(&mut self, session: &Session, deadline: Instant) -> Result<(), keeper::Error> {
        self.catch_up();
        for worker in self.workers_mut() {
            loop {
                match worker.update_keeper(Millis::MAX) {
                    Backlog::None => break,
                    Backlog::Some => {}
                    Backlog::Blocked => {
                        session.check()?;
                        session.await_room(deadline)?;
                    }
                }
            }
            if let Some(keeping) = &worker.context.keeping {
                worker.connections.note_for_parking(keeping);
            }
        }
        Ok(())
    }

    /// Ends the workers without letting them run again. No connection is finished, as another process has them.
    pub fn abandon(mut self) {
        self.0.clear();
    }

    /// Resets every connection, closes every flow and ends the workers.
    pub fn reset_all(mut self) {
        for worker in self.workers_mut() {
            worker.connections.reset_all(&worker.context);
            worker.flows.close_all(&worker.context);
        }
        self.abandon();
    }

    pub fn connections(&self) -> impl Iterator<Item = &Connection> {
        self.workers().flat_map(|worker| worker.connections.iter())
    }

    fn flows(&self) -> impl Iterator<Item = &UdpFlow> {
        self.workers().flat_map(|worker| worker.flows.iter())
    }

    pub fn flows_by_listener(&self) -> Vec<(ListenerId, Vec<&UdpFlow>)> {
        let mut groups = BTreeMap::new();
        for flow in self.flows() {
            let (_, group) =
                groups.entry(Arc::as_ptr(&flow.listener)).or_insert_with(|| (flow.listener.id(), Vec::new()));
            group.push(flow);
        }
        groups.into_values().collect()
    }

    /// The marks that the sockets to endpoints bear.
    pub fn dial_marks(&self) -> impl Iterator<Item = u32> {
        let tcp = self.connections().filter_map(Connection::upstream).map(|upstream| &upstream.side.socket);
        let udp = self.flows().map(|flow| &flow.socket);
        tcp.chain(udp).filter_map(|socket| socket.mark().ok())
    }

    /// Whether any UDP client may still be waiting for an answer.
    pub fn awaits_udp_answers(&self) -> bool {
        let now = sys::now_millis();
        self.flows().any(|flow| flow.has_answers_due(now))
    }

    /// Gives a connection of the previous process to the least busy worker.
    pub fn restore_connection(&mut self, inherited: NewConnection) -> io::Result<()> {
        let worker =
            self.workers_mut().min_by_key(|worker| worker.connections.count()).ok_or(io::ErrorKind::NotFound)?;
        worker.connections.restore(inherited, sys::now_millis(), &mut worker.context)?;
        worker.publish_load();
        Ok(())
    }

    pub(super) fn restore_flow(
        &mut self,
        listener: &Arc<Listener>,
        socket: Socket,
        endpoint: SocketAddr,
        state: FlowState,
    ) -> io::Result<()> {
        let worker = self.workers_mut().nth(listener.port.worker).ok_or(io::ErrorKind::NotFound)?;
        worker.flows.restore(listener, socket, endpoint, state, &mut worker.context)
    }
}

impl Drop for Paused {
    fn drop(&mut self) {
        for LentWorker { worker, give_back } in self.0.drain(..) {
            let _ = give_back.send(worker);
        }
    }
}
