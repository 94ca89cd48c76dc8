//! A bearer token. kube would send the white space around it too, prefer `token` to `tokenFile`, and take a minute to
//! notice a new file.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use hyper::header::HeaderValue;

pub struct Token {
    file: Option<PathBuf>,
    last: Mutex<HeaderValue>,
}

impl Token {
    /// As in client-go, the file beats the inline token, which serves until the file can be read.
    pub fn new(inline: Option<&str>, file: Option<PathBuf>) -> Result<Option<Self>, String> {
        let first = match (inline, &file) {
            (Some(token), Some(file)) => read(file).or_else(|error| bearer(token).or(Err(error)))?,
            (Some(token), None) => bearer(token).map_err(|cause| format!("the token {cause}"))?,
            (None, Some(file)) => read(file)?,
            (None, None) => return Ok(None),
        };
        Ok(Some(Self { file, last: first.into() }))
    }

    /// Requests are few, so each reads the file. While that is missing or empty, the last token stays in use.
    pub fn header(&self) -> HeaderValue {
        let mut last = self.last.lock().unwrap();
        if let Some(Ok(header)) = self.file.as_deref().map(read) {
            *last = header;
        }
        last.clone()
    }
}

fn read(file: &Path) -> Result<HeaderValue, String> {
    let text = fs::read_to_string(file).map_err(|error| format!("cannot read the token file {file:?}: {error}"))?;
    bearer(&text).map_err(|cause| format!("the token file {file:?} {cause}"))
}

/// The `Authorization` header for a token.
pub fn bearer(text: &str) -> Result<HeaderValue, &'static str> {
    let token = text.trim_start_matches('\u{feff}').trim();
    if token.is_empty() {
        return Err("is empty");
    }
    let mut header = HeaderValue::try_from(format!("Bearer {token}")).or(Err("is not one line of text"))?;
    header.set_sensitive(true);
    Ok(header)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_file_is_trimmed_and_followed_but_not_lost() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let load = || Token::new(None, Some(file.path().into()));
        assert!(load().is_err_and(|error| error.ends_with("is empty")));
        fs::write(&file, "first\n").unwrap();
        let token = load().unwrap().unwrap();
        for (text, sent) in [("\n", "first"), ("\u{feff} second\r\n", "second"), ("a\nb", "second")] {
            fs::write(&file, text).unwrap();
            assert_eq!(token.header(), format!("Bearer {sent}"));
        }
        drop(file);
        assert_eq!(token.header(), "Bearer second");
    }
}
