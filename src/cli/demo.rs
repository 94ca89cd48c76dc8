//! `kube-splice demo`: the real proxy on loopback, with built-in backends and a tour of what it does.

use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tracing::level_filters::LevelFilter;

use super::{interruption, logging, output};
use crate::config::{Conntrack, Intercept, Settings, Source};

mod backends;
mod http;
mod layout;
mod metrics;
mod proxy;
mod steps;
mod tour;

use layout::Layout;
use proxy::Proxy;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot listen on loopback: {0}; the demo needs `lo` up and a few free ports above 8000")]
    Listen(io::Error),
    #[error("cannot write to the temporary directory: {0}; set TMPDIR to a directory that you can write to")]
    TempDir(io::Error),
    #[error("cannot start a thread: {0}")]
    Thread(io::Error),
    #[error(transparent)]
    Proxy(#[from] proxy::Error),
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
    let directory = tempfile::Builder::new().prefix("kube-splice-demo-").tempdir().map_err(Error::TempDir)?;
    let manifests = directory.path().join("services.yaml");
    std::fs::write(&manifests, layout.manifests()).map_err(Error::TempDir)?;

    let interrupted = interruption::watch();
    let ready_file = directory.path().join("ready");
    let settings = Settings {
        source: Source::Manifests(manifests.clone()),
        intercept: Intercept::LocalAddresses,
        healthz_address: None,
        metrics_address: Some(layout.metrics),
        bind_hard_fail: true,
        oom_score_adj: None,
        conntrack: Conntrack::default(),
        state_dir: directory.path().join("state"),
        shutdown_timeout: Duration::ZERO,
        ready_file: Some(ready_file.clone()),
        ..Settings::defaults()
    };
    let proxy = match Proxy::start(settings, &ready_file) {
        Ok(proxy) => proxy,
        Err(_) if interrupted.load(Relaxed) => return Err(Error::Interrupted),
        Err(error) => return Err(error.into()),
    };

    let mut outcome = show_tour(&layout, &interrupted);
    if !once && outcome.is_ok() {
        outcome = invite(&mut io::stdout(), &layout, &manifests).map_err(Error::Output);
    }
    if once || outcome.is_err() {
        proxy.stop();
    }
    proxy.wait()?;
    outcome
}

fn show_tour(layout: &Layout, interrupted: &AtomicBool) -> Result<(), Error> {
    let mut out = io::stdout();
    let colour = output::wants_colour(&out);
    let failed_steps = tour::run(layout, &mut out, colour, interrupted);
    if interrupted.load(Relaxed) {
        return Err(Error::Interrupted);
    }
    match failed_steps.map_err(Error::Output)? {
        0 => Ok(()),
        failed => Err(Error::Tour(failed)),
    }
}

/// Tells the user what to try while the demo keeps running.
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
