//! A flow's latest unanswered datagrams, kept to be sent again if their endpoint refuses them.

use crate::balance::Millis;
use crate::sys::Datagrams;

/// Datagrams this close together are one request, such as the A and AAAA queries of one lookup.
pub const BURST_WINDOW: Millis = 10;
const MAX_BYTES: usize = 4 << 10;

/// Each datagram is stored behind its length and its class, so that a burst takes one allocation.
#[derive(Default)]
pub struct Burst(Vec<u8>);

impl Burst {
    /// Earlier datagrams are forgotten if this one does not fit beside them.
    pub fn push(&mut self, datagrams: Datagrams<'_>) {
        if self.0.len() + datagrams.data.len() > MAX_BYTES {
            self.clear();
        }
        if datagrams.data.len() <= MAX_BYTES {
            for Datagrams { data, class, .. } in datagrams.each() {
                let [high, low] = (data.len() as u16).to_be_bytes();
                self.0.reserve(3 + data.len());
                self.0.extend([high, low, class]);
                self.0.extend_from_slice(data);
            }
        }
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn datagrams(&self) -> impl Iterator<Item = Datagrams<'_>> {
        let mut rest = self.0.as_slice();
        std::iter::from_fn(move || {
            let (&[high, low, class], tail) = rest.split_first_chunk()?;
            let (datagram, tail) = tail.split_at(u16::from_be_bytes([high, low]).into());
            rest = tail;
            Some(Datagrams::single(datagram, class))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_datagrams_that_fit_are_kept_in_order() {
        let kept = |sizes: &[usize]| {
            let mut burst = Burst::default();
            for size in sizes {
                burst.push(Datagrams::single(&vec![7; *size], 0));
            }
            burst.datagrams().map(|datagram| datagram.data.len()).collect::<Vec<_>>()
        };
        assert_eq!(kept(&[30, 0, 40]), [30, 0, 40]);
        assert_eq!(kept(&[3000, 2000, 10]), [2000, 10]);
        assert!(kept(&[10, MAX_BYTES + 1]).is_empty());
    }
}
