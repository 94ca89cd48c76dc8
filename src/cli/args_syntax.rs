//! Rewrites a command line from the syntax of Go's pflag, which kube-proxy uses, to clap's.

use std::ffi::OsString;
use std::iter::Peekable;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use clap::Command;
use clap::error::ErrorKind;

use crate::config::parse_bool;

/// In pflag, `_` in a name equals `-`, and a flag takes the next word whatever that looks like. kube-proxy also ignores
/// empty words, which unit files make from unset variables. The words of a subcommand are left as they are.
pub fn normalize(command: &Command, args: impl IntoIterator<Item = OsString>) -> Result<Vec<OsString>, clap::Error> {
    let mut args = args.into_iter().peekable();
    // The first word is the name of the program.
    let mut words = Vec::from_iter(args.next());
    while let Some(word) = args.next() {
        match word.as_bytes() {
            b"" => {}
            b"--" => {
                words.push(word);
                words.extend(args.by_ref().filter(|word| !word.is_empty()));
            }
            b"-v" => {
                words.push(word);
                words.extend(args.next());
            }
            [b'-', b'-', flag @ ..] => words.push(long_flag(command, flag, &mut args)?),
            [b'-', ..] => words.push(word),
            _subcommand => {
                words.push(word);
                words.extend(args.by_ref());
            }
        }
    }
    Ok(words)
}

/// Returns a flag as one word, with its value if it has one. `flag` is what follows the two dashes.
fn long_flag(
    command: &Command,
    flag: &[u8],
    rest: &mut Peekable<impl Iterator<Item = OsString>>,
) -> Result<OsString, clap::Error> {
    let name_length = flag.iter().position(|&byte| byte == b'=').unwrap_or(flag.len());
    let (name, equals_and_value) = flag.split_at(name_length);
    let name = String::from_utf8_lossy(name).replace('_', "-");
    let mut word = OsString::from_vec([b"--", name.as_bytes(), equals_and_value].concat());
    if !equals_and_value.is_empty() {
        return Ok(word);
    }
    // An unknown flag is left for clap to report.
    let Some(arg) = command.get_arguments().find(|arg| arg.get_long() == Some(&name)) else { return Ok(word) };
    let is_switch = arg.is_require_equals_set();
    if is_switch {
        if let Some(next) = rest.peek()
            && parse_bool(&next.to_string_lossy()).is_ok()
        {
            let message = format!("write --{name}={}, with the equals sign\n", next.display());
            return Err(clap::Error::raw(ErrorKind::NoEquals, message));
        }
    } else if let Some(value) = rest.next() {
        word.push("=");
        word.push(value);
    }
    Ok(word)
}
