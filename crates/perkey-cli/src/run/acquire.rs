//! Taking the keys of a run, or finding that it need not or must not run.

use perkey_claim::{Claim, Error, Holder, Run, Store, Success, Token, acquire_all};

use super::diagnosis;
use super::job::Job;
use super::outcome::RunOutcome;
use super::waiting::Waiter;
use crate::exit::{self, Failure};
use crate::{output, text};

pub(super) struct Held {
    /// In the order of [`Job::keys`], without the keys that ancestors hold.
    pub(super) claims: Vec<Claim>,
    /// One for each of [`Job::keys`].
    pub(super) tokens: Vec<Token>,
}

pub(super) async fn acquire(store: &Store, job: &Job) -> Result<Held, RunOutcome> {
    let mut waiter = Waiter::new(store, &job.args.claim);
    // To flock, --timeout is the limit of the wait.
    if job.args.timeout.is_some() && job.args.claim.wait.is_none() {
        waiter.hint = "; -w limits the wait, and --timeout only the run";
    }
    let (mut inherited, mut requests) = (Vec::new(), Vec::new());
    for key in job.keys() {
        let token = ancestors_token(store, job, &waiter, key).await?;
        requests.extend(token.is_none().then(|| job.request(&waiter, key)));
        inherited.push(token);
    }

    let answer =
        waiter.wait(Box::pin(acquire_all(requests)), || warn_if_command_cannot_run(job)).await?;
    let claims = answer.map_err(|refused| {
        let subject = waiter.subject(&refused.key);
        match refused.error {
            Error::AlreadyDone(success) => skip(job, &subject, &success),
            Error::Superseded(later) => {
                RunOutcome::Skipped(format!("{subject} is left to a later run, {later}"))
            }
            Error::TooManyFailures { failures, last, .. } => halt(&subject, failures, &last).into(),
            other => waiter.refusal(&refused.key, other),
        }
    })?;
    let mut granted = claims.iter().map(Claim::token);
    let tokens = inherited.into_iter().filter_map(|token| token.or_else(|| granted.next()));
    Ok(Held { tokens: tokens.collect(), claims })
}

/// The token under which a `--reentrant` run goes on, if an ancestor holds `key`.
async fn ancestors_token(
    store: &Store,
    job: &Job,
    waiter: &Waiter<'_>,
    key: &str,
) -> Result<Option<Token>, Failure> {
    let (args, is_main) = (&job.args, key == job.key);
    let slots = if is_main { args.claim.slots } else { 1 };
    let is_nested = std::env::var_os("PERKEY_TOKEN").is_some();
    // Any other run learns of its ancestor when it has to wait. These would get in, and deadlock only on the day that
    // there is no room; and one that replaces would stop its own ancestor.
    let may_get_in = (slots > 1 || args.claim.shared) && is_nested;
    if !(args.reentrant || may_get_in || (args.replace && is_main)) {
        return Ok(None);
    }
    let holders = match store.holders(key).await {
        // Whether to wait for the store is the request's to decide, unless it would then wait for its ancestor.
        Err(Error::Unavailable { .. }) if !(args.reentrant && is_nested) => return Ok(None),
        holders => holders?,
    };
    if !args.reentrant {
        return waiter.refuse_nesting(key, &holders).map(|()| None);
    }
    let Some(outer) = holders.into_iter().find(Holder::is_ancestor) else { return Ok(None) };
    let fault = if is_main && job.is_recorded() {
        "so this run can have no record there; give it a key of its own, and this one with --also"
    } else if outer.is_shared() && !args.claim.shared {
        "but only shared; give -s here, or drop it there"
    } else if !outer.is_shared() && store.status(key).await?.slots().is_some_and(|it| it > slots) {
        "but only in one of several slots; give the same --slots here"
    } else {
        return Ok(outer.token());
    };
    let message = format!("{} is held by the ancestor {outer}, {fault}", waiter.subject(key));
    Err(Failure::new(exit::USAGE, message))
}

/// A standby would otherwise look healthy until the day that it is needed. The holder may yet create the file.
fn warn_if_command_cannot_run(job: &Job) {
    if let Some(cause) = diagnosis::why_it_cannot_run(&job.command[0]) {
        let program = &job.command[0];
        output::say(format_args!("warning: {program:?} could not be run now: {cause}"));
    }
}

fn skip(job: &Job, subject: &str, success: &Success) -> RunOutcome {
    let scope = text::scope(success).map_or(String::new(), |scope| format!(" {scope}"));
    let (at, ago) = (text::instant(success.finished()), text::age(success.finished()));
    let done =
        format!("{subject} was already done{scope} by {} at {at} ({ago} ago)", success.holder());
    if job.is_same_program(success.holder()) {
        return RunOutcome::Skipped(done);
    }
    RunOutcome::SkippedForAnother(format!(
        "{done}, which is another program than {}; \
         if they are different jobs, give each a key of its own, and --also KEY for the lock that they share",
        job.program()
    ))
}

fn halt(subject: &str, failures: u32, last: &Run) -> Failure {
    let count =
        if failures == 1 { "its last run".into() } else { format!("{failures} runs in a row") };
    let code = last.exit_code().map(|code| format!(", exit {code}")).unwrap_or_default();
    let at = last.finished().unwrap_or(last.started());
    let message = format!(
        "not running, since {subject} has failed {count}; the last was {} at {} ({} ago): {}{code}; \
         --force runs it all the same, and perkey forget clears the record",
        last.holder(),
        text::instant(at),
        text::age(at),
        last.status(),
    );
    Failure::new(exit::TOO_MANY_FAILURES, message)
}
