//! Numbers with three significant digits and a unit.

use crate::plan::Workload;
use crate::results::{Figure, PolicyFigure};

pub fn figure(workload: Workload, figure: Figure, value: f64) -> String {
    match figure {
        Figure::Rate if workload != Workload::Bulk => per_second(value),
        Figure::Rate | Figure::BulkRate => throughput(value),
        Figure::P50 | Figure::P99 | Figure::ProxyCpuPerOperation | Figure::MachineCpuPerOperation => time(value),
        Figure::Duel => format!("{value:.2} ×"),
        Figure::ProxyBusy => format!("{:.0}%", value * 100.0),
        Figure::Memory | Figure::MemoryPerConnection => bytes(value),
        Figure::FilesPerConnection => format!("{value:.2}"),
    }
}

pub fn policy_figure(figure: PolicyFigure, value: f64) -> String {
    match figure {
        PolicyFigure::PodRequests => value.to_string(),
        PolicyFigure::Memory | PolicyFigure::PeakMemory => bytes(value),
        PolicyFigure::Connection | PolicyFigure::ConnectionWithKeptAddress => format!("{value:.2} ×"),
        PolicyFigure::PodChange | PolicyFigure::PodChangeBesideConnections => time(value),
    }
}

pub fn per_second(rate: f64) -> String {
    scaled(rate, 1000.0, &["/s", "k/s", "M/s"])
}

pub fn throughput(mebibytes_per_second: f64) -> String {
    scaled(mebibytes_per_second, 1024.0, &[" MiB/s", " GiB/s"])
}

pub fn time(seconds: f64) -> String {
    scaled(seconds * 1e6, 1000.0, &[" µs", " ms", " s"])
}

pub fn bytes(count: f64) -> String {
    scaled(count, 1024.0, &[" B", " KiB", " MiB", " GiB"])
}

fn scaled(value: f64, step: f64, units: &[&str]) -> String {
    if units.len() > 1 && value.abs() >= step - 0.5 {
        return scaled(value / step, step, &units[1..]);
    }
    let decimals = [99.95, 9.995].iter().filter(|&&bound| value.abs() < bound).count();
    format!("{value:.decimals$}{}", units[0])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_never_adds_a_digit() {
        let times = [4.2e-7, 9.996e-6, 9.9996e-4, 0.25, 12.0].map(time);
        assert_eq!(times, ["0.42 µs", "10.0 µs", "1.00 ms", "250 ms", "12.0 s"]);
    }

    #[test]
    fn sizes_are_binary_and_rates_decimal() {
        assert_eq!([bytes(1536.0), per_second(1536.0), throughput(1536.0)], ["1.50 KiB", "1.54k/s", "1.50 GiB/s"]);
    }
}
