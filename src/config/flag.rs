//! What the command line needs to know about one of kube-proxy's flags, and what it hands back.

use super::problem::Problem;

#[derive(Clone, Debug)]
pub struct Flag {
    /// The name has no leading dashes.
    pub name: &'static str,
    pub form: FlagForm,
    /// A flag without help is hidden from `--help`.
    pub help: Option<Help>,
    /// The default that `--help` shows. An empty or false default is not shown.
    pub default: Option<String>,
    /// Whether the flag takes effect beside `--config`.
    pub beats_file: bool,
    /// This checks that a text has the type of the flag's setting.
    pub(super) check_type: fn(&str) -> Result<(), Problem>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlagForm {
    /// The flag takes a value. If it is repeated, the last value counts.
    Single,
    /// The flag is `--name` or `--name=BOOL`.
    Switch,
    /// The flag takes a list. If it is repeated, the lists add up.
    List,
}

#[derive(Clone, Copy, Debug)]
pub struct Help {
    /// The placeholder for the value, such as `FILE`.
    pub value_name: &'static str,
    pub text: &'static str,
}

impl Flag {
    pub fn parse(&self, text: &str) -> Result<FlagValue, Problem> {
        (self.check_type)(text)?;
        Ok(FlagValue { name: self.name, text: text.to_owned() })
    }
}

/// One use of a flag on a command line. Only `Flag::parse` makes one, so the flag exists and the text has its type.
#[derive(Clone, Debug)]
pub struct FlagValue {
    name: &'static str,
    text: String,
}

impl FlagValue {
    pub(super) fn name(&self) -> &'static str {
        self.name
    }

    pub(super) fn text(&self) -> &str {
        &self.text
    }
}
