//! Tries every intercept mode in every family.

use crate::intercept::choice;
use crate::intercept::modes::{InterceptModes, RejectedMode};
use crate::model::InterceptMode;

/// Returns the modes that work, best first. The first item is what `--intercept=auto` would choose, and lists the modes
/// that don't work. Each further item has the next best mode of each family that has one.
pub fn try_modes() -> Vec<InterceptModes> {
    let mut ranked: Vec<InterceptModes> = Vec::new();
    let mut rejected = Vec::new();
    for family in choice::families() {
        let mut rank = 0;
        for mode in InterceptMode::ALL {
            match choice::probe_for_auto(mode, family) {
                Ok(interceptor) => {
                    let capabilities = interceptor.capabilities().clone();
                    match ranked.get_mut(rank) {
                        Some(modes) => modes.chosen.push(capabilities),
                        None => ranked.push(InterceptModes { chosen: vec![capabilities], rejected: Vec::new() }),
                    }
                    rank += 1;
                }
                Err(error) => rejected.push(RejectedMode { family, mode, cause: error.into() }),
            }
        }
    }
    if let Some(best) = ranked.first_mut() {
        best.rejected = rejected;
    }
    ranked
}
