//! Asks the workers who is connected, a slice at a time, so that their traffic goes on. Its methods block.

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use super::record::Detail;
use super::survey::{Question, SliceRequest};
use super::worker::{WorkerCommand, WorkerHandle};
use crate::connections::{ClientPods, Record, Selection, Tally};
use crate::model::Protocol;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
#[error("a worker has not answered, as happens during an upgrade or a stop; try again")]
pub struct NoAnswer;

pub struct Surveyor {
    pub(super) workers: Arc<[WorkerHandle]>,
    pub pods: Arc<ClientPods>,
}

impl Surveyor {
    /// Gives `visit` the records of the selected connections and flows. It returns the detail that it wants from then
    /// on. Those that begin or end meanwhile may be missed.
    pub fn visit_open(
        &self,
        selection: Selection,
        mut detail: Detail,
        visit: &mut dyn FnMut(Vec<Record>) -> Detail,
    ) -> Result<(), NoAnswer> {
        let selection = Arc::new(selection);
        for protocol in Protocol::ALL {
            for worker in self.workers.iter() {
                let mut next = Some(0);
                while let Some(start) = next {
                    let request = SliceRequest { selection: selection.clone(), detail, protocol, start };
                    let slice = ask(worker, |reply| Question::Slice(request, reply))?;
                    next = slice.next;
                    detail = visit(slice.records);
                }
            }
        }
        Ok(())
    }

    /// Sums up what has ended since the first of a series of calls, which must come every few seconds.
    pub fn tally_ended(&self) -> Result<Tally, NoAnswer> {
        let mut tally = Tally::default();
        for worker in self.workers.iter() {
            tally.merge(ask(worker, Question::Ended)?);
        }
        Ok(tally)
    }
}

fn ask<T>(worker: &WorkerHandle, question: impl FnOnce(Sender<T>) -> Question) -> Result<T, NoAnswer> {
    let (reply, answer) = mpsc::channel();
    worker.send(WorkerCommand::Survey(question(reply)));
    answer.recv_timeout(ANSWER_TIMEOUT).map_err(|_| NoAnswer)
}
