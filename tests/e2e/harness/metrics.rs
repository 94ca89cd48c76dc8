//! Reads values from a scrape, by selectors such as `name service=web protocol=TCP`.

const MANUAL: &str = concat!(include_str!("../../../docs/metrics.md"), include_str!("../../../docs/faults.md"));

/// The values of the series that the selector matches.
pub fn series(scrape: &str, selector: &str) -> Vec<f64> {
    let mut words = selector.split(' ');
    let name = words.next().unwrap();
    let wanted: Vec<_> = words.map(|label| format!("{}\"", label.replacen('=', "=\"", 1))).collect();
    let matching = |line: &str| {
        let (series, value) = line.rsplit_once(' ')?;
        let parts: Vec<_> = series.split(['{', ',', '}']).collect();
        (parts[0] == name && wanted.iter().all(|label| parts.contains(&&**label))).then(|| value.parse().unwrap())
    };
    scrape.lines().filter_map(matching).collect()
}

/// The sum of [`series`] as a whole number, or `None` if the selector names nothing that the proxy counts.
pub fn total(scrape: &str, selector: &str) -> Option<usize> {
    let values = series(scrape, selector);
    if values.is_empty() && !awaits_first_event(scrape, selector) {
        return None;
    }
    Some(values.iter().sum::<f64>() as usize)
}

/// Among many Services, a series with a `reason` appears with its first event, and so does one with an unusual `code`.
/// Its absence means 0 only if the scrape declares the metric, the manual knows the reason, and the other labels
/// select a series that is always there.
fn awaits_first_event(scrape: &str, selector: &str) -> bool {
    let mut words = selector.split(' ');
    let name = words.next().unwrap();
    let (sparse_label, mut witness) = match name {
        "kube_splice_dial_errors_total"
        | "kube_splice_closed_connections_total"
        | "kube_splice_refused_connections_total"
        | "kube_splice_dropped_datagrams_total" => ("reason=", vec!["kube_splice_connections_total"]),
        "rest_client_requests_total" => ("code=", vec![name]),
        _ => return false,
    };
    for label in words {
        if !label.starts_with(sparse_label) {
            witness.push(label);
        }
        if label.strip_prefix("reason=").is_some_and(|reason| !MANUAL.contains(&format!("| `{reason}` |"))) {
            return false;
        }
    }
    scrape.contains(&format!("# TYPE {name} ")) && !series(scrape, &witness.join(" ")).is_empty()
}

#[test]
fn only_a_series_that_awaits_its_first_event_reads_as_zero() {
    let scrape = r#"kube_splice_connections_total{service="web"} 3
# TYPE kube_splice_dial_errors_total counter
# TYPE rest_client_requests_total counter
rest_client_requests_total{code="200"} 1"#;
    for (selector, expected) in [
        ("kube_splice_connections_total service=web", Some(3)),
        ("kube_splice_dial_errors_total service=web reason=loop", Some(0)),
        ("rest_client_requests_total code=403", Some(0)),
        ("kube_splice_renamed_total", None),
        ("kube_splice_connections_total service=other", None),
        ("kube_splice_dial_errors_total service=other", None),
        ("kube_splice_dial_errors_total reason=renamed", None),
        ("kube_splice_dropped_datagrams_total service=web", None),
        ("rest_client_requests_total status=403", None),
    ] {
        assert_eq!(total(scrape, selector), expected, "{selector}");
    }
}
