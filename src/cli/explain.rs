//! `kube-splice explain`.

mod render;

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;

use super::output::{Common, no_answer};
use super::wording;
use crate::admin::control::report::{Client, Explanation, InvalidClient, InvalidTarget, Target};
use crate::admin::control::{self, Query};
use crate::config::{self, Source};
use crate::diagnose::on_site::without_proxy::{self, Question};
use crate::diagnose::on_site::{self, Site};
use crate::diagnose::{Wording, look_up_pod};
use crate::source::api;

const WITHOUT_PROXY: &str = "Where no kube-splice runs";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A Service as NAMESPACE/NAME or by its DNS name, or an IP address; either may end in :PORT
    target: String,
    /// The namespace of a Service or Pod that is given by its name alone
    #[arg(short, long, value_name = "NAMESPACE")]
    namespace: Option<String>,
    /// Ask for this client, and dial from its network if that is on this node: a Pod as NAMESPACE/NAME, or an IP address
    #[arg(long, value_name = "CLIENT")]
    from: Option<String>,
    #[command(flatten)]
    common: Common,
    /// Read the Service with this kubeconfig [default: the pod's account]
    #[arg(long, value_name = "FILE", help_heading = WITHOUT_PROXY)]
    kubeconfig: Option<PathBuf>,
    /// The API server's address, in place of the kubeconfig's or of its cluster IP
    #[arg(long, value_name = "URL", help_heading = WITHOUT_PROXY)]
    master: Option<String>,
    /// Sign in with this bearer token, such as `kubectl create token` gives
    #[arg(long, value_name = "TOKEN", help_heading = WITHOUT_PROXY)]
    token: Option<String>,
    /// This node's name [default: the host's, or that of the Node with one of its addresses]
    #[arg(long, value_name = "NAME", help_heading = WITHOUT_PROXY)]
    hostname_override: Option<String>,
}

#[derive(Debug, thiserror::Error)]
enum Unanswered {
    #[error("invalid target {0:?}: {1}")]
    Target(String, InvalidTarget),
    #[error("invalid --from {0:?}: {1}")]
    Client(String, InvalidClient),
    #[error("{0}. To examine the Service without one, give --kubeconfig")]
    NothingToAsk(control::Error),
}

pub fn run(args: Args) -> ExitCode {
    match explain(&args) {
        Ok(explanation) => args.common.finish(&explanation, explanation.works, render::render),
        Err(error) => no_answer(error),
    }
}

fn explain(args: &Args) -> Result<Explanation, Box<dyn Error>> {
    let namespace = args.namespace.as_deref();
    let target =
        Target::parse(&args.target, namespace).map_err(|cause| Unanswered::Target(args.target.clone(), cause))?;
    let parse_client =
        |text: &String| Client::parse(text, namespace).map_err(|cause| Unanswered::Client(text.clone(), cause));
    let from = args.from.as_ref().map(parse_client).transpose()?;
    let wording = wording::for_source(&Source::Api { kubeconfig: None, master: None });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;

    let prepared =
        match control::ask::<Explanation>(&args.common.state_dir, &Query::Explain(target.clone(), from.clone())) {
            Ok(mut explanation) => {
                if args.kubeconfig.is_some() && explanation.from_addresses.is_empty() {
                    let source = Source::Api { kubeconfig: args.kubeconfig.clone(), master: args.master.clone() };
                    explanation.from_addresses = runtime.block_on(look_up_pod(source, from.as_ref()));
                }
                let site = Site::with_proxy(&explanation);
                Ok((explanation, site))
            }
            Err(absence @ control::Error::NotRunning(_)) => {
                runtime.block_on(ask_api_server(args, target, from, absence, wording))
            }
            Err(error) => Err(error.into()),
        };
    let result = prepared.map(|(mut explanation, site)| {
        runtime.block_on(on_site::examine(&mut explanation, &site, wording));
        Explanation { network_namespace: None, from_addresses: Vec::new(), ..explanation }
    });
    // A name server that does not answer would hold up an orderly end.
    runtime.shutdown_background();
    result
}

async fn ask_api_server(
    args: &Args,
    target: Target,
    from: Option<Client>,
    absence: control::Error,
    wording: Wording,
) -> Result<(Explanation, Site), Box<dyn Error>> {
    let origin =
        api::Origin { kubeconfig: args.kubeconfig.clone(), master: args.master.clone(), token: args.token.clone() };
    let client = match api::Client::of(origin, api::Purpose::Diagnosis) {
        Err(api::Error::NotInCluster(_)) => return Err(Unanswered::NothingToAsk(absence).into()),
        other => other?,
    };
    let mut settings = config::load(None, Vec::new())?.settings;
    if let Some(name) = args.hostname_override.as_ref().filter(|name| !name.is_empty()) {
        settings.node_name = name.trim().to_lowercase();
    }
    Ok(without_proxy::prepare(&client, Question { target, from, settings }, wording).await?)
}
