//! Datagrams that lie side by side in one buffer, as GRO delivers them and GSO takes them.

/// The most datagrams that every kernel with GSO takes in one buffer.
const MAX_SEGMENTS: usize = 64;

/// One or more datagrams of one sender, in order. All have the size `segment`, but the last may be shorter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Datagrams<'a> {
    pub data: &'a [u8],
    pub segment: usize,
    /// The DSCP and ECN bits, which IPv4 calls TOS.
    pub class: u8,
}

impl<'a> Datagrams<'a> {
    pub fn single(data: &'a [u8], class: u8) -> Self {
        Self { data, segment: data.len(), class }
    }

    pub fn is_single(&self) -> bool {
        self.data.len() <= self.segment
    }

    pub fn count(&self) -> usize {
        if self.is_single() { 1 } else { self.data.len().div_ceil(self.segment) }
    }

    pub fn each(self) -> impl Iterator<Item = Self> {
        self.split(1)
    }

    /// Splits them into parts that one send can carry.
    pub fn parts(self) -> impl Iterator<Item = Self> {
        self.split(MAX_SEGMENTS)
    }

    /// An empty datagram is a datagram too, which `chunks` would leave out.
    fn split(self, segments: usize) -> impl Iterator<Item = Self> {
        let mut rest = Some(self.data);
        std::iter::from_fn(move || {
            let data = rest?;
            let (part, tail) = data.split_at(data.len().min(segments * self.segment));
            rest = Some(tail).filter(|tail| !tail.is_empty());
            Some(Self { data: part, ..self })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_datagram_keeps_its_size() {
        let sizes = |length: usize, segment: usize| {
            let datagrams = Datagrams { data: &vec![0; length], segment, class: 0 };
            let sizes: Vec<_> = datagrams.each().map(|datagram| datagram.data.len()).collect();
            assert_eq!(sizes.len(), datagrams.count());
            sizes
        };
        assert_eq!(sizes(0, 0), [0]);
        assert_eq!(sizes(7, 7), [7]);
        assert_eq!(sizes(25, 10), [10, 10, 5]);
    }

    #[test]
    fn no_part_has_more_segments_than_the_kernel_takes() {
        let datagrams = Datagrams { data: &[0; 1285], segment: 10, class: 0 };
        assert_eq!(datagrams.parts().map(|part| part.count()).collect::<Vec<_>>(), [64, 64, 1]);
    }
}
