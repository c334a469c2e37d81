use std::time::{Duration, Instant};

/// Times `action` on each subject in turn, `rounds` times over.
pub(crate) fn medians<T: Copy, const N: usize>(
    rounds: usize,
    subjects: [T; N],
    action: impl Fn(T),
) -> [Duration; N] {
    let mut times = subjects.map(|_| Vec::with_capacity(rounds));
    for _ in 0..rounds {
        for (subject, times) in subjects.iter().zip(&mut times) {
            let start = Instant::now();
            action(*subject);
            times.push(start.elapsed());
        }
    }
    times.map(|mut times| *times.select_nth_unstable(rounds / 2).1)
}
