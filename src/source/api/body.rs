//! Reads the bodies of answers, with the bounds on size and time that kube does not have.

use std::time::Duration;

use futures_util::{Stream, stream};
use http_body_util::BodyExt;
use hyper::body::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep_until, timeout};

use super::error::{AnswerError, Error, TransportError};
use super::page::Splitter;
use super::transport::Body;

const PAGE_TIMEOUT: Duration = Duration::from_secs(120);
/// etcd stores no object above 1.5 MiB, and JSON is a few times that.
pub const MAX_OBJECT_BYTES: usize = 32 << 20;
/// kube replaces an ended watch at once, which would be a flood if the server ended each as it began.
const MIN_WATCH_DURATION: Duration = Duration::from_secs(1);

/// Reads a body of at most `limit` bytes, after decompression.
pub async fn read_all(body: Body, limit: usize) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    let keep = |chunk: &[u8]| {
        bytes.extend_from_slice(chunk);
        Ok(())
    };
    read_chunks(body, limit, keep).await?;
    Ok(bytes)
}

/// One page of a list.
pub struct Page<T> {
    /// The page's JSON, with an empty list of items.
    pub envelope: Vec<u8>,
    pub items: Vec<T>,
    /// The size of the whole page.
    pub bytes: usize,
}

/// Reads a page of at most `limit` bytes, and parses each item as soon as it has come.
pub async fn read_page<T>(
    body: Body,
    limit: usize,
    mut parse: impl FnMut(&[u8]) -> serde_json::Result<T>,
) -> Result<Page<T>, Error> {
    let mut splitter = Splitter::new(MAX_OBJECT_BYTES);
    let mut items = Vec::new();
    let mut take = |json: &[u8]| {
        items.push(parse(json).map_err(|error| AnswerError::Json(error.into()))?);
        Ok(())
    };
    let bytes = read_chunks(body, limit, |chunk| splitter.push(chunk, &mut take)).await?;
    Ok(Page { envelope: splitter.finish(), items, bytes })
}

/// Hands each chunk to `take`, and returns the size of them all.
async fn read_chunks(
    mut body: Body,
    limit: usize,
    mut take: impl FnMut(&[u8]) -> Result<(), AnswerError>,
) -> Result<usize, Error> {
    let read = async {
        let mut bytes = 0;
        while let Some(chunk) = next_chunk(&mut body).await? {
            bytes += chunk.len();
            if bytes > limit {
                return Err(AnswerError::TooLarge.into());
            }
            take(&chunk)?;
        }
        Ok(bytes)
    };
    timeout(PAGE_TIMEOUT, read).await.unwrap_or(Err(Error::Silent))
}

async fn next_chunk(body: &mut Body) -> Result<Option<Bytes>, Error> {
    match body.frame().await {
        Some(Ok(frame)) => Ok(Some(frame.into_data().unwrap_or_default())),
        Some(Err(error)) => Err(Error::Transport(TransportError::BrokeOff(error.into()))),
        None => Ok(None),
    }
}

/// One line of a watch. It is parsed here because kube skips a line that is cut short, and with it a change. It is
/// written anew because kube can hand on the object as raw JSON only if `type` comes first.
#[derive(Deserialize, Serialize)]
struct WatchEvent<'a> {
    r#type: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

#[derive(PartialEq)]
enum Progress {
    NoEvent,
    Events,
    /// An `ERROR` event has come. The server sends nothing after one.
    Failed,
}

/// The body of a watch, as whole lines of JSON.
pub struct WatchBody {
    body: Body,
    /// What is left of the last chunk.
    unread: Bytes,
    idle_timeout: Duration,
    opened: Instant,
    progress: Progress,
}

impl WatchBody {
    /// The watch ends, as if the server had ended it, once nothing has come for `idle_timeout`.
    pub fn new(body: Body, idle_timeout: Duration) -> Self {
        Self { body, unread: Bytes::new(), idle_timeout, opened: Instant::now(), progress: Progress::NoEvent }
    }

    pub fn into_stream(self) -> impl Stream<Item = Result<Bytes, Error>> {
        stream::try_unfold(self, |mut watch| async { Ok(watch.next_event().await?.map(|event| (event, watch))) })
    }

    async fn next_event(&mut self) -> Result<Option<Bytes>, Error> {
        if self.progress == Progress::Failed {
            return Ok(None);
        }
        let Some(line) = self.next_line().await? else {
            if self.progress == Progress::NoEvent && self.opened.elapsed() < MIN_WATCH_DURATION {
                return Err(Error::EmptyWatch);
            }
            sleep_until(self.opened + MIN_WATCH_DURATION).await;
            return Ok(None);
        };
        let unreadable = |error: serde_json::Error| AnswerError::Json(error.into());
        let event: WatchEvent<'_> = serde_json::from_slice(&line).map_err(unreadable)?;
        self.progress = if event.r#type == "ERROR" { Progress::Failed } else { Progress::Events };
        let mut json = serde_json::to_vec(&event).map_err(unreadable)?;
        json.push(b'\n');
        Ok(Some(json.into()))
    }

    /// Reads the next line that is not blank. A part of one at the end is dropped, as the next watch brings it again.
    async fn next_line(&mut self) -> Result<Option<Vec<u8>>, Error> {
        let mut line = Vec::new();
        loop {
            let newline = self.unread.iter().position(|byte| *byte == b'\n');
            line.extend_from_slice(&self.unread.split_to(newline.map_or(self.unread.len(), |at| at + 1)));
            if line.len() > MAX_OBJECT_BYTES {
                return Err(AnswerError::EventTooLarge { limit: MAX_OBJECT_BYTES }.into());
            }
            match newline {
                Some(_) if line.trim_ascii().is_empty() => line.clear(),
                Some(_) => return Ok(Some(line)),
                None => match timeout(self.idle_timeout, next_chunk(&mut self.body)).await.unwrap_or(Ok(None))? {
                    Some(chunk) => self.unread = chunk,
                    None => return Ok(None),
                },
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::{StreamExt, TryStreamExt};
    use http_body_util::StreamBody;
    use hyper::body::Frame;

    use super::*;

    /// A body that brings these chunks, and then stays open.
    fn silent_after(chunks: &'static [&'static str]) -> Body {
        let frames = stream::iter(chunks).map(|chunk| Ok(Frame::data(Bytes::from(*chunk))));
        StreamBody::new(frames.chain(stream::pending())).boxed_unsync()
    }

    #[tokio::test]
    async fn a_silent_watch_ends_after_its_last_whole_event() {
        let body = silent_after(&["\n{\"object\":{},", "\"type\":\"ADDED\"}\r\n{\"type\":"]);
        let events = WatchBody::new(body, Duration::from_millis(50)).into_stream();
        assert_eq!(events.try_collect::<Vec<_>>().await.unwrap(), ["{\"type\":\"ADDED\",\"object\":{}}\n"]);
    }

    #[tokio::test]
    async fn reading_stops_at_the_limit() {
        assert!(matches!(
            read_all(silent_after(&["abc", "def"]), 5).await,
            Err(Error::Unreadable(AnswerError::TooLarge))
        ));
    }
}
