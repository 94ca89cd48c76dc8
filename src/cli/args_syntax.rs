//! Rewrites a command line from the syntax of Go's pflag, which kube-proxy uses, to clap's.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use clap::Command;
use clap::error::ErrorKind;

use crate::config::parse_bool;

/// In pflag, `_` in a name equals `-`, a flag takes the next word whatever that looks like, and kube-proxy passes
/// over empty words, which unit files make from unset variables. A subcommand's words are left as they are.
pub fn normalize(command: &Command, args: impl IntoIterator<Item = OsString>) -> Result<Vec<OsString>, clap::Error> {
    let mut args = args.into_iter().peekable();
    let mut words = Vec::from_iter(args.next());
    while let Some(word) = args.next() {
        match word.as_bytes() {
            b"" => {}
            b"--" => words.extend([word].into_iter().chain(args.by_ref().filter(|word| !word.is_empty()))),
            b"-v" => words.extend([word].into_iter().chain(args.next())),
            [b'-', b'-', flag @ ..] => {
                let (name, value) = flag.split_at(flag.iter().position(|&byte| byte == b'=').unwrap_or(flag.len()));
                let name = String::from_utf8_lossy(name).replace('_', "-");
                let mut flag = OsString::from_vec([b"--", name.as_bytes(), value].concat());
                let known = command.get_arguments().find(|arg| arg.get_long() == Some(&name));
                match (known.filter(|_| value.is_empty()), args.peek()) {
                    (Some(arg), Some(_)) if !arg.is_require_equals_set() => {
                        flag.extend([OsString::from("=")].into_iter().chain(args.next()));
                    }
                    (Some(_), Some(next)) if parse_bool(&next.to_string_lossy()).is_ok() => {
                        let message = format!("write --{name}={}, with the equals sign\n", next.display());
                        return Err(clap::Error::raw(ErrorKind::NoEquals, message));
                    }
                    _ => {}
                }
                words.push(flag);
            }
            [b'-', ..] => words.push(word),
            _ => words.extend([word].into_iter().chain(args.by_ref())),
        }
    }
    Ok(words)
}
