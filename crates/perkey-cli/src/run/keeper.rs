//! The process that takes the claim, re-checks, acts and releases.

use std::ffi::OsStr;
use std::time::Duration;

use futures_util::future::join_all;
use perkey_claim::{Claim, Store};
use tokio::time::{Instant, sleep, sleep_until};

use super::acquire::{Held, acquire};
use super::claims::Claims;
use super::diagnosis;
use super::events::Events;
use super::job::Job;
use super::link::{KeeperEnd, ToWrapper};
use super::outcome::{Interruption, RunOutcome, Stage, Status, Stop};
use super::signals::{self, CallerSignals};
use super::spawn::{Role, SHELL, Spawner};
use super::supervisor::{Ending, Supervisor};
use crate::exit::{self, Failure};
use crate::output;
use crate::store::StoreArgs;

/// A release that takes longer than this is reported, and a signal waits this long for it.
const SLOW_RELEASE: Duration = Duration::from_secs(1);
/// How long a run that was asked to stop earlier waits for its release.
const RELEASE_AFTER_SIGNAL: Duration = Duration::from_secs(5);

pub(super) fn keep(
    store_args: &StoreArgs,
    job: &Job,
    link: KeeperEnd,
    caller: CallerSignals,
) -> Result<u8, Failure> {
    let outcome = with_store(store_args, link, caller, async |store, events| {
        let Held { mut claims, tokens } =
            unless_cancelled(events, Box::pin(acquire(store, job))).await?;
        let outcome = async {
            let lines: Vec<_> =
                job.keys().zip(&tokens).map(|(key, token)| format!("{token} {key}")).collect();
            let mut variables = store_args.variables(store);
            variables.push(("PERKEY_KEY", Some(job.key.clone().into())));
            variables.push(("PERKEY_TOKEN", tokens.first().map(|token| token.to_string().into())));
            variables.push(("PERKEY_TOKENS", Some(lines.join("\n").into())));
            let locks = Claims(&claims).locks()?;
            let spawner = Spawner { caller, wrapper_pid: job.wrapper_pid(), variables, locks };
            Ok(act(job, Supervisor::new(job, &mut claims, events, spawner)?).await)
        };
        let outcome = outcome.await.unwrap_or_else(RunOutcome::NotStarted);
        Ok(release(job, store, claims, outcome, events).await)
    });
    let (Ok(outcome) | Err(outcome)) = outcome;
    // The supervisor reports a stop when it begins.
    if !matches!(outcome, RunOutcome::Stopped(..)) {
        outcome.report(job, &job.key);
    }
    Ok(outcome.exit_code(job))
}

/// Opens the store for `work`, and afterwards clears up there, however `work` has ended.
pub(super) fn with_store<T>(
    store: &StoreArgs,
    link: KeeperEnd,
    caller: CallerSignals,
    work: impl AsyncFnOnce(&Store, &mut Events) -> Result<T, RunOutcome>,
) -> Result<T, RunOutcome> {
    // Unwinding would release the claim under a running command. After an abort the wrapper takes over.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    signals::allow_background_output();
    let signals = caller.open().map_err(Failure::system("open a signalfd"))?;

    // Boxed, since each call that passes it on would copy it to fresh pages of the stack.
    perkey_program::block_on(Box::pin(async {
        let mut events =
            Events::new(signals, link).map_err(Failure::system("watch for signals"))?;
        let store = unless_cancelled(&mut events, async { Ok(store.open().await?) }).await?;
        let result = work(&store, &mut events).await;
        // A place left behind in the queue would hold others up for its TTL, and an etcd lease would stay as long.
        store.flush().await;
        result
    }))?
}

pub(super) async fn unless_cancelled<T>(
    events: &mut Events,
    step: impl Future<Output = Result<T, RunOutcome>>,
) -> Result<T, RunOutcome> {
    tokio::select! {
        biased;
        stop = events.cancellation() => Err(RunOutcome::Stopped(stop, Stage::Waiting)),
        result = step => result,
    }
}

