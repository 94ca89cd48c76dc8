//! Carries out the actions of the life cycle, from the start of the process to its end.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use futures_util::future::OptionFuture;
use tokio::net::UnixStream;

use super::attachment::Attachment;
use super::cluster_state::ClusterState;
use super::error::Error;
use super::life_cycle::{Action, Event, LifeCycle};
use super::node_lock::{NodeLock, Owner};
use super::parts::Parts;
use super::proxy::{Outcome, Proxy, warn_of_bind_errors};
use super::signals::StopSignals;
use super::standby::Standby;
use super::{cleanup, control, unseen_policies, watchdog};
use crate::admin::{self, Admin};
use crate::config::Settings;
use crate::connections::LogSender;
use crate::diagnose::Wording;
use crate::handover::{self, Kept, Predecessor};
use crate::intercept::{self, Engine};
use crate::model::Family;

/// How often a process that waits for another looks whether that one still has the lock.
const LOCK_POLL: Duration = Duration::from_millis(200);
/// How often the lock and the health checks' ports are tried again, while the first lists have not come.
const LISTS_POLL: Duration = Duration::from_secs(1);

pub async fn run(settings: &Settings, wording: Wording, log: Option<LogSender>) -> Result<(), Error> {
    let mut signals = StopSignals::new().map_err(Error::starting("to wait for signals"))?;
    // The demo writes no rules, so it and a cleanup can't harm each other.
    if settings.intercept.changes_kernel() {
        tokio::select! {
            () = cleanup::exclude() => {}
            () = signals.next() => return Ok(()),
        }
    }
    let mut process = Process {
        settings,
        wording,
        log,
        cluster: ClusterState::start(settings)?,
        node_lock: NodeLock::open(&settings.state_dir),
        engine: None,
        keeps_direct: Vec::new(),
        admin: None,
        early_queries: None,
        has_synced: false,
        standby: None,
        call: None,
    };
    watchdog::start(process.cluster.admin.clone())?;
    let mut life_cycle = LifeCycle::new(Instant::now());
    let mut action = Action::ClaimLock;
    loop {
        let event = match action {
            Action::ClaimLock => Event::LockChecked(process.node_lock.claim()),
            Action::Sync(owner) => unless_stopped(&mut signals, process.sync(owner)).await?,
            Action::StartAlone => unless_stopped(&mut signals, process.start_alone()).await?,
            Action::TakeOver => unless_stopped(&mut signals, process.take_over()).await?,
            Action::BackOff { warning } => unless_stopped(&mut signals, process.back_off(warning)).await?,
            Action::StandBy => unless_stopped(&mut signals, process.stand_by()).await?,
            // The main loop takes the signals itself, as it has to drain.
            Action::Serve(proxy) => process.serve(proxy, &mut signals).await?,
            Action::Exit => return Ok(()),
        };
        action = life_cycle.step(event, Instant::now());
    }
}

/// What an action ends in.
type Step<'a> = Result<Event<Box<Proxy<'a>>>, Error>;

async fn unless_stopped<'a>(signals: &mut StopSignals, action: impl Future<Output = Step<'a>>) -> Step<'a> {
    tokio::select! {
        event = action => event,
        () = signals.next() => Ok(Event::Stopped),
    }
}

struct Process<'a> {
    settings: &'a Settings,
    wording: Wording,
    log: Option<LogSender>,
    cluster: ClusterState,
    node_lock: NodeLock,
    /// The engine and the HTTP servers are made while syncing, and wait here for the proxy that takes them.
    engine: Option<Box<dyn Engine>>,
    admin: Option<Admin>,
    /// The families for which the engine was told to keep the `direct` mode of a running proxy.
    keeps_direct: Vec<Family>,
    /// The task that serves the control socket until the proxy does.
    early_queries: Option<control::EarlyQueries>,
    /// The lists have been complete. From then on, rights that are lost are waited for like a server that is away.
    has_synced: bool,
    standby: Option<Standby>,
    /// The proxy that has called us back waits for as long as this is open.
    call: Option<UnixStream>,
}

