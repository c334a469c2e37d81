//! Runs on a pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;

use perkey_testing::{Process, Signal, wait_until};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use crate::sandbox::{Sandbox, state};

const TRAPS: &str = r#"for s in INT QUIT HUP USR1; do trap "echo $s >>log" $s; done"#;

/// Dropping it hangs up.
pub(crate) struct Terminal {
    master: File,
    screen: String,
}

impl Terminal {
    /// Starts `line` as the leader of a session on a new terminal.
    pub(crate) fn open(sandbox: &Sandbox, line: &str) -> (Self, Process) {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = openpt(flags).unwrap();
        unlockpt(&master).unwrap();
        let end = || ioctl_tiocgptpeer(&master, flags).unwrap();
        let mut command = sandbox.command(&format!("setsid --ctty {line}"));
        let process = Process::spawn_unlogged(command.stdin(end()).stdout(end()).stderr(end()));
        fcntl_setfl(&master, OFlags::NONBLOCK).unwrap();
        (Self { master: master.into(), screen: String::new() }, process)
    }

    fn shell(sandbox: &Sandbox) -> (Self, Process) {
        let (mut terminal, shell) =
            Self::open(sandbox, "env PS1='prompt> ' bash --norc --noediting -i");
        terminal.expect("prompt> ");
        (terminal, shell)
    }

