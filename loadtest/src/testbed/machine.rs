//! The hardware: what it is, who runs on which core, and how busy those were.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

use crate::results::Setting;

/// USER_HZ, the unit of /proc's times on every architecture that Kubernetes runs on.
pub const TICKS_PER_SECOND: f64 = 100.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cores {
    pub client: usize,
    pub server: usize,
    pub proxy: usize,
}

impl Cores {
    pub fn choose() -> Result<Self> {
        Self::among(&allowed_cores()?).context("the benchmark needs two cores, so that the proxy has one to itself")
    }

    fn among(allowed: &[usize]) -> Option<Self> {
        match *allowed {
            [] | [_] => None,
            [load, proxy] => Some(Self { client: load, server: load, proxy }),
            // Every other one, as neighbours are often two threads of one core.
            [.., client, _, server, _, proxy] | [.., client, server, proxy] => Some(Self { client, server, proxy }),
        }
    }

    pub fn all(self) -> Vec<usize> {
        let mut all = vec![self.client, self.server, self.proxy];
        all.dedup();
        all
    }

    /// Seconds that these cores have been idle. The kernel times that exactly, whereas it only samples busy time.
    pub fn idle(self) -> Result<f64> {
        idle_seconds(&fs::read_to_string("/proc/stat")?, &self.all()).context("unexpected text in /proc/stat")
    }

    fn load_now(self) -> Result<f64> {
        let (before, window) = (self.idle()?, Duration::from_millis(500));
        std::thread::sleep(window);
        Ok((1.0 - (self.idle()? - before) / window.as_secs_f64() / self.all().len() as f64).max(0.0))
    }
}

pub fn describe(cores: Cores) -> Result<Setting> {
    let (system, processors) = (nix::sys::utsname::uname()?, fs::read_to_string("/proc/cpuinfo")?);
    Ok(Setting {
        processor: field(&processors, "model name").map_or_else(|| system.machine().display().to_string(), Into::into),
        cores: allowed_cores()?.len(),
        memory: kibibytes(&fs::read_to_string("/proc/meminfo")?, "MemTotal").context("no MemTotal in /proc/meminfo")?,
        kernel: format!("Linux {}", system.release().display()),
        server_shares_client_core: cores.server == cores.client,
        background_load: cores.load_now()?,
        ..Setting::default()
    })
}

fn allowed_cores() -> Result<Vec<usize>> {
    let allowed = sched_getaffinity(Pid::from_raw(0))?;
    Ok((0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true)).collect())
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim() == name).map(|found| found.1.trim())
}

/// The bytes in a line such as `Rss: 12 kB`.
pub fn kibibytes(text: &str, name: &str) -> Option<f64> {
    Some(field(text, name)?.strip_suffix(" kB")?.parse::<f64>().ok()? * 1024.0)
}

fn idle_seconds(stat: &str, cores: &[usize]) -> Option<f64> {
    let idle_and_iowait = |core: &usize| -> Option<f64> {
        let line = stat.lines().find_map(|line| line.strip_prefix(&format!("cpu{core} ")))?;
        line.split_whitespace().skip(3).take(2).map(|ticks| ticks.parse::<f64>().ok()).sum()
    };
    Some(cores.iter().map(idle_and_iowait).sum::<Option<f64>>()? / TICKS_PER_SECOND)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_proxy_never_shares_its_core() {
        assert_eq!(Cores::among(&[0]), None);
        assert_eq!(Cores::among(&[2, 5]), Some(Cores { client: 2, server: 2, proxy: 5 }));
        assert_eq!(Cores::among(&[0, 1, 2, 3]).unwrap().all(), [1, 2, 3]);
        assert_eq!(Cores::among(&[0, 1, 2, 3, 4, 5]).unwrap().all(), [1, 3, 5]);
    }

    #[test]
    fn idle_time_counts_only_the_chosen_cores() {
        let stat = "cpu  9 9 9 999 9\ncpu10 1 1 1 700 1\ncpu1 1 1 1 200 50 3\ncpu2 1 1 1 100 0 3\n";
        assert_eq!(idle_seconds(stat, &[1, 2]), Some(3.5));
        assert_eq!(idle_seconds(stat, &[3]), None);
    }

    #[test]
    fn sizes_are_found_by_their_whole_name() {
        assert_eq!(kibibytes("RssAnon:\t 1 kB\nRss:    12 kB\n", "Rss"), Some(12_288.0));
    }
}
