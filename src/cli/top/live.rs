//! The event loop of `top` on a terminal.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};

use super::poller::{Poller, Reading, When};
use super::view::{Effect, View};
use crate::cli::interruption;

/// While no key is pressed, the loop looks for a reading or a signal this often.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

enum Input {
    Reading(Reading),
    Key(KeyEvent),
    /// Any other event of the terminal, such as a resize, only needs the screen to be drawn again.
    Redraw,
    Interrupted,
}

pub fn run(state_dir: PathBuf, view: View) -> io::Result<()> {
    let poller = Poller::start(state_dir, view.choices.request())?;
    let interrupted = interruption::watch();
    let result = ratatui::try_init().and_then(|mut terminal| show(view, &mut terminal, &poller, &interrupted));
    ratatui::try_restore()?;
    result
}

fn show(mut view: View, terminal: &mut DefaultTerminal, poller: &Poller, interrupted: &AtomicBool) -> io::Result<()> {
    loop {
        terminal.draw(|frame| view.draw(frame))?;
        match next_input(poller, interrupted)? {
            Input::Interrupted => return Ok(()),
            Input::Redraw => {}
            Input::Reading(reading) => view.update(reading),
            Input::Key(key) if key.code == KeyCode::Char('c') && key.modifiers.contains(KeyModifiers::CONTROL) => {
                return Ok(());
            }
            Input::Key(key) => match view.press(key.code) {
                Effect::Quit => return Ok(()),
                Effect::Request => poller.request(view.choices.request(), When::Now),
                Effect::Redraw => poller.request(view.choices.request(), When::AtNextRefresh),
            },
        }
    }
}

fn next_input(poller: &Poller, interrupted: &AtomicBool) -> io::Result<Input> {
    loop {
        if interrupted.load(Relaxed) {
            return Ok(Input::Interrupted);
        }
        if let Some(reading) = poller.try_read() {
            return Ok(Input::Reading(reading));
        }
        if event::poll(POLL_INTERVAL)? {
            return Ok(match event::read()? {
                Event::Key(key) => Input::Key(key),
                _ => Input::Redraw,
            });
        }
    }
}
