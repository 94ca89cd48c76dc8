//! What `top` shows on a terminal, and what each key does to it.

use std::time::Instant;

use ratatui::Frame;
use ratatui::crossterm::event::KeyCode;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;

use super::clients;
use super::poller::Reading;
use super::report::{Grouping, Report, Request};
use super::rows::{self, Group, Rates, RowId, SortOrder, TableRow};
use super::table::Columns;
use crate::admin::control;
use crate::admin::control::report::{Counted, Detail, Filter, TrafficByClient};
use crate::cli::output::wants_colour;
use crate::model::printable;

/// This many rows stay in view below the cursor, so that a Service that is expanded at the bottom shows endpoints.
const LOOKAHEAD: usize = 3;

/// The user's choices that decide what the proxy is asked for.
pub struct Choices {
    by: Grouping,
    filter: Filter,
    /// The Services whose endpoints are shown, and the clients whose Services are.
    expanded: Vec<Group>,
}

impl Choices {
    pub fn new(by: Grouping, filter: Filter) -> Self {
        Self { by, filter, expanded: Vec::new() }
    }

    pub fn request(&self) -> Request {
        let expanded = self.expanded.iter().filter_map(Group::service).cloned().collect();
        let detail = if self.by == Grouping::Service && !self.filter.0.is_empty() {
            Detail::Matching(expanded, self.filter.clone())
        } else {
            Detail::Only(expanded)
        };
        Request { detail, clients: (self.by == Grouping::Client).then_some(Counted::OpenAndEnded) }
    }
}

/// What must follow a key.
#[derive(Debug, PartialEq, Eq)]
pub enum Effect {
    Redraw,
    /// The proxy is asked again at once.
    Request,
    Quit,
}

pub struct View {
    pub choices: Choices,
    report: Report,
    /// The clients of the report before this one.
    earlier_clients: Option<TrafficByClient>,
    read_at: Instant,
    rates: Rates,
    /// Why the last reading failed. The proxy may be back in a moment, so `top` shows the stale table and goes on.
    error: Option<control::Error>,
    order: SortOrder,
    /// Keys go into the filter.
    is_typing: bool,
    /// The rows as they were last drawn, including those that are scrolled out of view.
    rows: Vec<TableRow>,
    /// The cursor follows its row when the order changes. `None` keeps it on the top row.
    cursor: Option<RowId>,
    /// The index of the first row in view.
    scroll: usize,
    /// How many rows fit on the screen.
    page_height: usize,
}

impl View {
    pub fn new(choices: Choices, report: Report) -> Self {
        Self {
            choices,
            report,
            earlier_clients: None,
            read_at: Instant::now(),
            rates: Rates::new(),
            error: None,
            order: SortOrder::Connections,
            is_typing: false,
            rows: Vec::new(),
            cursor: None,
            scroll: 0,
            page_height: 1,
        }
    }

    pub fn update(&mut self, reading: Reading) {
        match reading.report {
            Ok(report) => {
                let interval = reading.time - self.read_at;
                self.rates = rows::rates(&self.report.traffic, &report.traffic, interval);
                if let (Some(before), Some(now)) = (&self.report.clients, &report.clients) {
                    let earlier: Vec<_> = self.earlier_clients.iter().chain([before]).collect();
                    self.rates.extend(clients::rates(&earlier, now, interval));
                }
                self.earlier_clients = std::mem::replace(&mut self.report, report).clients;
                self.read_at = reading.time;
                self.error = None;
            }
            Err(error) => self.error = Some(error),
        }
    }

    pub fn press(&mut self, code: KeyCode) -> Effect {
        let index = self.cursor_index();
        match code {
            KeyCode::Up => self.move_cursor_to(index.saturating_sub(1)),
            KeyCode::Down => self.move_cursor_to(index + 1),
            KeyCode::PageUp => self.move_cursor_to(index.saturating_sub(self.page_height)),
            KeyCode::PageDown => self.move_cursor_to(index + self.page_height),
            KeyCode::Home => self.cursor = None,
            KeyCode::End => self.move_cursor_to(usize::MAX),
            KeyCode::Esc if self.is_typing || !self.choices.filter.0.is_empty() => {
                self.is_typing = false;
                self.choices.filter.0.clear();
            }
            _ if self.is_typing => return self.edit_filter(code),
            KeyCode::Char('q') | KeyCode::Esc => return Effect::Quit,
            KeyCode::Enter | KeyCode::Char(' ') => return self.toggle_group(),
            KeyCode::Tab | KeyCode::Char('v') => return self.switch_grouping(),
            KeyCode::Char('/') => self.is_typing = true,
            KeyCode::Char('k') => self.move_cursor_to(index.saturating_sub(1)),
            KeyCode::Char('j') => self.move_cursor_to(index + 1),
            KeyCode::Char('c') => self.sort_by(SortOrder::Connections),
            KeyCode::Char('b') => self.sort_by(SortOrder::Bytes),
            KeyCode::Char('e') => self.sort_by(SortOrder::Errors),
            KeyCode::Char('n') => self.sort_by(SortOrder::Name),
            _ => {}
        }
        Effect::Redraw
    }

