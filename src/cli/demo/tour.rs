//! Runs the steps of the tour, and prints what each of them saw.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use clap::builder::styling::{AnsiColor, Style};

use super::backends::NAMES;
use super::layout::Layout;
use super::steps;

/// Returns how many steps failed.
pub fn run(layout: &Layout, out: &mut impl Write, colour: bool, interrupted: &AtomicBool) -> io::Result<usize> {
    let highlight = |style: Style| if colour { style.bold() } else { Style::new() };
    let bold = highlight(Style::new());
    let good = highlight(AnsiColor::Green.on_default());
    let bad = highlight(AnsiColor::Red.on_default());
    writeln!(out, "The proxy is running on loopback, in front of three built-in backends: {}.", NAMES.join(", "))?;
    let mut failed = 0;
    for (number, step) in (1..).zip(steps::all(layout)) {
        writeln!(out, "\n{bold}{number}. {}{bold:#}: {}", step.title, step.subject)?;
        let mut lines = Vec::new();
        let result = (step.run)(layout, &mut lines);
        if interrupted.load(Relaxed) {
            break;
        }
        for line in lines {
            writeln!(out, "   {line}")?;
        }
        match result {
            Ok(()) => writeln!(out, "   {good}ok{good:#}")?,
            Err(failure) => {
                failed += 1;
                writeln!(out, "   {bad}FAILED{bad:#}: {failure}")?;
            }
        }
    }
    Ok(failed)
}
