//! `kube-splice demo`: the real proxy on loopback, with built-in backends and a tour of what it does.

use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::process::{Signal, getpid, kill_process};
use tracing::level_filters::LevelFilter;

use super::{interruption, logging, output};
use crate::config::{Conntrack, Intercept, Settings, Source};
use crate::daemon;

mod backends;
mod layout;
mod tour;

use layout::Layout;

/// Far more than a start takes, for a small board under load.
const START_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot listen on loopback: {0}; the demo needs `lo` up and a few free ports above 8000")]
    Listen(io::Error),
    #[error("cannot write to the temporary folder: {0}; set TMPDIR to a folder that you can write to")]
    Folder(io::Error),
    #[error("cannot start a thread: {0}")]
    Thread(io::Error),
    #[error("the proxy failed: {0}")]
    Proxy(daemon::Error),
    #[error("the proxy did not come up")]
    NotReady,
    #[error("cannot write the output: {0}")]
    Output(io::Error),
    #[error("the tour was interrupted")]
    Interrupted,
    #[error("{0} of the tour's steps failed")]
    Tour(usize),
}

pub fn run(once: bool) -> Result<(), Error> {
    logging::init_at(LevelFilter::WARN, false);
    let (layout, backends) = Layout::claim().map_err(Error::Listen)?;
    backends.serve().map_err(Error::Thread)?;
    let folder = tempfile::Builder::new().prefix("kube-splice-demo-").tempdir().map_err(Error::Folder)?;
    let manifests = folder.path().join("services.yaml");
    std::fs::write(&manifests, layout.manifests()).map_err(Error::Folder)?;

    let interrupted = interruption::watch();
    let ready_file = folder.path().join("ready");
    let proxy = Proxy::start(
        Settings {
            source: Source::Manifests(manifests.clone()),
            intercept: Intercept::LocalAddresses,
            healthz_address: None,
            metrics_address: Some(layout.metrics),
            bind_hard_fail: true,
            oom_score_adj: None,
            conntrack: Conntrack::default(),
            state_dir: folder.path().join("state"),
            shutdown_timeout: Duration::ZERO,
            ready_file: Some(ready_file.clone()),
            ..Settings::defaults()
        },
        &ready_file,
    )
    .map_err(|error| if interrupted.load(Relaxed) { Error::Interrupted } else { error })?;

    let mut out = io::stdout();
    let colour = output::wants_colour(&out);
    let mut toured = match tour::run(&layout, &mut out, colour, &interrupted) {
        _ if interrupted.load(Relaxed) => Err(Error::Interrupted),
        Ok(0) => Ok(()),
        Ok(failed) => Err(Error::Tour(failed)),
        Err(error) => Err(Error::Output(error)),
    };
    if !once && toured.is_ok() {
        toured = invite(&mut out, &layout, &manifests).map_err(Error::Output);
    }
    if once || toured.is_err() {
        proxy.stop();
    }
    proxy.wait().and(toured)
}

fn invite(out: &mut impl Write, layout: &Layout, manifests: &Path) -> io::Result<()> {
    let Layout { web, sticky, metrics, .. } = layout;
    writeln!(
        out,
        "
Try it from another terminal:

  curl http://{web}/
  curl http://{sticky}/
  curl -o /dev/null http://{web}{}
  curl -s http://{metrics}/metrics | grep ^kube_splice

Edits to {} apply at once. Ctrl-C ends the demo.",
        backends::BULK_PATH,
        manifests.display()
    )
}

/// The daemon, on a thread of this process. It handles Ctrl-C itself.
struct Proxy(JoinHandle<Result<(), daemon::Error>>);

impl Proxy {
    fn start(settings: Settings, ready_file: &Path) -> Result<Self, Error> {
        let thread = thread::Builder::new().name("control".into()).spawn(|| daemon::run(settings));
        let proxy = Self(thread.map_err(Error::Thread)?);
        let started = Instant::now();
        while !ready_file.exists() {
            if proxy.0.is_finished() {
                return proxy.wait().and(Err(Error::NotReady));
            }
            if started.elapsed() > START_TIMEOUT {
                return Err(Error::NotReady);
            }
            thread::sleep(Duration::from_millis(10));
        }
        Ok(proxy)
    }

    fn stop(&self) {
        kill_process(getpid(), Signal::TERM).expect("a process may signal itself");
    }

    fn wait(self) -> Result<(), Error> {
        self.0.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map_err(Error::Proxy)
    }
}
