//! The bytes on the wire. Every message and stream is a slice of one endless sequence, so making one costs nothing
//! and checking one is a comparison.

use std::sync::LazyLock;

use super::STREAM_REQUEST;

/// A prime, so that losing or repeating whole pages or buffers never lines up with the sequence.
const PERIOD: usize = 262_139;
pub const MAX_SLICE: usize = 256 * 1024;

static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut state = 1u64;
    let noise = std::iter::repeat_with(|| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        state.to_be_bytes()[0]
    });
    let period: Vec<u8> = noise.filter(|&byte| byte != STREAM_REQUEST).take(PERIOD).collect();
    period.iter().copied().cycle().take(PERIOD + MAX_SLICE).collect()
});

/// `len` bytes, at most `MAX_SLICE`, from `position` in the sequence.
pub fn slice(position: u64, len: usize) -> &'static [u8] {
    &BYTES[(position % PERIOD as u64) as usize..][..len]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_join_across_the_end_of_the_period() {
        let start = 3 * PERIOD as u64 - 10;
        assert_eq!(slice(start, MAX_SLICE), [slice(start, 25), slice(start + 25, MAX_SLICE - 25)].concat());
    }

    #[test]
    fn no_message_asks_for_a_stream() {
        assert!(!BYTES.contains(&STREAM_REQUEST));
    }

    #[test]
    fn any_shift_short_of_the_period_shows_within_sixteen_bytes() {
        assert!((1..PERIOD as u64).all(|shift| slice(shift, 16) != slice(0, 16)));
    }
}
