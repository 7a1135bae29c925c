//! Finds the rows and columns in a list that a person typed or a spreadsheet saved.

use crate::model::Invalid;

const MOST_LINES: usize = 1_000_000;
const LONGEST_LINE: usize = 128 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Separator {
    Spaces,
    Mark(u8),
}

pub const SEPARATORS: [Separator; 5] = [
    Separator::Mark(b'\t'),
    Separator::Mark(b';'),
    Separator::Mark(b','),
    Separator::Mark(b'|'),
    Separator::Spaces,
];

/// A line, or several where a quoted cell has line breaks.
#[derive(Clone, Copy)]
pub struct Line<'a> {
    pub number: usize,
    /// Without the comment.
    pub text: &'a str,
    whole: &'a str,
}

impl Line<'_> {
    /// In a table, a `#` with more cells after it is part of a cell, as in `lb-1,rack #4,main`.
    pub fn in_table(self, separator: Separator) -> Self {
        match separator {
            Separator::Mark(mark) if self.whole.as_bytes()[self.text.len()..].contains(&mark) => {
                Self { text: self.whole, ..self }
            }
            _ => self,
        }
    }
}

pub struct Row {
    pub line: usize,
    pub cells: Vec<String>,
}

pub fn on_line(number: usize, why: impl std::fmt::Display) -> Invalid {
    Invalid(format!("line {number}: {why}"))
}

/// The lines that hold anything but a comment or a ruler.
pub fn lines(input: &str) -> Result<Vec<Line<'_>>, Invalid> {
    let (mut lines, mut rest, mut number) = (Vec::new(), input, 1);
    while !rest.is_empty() {
        let line = first_line(rest, number)?;
        if line.whole.len() > LONGEST_LINE || lines.len() == MOST_LINES {
            return Err(on_line(number, "the line or the list is too long"));
        }
        if line.text.contains(|c: char| !c.is_whitespace() && !",;|-=+:\"".contains(c)) {
            lines.push(line);
        }
        rest = &rest[line.whole.len()..];
        rest = rest.strip_prefix("\r\n").or(rest.get(1..)).unwrap_or_default();
        number += 1 + line.whole.matches('\n').count();
    }
    Ok(lines)
}

fn first_line(input: &str, number: usize) -> Result<Line<'_>, Invalid> {
    let mut quoted = false;
    for (at, c) in input.char_indices() {
        let (before, after) = (&input[..at], &input[at + c.len_utf8()..]);
        match c {
            '"' if quoted => quoted = false,
            // Inside a word, a quote is only a character.
            '"' => quoted = before.is_empty() || before.ends_with([',', ';', '|', '\t', ' ', '"']),
            _ if quoted => {}
            // A column of row numbers is often named `#`.
            '#' if before.is_empty() && after.starts_with([',', ';']) => {}
            '#' | '\r' | '\n' => {
                let end = input[at..].find(['\r', '\n']).map_or(input.len(), |length| at + length);
                return Ok(Line { number, text: before, whole: &input[..end] });
            }
            _ => {}
        }
    }
    match quoted {
        true => Err(on_line(number, "a quote is never closed")),
        false => Ok(Line { number, text: input, whole: input }),
    }
}

impl Separator {
    pub fn cells(self, line: Line) -> Vec<String> {
        let tidy = |cell: &str| cell.trim().trim_matches('"').trim().to_owned();
        let Self::Mark(mark) = self else { return line.text.split_whitespace().map(tidy).collect() };
        let mut reader = csv::ReaderBuilder::new()
            .delimiter(mark)
            .terminator(csv::Terminator::Any(0xff)) // not in UTF-8: the line is one record
            .has_headers(false)
            .from_reader(line.text.as_bytes());
        // One record of text in memory gives the reader nothing to fail on.
        let record = reader.records().flatten().next().unwrap_or_default();
        let mut cells = Vec::<String>::new();
        for cell in record.iter().map(tidy) {
            // The comma in an unquoted `lb-[1,3]` separates nothing.
            match cells.last_mut().filter(|last| mark == b',' && is_in_range(last)) {
                Some(last) => *last += &format!(",{cell}"),
                None => cells.push(cell),
            }
        }
        cells
    }

    pub fn row(self, line: Line) -> Row {
        Row { line: line.number, cells: self.cells(line) }
    }
}

fn is_in_range(cell: &str) -> bool {
    cell.trim_end_matches(|c: char| c.is_ascii_digit() || "-,".contains(c)).ends_with('[')
}
