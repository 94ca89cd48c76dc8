//! What a source sends, and for which table.

use crate::{policy, services};

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Services(services::Event),
    Policies(policy::Event),
}
