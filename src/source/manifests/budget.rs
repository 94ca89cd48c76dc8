//! The one budget that all files share: for the memory that reading them takes, and for what their aliases repeat.

use std::cell::Cell;
use std::ops::{Add, Sub};

/// The rest of the promised 10 times is for the allocator and the parser, whose use we can't count.
const BYTES_PER_BYTE: u64 = 8;
/// Small files have the budget of this size. It lets a few lines of aliases make 20,000 Services.
const MIN_SIZE: u64 = 3 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Exceeded {
    #[error(
        "the manifests would take more than {} MiB of memory, which is the limit for their size; shorten the longest \
         lists here, use fewer aliases, or remove objects that are not valid",
        limit >> 20
    )]
    Memory { limit: usize },
    #[error(
        "the aliases of all manifests together repeat more than {} MiB, which is the limit for their size; use fewer \
         aliases, or write their values out",
        limit >> 20
    )]
    Aliases { limit: usize },
}

/// Both figures are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub memory: usize,
    /// An alias is kept as a reference, so what it repeats costs time, and memory only where it is read.
    pub aliases: usize,
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { memory: self.memory + other.memory, aliases: self.aliases + other.aliases }
    }
}

impl Sub for Usage {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self { memory: self.memory - other.memory, aliases: self.aliases - other.aliases }
    }
}

pub struct Budget {
    limit: usize,
    used: Cell<Usage>,
}

impl Budget {
    /// `size` is that of all files together, and `used` is what those that have been read keep.
    pub fn new(size: u64, used: Usage) -> Self {
        Self { limit: (BYTES_PER_BYTE * size.max(MIN_SIZE)) as usize, used: used.into() }
    }

    pub fn used(&self) -> Usage {
        self.used.get()
    }

    pub fn charge(&self, more: Usage) -> Result<(), Exceeded> {
        let used = self.used() + more;
        if used.memory > self.limit {
            return Err(Exceeded::Memory { limit: self.limit });
        }
        if used.aliases > self.limit {
            return Err(Exceeded::Aliases { limit: self.limit });
        }
        self.used.set(used);
        Ok(())
    }

    /// Starts to count memory that is needed only for a while.
    pub fn loan(&self) -> Loan<'_> {
        Loan { budget: self, bytes: Cell::new(0) }
    }
}

/// Memory that goes back to the budget when this is dropped.
pub struct Loan<'a> {
    budget: &'a Budget,
    bytes: Cell<usize>,
}

impl Loan<'_> {
    /// Call this before the memory is allocated.
    pub fn take(&self, bytes: usize) -> Result<(), Exceeded> {
        self.budget.charge(Usage { memory: bytes, aliases: 0 })?;
        self.bytes.set(self.bytes.get() + bytes);
        Ok(())
    }

    pub fn give_back(&self) {
        self.budget.used.set(self.budget.used() - Usage { memory: self.bytes.take(), aliases: 0 });
    }

    /// Makes room for `more` items. It grows by a quarter, because a limit on memory counts unused capacity too.
    pub fn reserve<T>(&self, items: &mut Vec<T>, more: usize) -> Result<(), Exceeded> {
        const MIN_ITEMS: usize = 64;
        if items.capacity() - items.len() < more {
            let room = more + MIN_ITEMS + items.len() / 4;
            self.take((items.len() + room - items.capacity()) * size_of::<T>())?;
            items.reserve_exact(room);
        }
        Ok(())
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.give_back();
    }
}
