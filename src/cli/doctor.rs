//! `kube-splice doctor`.

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;

use super::output::{Common, Page, label, no_answer};
use super::wording;
use crate::admin::control::report::{Checkup, Level};
use crate::admin::control::{self, Query};
use crate::config::{self, Source};
use crate::diagnose::{check_api_access, doctor};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Check API access with this kubeconfig [default: the running proxy's, or the pod's account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Check API access with the kubeconfig that this KubeProxyConfiguration names
    #[arg(long, value_name = "FILE", conflicts_with = "kubeconfig")]
    config: Option<PathBuf>,
    #[command(flatten)]
    common: Common,
}

pub fn run(args: &Args) -> ExitCode {
    match checkup(args) {
        Ok(checkup) => args.common.finish(&checkup, checkup.healthy, render),
        Err(error) => no_answer(error),
    }
}

fn checkup(args: &Args) -> Result<Checkup, Box<dyn Error>> {
    let mut settings = config::load(args.config.as_deref(), Vec::new())?.settings;
    if args.kubeconfig.is_some() {
        settings.source = Source::Api { kubeconfig: args.kubeconfig.clone(), master: None };
    }
    let wording = wording::for_source(&settings.source);
    let mut checks = match control::ask::<Checkup>(&args.common.state_dir, &Query::Doctor) {
        Ok(checkup) if args.kubeconfig.is_none() && args.config.is_none() => return Ok(checkup),
        Ok(checkup) => checkup.checks,
        Err(error @ (control::Error::NotRunning(_) | control::Error::NeedsRoot(_) | control::Error::Silent)) => {
            doctor::without_proxy(error, wording)
        }
        Err(error) => return Err(error.into()),
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    checks.extend(runtime.block_on(check_api_access(&settings, wording)));
    // A name server that does not answer would hold up an orderly end.
    runtime.shutdown_background();
    Ok(Checkup::new(checks))
}

fn render(Checkup { checks, .. }: &Checkup, page: &mut Page) {
    for check in checks {
        page.finding("", &format!("{:16}", check.topic), &check.finding);
    }
    let tally = [(Level::Fault, "Faults"), (Level::Warning, "warnings"), (Level::Skipped, "skipped")]
        .map(|(level, name)| format!("{name}: {}", checks.iter().filter(|check| check.finding.level == level).count()));
    let worst = checks.iter().map(|check| check.finding.level).max().unwrap_or(Level::Ok);
    page.line(&[]);
    page.line(&[(label(worst).0, &tally.join(", "))]);
}
