//! The packet marks that the proxy sets, and how they are told from other programs' marks.

use std::fmt;
use std::str::FromStr;

/// The bits of the packet mark and the conntrack mark that we may set: `--mark-mask`.
///
/// The two lowest bits tell our three marks apart, and any further ones are set in all three. A mark counts as ours
/// only if all 32 bits are equal, so another program's mark that merely has these bits in it has no effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marks(u32);

#[derive(Debug, thiserror::Error)]
#[error("expected a hexadecimal number of 32 bits with at least two of them set, such as {}", Marks::default())]
pub struct InvalidMask;

impl Default for Marks {
    /// The default mask avoids the bits of kube-proxy, the kubelet, portmap, Calico, Tailscale and the AWS plugin.
    /// Release 0.1.0 tests 0x10 for a dial and 0x20 for a reply, so it carries our connections on after a rollback. The
    /// other two bits keep the values away from the small numbers that people choose.
    fn default() -> Self {
        Self(0x1070)
    }
}

impl Marks {
    /// Returns `None` if the mask has fewer than two bits.
    pub fn from_mask(mask: u32) -> Option<Self> {
        (mask.count_ones() >= 2).then_some(Self(mask))
    }

    pub fn mask(self) -> u32 {
        self.0
    }

    fn lowest_bit(self) -> u32 {
        1 << self.0.trailing_zeros()
    }

    fn second_bit(self) -> u32 {
        1 << (self.0 ^ self.lowest_bit()).trailing_zeros()
    }

    /// The mark on a socket to an endpoint that our rules must recognise, and on its conntrack entry.
    pub fn dial(self) -> u32 {
        self.0 ^ self.second_bit()
    }

    /// The mark on an incoming reply to a marked dial. It routes the reply to us even if that is addressed to the
    /// client.
    pub fn reply(self) -> u32 {
        self.0 ^ self.lowest_bit()
    }

    /// The mark that does the same for the reply of an endpoint on the node's own network.
    pub fn local_reply(self) -> u32 {
        self.0
    }

    pub fn all(self) -> [u32; 3] {
        [self.dial(), self.reply(), self.local_reply()]
    }

    /// Proposes a mask of up to four bits that avoids the bits `in_use`, and those that common programs may take later.
    pub fn avoiding(in_use: u32) -> Option<Self> {
        const WELL_KNOWN: u32 = 0x00ff_ef80;
        let free: Vec<u32> = (0..32).map(|bit| 1 << bit).filter(|bit| bit & (in_use | WELL_KNOWN) == 0).collect();
        Self::from_mask(free.iter().take(4).sum())
    }
}

impl FromStr for Marks {
    type Err = InvalidMask;

    fn from_str(text: &str) -> Result<Self, InvalidMask> {
        let digits = text.strip_prefix("0x").ok_or(InvalidMask)?;
        u32::from_str_radix(digits, 16).ok().and_then(Self::from_mask).ok_or(InvalidMask)
    }
}

impl fmt::Display for Marks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn the_default_marks_mean_the_same_to_the_first_release() {
        assert_eq!(Marks::default().all().map(|mark| mark & 0x30), [0x10, 0x20, 0x30]);
    }

    #[test]
    fn a_mask_is_hexadecimal_and_has_two_bits() {
        for text in ["", "48", "0x", "0x0", "0x10", "0x1ffffffff", "0x-3", "0x30; drop"] {
            assert!(text.parse::<Marks>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_mask_gives_three_different_marks_within_it(mask in any::<u32>(), in_use in any::<u32>()) {
            prop_assume!(mask.count_ones() >= 2);
            let [a, b, c] = format!("{mask:#x}").parse::<Marks>().unwrap().all();
            prop_assert!(a != b && b != c && a != c && a != 0 && b != 0 && (a | b | c) == mask);
            prop_assert!(Marks::avoiding(in_use).is_none_or(|free| free.mask() & in_use == 0));
        }
    }
}
