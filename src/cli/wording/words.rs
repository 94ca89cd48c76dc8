//! The two shapes that the words of a finding have.

use crate::diagnose::Words;

pub fn fact(message: impl ToString) -> Words {
    Words { message: message.to_string(), remedy: None }
}

pub fn problem(message: impl ToString, remedy: impl ToString) -> Words {
    Words { message: message.to_string(), remedy: Some(remedy.to_string()) }
}
