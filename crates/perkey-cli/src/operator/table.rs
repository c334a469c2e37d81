//! Tables for people: aligned, fitted to the terminal, and coloured where that is wanted.

use std::env;
use std::io::{IsTerminal, stdout};

use clap::builder::styling::{AnsiColor, Style};
use perkey_program::text::printable;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

pub(super) const PLAIN: Style = Style::new();
pub(super) const GOOD: Style = AnsiColor::Green.on_default();
pub(super) const PENDING: Style = AnsiColor::Yellow.on_default();
pub(super) const BAD: Style = AnsiColor::Red.on_default();
const HEADING: Style = Style::new().bold();

const GAP: usize = 2;
/// No column is made wider than this. A longer cell shifts only its own row.
const MAX_COLUMN: usize = 48;
/// On a terminal the first column is narrowed, to leave this much for the last.
const MIN_LAST_COLUMN: usize = 24;

/// What stdout can show.
#[derive(Clone, Copy)]
pub(super) struct Screen {
    /// Absent for a file or a pipe, where each row stays one line.
    columns: Option<usize>,
    colour: bool,
}

impl Screen {
    pub(super) fn of_stdout() -> Self {
        let is_terminal = stdout().is_terminal();
        let given = env::var("COLUMNS").ok().and_then(|columns| columns.parse().ok());
        let measured = || terminal_size::terminal_size_of(stdout()).map_or(80, |(w, _)| w.0.into());
        let unwanted = env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
            || env::var_os("TERM").is_some_and(|term| term == "dumb");
        Self {
            columns: given.filter(|columns| *columns > 0).or_else(|| is_terminal.then(measured)),
            colour: is_terminal && !unwanted,
        }
    }

    pub(super) fn paint(self, style: Style, text: &str) -> String {
        if self.colour { format!("{style}{text}{style:#}") } else { text.to_owned() }
    }
}

pub(super) struct Row<const N: usize> {
    pub(super) cells: [(String, Style); N],
    /// The last column: phrases, between which a line may break.
    pub(super) details: Vec<String>,
}

/// The headings and then each row. The last column is the holder's.
pub(super) fn lines<'a, const N: usize>(
    screen: Screen,
    headings: [&str; N],
    rows: &'a [Row<N>],
) -> impl Iterator<Item = String> + use<'a, N> {
    let table = Table::new(screen, headings, rows);
    let cells = headings.map(|heading| (heading.to_owned(), HEADING));
    let headings = table.render(&Row { cells, details: vec!["HOLDER".into()] }, HEADING);
    [headings].into_iter().chain(rows.iter().map(move |row| table.render(row, PLAIN)))
}

struct Table<const N: usize> {
    screen: Screen,
    widths: [usize; N],
}

impl<const N: usize> Table<N> {
    fn new(screen: Screen, headings: [&str; N], rows: &[Row<N>]) -> Self {
        let mut widths = headings.map(str::len);
        for row in rows {
            for (width, (cell, _)) in widths.iter_mut().zip(&row.cells) {
                *width = printable(cell).width().clamp(*width, MAX_COLUMN);
            }
        }
        if let Some(columns) = screen.columns {
            let others = widths[1..].iter().sum::<usize>() + N * GAP + MIN_LAST_COLUMN;
            widths[0] = widths[0].min(columns.saturating_sub(others).max(MIN_LAST_COLUMN / 2));
        }
        Self { screen, widths }
    }

    fn render(&self, row: &Row<N>, details_style: Style) -> String {
        let (mut text, mut indent) = (String::new(), 0);
        for ((cell, style), width) in row.cells.iter().zip(self.widths) {
            let cell = printable(cell);
            text += &self.screen.paint(*style, &cell);
            indent += width + GAP;
            // A key is never cut, since people copy it. One that is too long gets a line of its own.
            text += &match self.screen.columns.is_some() && cell.width() > width {
                true => format!("\n{:indent$}", ""),
                false => " ".repeat(width.saturating_sub(cell.width()) + GAP),
            };
        }
        let room = self.screen.columns.map_or(usize::MAX, |all| all.saturating_sub(indent).max(12));
        let details = wrap(&row.details, room).join(&format!("\n{:indent$}", ""));
        text + &self.screen.paint(details_style, &details) + "\n"
    }
}

/// Joins `phrases` with commas, in lines of up to `room` columns. Only a phrase that is longer than that is split.
fn wrap(phrases: &[String], room: usize) -> Vec<String> {
    let (mut lines, mut line) = (vec![], String::new());
    for (index, phrase) in phrases.iter().enumerate() {
        let phrase = printable(phrase) + if index + 1 < phrases.len() { "," } else { "" };
        let pieces =
            if phrase.width() <= room { vec![&*phrase] } else { phrase.split(' ').collect() };
        for piece in pieces {
            if line.width() + 1 + piece.width() > room && !line.is_empty() {
                lines.push(std::mem::take(&mut line));
            } else if !line.is_empty() {
                line.push(' ');
            }
            let mut used = line.width();
            for c in piece.chars() {
                used += c.width().unwrap_or(0);
                if used > room {
                    lines.push(std::mem::take(&mut line));
                    used = c.width().unwrap_or(0);
                }
                line.push(c);
            }
        }
    }
    lines.push(line);
    lines
}

#[test]
fn lines_break_between_phrases_then_words_then_characters() {
    let phrases = ["sh", "pid 12", "pid 34567", "a note of five words", "夜間夜間夜間夜間"];
    let lines = ["sh, pid 12,", "pid 34567, a", "note of five", "words,", "夜間夜間夜間", "夜間"];
    assert_eq!(wrap(&phrases.map(String::from), 12), lines);
    assert_eq!(wrap(&phrases.map(String::from), usize::MAX), [phrases.join(", ")]);
}
