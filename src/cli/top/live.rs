//! `top` on a terminal.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Row, Table};
use ratatui::{DefaultTerminal, Frame};

use super::rows::{self, Key, Order, Rates, size};
use crate::admin::control::report::{Detail, Traffic};
use crate::admin::control::{self, Query};
use crate::cli::interruption;
use crate::cli::output::{plain, wants_colour};
use crate::model::ObjectName;

const REFRESH: Duration = Duration::from_secs(1);
const KEY_POLL: Duration = Duration::from_millis(100);
const HEADINGS: [&str; 8] = ["SERVICE", "STATE", "ACTIVE", "CONN/S", "BYTES/S", "BYTES", "ERR/S", "ERRORS"];
const KEYS: &str = "q quit  Enter endpoints  sort by: c connections, b bytes, e errors, n name";
/// For each column after the name: its width, and the narrowest screen on which it leaves room for the names.
const COLUMNS: [(u16, u16); 7] = [(11, 72), (7, 0), (6, 60), (10, 44), (10, 100), (6, 52), (7, 80)];
/// Lines kept in view below the cursor, so that a Service opened at the bottom shows endpoints.
const LOOKAHEAD: usize = 3;

type Reading = (Instant, Result<Traffic, control::Error>);

struct View {
    traffic: Traffic,
    read_at: Instant,
    rates: Rates,
    /// Why the table is stale. The proxy may be back in a moment, so this is no reason to quit.
    trouble: Option<String>,
    order: Order,
    open: BTreeSet<ObjectName>,
    rows: Vec<rows::Row>,
    /// Follows its line when the order changes. Until the first move, it is the top line.
    cursor: Option<Key>,
    first_shown: usize,
    height: usize,
}

pub fn run(state_dir: PathBuf, traffic: Traffic) -> io::Result<()> {
    let (wishes, readings) = read_in_background(state_dir)?;
    let interrupted = interruption::watch();
    let result = ratatui::try_init()
        .and_then(|mut terminal| View::new(traffic).show(&mut terminal, &wishes, &readings, &interrupted));
    ratatui::try_restore().and(result)
}