impl<'a> Process<'a> {
    async fn sync(&mut self, owner: Owner) -> Step<'a> {
        if owner == Owner::Us {
            self.standby = None;
            self.answer_health_checks()?;
        }
        // The source starts only now that health checks are answered, because a credential plugin or a large manifest
        // may take a while.
        self.cluster.start_source(self.settings)?;
        let engine = self.take_engine(owner).await?;
        let modes = self.engine.insert(engine).modes();
        self.cluster.fall_back_on_saved_state(self.settings, self.node_lock.is_held()).await;
        if !self.has_synced {
            self.cluster.check_rights(self.settings)?;
        }
        if self.cluster.is_complete() {
            // By now the API server is known to answer, unless the saved state is served.
            if self.settings.beside_kube_proxy && !self.has_synced {
                unseen_policies::log(self.settings);
            }
            self.has_synced = true;
            return Ok(Event::ListsComplete);
        }
        if owner == Owner::Us && self.early_queries.is_none() {
            let listener = self.node_lock.listen_for_queries();
            self.early_queries = Some(control::answer_while_syncing(listener, self.settings, modes, self.wording));
        }
        if let Some(queries) = &self.early_queries {
            queries.missing_lists.send_replace(self.cluster.missing_lists());
        }
        self.cluster.follow_until_complete(LISTS_POLL).await;
        Ok(Event::WaitedForLists)
    }

    /// The servers run before the first lists have come, so that liveness probes pass while the API server is away.
    fn answer_health_checks(&mut self) -> Result<(), Error> {
        let mut admin = self.take_admin();
        let mut errors = admin.reconcile(&self.cluster.host);
        if self.settings.bind_hard_fail
            && let Some(index) = errors.iter().position(|error| error.is_configured)
        {
            return Err(errors.swap_remove(index).into());
        }
        warn_of_bind_errors(&errors);
        self.admin = Some(admin);
        Ok(())
    }

    fn take_admin(&mut self) -> Admin {
        self.admin.take().unwrap_or_else(|| {
            // Until now another process may have served the node, and answered its health checks.
            self.cluster.admin.health().phase = admin::Phase::Starting(Instant::now());
            self.new_admin(BTreeMap::new())
        })
    }

    fn new_admin(&self, inherited: BTreeMap<SocketAddr, OwnedFd>) -> Admin {
        let mut admin = Admin::new(self.settings, self.cluster.admin.clone(), inherited);
        admin.frozen_addresses = self.node_lock.frozen_addresses();
        admin
    }

    /// Chooses an engine, unless one is waiting that was chosen for the node as it is now.
    async fn take_engine(&mut self, owner: Owner) -> Result<Box<dyn Engine>, Error> {
        let keep_direct = match owner {
            Owner::Us => Vec::new(),
            Owner::AnotherProcess => self.cluster.off_thread(intercept::families_in_direct_mode).await,
        };
        if let Some(engine) = self.engine.take()
            && keep_direct == self.keeps_direct
        {
            return Ok(engine);
        }
        self.keeps_direct.clone_from(&keep_direct);
        let settings = self.settings.clone();
        Ok(self.cluster.off_thread(move || intercept::choose_engine(&settings, &keep_direct)).await?)
    }

    async fn start_alone(&mut self) -> Step<'a> {
        let mut attachment = Attachment::new(self.node_lock.state_dir().cloned());
        let (kept, attachment) = self.cluster.off_thread(move || (attachment.collect(), attachment)).await;
        // Kept connections need the intercept mode that they began in, as those of a running proxy do.
        let has_connections = kept.as_ref().is_some_and(Kept::has_connections);
        let engine = self.take_engine(if has_connections { Owner::AnotherProcess } else { Owner::Us }).await?;
        let admin = self.take_admin();
        self.early_queries = None;
        let frozen_addresses = self.node_lock.frozen_addresses();
        let mut parts =
            Parts::start(self.settings, &mut self.cluster, engine, attachment, frozen_addresses, self.log.clone())?;
        parts.resume(&self.cluster, kept);
        Ok(Event::Started(Proxy::new(self.settings, self.wording, parts, admin)?.into()))
    }

    async fn take_over(&mut self) -> Step<'a> {
        let call = self.call.take();
        match self.try_to_take_over().await {
            // An exit would have us started again, and we would then take over from whoever serves.
            Err(error) if call.is_some() => {
                tracing::warn!("{error}");
                Ok(Event::NoOffer(io::Error::other(error)))
            }
            step => step,
        }
    }

    async fn try_to_take_over(&mut self) -> Step<'a> {
        let stream = match self.node_lock.connect_to_owner() {
            Ok(stream) => stream,
            Err(error) => return Ok(Event::NoOffer(error)),
        };
        let mut attachment = Attachment::new(self.node_lock.state_dir().cloned());
        let ask = move || (Predecessor::ask(stream, attachment.prepare()), attachment);
        let (offer, attachment) = self.cluster.off_thread(ask).await;
        let offer = match offer {
            Ok(offer) => offer,
            Err(handover::Error::Io(error)) => return Ok(Event::NoOffer(error)),
            Err(error @ handover::Error::OtherNetwork) => {
                self.node_lock.give_up_state_dir(&format_args!("another kube-splice has it, but {error}"));
                return Ok(Event::LockChecked(Owner::Us));
            }
            Err(error) => return Err(error.into()),
        };
        let engine = self.take_engine(Owner::AnotherProcess).await?;
        let mut parts =
            Parts::start(self.settings, &mut self.cluster, engine, attachment, Default::default(), self.log.clone())?;
        match parts.take_over(&self.cluster, offer.predecessor, offer.listeners) {
            Ok(()) => {}
            Err(Error::Handover(handover::Error::Io(error))) => return Ok(Event::HandoverBrokeOff(error)),
            Err(error) => return Err(error),
        }
        self.node_lock.inherit(offer.lock);
        self.standby = None;
        self.cluster.admin.health().began_serving();
        let admin = self.new_admin(offer.admin);
        parts.dataplane.frozen_addresses.clone_from(&admin.frozen_addresses);
        Ok(Event::Started(Proxy::new(self.settings, self.wording, parts, admin)?.into()))
    }

    async fn back_off(&mut self, warning: Option<io::Error>) -> Step<'a> {
        if let Some(error) = warning {
            tracing::warn!("another kube-splice runs here and does not hand over ({error}); still trying");
        }
        self.cluster.follow_for(LOCK_POLL).await;
        Ok(Event::LockChecked(self.node_lock.claim_if_freed()))
    }

    async fn serve(&mut self, proxy: Box<Proxy<'a>>, signals: &mut StopSignals) -> Step<'a> {
        match proxy.serve(&mut self.cluster, signals, &mut self.node_lock).await? {
            Outcome::Stopped => {
                self.cluster.flush_saved_state().await;
                // No `--cleanup` follows in this mode.
                if self.settings.beside_kube_proxy {
                    self.node_lock.remove_sockets();
                }
                Ok(Event::Stopped)
            }
            Outcome::Parked => {
                self.cluster.flush_saved_state().await;
                Ok(Event::Stopped)
            }
            Outcome::Replaced => Ok(Event::Stopped),
            Outcome::HandedOver(standby) => {
                self.cluster.stop_saving();
                self.standby = standby;
                self.node_lock.release();
                Ok(Event::HandedOver)
            }
        }
    }

    async fn stand_by(&mut self) -> Step<'a> {
        tokio::select! {
            () = self.cluster.follow_for(LOCK_POLL) => {}
            Some(call) = OptionFuture::from(self.standby.as_ref().map(Standby::next_call)) => {
                tracing::info!("our successor is stopping; taking over again");
                self.call = Some(call);
                self.cluster.fall_back_on_saved_state(self.settings, self.node_lock.is_held()).await;
                return Ok(Event::CalledBack);
            }
        }
        let owner = self.node_lock.claim_if_freed();
        if owner == Owner::Us {
            tracing::warn!("our successor has gone; serving again");
        }
        Ok(Event::LockChecked(owner))
    }
}
