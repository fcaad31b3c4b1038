//! Runs the measurements in interleaved rounds, and keeps the best of each.

use std::collections::HashMap;
use std::process::{Command, Output};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use super::program::{Entrant, Subject};
use crate::process::describe;

/// Figures by subject, job and name. Each is the least seen: times vary, and the rest repeat.
#[derive(Debug, Default)]
pub(super) struct Results(HashMap<(&'static str, String, String), f64>);

impl Results {
    /// In each round, runs each job on one entrant after another, so that a slow spell of the
    /// machine falls on all alike. `command` is given an entrant and a job.
    pub(super) fn measure(
        &mut self,
        rounds: u32,
        entrants: &[Entrant],
        jobs: &[impl AsRef<str>],
        command: impl Fn(&Entrant, &str) -> Command,
    ) -> Result<()> {
        for _ in 0..rounds {
            for job in jobs.iter().map(AsRef::as_ref) {
                for entrant in entrants {
                    let output = finish(&mut command(entrant, job))?;
                    self.read(entrant.subject, job, &output.stdout)?;
                }
            }
            eprint!(".");
        }
        eprintln!();
        Ok(())
    }

    /// Takes in the numbers of a line of JSON. Those of an inner object are named `outer.inner`.
    pub(super) fn read(&mut self, subject: Subject, job: &str, line: &[u8]) -> Result<()> {
        let figures: Map<String, Value> = serde_json::from_slice(line)
            .with_context(|| format!("bad output from {} on `{job}`", subject.name))?;
        for (name, figure) in figures {
            let inner = figure.as_object().into_iter().flatten();
            let inner = inner.map(|(part, figure)| (format!("{name}.{part}"), figure));
            for (name, figure) in inner.chain([(name.clone(), &figure)]) {
                if let Some(figure) = figure.as_f64() {
                    self.add(subject, job, &name, figure);
                }
            }
        }
        Ok(())
    }

    pub(super) fn add(&mut self, subject: Subject, job: &str, name: &str, figure: f64) {
        let least = self.0.entry((subject.name, job.into(), name.into())).or_insert(figure);
        *least = least.min(figure);
    }

    /// `None` if it was not measured.
    pub(super) fn get(&self, subject: Subject, job: &str, name: &str) -> Option<f64> {
        self.0.get(&(subject.name, job.into(), name.into())).copied()
    }

    /// Reserved bytes beyond the live ones, at their peaks, in percent.
    pub(super) fn waste(&self, subject: Subject, job: &str) -> Option<f64> {
        let figure = |name| self.get(subject, job, name);
        Some((figure("peak_reserved")? / figure("peak_live")? - 1.0) * 100.0)
    }

    /// A copy in which one figure is another, to see what that does to the targets.
    #[cfg(test)]
    pub(super) fn with(&self, subject: Subject, job: &str, name: &str, figure: f64) -> Self {
        let mut figures = self.0.clone();
        figures.insert((subject.name, job.into(), name.into()), figure);
        Self(figures)
    }
}

/// The command for a job that is named by its arguments.
pub(super) fn by_words(entrant: &Entrant, job: &str) -> Command {
    let mut command = entrant.command();
    command.args(job.split(' '));
    command
}

/// Runs a command that must succeed.
pub(super) fn finish(command: &mut Command) -> Result<Output> {
    let shown = describe(command);
    let output = command.output().with_context(|| format!("cannot start `{shown}`"))?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`{shown}` failed ({}): {}", output.status, errors.trim());
    Ok(output)
}