    /// A reading for each letter would be costly in a large cluster, and give rates over a few milliseconds.
    fn edit_filter(&mut self, code: KeyCode) -> Effect {
        match code {
            KeyCode::Char(character) => self.choices.filter.0.push(character),
            KeyCode::Backspace => drop(self.choices.filter.0.pop()),
            KeyCode::Enter => self.is_typing = false,
            _ => {}
        }
        Effect::Redraw
    }

    /// Expands or collapses the Service or the client under the cursor.
    fn toggle_group(&mut self) -> Effect {
        let Some(row) = self.rows.get(self.cursor_index()) else { return Effect::Redraw };
        let (group, expanded) = (&row.id.group, &mut self.choices.expanded);
        match expanded.iter().position(|other| other == group) {
            Some(index) => drop(expanded.swap_remove(index)),
            None => expanded.push(group.clone()),
        }
        self.cursor = Some(RowId::of(group.clone()));
        if group.service().is_some() { Effect::Request } else { Effect::Redraw }
    }

    fn switch_grouping(&mut self) -> Effect {
        self.choices.by = match self.choices.by {
            Grouping::Service => Grouping::Client,
            Grouping::Client => Grouping::Service,
        };
        self.cursor = None;
        Effect::Request
    }

    fn cursor_index(&self) -> usize {
        self.rows.iter().position(|row| Some(&row.id) == self.cursor.as_ref()).unwrap_or(0)
    }

    fn move_cursor_to(&mut self, index: usize) {
        self.cursor = self.rows.get(index).or(self.rows.last()).map(|row| row.id.clone());
    }

    fn sort_by(&mut self, order: SortOrder) {
        self.order = order;
        self.cursor = None;
    }

    pub fn draw(&mut self, frame: &mut Frame) {
        let Choices { by, ref filter, ref expanded } = self.choices;
        let is_expanded = |group: &Group| expanded.contains(group);
        self.rows = match (by, &self.report.clients) {
            (Grouping::Service, _) => rows::rows(&self.report.traffic, &self.rates, self.order, filter, &is_expanded),
            (Grouping::Client, Some(report)) => clients::rows(report, &self.rates, self.order, filter, &is_expanded),
            (Grouping::Client, None) => Vec::new(),
        };
        let [title, body, keys] =
            Layout::vertical([Constraint::Length(1), Constraint::Fill(1), Constraint::Length(1)]).areas(frame.area());
        let alarm = if wants_colour(&std::io::stdout()) { Style::new().red() } else { Style::new() };
        frame.render_widget(self.title(alarm), title);
        frame.render_widget(self.keys(), keys);
        self.scroll_to_cursor(body);
        let has_path = self.report.traffic.is_beside_kube_proxy && by == Grouping::Service;
        let columns = Columns { by, order: self.order, has_path, screen_width: body.width };
        let in_view = &self.rows[self.scroll..self.rows.len().min(self.scroll + self.page_height)];
        frame.render_widget(columns.table(in_view, self.cursor_index() - self.scroll, alarm), body);
    }

    fn title(&self, alarm: Style) -> Line<'static> {
        if let Some(error) = &self.error {
            return Line::styled(printable(error), alarm.bold());
        }
        let Report { traffic, clients } = &self.report;
        let Choices { by, filter: Filter(filter), .. } = &self.choices;
        let count = self.rows.iter().filter(|row| row.id.is_whole()).count();
        let noun = if *by == Grouping::Service { "Services" } else { "clients" };
        let mut text = format!("kube-splice on {}: {count} {noun}", traffic.node);
        if !filter.is_empty() {
            text += &format!(" with \"{filter}\"");
        }
        if *by == Grouping::Client && clients.as_ref().is_some_and(|report| report.left_out > 0) {
            text += "; further ones are left out";
        }
        if traffic.is_beside_kube_proxy {
            text += "; traffic in the kernel is not counted";
        }
        Line::from(printable(text)).bold()
    }

    fn keys(&self) -> Line<'static> {
        if self.is_typing {
            return Line::from(format!(
                "/{}_  Enter keeps the filter, Esc clears it",
                printable(&self.choices.filter.0)
            ));
        }
        let other = if self.choices.by == Grouping::Service { "clients" } else { "Services" };
        Line::from(format!("q quit  Enter open  Tab {other}  / filter  sort: c conn b bytes e errors n name")).dim()
    }

    fn scroll_to_cursor(&mut self, area: Rect) {
        // The headings take one line.
        self.page_height = usize::from(area.height).saturating_sub(1).max(1);
        let cursor = self.cursor_index();
        let end = (cursor + 1 + LOOKAHEAD).min(self.rows.len());
        self.scroll = self.scroll.max(end.saturating_sub(self.page_height)).min(cursor);
    }
}

