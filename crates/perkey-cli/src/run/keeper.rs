//! The process that takes the claim, re-checks, acts and releases.

use std::ffi::OsStr;
use std::io;

use nix::errno::Errno;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, getpgrp, setpgid};
use perkey_claim::{Claim, Error, Holder, Store, Success, Waiting};
use tokio::sync::mpsc;

use super::inbox::Inbox;
use super::job::Job;
use super::link::KeeperEnd;
use super::signals::Mask;
use super::spawn::{Caller, Role, SHELL};
use super::supervisor::{Ending, Supervisor};
use super::tree::{Status, Tree};
use crate::exit::{self, Failure};
use crate::store::StoreArgs;
use crate::{text, voice};

pub(super) fn keep(
    store: &StoreArgs,
    job: &Job,
    link: KeeperEnd,
    mask: Mask,
) -> Result<u8, Failure> {
    // Unwinding would release the claim under a running command. After an abort the wrapper takes over.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));

    let caller = Caller { mask, group: Some(getpgrp()).filter(|group| group.as_raw() != 0) };
    // Writing to the terminal from outside its foreground group, or past a size limit, must not stop or end us.
    let mut blocked = Signal::SIGTTOU | Signal::SIGXFSZ;
    if caller.group.is_none() {
        blocked.extend([Signal::SIGTSTP, Signal::SIGTTIN]);
    }
    SigSet::thread_block(&blocked).map_err(io::Error::from)?;
    let tree = Tree::adopt()?;

    perkey_program::block_on(async {
        let mut inbox = Inbox::new(link)?;
        let store = tokio::select! {
            biased;
            stop = inbox.cancellation() => return Ok(stop.code()),
            store = store.open() => store?,
        };
        let acquired = tokio::select! {
            biased;
            stop = inbox.cancellation() => Ok(Err(stop.code())),
            acquired = acquire(&store, job) => acquired,
        };
        let claim = match acquired {
            Ok(Ok(claim)) => claim,
            Err(failure) if failure.code == exit::UNAVAILABLE => return Err(failure),
            refused => {
                // A place left behind in the queue would hold others up for its TTL.
                store.flush().await;
                return refused.map(|code| code.err().unwrap_or_default());
            }
        };
        let result = async {
            // Not before now: Ctrl-Z should stop a waiter, so that it takes no claim while it is suspended.
            if caller.group.is_some() {
                setpgid(Pid::from_raw(0), Pid::from_raw(0)).map_err(io::Error::from)?;
            }
            act(job, Supervisor::new(job, &claim, caller, inbox, tree)?).await
        }
        .await;
        finish(job, claim, result).await
    })?
}

/// The inner error is the exit code of a run that is skipped or gives up.
async fn acquire(store: &Store, job: &Job) -> Result<Result<Claim, u8>, Failure> {
    let subject = format!("{:?} in {}", job.key, store.address());
    // With a slot free it would get in, and deadlock only on the day that none is.
    if job.args.slots > 1 && std::env::var_os("PERKEY_TOKEN").is_some() {
        refuse_nesting(&subject, &store.holders(&job.key).await?)?;
    }

    let refusal = match wait(store, job, &subject).await? {
        Ok(claim) => return Ok(Ok(claim)),
        Err(refusal) => refusal,
    };
    Ok(Err(match refusal {
        Error::AlreadyDone(success) => skip(job, &format!("{subject} {}", describe(&success))),
        Error::Busy { holders, .. } => {
            refuse_nesting(&subject, &holders)?;
            if !job.args.quiet {
                voice::say(format_args!("giving up on {subject}: {}", text::held_by(&holders)));
            }
            job.args.conflict_exit_code
        }
        Error::SlotsDiffer { .. } => {
            return Err(Failure::new(exit::USAGE, format!("{subject}: {refusal}")));
        }
        other => return Err(other.into()),
    }))
}

/// Waits for the claim, saying why, unless that would be for ever.
async fn wait(store: &Store, job: &Job, subject: &str) -> Result<Result<Claim, Error>, Failure> {
    let (sender, mut nested) = mpsc::channel(1);
    let (subject, quiet) = (subject.to_owned(), job.args.quiet);
    let request = job.request(store).on_wait(move |news| match news {
        Waiting::Behind(holders) => match refuse_nesting(&subject, holders) {
            Err(failure) => drop(sender.try_send(failure)),
            Ok(()) if quiet => {}
            Ok(()) => voice::say(format_args!("waiting for {subject}: {}", text::held_by(holders))),
        },
        Waiting::Outage(error) => voice::say(format_args!("still waiting for {subject}: {error}")),
        _ => {}
    });
    tokio::select! {
        result = request.acquire() => Ok(result),
        Some(failure) = nested.recv() => Err(failure),
    }
}

