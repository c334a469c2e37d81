//! A copy of a short text key inside its slot. Comparing with it saves the cache miss on the key's own buffer, which is
//! about a fifth of the time of a hit.

use std::any::Any;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

/// With its length and what comes before it in a slot, this makes 64 bytes.
const CAPACITY: usize = 47;

pub(super) struct ShortText {
    bytes: [u8; CAPACITY],
    /// More than `CAPACITY` if the key is longer, or is not text.
    len: u8,
}

/// Only for these types are equal bytes known to mean equal keys.
#[inline(always)]
fn as_text(key: &dyn Any) -> Option<&str> {
    (key.downcast_ref::<String>().map(String::as_str))
        .or_else(|| key.downcast_ref::<Arc<str>>().map(Arc::as_ref))
        .or_else(|| key.downcast_ref::<Box<str>>().map(Box::as_ref))
}

impl ShortText {
    pub(super) fn of(key: &impl Any) -> Self {
        let mut copy = Self { bytes: [0; CAPACITY], len: u8::MAX };
        if let Some(text) = as_text(key).filter(|text| text.len() <= CAPACITY) {
            copy.bytes[..text.len()].copy_from_slice(text.as_bytes());
            copy.len = text.len() as u8;
        }
        copy
    }

    /// Whether `sought` is certainly a form of `key`, of which this is the copy. `false` says nothing.
    ///
    /// Hashing is the one way to see the bytes of any borrowed form.
    #[inline(always)]
    pub(super) fn matches<Q: Hash + ?Sized>(&self, key: &impl Any, sought: &Q) -> bool {
        let mut comparer = Comparer { copy: self, writes: 0, equal: false };
        if as_text(key).is_some() {
            sought.hash(&mut comparer);
        }
        comparer.equal && comparer.writes == 1
    }
}

struct Comparer<'a> {
    copy: &'a ShortText,
    writes: usize,
    equal: bool,
}

impl Hasher for Comparer<'_> {
    #[inline(always)]
    fn write(&mut self, sought: &[u8]) {
        /// Compares up to `N + M` bytes without a call or a loop.
        #[inline(always)]
        fn ends<const N: usize, const M: usize>(a: &[u8], b: &[u8]) -> bool {
            (a.first_chunk::<N>() == b.first_chunk()) & (a.last_chunk::<M>() == b.last_chunk())
        }

        let len = sought.len();
        self.writes += 1;
        self.equal = len <= CAPACITY && len == usize::from(self.copy.len) && {
            let own = &self.copy.bytes[..len];
            match len {
                32.. => ends::<32, 16>(own, sought),
                16.. => ends::<16, 16>(own, sought),
                8.. => ends::<8, 8>(own, sought),
                4.. => ends::<4, 4>(own, sought),
                _ => own == sought,
            }
        };
    }

    /// A `str` ends with a byte that is no part of it.
    #[inline(always)]
    fn write_u8(&mut self, byte: u8) {
        self.equal &= byte == 0xff;
    }

    fn finish(&self) -> u64 {
        0
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::{CAPACITY, ShortText};

    #[test]
    fn every_byte_and_the_length_count() {
        for len in 0..300 {
            let key = "a".repeat(len);
            let copy = ShortText::of(&key);
            assert_eq!(copy.matches(&key, key.as_str()), len <= CAPACITY);
            assert!(
                !copy.matches(&key, &format!("{key}\0"))
                    && !copy.matches(&key, &"a".repeat(len + 1))
            );
            for changed in 0..len {
                let mut other = key.clone();
                other.replace_range(changed..=changed, "b");
                assert!(!copy.matches(&key, &other), "byte {changed} of {len}");
            }
        }
    }

    #[test]
    fn other_types_are_left_to_their_own_equality() {
        #[derive(Hash)]
        struct Name(String);

        let key = Name("a".into());
        assert!(!ShortText::of(&key).matches(&key, &key));
    }
}