    pub(crate) fn press(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    /// Waits for `text`, and returns what came before it.
    pub(crate) fn expect(&mut self, text: &str) -> String {
        wait_until(text, || {
            self.master.read_to_string(&mut self.screen).ok();
            self.screen.contains(text)
        });
        let screen = std::mem::take(&mut self.screen);
        let (before, after) = screen.split_once(text).unwrap();
        self.screen = after.to_owned();
        before.to_owned()
    }
}

#[test]
fn keys_reach_the_command_once() {
    let sandbox = Sandbox::new();
    let line = format!("perkey run --grace 0 k -- $RUN '{TRAPS}; hold'");
    let (mut terminal, mut wrapper) = Terminal::open(&sandbox, &line);
    sandbox.await_file("ready");
    // With the wrapper held back, a second delivery could not merge with the first.
    wrapper.signal(Signal::STOP);
    for (seen, key) in ["\x03", "\x1c"].into_iter().enumerate() {
        terminal.press(key);
        wait_until("the trap", || sandbox.lines("log").len() > seen);
    }
    wrapper.signal(Signal::CONT);
    wrapper.signal(Signal::USR1);
    wait_until("the last trap", || sandbox.lines("log").contains(&"USR1".to_owned()));
    sandbox.touch("go");
    assert_eq!(wrapper.wait().code(), Some(0));
    assert_eq!(sandbox.lines("log"), ["INT", "QUIT", "USR1"]);
}

#[test]
fn ctrl_c_ends_perkey_by_the_signal_so_that_scripts_stop() {
    // The second command has left the terminal's group, so only the wrapper can tell it.
    for command in ["sh -c", "setsid sh -c"] {
        let sandbox = Sandbox::new();
        let line = format!("perkey run k -- {command} ': >ready; exec sleep 1000'");
        let (mut terminal, mut wrapper) = Terminal::open(&sandbox, &line);
        sandbox.await_file("ready");
        terminal.press("\x03");
        assert_eq!(wrapper.wait().signal(), Some(2));
        assert!(!sandbox.is_held("k"));
    }
}

#[test]
fn hang_up_reaches_the_command_of_a_session_leader() {
    let sandbox = Sandbox::new();
    let (terminal, mut wrapper) = Terminal::open(&sandbox, "perkey run k -- $RUN hold");
    sandbox.await_file("ready");
    drop(terminal);
    assert_eq!(wrapper.wait().code(), Some(129));
}

#[test]
fn password_prompt_and_pager_have_the_terminal() {
    let sandbox = Sandbox::new();
    let (mut terminal, _shell) = Terminal::shell(&sandbox);
    let ask = r#"read -rsp "Pass""word:" word </dev/tty; echo "$word" >word"#;
    terminal.press(&format!("perkey run k -- $RUN '{ask}'\n"));
    terminal.expect("Password:");
    terminal.press("sesame\n");
    assert!(!terminal.expect("prompt> ").contains("sesame"));
    assert_eq!(sandbox.lines("word"), ["sesame"]);

    let pager = "{ read -r line; echo \"[$line]\"; read -r key </dev/tty; echo \"[$key]\"; }";
    terminal.press(&format!("perkey run k -- $RUN 'echo page; hold' | {pager}\n"));
    terminal.expect("[page]");
    terminal.press("q\n");
    terminal.expect("[q]");
    sandbox.touch("go");
    terminal.expect("prompt> ");
}

/// Starts a job, and suspends it once `started` has returned.
fn suspend(terminal: &mut Terminal, line: &str, started: impl FnOnce(&mut Terminal)) {
    terminal.press(line);
    started(terminal);
    terminal.press("\x1a");
    terminal.expect("Stopped");
}

#[test]
fn ctrl_z_keeps_the_claim_and_fg_goes_on() {
    let sandbox = Sandbox::new();
    let (mut terminal, _shell) = Terminal::shell(&sandbox);
    let line = "perkey run k -- sh -c 'echo $$ >command; read -r code; exit $code'\n";
    suspend(&mut terminal, line, |_| _ = sandbox.pid("command"));
    wait_until("the stop", || state(sandbox.pid("command")) == Some('T'));
    assert!(sandbox.is_held("k"));
    terminal.press("fg; echo \"[$?]\"\n7\n");
    terminal.expect("[7]");
    assert!(!sandbox.is_held("k"));
}

#[test]
fn suspended_run_can_be_revoked() {
    let sandbox = Sandbox::new();
    let (mut terminal, _shell) = Terminal::shell(&sandbox);
    let line = "stty tostop; perkey run --grace 1h k -- sh -c ': >ready; exec sleep 1000'\n";
    suspend(&mut terminal, line, |_| sandbox.await_file("ready"));
    sandbox.run("perkey revoke -w 100 k").is(0, "let go");
    terminal.press("fg; echo \"[$?]\"\n");
    terminal.expect("[76]");
}

#[test]
fn suspended_waiter_takes_no_claim() {
    let sandbox = Sandbox::new();
    let holder = sandbox.start_ready("perkey run k -- $RUN hold");
    let (mut terminal, shell) = Terminal::shell(&sandbox);
    suspend(&mut terminal, "perkey run k -- touch ran\n", |t| drop(t.expect("waiting")));
    let keeper = crate::sandbox::children(crate::sandbox::children(shell.id())[0])[0];
    let threads = || procfs::process::Process::new(keeper.cast_signed()).unwrap().tasks().unwrap();
    wait_until("the stop", || threads().all(|thread| thread.unwrap().stat().unwrap().state == 'T'));
    sandbox.touch("go");
    holder.wait().is(0, "");
    assert!(!sandbox.is_held("k") && !sandbox.has("ran"));
    terminal.press("fg\n");
    sandbox.await_file("ran");
}

#[test]
fn waiter_ends_when_its_terminal_hangs_up() {
    let sandbox = Sandbox::new();
    let _holder = sandbox.start_ready("perkey run k -- $RUN hold");
    let (mut terminal, mut leader) = Terminal::open(&sandbox, "perkey run k -- touch ran");
    terminal.expect("waiting");
    drop(terminal);
    assert_eq!(leader.wait().code(), Some(129));

    // A background job hears of it from its shell, by a HUP like any other.
    let (mut terminal, shell) = Terminal::shell(&sandbox);
    terminal.press("perkey run k -- touch ran &\n");
    terminal.expect("waiting for");
    let waiter = crate::sandbox::children(shell.id())[0];
    drop(terminal);
    wait_until("the waiter's end", || state(waiter).is_none());
}

#[test]
fn ctrl_c_that_the_command_takes_calmly_is_no_success() {
    let sandbox = Sandbox::new();
    let line = "perkey run --once k -- $RUN 'trap \"exit 0\" INT; hold'";
    let (mut terminal, mut wrapper) = Terminal::open(&sandbox, line);
    sandbox.await_file("ready");
    terminal.press("\x03");
    assert_eq!(wrapper.wait().code(), Some(74));
    sandbox.run("perkey run --once k -- false").is(1, "");
}