async fn act(job: &Job, mut supervisor: Supervisor<'_>) -> RunOutcome {
    for (flag, script) in [("--if", &job.args.only_if), ("--unless", &job.args.unless)] {
        let Some(script) = script else { continue };
        let words = [OsStr::new(SHELL), OsStr::new("-c"), script];
        let fault = match supervisor.run(Role::Check, &words).await {
            Ending::Stopped(stop, stage) => return RunOutcome::Stopped(stop, stage),
            Ending::Unrecorded(error) => return error.into(),
            Ending::NotStarted(error) => format!("needs {SHELL}: {}", diagnosis::describe(&error)),
            Ending::Ended(Status::Killed(signal), _) => format!("was ended by signal {signal}"),
            Ending::Ended(Status::Exited(code), _) => match (flag, code) {
                ("--if", 1) | ("--unless", 0) => {
                    let why =
                        format!("{:?} is not needed: the {flag} check exited {code}", job.key);
                    return RunOutcome::Skipped(why);
                }
                ("--if", 0) | ("--unless", ..126 | 128..) => continue,
                _ => format!("exited {code}, which is neither yes nor no"),
            },
        };
        let message =
            format!("{:?}: the {flag} check {fault}; the command was not started", job.key);
        return Failure::new(exit::CHECK_FAILED, message).into();
    }

    let words: Vec<_> = job.command.iter().map(AsRef::as_ref).collect();
    match supervisor.run(Role::Command, &words).await {
        Ending::Ended(status, interruption) => {
            // `#!/usr/bin/env sh` with CRLF starts well, and then env finds no "sh\r".
            if status == Status::Exited(exit::NOT_FOUND) && diagnosis::has_crlf(words[0]) {
                output::say(format_args!("{:?}: {}", words[0], diagnosis::CRLF));
            }
            RunOutcome::of_command(job, status, interruption)
        }
        Ending::Stopped(stop, stage) => RunOutcome::Stopped(stop, stage),
        Ending::NotStarted(error) => diagnosis::failure(words[0], &error).into(),
        Ending::Unrecorded(error) => {
            let Failure { code, message } = error.into();
            let message = format!(
                "{:?}: the command was not started, since that could not be recorded: {message}",
                job.key
            );
            Failure::new(code, message).into()
        }
    }
}

/// Records the outcome and lets go. A store that does not answer is waited for until the caller says otherwise.
async fn release(
    job: &Job,
    store: &Store,
    claims: Vec<Claim>,
    mut outcome: RunOutcome,
    events: &mut Events,
) -> RunOutcome {
    let records = outcome.records_success(job);
    events.link().send(ToWrapper::Releasing { records }).ok();
    let earlier_signal = match outcome {
        RunOutcome::Interrupted(_, Interruption::Signal(signal))
        | RunOutcome::Stopped(Stop::Signal(signal), _) => Some(signal),
        _ => None,
    };
    let signal = tokio::select! {
        biased;
        () = finish(job, claims, &mut outcome) => return outcome,
        signal = give_up(job, store, records, earlier_signal, events) => signal,
    };
    let why = format!("{} ended the wait for {}", signals::name(signal), store.address());
    if records {
        return RunOutcome::Unrecorded(why);
    }
    output::say(format_args!("{:?}: the claim is left to expire: {why}", job.key));
    match outcome {
        RunOutcome::Succeeded(_) => {
            RunOutcome::Stopped(Stop::Signal(signal), Stage::After(Role::Command))
        }
        other => other,
    }
}

/// KEY goes last, because its success may be recorded only if the other claims turn out to have stood.
async fn finish(job: &Job, claims: Vec<Claim>, outcome: &mut RunOutcome) {
    let (own, others): (Vec<_>, Vec<_>) = claims.into_iter().partition(|it| it.key() == job.key);
    let release = async |claim: Claim| (claim.key().to_owned(), claim.release().await);
    for (key, answer) in join_all(others.into_iter().map(release)).await {
        answer.unwrap_or_else(|error| outcome.note_failed_release_of(&key, &error));
    }
    for claim in own {
        let answer = claim.finish(outcome.status(), Some(outcome.exit_code(job).into())).await;
        answer.unwrap_or_else(|error| outcome.note_failed_release(job, &error));
    }
}

/// Says what a slow release is waiting for, and resolves with the signal that ends the wait.
async fn give_up(
    job: &Job,
    store: &Store,
    records: bool,
    earlier_signal: Option<u8>,
    events: &mut Events,
) -> u8 {
    let started = Instant::now();
    let new_signal = async {
        loop {
            if let Stop::Signal(signal) = events.cancellation().await {
                // It may have been meant for the command, and a healthy store needs only a moment.
                sleep_until(started + SLOW_RELEASE).await;
                return signal;
            }
        }
    };
    let slow = async {
        sleep(SLOW_RELEASE).await;
        let (key, store) = (&job.key, store.address());
        let what = if records { "record the success" } else { "release the claim" };
        output::say(format_args!("{key:?}: waiting for {store} to {what}; TERM or INT gives up"));
        let Some(signal) = earlier_signal else { return std::future::pending().await };
        sleep_until(started + RELEASE_AFTER_SIGNAL).await;
        signal
    };
    tokio::select! {
        biased;
        signal = slow => signal,
        signal = new_signal => signal,
    }
}
