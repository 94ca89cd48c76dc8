//! The longest pause that clients see while a second kube-splice takes over from the first.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::Probe;
use crate::plan::{Plan, Workload};
use crate::report::units::time;
use crate::results::Upgrade;
use crate::testbed::Testbed;
use crate::testbed::machine::Cores;
use crate::traffic::{Load, Shape};

pub fn run(plan: &Plan, cores: Cores) -> Result<Upgrade> {
    let (testbed, binary, load) = (Testbed::new(cores)?, plan.binary()?, Workload::Upgrade.load());
    testbed.publish_service(false)?;
    let start = || testbed.kube_splice(&binary, &["--workers=1"], &cores.all());
    let old = start()?;
    let mut open = Probe::open(&testbed, load)?;
    let mut new = Probe::open(&testbed, Load::new(Shape::Connections, 4, 100).paced(Duration::from_millis(2)))?;
    let worst_latency_before = open.worst_latency_for(2 * load.pause)?;

    let replace = || {
        std::thread::sleep(load.pause / 5);
        let began = Instant::now();
        let successor = start()?;
        let takeover = began.elapsed().as_secs_f64();
        old.terminate()?;
        // Long enough for every connection to be used with the old process gone.
        std::thread::sleep(2 * load.pause);
        // The successor must outlive the requests that are still in flight.
        Ok((takeover, successor))
    };
    let (pause_of_open_connections, (pause_of_new_connections, (takeover, _successor))) =
        open.worst_latency_during(|| new.worst_latency_during(replace))?;

    let mut failures = open.failures;
    failures.add(&new.failures);
    let pause = time(pause_of_open_connections.max(pause_of_new_connections));
    eprintln!("  longest pause {pause}, ready after {}, failures: {failures}", time(takeover));
    Ok(Upgrade { worst_latency_before, pause_of_open_connections, pause_of_new_connections, takeover, failures })
}
