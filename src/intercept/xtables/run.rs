//! Runs `iptables-save` and `iptables-restore`.

use super::names::{Flavour, Program, Xtables};
use super::saved::{self, Saved};
use super::script::Script;
use crate::intercept::error::Error;
use crate::intercept::program;

fn run(program: Program, arguments: &[&str], input: &str) -> Result<String, Error> {
    program::output_of(&program.to_string(), arguments, input).map_err(|failure| Error::of_program(program, failure))
}

impl Xtables {
    /// Reads one table, or with `None` every table that is in use.
    pub fn save(self, table: Option<&str>) -> Result<Saved, Error> {
        let arguments: &[&str] = match table {
            Some(table) => &["-t", table],
            None => &[],
        };
        Ok(saved::parse(&run(Program::Save(self), arguments, "")?))
    }

    /// Reads like [`Self::save`], but with the plain programs if the flavour's own are not installed and the plain ones
    /// are of this flavour. Returns which programs were used, too.
    pub fn save_or_plain(self, table: Option<&str>) -> Result<(Self, Saved), Error> {
        let plain = Self { flavour: Flavour::Plain, ..self };
        match self.save(table) {
            Ok(saved) => Ok((self, saved)),
            Err(missing @ Error::Missing(_)) if plain.real_flavour() == self.flavour => match plain.save(table) {
                Ok(saved) => Ok((plain, saved)),
                Err(_) => Err(missing),
            },
            Err(error) => Err(error),
        }
    }

    /// Returns [`Flavour::Nft`] or [`Flavour::Legacy`], asking the plain programs which of the two they are. Before
    /// iptables 1.8 there is only legacy, and `iptables-save` has no `--version`.
    pub fn real_flavour(self) -> Flavour {
        if self.flavour != Flavour::Plain {
            return self.flavour;
        }
        let version = run(Program::Save(self), &["--version"], "");
        if version.is_ok_and(|text| text.contains("nf_tables")) { Flavour::Nft } else { Flavour::Legacy }
    }

    /// Applies the script, and leaves alone the chains that it does not name.
    pub fn restore(self, script: &Script) -> Result<(), Error> {
        if !script.is_empty() {
            run(Program::Restore(self), &["--noflush", "--wait"], &script.text())?;
        }
        Ok(())
    }
}
