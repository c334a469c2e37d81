//! Checks a parser's property on mutated samples, as a seeded test or under libFuzzer.
//!
//! A fuzz target is a unit test that calls [`run`]. `scripts/fuzz` builds that same test with coverage counters, so
//! it reaches private parsers, and no crate needs a second copy of a property.

mod libfuzzer;
mod mutation;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{env, fmt};

use fastrand::Rng;

type Property = Box<dyn Fn(&[u8]) -> Option<()> + Send + Sync>;

/// A parser's samples and its property.
///
/// The property panics if it does not hold, and gives `None` if the parser refused the input.
pub struct Parser {
    name: &'static str,
    samples: Vec<Vec<u8>>,
    property: Property,
}

impl Parser {
    /// The parser must accept each of the `samples`.
    pub fn of_bytes(
        name: &'static str,
        samples: &[impl AsRef<[u8]>],
        property: impl Fn(&[u8]) -> Option<()> + Send + Sync + 'static,
    ) -> Self {
        let samples = samples.iter().map(|sample| sample.as_ref().to_vec()).collect();
        Self { name, samples, property: Box::new(property) }
    }

    /// The same for a parser of text.
    pub fn of_text(
        name: &'static str,
        samples: &[impl AsRef<[u8]>],
        property: impl Fn(&str) -> Option<()> + Send + Sync + 'static,
    ) -> Self {
        Self::of_bytes(name, samples, move |bytes| property(&String::from_utf8_lossy(bytes)))
    }

    fn accepts(&self, input: &[u8]) -> bool {
        let outcome = catch_unwind(AssertUnwindSafe(|| (self.property)(input).is_some()));
        outcome.unwrap_or_else(|_| panic!("{}: failed on \"{}\"", self.name, input.escape_ascii()))
    }
}

impl fmt::Debug for Parser {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

/// Checks each parser on its samples and on mutations of them. `PERKEY_TEST_SEED` and `PERKEY_TEST_CASES` choose other
/// and more. Under `scripts/fuzz`, libFuzzer makes the mutations.
///
/// # Panics
///
/// If a property does not hold, or a parser refuses a sample or every mutation.
pub fn run(parsers: impl IntoIterator<Item = Parser>) {
    let parsers = Vec::from_iter(parsers);
    if let Some(corpus) = env::var_os("PERKEY_FUZZ_CORPUS") {
        return libfuzzer::run(parsers, corpus.as_ref());
    }
    for parser in &parsers {
        for sample in &parser.samples {
            assert!(parser.accepts(sample), "{parser:?} refuses \"{}\"", sample.escape_ascii());
        }
        let mut rng = Rng::with_seed(setting("PERKEY_TEST_SEED", 1));
        let inputs = (0..setting("PERKEY_TEST_CASES", 2000))
            .map(|_| mutation::mutate(&mut rng, &parser.samples))
            .filter(|input| !parser.samples.contains(input));
        let accepted = inputs.filter(|input| parser.accepts(input)).count();
        assert!(accepted > 0, "{parser:?} refuses every mutation, so its property went unchecked");
    }
}

/// Cuts one input into several, at its first line ends. Those that are missing are empty.
pub fn lines<const N: usize>(text: &str) -> [&str; N] {
    let mut parts = text.splitn(N, '\n');
    std::array::from_fn(|_| parts.next().unwrap_or_default())
}

fn setting(name: &str, default: u64) -> u64 {
    let parse = |text: String| text.parse().unwrap_or_else(|_| panic!("{name} is not a number"));
    env::var(name).map_or(default, parse)
}

#[test]
#[should_panic(expected = "first byte: failed on")]
fn careless_slicing_is_found_and_named() {
    run([Parser::of_text("first byte", &["ab"], |text| text[1..].parse::<char>().ok().map(drop))]);
}
