//! Reads the samples of the demo's Services from Prometheus' text format.

use std::collections::HashMap;

/// One line of the form `name{label="value",...} 1`.
pub struct Sample<'a> {
    pub line: &'a str,
    pub value: f64,
    name: &'a str,
    labels: HashMap<&'a str, &'a str>,
}

impl<'a> Sample<'a> {
    /// Returns `None` for a comment or a sample without labels. The label values of a Service are Kubernetes names,
    /// which have no commas or escapes.
    fn parse(line: &'a str) -> Option<Self> {
        let (name, rest) = line.split_once('{')?;
        let (pairs, value) = rest.rsplit_once("} ")?;
        let mut labels = HashMap::new();
        for pair in pairs.split(',') {
            let (label, quoted) = pair.split_once('=')?;
            labels.insert(label, quoted.trim_matches('"'));
        }
        Some(Self { line, value: value.parse().ok()?, name, labels })
    }
}

/// Returns the samples of the metric `name` for one Service.
pub fn samples<'a>(scrape: &'a str, name: &str, service: &str) -> Vec<Sample<'a>> {
    let all = scrape.lines().filter_map(Sample::parse);
    all.filter(|sample| sample.name == name && sample.labels.get("service") == Some(&service)).collect()
}

pub fn sum(samples: &[Sample]) -> f64 {
    samples.iter().map(|sample| sample.value).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_name_and_the_service_label_count() {
        let scrape = r#"# TYPE bytes counter
bytes{service="web",port="a"} 1
bytes{port="b",service="web"} 2
bytes{service="web2",port="web"} 4
bytes{other_service="web"} 8
bytes_total{service="web"} 16
bytes 32"#;
        assert_eq!(sum(&samples(scrape, "bytes", "web")), 3.0);
    }
}
