//! Hands the parsers to libFuzzer, which only `scripts/fuzz` links. An input's first byte picks the parser.

#![expect(unsafe_code, reason = "libFuzzer has a C interface")]

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::Path;
use std::sync::OnceLock;
use std::{env, fs, mem, ptr, slice};

use crate::Parser;

type Callback = unsafe extern "C" fn(*const u8, usize) -> c_int;
type Driver = unsafe extern "C" fn(*mut c_int, *mut *mut *mut c_char, Callback) -> c_int;

static PARSERS: OnceLock<Vec<Parser>> = OnceLock::new();

/// A panic cannot leave this function, so it aborts, and libFuzzer then saves the input.
unsafe extern "C" fn test_one_input(data: *const u8, length: usize) -> c_int {
    // SAFETY: libFuzzer passes a buffer of that length, which is not null and outlives the call.
    let input = unsafe { slice::from_raw_parts(data, length) };
    if let (Some(parsers), [choice, input @ ..]) = (PARSERS.get(), input) {
        parsers[usize::from(*choice) % parsers.len()].accepts(input);
    }
    0
}

/// libFuzzer ends the process when its time is up.
pub(crate) fn run(parsers: Vec<Parser>, corpus: &Path) {
    for (choice, parser) in (0..=u8::MAX).zip(&parsers) {
        for (index, sample) in parser.samples.iter().enumerate() {
            let path = corpus.join(format!("sample-{choice}-{index}"));
            fs::write(path, [&[choice], &sample[..]].concat()).expect("a writable corpus");
        }
    }
    PARSERS.set(parsers).expect("one target in a process");

    let options = env::var("PERKEY_FUZZ_OPTIONS").unwrap_or_default();
    let corpus = corpus.to_str().expect("a corpus with a UTF-8 path");
    let words = ["fuzz", corpus].into_iter().chain(options.lines());
    let words = words.map(|word| CString::new(word).expect("no NUL in a variable").into_raw());
    let arguments = Vec::from_iter(words.chain([ptr::null_mut()])).leak();
    let (mut count, mut arguments) = (arguments.len() as c_int - 1, arguments.as_mut_ptr());

    // SAFETY: the name is a C string.
    let driver = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"LLVMFuzzerRunDriver".as_ptr()) };
    assert!(!driver.is_null(), "libFuzzer is not linked; run scripts/fuzz");
    accept_alarms();
    // SAFETY: `Driver` is that function's signature, and the arguments are C strings that are never freed.
    unsafe {
        mem::transmute::<*mut c_void, Driver>(driver)(&mut count, &mut arguments, test_one_input);
    }
}

/// libFuzzer times an input with SIGALRM, and ignores one that another thread receives. A test is not on the main
/// thread, so `scripts/fuzz` starts the process with the signal blocked, and this thread alone unblocks it.
fn accept_alarms() {
    // SAFETY: zeroes are a valid set, and the pointers are valid or, where that is allowed, null.
    unsafe {
        let mut signals = mem::zeroed();
        libc::sigemptyset(&mut signals);
        libc::sigaddset(&mut signals, libc::SIGALRM);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &signals, ptr::null_mut());
    }
}
