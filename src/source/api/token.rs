//! A bearer token. kube would send the white space around it too, prefer `token` to `tokenFile`, and take a minute to
//! notice a new file.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::{fs, io};

use hyper::header::HeaderValue;

use crate::config::yaml;

#[derive(Debug, thiserror::Error)]
pub enum TokenError {
    #[error("the token {0}")]
    Inline(BadToken),
    #[error("the token file {path:?} {cause}")]
    InFile { path: PathBuf, cause: BadToken },
    #[error("cannot read the token file {path:?}: {cause}")]
    Read { path: PathBuf, cause: io::Error },
}

#[derive(Debug, thiserror::Error)]
pub enum BadToken {
    #[error("is empty")]
    Empty,
    #[error("is not one line of text")]
    NotOneLine,
}

pub struct Token {
    file: Option<PathBuf>,
    last: Mutex<HeaderValue>,
}

impl Token {
    /// As in client-go, the file beats the inline token, which serves until the file can be read.
    pub fn new(inline: Option<&str>, file: Option<PathBuf>) -> Result<Option<Self>, TokenError> {
        let first = match (inline, &file) {
            (Some(token), Some(file)) => read(file).or_else(|error| bearer(token).or(Err(error)))?,
            (Some(token), None) => bearer(token).map_err(TokenError::Inline)?,
            (None, Some(file)) => read(file)?,
            (None, None) => return Ok(None),
        };
        Ok(Some(Self { file, last: first.into() }))
    }

    /// Requests are few, so each reads the file. While that is missing or empty, the last token stays in use.
    pub fn header(&self) -> HeaderValue {
        let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(Ok(header)) = self.file.as_deref().map(read) {
            *last = header;
        }
        last.clone()
    }
}

fn read(path: &Path) -> Result<HeaderValue, TokenError> {
    let bytes = fs::read(path).map_err(|cause| TokenError::Read { path: path.into(), cause })?;
    bearer(&yaml::decode(bytes)).map_err(|cause| TokenError::InFile { path: path.into(), cause })
}

/// Makes the `Authorization` header for a token.
pub fn bearer(text: &str) -> Result<HeaderValue, BadToken> {
    let token = text.trim();
    if token.is_empty() {
        return Err(BadToken::Empty);
    }
    let mut header = HeaderValue::try_from(format!("Bearer {token}")).or(Err(BadToken::NotOneLine))?;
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
        assert!(matches!(load(), Err(TokenError::InFile { cause: BadToken::Empty, .. })));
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