/// On a thread, so that keys work while the proxy is slow. A new wish is answered at once.
fn read_in_background(state_dir: PathBuf) -> io::Result<(Sender<Detail>, Receiver<Reading>)> {
    let ((wishes, wished), (sender, readings)) = (mpsc::channel(), mpsc::sync_channel(1));
    std::thread::Builder::new().spawn(move || {
        let mut detail = Detail::Only(Vec::new());
        loop {
            match wished.recv_timeout(REFRESH) {
                Ok(wish) => detail = wished.try_iter().last().unwrap_or(wish),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            let traffic = control::ask(&state_dir, &Query::Traffic(detail.clone()));
            let _ = sender.send((Instant::now(), traffic));
        }
    })?;
    Ok((wishes, readings))
}

impl View {
    fn new(traffic: Traffic) -> Self {
        Self {
            traffic,
            read_at: Instant::now(),
            rates: Rates::new(),
            trouble: None,
            order: Order::Connections,
            open: BTreeSet::new(),
            rows: Vec::new(),
            cursor: None,
            first_shown: 0,
            height: 1,
        }
    }

    fn show(
        &mut self,
        terminal: &mut DefaultTerminal,
        wishes: &Sender<Detail>,
        readings: &Receiver<Reading>,
        interrupted: &AtomicBool,
    ) -> io::Result<()> {
        loop {
            self.rows = rows::rows(&self.traffic, &self.rates, self.order, |name| self.open.contains(name));
            terminal.draw(|frame| self.draw(frame))?;
            let event = loop {
                if interrupted.load(Relaxed) {
                    return Ok(());
                }
                if let Ok(reading) = readings.try_recv() {
                    self.take(reading);
                    break None;
                }
                if event::poll(KEY_POLL)? {
                    break Some(event::read()?);
                }
            };
            let Some(Event::Key(key)) = event else { continue };
            match key.code {
                KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return Ok(()),
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Enter | KeyCode::Char(' ') => {
                    self.toggle();
                    let _ = wishes.send(Detail::Only(self.open.iter().cloned().collect()));
                }
                code => self.press(code),
            }
        }
    }

    fn take(&mut self, (time, result): Reading) {
        self.trouble = result.as_ref().err().map(ToString::to_string);
        let Ok(traffic) = result else { return };
        self.rates = rows::rates(&self.traffic, &traffic, time - self.read_at);
        (self.traffic, self.read_at) = (traffic, time);
    }

    fn position(&self) -> usize {
        self.rows.iter().position(|row| Some(&row.key) == self.cursor.as_ref()).unwrap_or(0)
    }

    fn go_to(&mut self, position: usize) {
        self.cursor = self.rows.get(position).or(self.rows.last()).map(|row| row.key.clone());
    }

    fn press(&mut self, code: KeyCode) {
        let position = self.position();
        match code {
            KeyCode::Up | KeyCode::Char('k') => self.go_to(position.saturating_sub(1)),
            KeyCode::Down | KeyCode::Char('j') => self.go_to(position + 1),
            KeyCode::PageUp => self.go_to(position.saturating_sub(self.height)),
            KeyCode::PageDown => self.go_to(position + self.height),
            KeyCode::Home => self.cursor = None,
            KeyCode::End => self.go_to(usize::MAX),
            KeyCode::Char('c') => (self.order, self.cursor) = (Order::Connections, None),
            KeyCode::Char('b') => (self.order, self.cursor) = (Order::Bytes, None),
            KeyCode::Char('e') => (self.order, self.cursor) = (Order::Errors, None),
            KeyCode::Char('n') => (self.order, self.cursor) = (Order::Name, None),
            _ => {}
        }
    }

    fn toggle(&mut self) {
        let Some((service, _)) = self.rows.get(self.position()).map(|row| row.key.clone()) else { return };
        if !self.open.remove(&service) {
            self.open.insert(service.clone());
        }
        self.cursor = Some((service, None));
    }

    fn draw(&mut self, frame: &mut Frame) {
        let [title, body, keys] =
            Layout::vertical([Constraint::Length(1), Constraint::Fill(1), Constraint::Length(1)]).areas(frame.area());
        let alarm = if wants_colour(&std::io::stdout()) { Style::new().red() } else { Style::new() };
        let summary = format!("kube-splice on {}: {} Services", self.traffic.node, self.traffic.services.len());
        let (summary, style) = self.trouble.as_ref().map_or((&summary, Style::new()), |trouble| (trouble, alarm));
        frame.render_widget(Line::styled(plain(summary), style.bold()), title);
        frame.render_widget(Line::from(KEYS).dim(), keys);

        let position = self.position();
        self.height = usize::from(body.height).saturating_sub(1).max(1);
        let end = (position + 1 + LOOKAHEAD).min(self.rows.len());
        self.first_shown = self.first_shown.max(end.saturating_sub(self.height)).min(position);
        let shown = self.rows.iter().enumerate().skip(self.first_shown).take(self.height).map(|(index, row)| {
            let style = if row.rate.errors > 0.0 { alarm } else { Style::new() };
            line(cells(row)).style(if index == position { style.reversed() } else { style })
        });
        let sorted_by = match self.order {
            Order::Name => "SERVICE",
            Order::Connections => "ACTIVE",
            Order::Bytes => "BYTES/S",
            Order::Errors => "ERR/S",
        };
        let headings = HEADINGS.map(|name| if name == sorted_by { format!("*{name}") } else { name.into() });
        let widths = COLUMNS.map(|(width, from)| Constraint::Length(if body.width < from { 0 } else { width }));
        let widths = [Constraint::Fill(1)].into_iter().chain(widths);
        frame.render_widget(Table::new(shown, widths).header(line(headings).bold()), body);
    }
}

fn cells(rows::Row { label, state, counts, rate, .. }: &rows::Row) -> [String; 8] {
    [
        plain(label),
        plain(state),
        counts.active.to_string(),
        format!("{:.0}", rate.connections),
        size(rate.bytes),
        size(counts.bytes as f64),
        format!("{:.0}", rate.errors),
        counts.errors.to_string(),
    ]
}

fn line([label, state, numbers @ ..]: [String; 8]) -> Row<'static> {
    Row::new([label, state].map(Line::from).into_iter().chain(numbers.map(|text| Line::from(text).right_aligned())))
}
