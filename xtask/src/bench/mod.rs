//! `cargo xtask bench`: measures millpond beside its peers, and prints Markdown tables.
//!
//! A part is a module with a `run` function, and a row in `PARTS`. It names its subjects and its
//! jobs; every measurement is a process of its own, which prints one line of JSON.

mod cpu;
mod program;
mod results;
mod scale;
mod table;
mod threads;
mod traces;

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use self::program::{Entrant, Programs, Subject};
use self::table::Target;
use crate::process::root;

const PAGE: &str = "docs/benchmarks.md";

struct Part {
    name: &'static str,
    rounds: u32,
    run: fn(&mut Bench) -> Result<Findings>,
}

/// What a part hands back.
struct Findings {
    tables: String,
    /// These are only printed: the manual gives results.
    targets: Vec<Target>,
}

const PARTS: [Part; 4] = [
    Part { name: "traces", rounds: 6, run: traces::run },
    Part { name: "cpu", rounds: 8, run: cpu::run },
    Part { name: "threads", rounds: 20, run: threads::run },
    Part { name: "scale", rounds: 3, run: scale::run },
];

/// What a part is given.
#[derive(Default)]
struct Bench {
    rounds: u32,
    /// Words that choose subjects, in lower case. With none, all are measured.
    only: Vec<String>,
    write: bool,
    programs: Programs,
    /// What the current part left out, and why.
    skipped: BTreeSet<String>,
}

impl Bench {
    /// Builds the subjects that were asked for, and notes each peer that cannot run here.
    fn enter(&mut self, subjects: &[Subject]) -> Result<Vec<Entrant>> {
        let mut entrants = Vec::new();
        for &subject in subjects {
            if self.only.is_empty() || self.only.iter().any(|word| subject.answers_to(word)) {
                match self.programs.prepare(subject.program)? {
                    Ok(file) => entrants.push(Entrant { subject, file }),
                    Err(why) => _ = self.skipped.insert(format!("{}: {why}", subject.name)),
                }
            }
        }
        Ok(entrants)
    }

    fn image_folder(&self) -> PathBuf {
        root().join(if self.write { "docs/images" } else { "target/bench" })
    }
}

pub(crate) fn run(arguments: &[String]) -> Result<()> {
    let (mut bench, mut rounds, mut chosen) = (Bench::default(), None, Vec::new());
    let mut arguments = arguments.iter();
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--rounds" => {
                let number = arguments.next().and_then(|number| number.parse::<u32>().ok());
                rounds =
                    Some(number.filter(|&n| n > 0).context("--rounds takes a number above 0")?);
            }
            "--only" => {
                let words =
                    arguments.next().context("--only takes names, as in best-fit,pytorch")?;
                bench.only.extend(words.split(',').map(str::to_lowercase));
            }
            "--write" => bench.write = true,
            name => match PARTS.iter().find(|part| part.name == name) {
                Some(part) => chosen.push(part),
                None => bail!(
                    "`bench` takes {}, --rounds N, --only NAMES and --write, not `{name}`",
                    PARTS.map(|part| part.name).join(", ")
                ),
            },
        }
    }
    ensure!(!bench.write || bench.only.is_empty(), "--write needs every subject, so no --only");
    let known =
        [&traces::SUBJECTS[..], &cpu::SUBJECTS, &threads::SUBJECTS, &scale::SUBJECTS].concat();
    for word in &bench.only {
        let is_known = known.iter().any(|subject| subject.answers_to(word));
        ensure!(is_known, "no allocator's name holds `{word}`");
    }
    if chosen.is_empty() {
        chosen.extend(&PARTS);
    }

    for part in chosen {
        eprintln!("measuring: {}", part.name);
        bench.rounds = rounds.unwrap_or(part.rounds);
        let Findings { mut tables, targets } = (part.run)(&mut bench).with_context(|| part.name)?;
        let skipped = std::mem::take(&mut bench.skipped);
        tables.extend(skipped.iter().map(|note| format!("Skipped {note}.\n\n")));
        print!("{tables}{}", table::targets(&format!("Targets: {}", part.name), targets));
        if bench.write {
            let page = root().join(PAGE);
            fs::write(&page, paste(&fs::read_to_string(&page)?, part.name, &tables)?)?;
        }
    }
    Ok(())
}

/// Puts `text` between a part's two marks.
fn paste(page: &str, part: &str, text: &str) -> Result<String> {
    let (open, close) = (format!("<!-- bench {part} -->"), "<!-- end -->");
    let (before, rest) = page.split_once(&open).with_context(|| format!("{PAGE} lacks {open}"))?;
    let (_, after) = rest.split_once(close).with_context(|| format!("{PAGE} lacks {close}"))?;
    Ok(format!("{before}{open}\n\n{text}{close}{after}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_part_replaces_only_its_own_tables_in_the_page() {
        let mut page = fs::read_to_string(root().join(PAGE)).unwrap();
        for part in PARTS {
            page = paste(&page, part.name, "stale\n").unwrap();
            page = paste(&page, part.name, "fresh\n").unwrap();
        }
        assert_eq!((page.matches("fresh\n").count(), page.matches("stale\n").count()), (4, 0));
        assert!(paste("no marks", "cpu", "").is_err());
    }
}