#[cfg(test)]
mod tests {
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;

    use super::*;
    use crate::admin::control::report::Traffic;
    use crate::cli::top::clients::tests::clients;
    use crate::cli::top::rows::tests::beside_kube_proxy;

    fn view(is_beside_kube_proxy: bool) -> View {
        let traffic = Traffic { is_beside_kube_proxy, ..beside_kube_proxy() };
        let report = Report { traffic, clients: Some(clients([1, 2, 9])) };
        View::new(Choices::new(Grouping::Service, Filter::default()), report)
    }

    /// The lines of a screen of 80 columns, with single spaces between the words.
    fn screen(view: &mut View) -> Vec<String> {
        let mut terminal = Terminal::new(TestBackend::new(80, 8)).unwrap();
        let frame = terminal.draw(|frame| view.draw(frame)).unwrap();
        let lines = frame.buffer.content.chunks(80).map(|line| line.iter().map(|cell| cell.symbol()).collect());
        lines.map(|line: String| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
    }

    fn type_in(view: &mut View, text: &str) {
        for character in text.chars() {
            assert_eq!(view.press(KeyCode::Char(character)), Effect::Redraw);
        }
    }

    #[test]
    fn the_path_has_a_column_only_beside_kube_proxy() {
        let beside = screen(&mut view(true));
        assert!(beside[0].ends_with("traffic in the kernel is not counted"), "{beside:#?}");
        assert_eq!(
            beside[1..6],
            [
                "SERVICE PATH *ACTIVE CONN/S BYTES/S ERR/S",
                "shop/c FALLBACK 0 0 0 B 0",
                "port 443/TCP, IPv4 3 clients 0 0 0 B 0",
                "shop/a always 0 0 0 B 0",
                "shop/b kernel - - - -"
            ]
        );
        assert_eq!(screen(&mut view(false))[1], "SERVICE STATE *ACTIVE CONN/S BYTES/S ERR/S ERRORS");
    }

    #[test]
    fn letters_go_into_the_filter_until_enter_and_escape_clears_it_before_it_quits() {
        let view = &mut view(false);
        type_in(view, "/q");
        assert_eq!(screen(view)[2], "");
        view.press(KeyCode::Backspace);
        type_in(view, "p/b");
        view.press(KeyCode::Enter);
        let filtered = screen(view);
        assert!(filtered[0].ends_with("1 Services with \"p/b\""), "{filtered:#?}");
        assert_eq!(filtered[2..4], ["shop/b 0 ready - - - - -", ""]);
        assert!(matches!(view.choices.request().detail, Detail::Matching(..)));
        assert_eq!(view.press(KeyCode::Esc), Effect::Redraw);
        assert!(screen(view)[0].ends_with("3 Services"));
        assert_eq!(view.press(KeyCode::Esc), Effect::Quit);
    }

    #[test]
    fn clients_are_asked_for_only_while_they_are_shown() {
        let view = &mut view(false);
        assert_eq!(view.choices.request().clients, None);
        assert_eq!(view.press(KeyCode::Tab), Effect::Request);
        assert_eq!(view.choices.request().clients, Some(Counted::OpenAndEnded));
        screen(view);
        view.press(KeyCode::Down);
        view.press(KeyCode::Enter);
        assert_eq!(
            screen(view)[1..],
            [
                "CLIENT USES *ACTIVE CONN/S BYTES/S ERR/S ERRORS",
                "10.0.0.2 1 Service 0 0 0 B 0 0",
                "10.0.0.1 shop/job 2 Services 0 0 0 B 0 0",
                "shop/web 0 0 0 B 0 0",
                "shop/db 0 0 0 B 0 0",
                "",
                "q quit Enter open Tab Services / filter sort: c conn b bytes e errors n name"
            ]
        );
    }
}
