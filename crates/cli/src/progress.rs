//! A progress bar on standard error, shown only on a terminal and only once work has proved long.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

const PATIENCE: Duration = Duration::from_millis(300);

/// Clears itself when dropped.
#[derive(Debug)]
pub(crate) struct Progress(ProgressBar);

impl Progress {
    pub(crate) fn new(message: String) -> Self {
        let style = ProgressStyle::with_template("{msg} [{bar:30}] {percent}%, {eta} left")
            .unwrap_or_else(|_| ProgressStyle::default_bar())
            .progress_chars("=> ");
        let bar = ProgressBar::hidden().with_style(style).with_message(message);
        Self(bar.with_finish(ProgressFinish::AndClear))
    }

    pub(crate) fn set(&self, done: u64, total: u64) {
        if self.0.is_hidden() && self.0.elapsed() > PATIENCE {
            // This target stays hidden when standard error is not a terminal.
            self.0.set_draw_target(ProgressDrawTarget::stderr());
        }
        self.0.update(|state| {
            state.set_len(total);
            state.set_pos(done);
        });
    }
}

/// A reader of `total` bytes that shows how far it has come.
#[derive(Debug)]
pub(crate) struct Reading<R> {
    input: R,
    progress: Progress,
    done: u64,
    total: u64,
}

impl<R> Reading<R> {
    pub(crate) fn new(input: R, name: &str, total: u64) -> Self {
        Self { input, progress: Progress::new(format!("reading {name}")), done: 0, total }
    }
}

impl<R: std::io::Read> std::io::Read for Reading<R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let count = self.input.read(buffer)?;
        self.done += count as u64;
        // A pipe has no length to measure against.
        if self.total > 0 {
            self.progress.set(self.done, self.total);
        }
        Ok(count)
    }
}