fn refuse_nesting(subject: &str, holders: &[Holder]) -> Result<(), Failure> {
    let Some(outer) = holders.iter().find(|holder| holder.is_ancestor()) else { return Ok(()) };
    let message = format!(
        "{subject} is already held by {outer}, an ancestor of this run, so waiting would never end; \
         drop the nested perkey run or give it another key"
    );
    Err(Failure::new(exit::USAGE, message))
}

fn describe(success: &Success) -> String {
    let scope = text::scope(success).map_or(String::new(), |scope| format!(" {scope}"));
    let (at, ago) = (text::instant(success.finished()), text::age(success.finished()));
    format!("was already done{scope} by {} at {at} ({ago} ago)", success.holder())
}

fn skip(job: &Job, why: &str) -> u8 {
    if !job.args.quiet {
        voice::say(format_args!("skipped: {why}"));
    }
    job.args.skip_exit_code
}

/// How the time under the claim ended.
enum Act {
    /// The command ran to its own end.
    Ran(Status),
    /// It was skipped or stopped, which has been reported. This is the exit code.
    Other(u8),
}

async fn act(job: &Job, mut supervisor: Supervisor<'_>) -> Result<Act, Failure> {
    for (flag, script) in [("--if", &job.args.only_if), ("--unless", &job.args.unless)] {
        let Some(script) = script else { continue };
        let words = [OsStr::new(SHELL), OsStr::new("-c"), script];
        let fault = match (flag, supervisor.run(Role::Check, &words).await) {
            (_, Ending::Stopped(stop)) => return Ok(Act::Other(stop.code())),
            (_, Ending::NotStarted(errno)) => format!("needs {SHELL}: {}", errno.desc()),
            (_, Ending::Ended(Status::Killed(signal))) => format!("was ended by signal {signal}"),
            (_, Ending::Ended(Status::Exited(code))) => match (flag, code) {
                ("--if", 1) | ("--unless", 0) => {
                    let why =
                        format!("{:?} is not needed: the {flag} check exited {code}", job.key);
                    return Ok(Act::Other(skip(job, &why)));
                }
                ("--if", 0) | ("--unless", ..126 | 128..) => continue,
                _ => format!("exited {code}, which is neither yes nor no"),
            },
        };
        let message =
            format!("{:?}: the {flag} check {fault}; the command was not started", job.key);
        return Err(Failure::new(exit::CHECK_FAILED, message));
    }

    let words: Vec<_> = job.command.iter().map(AsRef::as_ref).collect();
    match supervisor.run(Role::Command, &words).await {
        Ending::Ended(status) => Ok(Act::Ran(status)),
        Ending::Stopped(stop) => Ok(Act::Other(stop.code())),
        Ending::NotStarted(errno) => {
            let code = if errno == Errno::ENOENT { exit::NOT_FOUND } else { exit::CANNOT_RUN };
            let program = &job.command[0];
            let is_script = code == exit::NOT_FOUND && program.as_encoded_bytes().contains(&b' ');
            let hint = if is_script { "; for a shell command, write -- sh -c '...'" } else { "" };
            Err(Failure::new(code, format!("cannot run {program:?}: {}{hint}", errno.desc())))
        }
    }
}

async fn finish(job: &Job, claim: Claim, act: Result<Act, Failure>) -> Result<u8, Failure> {
    let key = &job.key;
    let status = match act {
        Ok(Act::Ran(status)) => status,
        Ok(Act::Other(code)) => return release_quietly(claim, Ok(code)).await,
        Err(failure) => return release_quietly(claim, Err(failure)).await,
    };
    if status == Status::Exited(0) && job.once.is_some() {
        return claim.succeed().await.map(|()| exit::OK).map_err(|error| {
            let what = "the command succeeded, but that could not be recorded, so it may run again";
            Failure::new(exit::IO, format!("{key:?}: {what}: {error}"))
        });
    }
    match claim.release().await {
        Ok(()) => {}
        Err(Error::Lost) => {
            let what =
                "the claim was lost while the command ran, so another may have run beside it";
            return Err(Failure::new(exit::LOST, format!("{key:?}: {what}")));
        }
        Err(error) => voice::say(format_args!("{key:?}: the claim is left to expire: {error}")),
    }
    Ok(status.code())
}

/// For a run that already has something more important to report.
async fn release_quietly<T>(claim: Claim, result: T) -> T {
    claim.release().await.ok();
    result
}
