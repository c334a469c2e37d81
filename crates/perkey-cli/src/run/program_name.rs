//! The name by which others know a job.
//!
//! The first word of a command often says nothing, as in `nice sh -c …`, and the rest may hold a password. So a later
//! word is shown only where it names a program or a script.

use std::ffi::OsStr;
use std::path::Path;

use super::diagnosis::is_program;

/// These run another program, which is among their arguments.
const LAUNCHERS: &[&str] = &[
    "choom",
    "chronic",
    "chrt",
    "command",
    "doas",
    "env",
    "exec",
    "flock",
    "ionice",
    "nice",
    "nocache",
    "nohup",
    "prlimit",
    "runuser",
    "setpriv",
    "setsid",
    "stdbuf",
    "sudo",
    "systemd-cat",
    "systemd-inhibit",
    "taskset",
    "time",
    "timeout",
];
const SHELLS: &[&str] = &["ash", "bash", "dash", "ksh", "sh", "zsh"];
/// Without their version numbers.
const INTERPRETERS: &[&str] = &["java", "lua", "node", "perl", "php", "python", "ruby"];
/// In a script, the next word after one of these starts a command.
const KEYWORDS: &[&str] = &["!", "{", "do", "elif", "else", "if", "then", "until", "while"];
/// These are files too, but every script uses them.
const BUILTINS: &[&str] = &["[", "cd", "echo", "false", "kill", "printf", "pwd", "test", "true"];
/// How many of a script's commands are looked at, and how many programs are named.
const MAX_COMMANDS: usize = 16;
const MAX_NAMED: usize = 3;

/// `nice ./backup.sh` is `backup.sh`, and `sh -c 'pg_dump | xz'` is `sh:pg_dump,xz`.
pub(crate) fn of(command: &[impl AsRef<OsStr>]) -> String {
    let Some((first, arguments)) = command.split_first() else { return String::new() };
    let name = file_name(first.as_ref());
    let inner = if LAUNCHERS.contains(&&*name) {
        let start = arguments.iter().position(|word| is_program(word.as_ref()));
        start.map(|start| of(&arguments[start..]))
    } else if SHELLS.contains(&&*name) {
        match inline_script(arguments) {
            Some(script) => programs_of(&script).map(|programs| format!("{name}:{programs}")),
            None => script_file(arguments),
        }
    } else if INTERPRETERS
        .contains(&name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.'))
    {
        module(arguments)
            .map(|module| format!("{name}:{module}"))
            .or_else(|| script_file(arguments))
    } else {
        None
    };
    inner.unwrap_or(name)
}

pub(super) fn file_name(path: &OsStr) -> String {
    Path::new(path).file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn is_option(word: &impl AsRef<OsStr>) -> bool {
    word.as_ref().as_encoded_bytes().starts_with(b"-")
}

/// The first word that is no option, if it is a file.
fn script_file(arguments: &[impl AsRef<OsStr>]) -> Option<String> {
    let word = arguments.iter().find(|word| !is_option(word))?.as_ref();
    Path::new(word).is_file().then(|| file_name(word))
}

/// The module of `python -m`.
fn module(arguments: &[impl AsRef<OsStr>]) -> Option<String> {
    let flag = arguments.iter().take_while(is_option).position(|it| it.as_ref() == "-m")?;
    Some(arguments.get(flag + 1)?.as_ref().to_string_lossy().into_owned())
}

/// The script of `sh -c`, `sh -ec` or `bash -o pipefail -c`.
fn inline_script(arguments: &[impl AsRef<OsStr>]) -> Option<String> {
    let mut words = arguments.iter().map(|word| word.as_ref().to_string_lossy());
    loop {
        let word = words.next()?;
        let letters = word.strip_prefix('-')?;
        if letters.starts_with('-') {
            continue;
        }
        if letters.contains('o') {
            words.next();
        }
        if letters.contains('c') {
            return words.find(|word| !word.starts_with('-')).map(Into::into);
        }
    }
}

/// The first few programs that `script` starts.
fn programs_of(script: &str) -> Option<String> {
    let mut names = Vec::new();
    for words in commands(script).take(MAX_COMMANDS).filter_map(shlex::split) {
        let is_prefix = |word: &&String| word.contains('=') || KEYWORDS.contains(&word.as_str());
        let words: Vec<_> = words.iter().skip_while(is_prefix).collect();
        // After a `cd`, a relative path leads nowhere from here.
        let is_named = words.first().is_some_and(|first| {
            !BUILTINS.contains(&first.as_str())
                && (first.starts_with("./")
                    || LAUNCHERS.contains(&first.as_str())
                    || is_program(first.as_ref()))
        });
        names.extend(is_named.then(|| of(&words)).filter(|name| !names.contains(name)));
        if names.len() == MAX_NAMED {
            break;
        }
    }
    (!names.is_empty()).then(|| names.join(","))
}

/// Cuts `script` at each separator outside quotes. What follows `<<` is data, and is left out.
fn commands(script: &str) -> impl Iterator<Item = &str> {
    let (mut quote, mut is_escaped) = (None, false);
    script.split("<<").next().unwrap_or_default().split(move |c| {
        match (quote, c) {
            _ if std::mem::take(&mut is_escaped) => {}
            (None | Some('"'), '\\') => is_escaped = true,
            (None, '"' | '\'') => quote = Some(c),
            (None, ';' | '&' | '|' | '(' | ')' | '\n') => return true,
            _ => quote = quote.filter(|opening| *opening != c),
        }
        false
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn name_tells_jobs_apart_and_shows_no_argument() {
        // Tests run in the crate's folder, so perkey.1 stands in for a script.
        for (command, name) in [
            ("/opt/none/backup.sh hunter2", "backup.sh"),
            ("nice -n 19 ionice -c3 timeout 1h /bin/cat hunter2", "cat"),
            ("env PASSWORD=hunter2 cat", "cat"),
            ("nice nonesuch hunter2", "nice"),
            ("nice sh -c 'cat hunter2 | sort >out 2>&1'", "sh:cat,sort"),
            ("bash -euo pipefail -c 'cd /srv && A=hunter2 ./load --all'", "bash:load"),
            ("sh -c 'if true; then exec nice cat; fi; cat; ls; sort; tr'", "sh:cat,ls,sort"),
            (r#"sh -c 'cat "a;./hunter2" b\;./hunter2'"#, "sh:cat"),
            ("sh -c 'cat <<E\n./hunter2\nE'", "sh:cat"),
            ("sh -c 'echo hunter2'", "sh"),
            ("sh -c 'cat \"hunter2'", "sh"),
            ("sh -e perkey.1 -c hunter2", "perkey.1"),
            ("python3.12 -u ./perkey.1 -m hunter2", "perkey.1"),
            ("python3 -m shop.report hunter2", "python3:shop.report"),
            ("perl -e hunter2 perkey.1", "perl"),
        ] {
            assert_eq!(of(&shlex::split(command).unwrap()), name, "{command}");
        }
    }
}
