//! The columns of `top`'s live table.

use ratatui::layout::Constraint;
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Row, Table};

use super::report::Grouping;
use super::rows::{SortOrder, TableRow};
use crate::cli::output::format_bytes;
use crate::model::printable;

/// The column of the path is there only beside kube-proxy, and then on any screen.
const PATH_WIDTH: u16 = 12;
/// Each column after the path has a width, and a screen width below which it is hidden to leave room for the names.
const COLUMNS: [(u16, u16); 7] = [(11, 72), (7, 0), (6, 60), (10, 44), (10, 100), (6, 52), (7, 80)];

pub struct Columns {
    pub by: Grouping,
    pub order: SortOrder,
    pub has_path: bool,
    pub screen_width: u16,
}

impl Columns {
    /// `cursor` is an index into `rows`, which are those in view.
    pub fn table(&self, rows: &[TableRow], cursor: usize, alarm: Style) -> Table<'static> {
        let mut shown = Vec::new();
        for (index, row) in rows.iter().enumerate() {
            let style = if row.rate.errors > 0.0 { alarm } else { Style::new() };
            let style = if row.has_fallback { style.bold() } else { style };
            shown.push(self.aligned(cells(row)).style(if index == cursor { style.reversed() } else { style }));
        }
        let mut widths = vec![Constraint::Fill(1)];
        let mut screen_width = self.screen_width;
        if self.has_path {
            widths.push(Constraint::Length(PATH_WIDTH));
            screen_width = screen_width.saturating_sub(PATH_WIDTH);
        }
        for (width, min_screen_width) in COLUMNS {
            widths.push(Constraint::Length(if screen_width < min_screen_width { 0 } else { width }));
        }
        Table::new(shown, widths).header(self.aligned(self.headings()).bold())
    }

    fn headings(&self) -> [String; 9] {
        let (label, state) = match self.by {
            Grouping::Service => ("SERVICE", "STATE"),
            Grouping::Client => ("CLIENT", "USES"),
        };
        let sorted_by = match self.order {
            SortOrder::Name => label,
            SortOrder::Connections => "ACTIVE",
            SortOrder::Bytes => "BYTES/S",
            SortOrder::Errors => "ERR/S",
        };
        [label, "PATH", state, "ACTIVE", "CONN/S", "BYTES/S", "BYTES", "ERR/S", "ERRORS"]
            .map(|name| if name == sorted_by { format!("*{name}") } else { name.into() })
    }

    /// Aligns the texts to the left, and the numbers to the right.
    fn aligned(&self, [label, path, state, numbers @ ..]: [String; 9]) -> Row<'static> {
        let mut cells = vec![Line::from(label)];
        if self.has_path {
            cells.push(Line::from(path));
        }
        cells.push(Line::from(state));
        cells.extend(numbers.map(|number| Line::from(number).right_aligned()));
        Row::new(cells)
    }
}

fn cells(row: &TableRow) -> [String; 9] {
    let TableRow { label, path, state, counts, rate, .. } = row;
    let [active, connection_rate, byte_rate, bytes, error_rate, errors] = row.shown([
        counts.active.to_string(),
        format!("{:.0}", rate.connections),
        format_bytes(rate.bytes),
        format_bytes(counts.bytes as f64),
        format!("{:.0}", rate.errors),
        counts.errors.to_string(),
    ]);
    [printable(label), printable(path), printable(state), active, connection_rate, byte_rate, bytes, error_rate, errors]
}
