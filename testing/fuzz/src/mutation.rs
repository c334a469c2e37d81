//! Random changes to a sample, for runs without libFuzzer.

use fastrand::Rng;

/// Text that means something to one parser or another, or that breaks careless slicing and arithmetic.
const WORDS: &str =
    "null true :// %2F %ff \\u00e9 é İ \u{feff} 65536 4294967296 99999999999999999999";
const CHARACTERS: &[u8] = b"\0\t\n\r !\"#$%&'()*+,-./019:;<=>?@Z[\\]_a{|}~";

/// One of the `samples`, with up to three stretches cut out, repeated or replaced.
pub(crate) fn mutate(rng: &mut Rng, samples: &[Vec<u8>]) -> Vec<u8> {
    let mut bytes = samples[rng.usize(..samples.len())].clone();
    for _ in 0..rng.u8(1..4) {
        let longest = if rng.u8(..4) == 0 { usize::MAX } else { 3 };
        let range = stretch(rng, bytes.len(), longest);
        let replacement = match rng.u8(..8) {
            0 => Vec::new(),
            1 => bytes[range.clone()].repeat(rng.usize(2..if range.len() < 4 { 80 } else { 4 })),
            2 => {
                let other = &samples[rng.usize(..samples.len())];
                other[stretch(rng, other.len(), usize::MAX)].to_vec()
            }
            3 => rng.choice(Vec::from_iter(WORDS.split(' '))).unwrap_or_default().into(),
            4 => vec![rng.u8(..)],
            _ => vec![CHARACTERS[rng.usize(..CHARACTERS.len())]],
        };
        bytes.splice(range, replacement);
    }
    bytes
}

fn stretch(rng: &mut Rng, length: usize, longest: usize) -> std::ops::Range<usize> {
    let start = rng.usize(..=length);
    start..start + rng.usize(..=longest.min(length - start))
}
