//! `kube-splice doctor`.

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;

use super::args::policy_mode_parser;
use super::output::{Common, Page, label, no_answer};
use super::wording;
use crate::admin::control::report::{Checkup, Level};
use crate::admin::control::{self, Query};
use crate::config::{self, Source};
use crate::diagnose::{check_annotations, check_api_access, doctor};
use crate::model::PolicyMode;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Check API access with this kubeconfig [default: the running proxy's, or the pod's account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Check API access with the kubeconfig that this KubeProxyConfiguration names
    #[arg(long, value_name = "FILE", conflicts_with = "kubeconfig")]
    config: Option<PathBuf>,
    /// Check API access for this mode, and without a proxy the node too [default: the running proxy's, or off]
    #[arg(long, value_name = "MODE", value_parser = policy_mode_parser())]
    network_policy: Option<PolicyMode>,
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
    let checks_own_access = args.kubeconfig.is_some() || args.config.is_some() || args.network_policy.is_some();
    let answer = control::ask::<Checkup>(&args.common.state_dir, &Query::Doctor);
    let has_proxy = answer.is_ok();
    let Checkup { mut checks, policy_mode, .. } = match answer {
        Ok(checkup) if !checks_own_access => return Ok(checkup),
        Ok(checkup) => checkup,
        Err(error @ (control::Error::NotRunning(_) | control::Error::NeedsRoot(_) | control::Error::Silent)) => {
            let mode = args.network_policy.unwrap_or_default();
            Checkup::new(doctor::without_proxy(error, mode, wording), mode)
        }
        Err(error) => return Err(error.into()),
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    settings.network_policy = args.network_policy.unwrap_or(policy_mode);
    let mut from_api = runtime.block_on(check_api_access(&settings, wording));
    if !has_proxy && from_api.iter().all(|check| check.finding.level != Level::Fault) {
        from_api.extend(runtime.block_on(check_annotations(&settings, wording)));
    }
    for check in from_api {
        // Of the cluster's policies, the proxy's credentials may have shown the same.
        if check.finding.level != Level::Warning || !checks.contains(&check) {
            checks.push(check);
        }
    }
    // A name server that does not answer would hold up an orderly end.
    runtime.shutdown_background();
    Ok(Checkup::new(checks, policy_mode))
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
