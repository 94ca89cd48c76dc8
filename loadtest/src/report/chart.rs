//! The SVG chart: a band for each workload and a column for each figure. Every cell is scaled from zero to its
//! own largest value. The chart brings its own background, so it is readable on any page.

use super::{DNAT_NOTE, hardware_and_versions, headline, method, noise_warning, units};
use crate::plan::{Subject, Workload};
use crate::results::{Comparison, Figure, Results};

const WIDTH: f64 = 1040.0;
const MARGIN: f64 = 24.0;
const FIRST_COLUMN: f64 = 296.0;
const COLUMN: f64 = 146.0;
const LONGEST_BAR: f64 = 72.0;
const LINE: f64 = 17.0;

const STYLE: &str = "\
text{font:11px system-ui,-apple-system,'Segoe UI','Liberation Sans',sans-serif;fill:#59636e}
.title{font-size:19px}.heading{font-size:13px}.end{text-anchor:end}
.title,.heading,.strong{font-weight:600;fill:#1f2328}.claim{font-size:12px;font-weight:600;fill:#0969da}
.card{fill:#fff;stroke:#d1d9e0}.rule{fill:#d1d9e0}.tail{opacity:.4}
.ours{fill:#1f7aec}.copying{fill:#8fc1ff}.haproxy{fill:#e8963a}.nginx{fill:#3aa58b}.dnat{fill:#9099a3}
@media(prefers-color-scheme:dark){text{fill:#9ea7b3}.title,.heading,.strong{fill:#f0f6fc}.claim{fill:#58a6ff}
.card{fill:#0d1117;stroke:#3d444d}.rule{fill:#3d444d}.ours{fill:#4493f8}.dnat{fill:#6e7781}}";

const HEADINGS: [(&str, &str); 5] = [
    ("Rate", "more is better"),
    ("Latency", "p99, with p50 in solid"),
    ("Proxy CPU", "per operation"),
    ("Machine CPU", "with client and server"),
    ("Memory", "resident"),
];

fn columns(workload: Workload) -> [Figure; 5] {
    [
        if workload == Workload::BesideBulk { Figure::BulkRate } else { Figure::Rate },
        Figure::P99,
        Figure::ProxyCpuPerOperation,
        Figure::MachineCpuPerOperation,
        Figure::Memory,
    ]
}

pub fn render(results: &Results) -> String {
    let mut svg = Svg::default();
    svg.text(MARGIN, 38.0, "title", "What a Service costs, by what carries it");
    svg.text(MARGIN, 58.0, "", &hardware_and_versions(&results.setting));
    for (column, (heading, note)) in HEADINGS.iter().enumerate() {
        svg.text(column_x(column), 90.0, "heading", heading);
        svg.text(column_x(column), 105.0, "", note);
    }
    let mut y = results.workloads.iter().fold(115.0, |y, comparison| band(&mut svg, y, comparison));
    svg.rule(y);
    let mut notes = vec![method(&results.setting)];
    if results.workloads.iter().any(|comparison| headline(comparison).is_some()) {
        notes.push(
            "In blue: kube-splice against the cheapest other proxy. For CPU, both ran at once on one core.".into(),
        );
    }
    if results.workloads.iter().any(|comparison| comparison.rows.iter().any(|row| row.subject == Subject::Dnat)) {
        notes.push(DNAT_NOTE.into());
    }
    notes.extend(noise_warning(&results.setting));
    if !results.problems().is_empty() {
        notes.push("This run had failures: see its tables.".into());
    }
    y += 6.0;
    for note in notes {
        y += LINE;
        svg.text(MARGIN, y, "", &note);
    }
    svg.finish(y + LINE)
}

fn column_x(column: usize) -> f64 {
    FIRST_COLUMN + COLUMN * column as f64
}

/// Draws one workload below `top`, and returns its lower edge.
fn band(svg: &mut Svg, top: f64, comparison: &Comparison) -> f64 {
    let Comparison { workload, rows } = comparison;
    let baseline = |line: usize| top + 21.0 + LINE * line as f64;
    svg.rule(top);
    svg.text(MARGIN, baseline(0), "heading", workload.title());
    svg.text(MARGIN, baseline(1), "", workload.description());
    if let Some(headline) = headline(comparison) {
        svg.text(MARGIN, baseline(2), "claim", &headline);
    }
    for (line, row) in rows.iter().enumerate() {
        let (y, colour) = (baseline(line), colour(row.subject));
        let weight = if row.subject == Subject::KubeSplice { "strong" } else { "" };
        svg.text(FIRST_COLUMN - 12.0, y, &format!("end {weight}"), row.subject.title());
        for (column, figure) in columns(*workload).into_iter().enumerate() {
            let Some(value) = row.get(figure) else { continue };
            let largest = rows.iter().filter_map(|row| row.get(figure)).fold(f64::MIN_POSITIVE, f64::max);
            let (x, length) = (column_x(column), |value: f64| (value / largest * LONGEST_BAR).max(1.0));
            match row.get(Figure::P50).filter(|_| figure == Figure::P99) {
                Some(p50) => {
                    svg.bar(x, y, length(value), &format!("{colour} tail"));
                    svg.bar(x, y, length(p50), colour);
                }
                None => svg.bar(x, y, length(value), colour),
            }
            svg.text(x + length(value) + 5.0, y, weight, &units::figure(*workload, figure, value));
        }
    }
    baseline(rows.len().max(3) - 1) + 13.0
}

fn colour(subject: Subject) -> &'static str {
    match subject {
        Subject::KubeSplice => "ours",
        Subject::SpliceOff | Subject::ConnectionLog => "copying",
        Subject::Haproxy => "haproxy",
        Subject::Nginx => "nginx",
        Subject::Dnat => "dnat",
    }
}

#[derive(Default)]
struct Svg {
    body: String,
}

impl Svg {
    fn text(&mut self, x: f64, y: f64, class: &str, text: &str) {
        let text = text.replace('&', "&amp;").replace('<', "&lt;").replace(char::is_control, " ");
        self.body += &format!("<text x='{x:.1}' y='{y}' class='{class}'>{text}</text>\n");
    }

    fn bar(&mut self, x: f64, baseline: f64, length: f64, class: &str) {
        let y = baseline - 9.5;
        self.body += &format!("<rect x='{x}' y='{y}' width='{length:.1}' height='11' rx='2' class='{class}'/>\n");
    }

    fn rule(&mut self, y: f64) {
        let width = WIDTH - 2.0 * MARGIN;
        self.body += &format!("<rect x='{MARGIN}' y='{y}' width='{width}' height='1' class='rule'/>\n");
    }

    fn finish(self, height: f64) -> String {
        let (card_width, card_height, body) = (WIDTH - 1.0, height - 1.0, self.body);
        format!(
            "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{height}' viewBox='0 0 {WIDTH} {height}'>
<title>Rate, latency, CPU and memory for each workload</title>
<style>{STYLE}</style>
<rect x='.5' y='.5' width='{card_width}' height='{card_height}' rx='8' class='card'/>
{body}</svg>
"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::tests::sample;

    #[test]
    fn bars_are_in_proportion() {
        let svg = render(&sample());
        for (width, class) in [("72.0", "ours"), ("36.0", "haproxy"), ("72.0", "ours tail"), ("28.8", "ours")] {
            assert!(svg.contains(&format!("width='{width}' height='11' rx='2' class='{class}'")), "{class} in {svg}");
        }
    }

    #[test]
    fn text_from_the_machine_stays_text() {
        let mut results = sample();
        results.setting.processor = "A&B <fast>".into();
        assert!(render(&results).contains(">A&amp;B &lt;fast>, "));
    }
}
