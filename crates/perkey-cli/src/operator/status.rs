//! `perkey status`.

use std::time::{Duration, SystemTime};

use perkey_claim::{KeyStatus, Run, RunStatus, Store, Success};
use perkey_program::text::printable;

use super::rows::{self, Item, LocalTime};
use super::table::{self, BAD, GOOD, PENDING, PLAIN, Row, Screen};
use super::{hints, json};
use crate::exit::{self, Failure};
use crate::{output, text};

/// A success dated further in the future does not count as recent, or one clock that is ahead would hide missed runs.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(300);

pub(super) async fn status(
    store: &Store,
    key: &str,
    max_age: Option<Duration>,
    as_json: bool,
) -> Result<u8, Failure> {
    let status = store.status(key).await?;
    let verdict = match max_age {
        Some(max_age) => judge_by_age(status.success(), max_age),
        None => judge_by_last_run(&status),
    };
    if as_json {
        let mut object = json::key(&status);
        object["ok"] = verdict.is_ok().into();
        object["runs"] = status.runs().iter().map(json::run).collect();
        object["successes"] = status.successes().iter().map(json::success).collect();
        json::print(store.address(), [object].into_iter())?;
    } else {
        output::print_all(report(&status, &verdict).into_iter())?;
    }
    if status.slots().is_none() && status.success().is_none() && status.runs().is_empty() {
        let hint = hints::for_unknown_key(store, key).await;
        let hint = if hint.is_empty() { "; perkey run --record keeps a run" } else { &hint };
        output::say(format_args!("nothing is known of {key:?} in {}{hint}", store.address()));
    }
    Ok(if verdict.is_ok() { exit::OK } else { exit::NO })
}

/// Whether all is well, and the reason either way.
type Verdict = Result<String, String>;

fn judge_by_age(success: Option<&Success>, max_age: Duration) -> Verdict {
    let finished = success.ok_or("no success is on record")?.finished();
    let ago = format!("the last success was {} ago", text::age(finished));
    match finished.elapsed() {
        Ok(age) if age > max_age => Err(format!("{ago}, over {}", text::duration(max_age))),
        Err(ahead) if ahead.duration() > CLOCK_TOLERANCE => Err(format!(
            "the last success is dated {} ahead; check the clocks",
            text::span(ahead.duration())
        )),
        _ => Ok(ago),
    }
}

fn judge_by_last_run(status: &KeyStatus) -> Verdict {
    let last = status.runs().iter().find(|run| run.status() != RunStatus::Running);
    // Version 0.1.0, and a request that is not recorded, leave a success without a run.
    let is_later = |success: &&Success| {
        status.runs().iter().all(|run| run.holder().token() != success.holder().token())
            && last.is_none_or(|last| ended(last) < success.finished())
    };
    let succeeded = |time| Ok(format!("the last run succeeded {} ago", text::age(time)));
    match (status.success().filter(is_later), last) {
        (Some(success), _) => succeeded(success.finished()),
        (None, Some(run)) if run.status() == RunStatus::Succeeded => succeeded(ended(run)),
        (None, Some(run)) => {
            let how = match (run.status(), run.exit_code()) {
                (RunStatus::Failed, Some(code)) => format!("failed with exit {code}"),
                (RunStatus::Failed, None) => "failed".to_owned(),
                (RunStatus::TimedOut, _) => "timed out".to_owned(),
                (other, _) => format!("was {other}"),
            };
            let when = run.finished().map(|time| format!(", {} ago", text::age(time)));
            Err(format!("the last run {how}{}", when.unwrap_or_default()))
        }
        (None, None) if status.runs().is_empty() => Err("no run is on record".into()),
        (None, None) => Err("no run has ended yet".into()),
    }
}

/// A run that was lost with its holder has no time of ending.
fn ended(run: &Run) -> SystemTime {
    run.finished().unwrap_or(run.started())
}

/// The first line is for a monitoring system, and the tables are for a person.
fn report(status: &KeyStatus, verdict: &Verdict) -> Vec<String> {
    let (screen, time) = (Screen::of_stdout(), LocalTime::new());
    let summary = match verdict {
        Ok(reason) => screen.paint(GOOD, reason),
        Err(reason) => screen.paint(BAD, reason),
    };
    let failures = match status.failures_in_a_row() {
        0 => String::new(),
        count => format!(" ({} in a row)", text::count(count as usize, "failure")),
    };
    let mut lines = vec![format!("{}: {summary}{failures}\n", printable(status.key()))];

    let item_row = |Item { state, since, token, details }| {
        let token = token.map_or("-".into(), |token| token.to_string());
        let [since, age, token] = [time.show(since), text::age(since), token].map(|it| (it, PLAIN));
        Row { cells: [state, since, age, token], details }
    };
    let items = rows::items(status, &time).into_iter().map(item_row).collect();
    let runs = status.runs().iter().map(|run| run_row(run, &time)).collect();
    let tables: [(_, Vec<_>); 2] =
        [(["STATE", "SINCE", "AGE", "TOKEN"], items), (["RUN", "STARTED", "TOOK", "EXIT"], runs)];
    for (headings, rows) in tables.iter().filter(|(_, rows)| !rows.is_empty()) {
        lines.push("\n".to_owned());
        lines.extend(table::lines(screen, *headings, rows));
    }
    lines
}

fn run_row(run: &Run, time: &LocalTime) -> Row<4> {
    let style = match run.status() {
        RunStatus::Running => PENDING,
        RunStatus::Succeeded => GOOD,
        _ => BAD,
    };
    let took = run.finished().map(|end| end.duration_since(run.started()).unwrap_or_default());
    let [started, took, code] = [
        Some(time.show(run.started())),
        took.map(text::span),
        run.exit_code().map(|c| c.to_string()),
    ]
    .map(|cell| (cell.unwrap_or_else(|| "-".into()), PLAIN));
    let mut details = rows::who(run.holder());
    details.extend(run.value().map(|value| format!("for {value:?}")));
    Row { cells: [(run.status().to_string(), style), started, took, code], details }
}
