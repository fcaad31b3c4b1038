//! Chooses the one frame of a stack that tells a user most about a block.

use std::collections::HashMap;
use std::rc::Rc;

use super::LABEL_FILE;
use super::pickle::{Pickle, Value};
use crate::error::Fault;
use crate::history::{Labels, clip};
use crate::input::budget::{Budget, Room};

/// How much a frame tells. Of the best frames in a stack, the innermost becomes the label.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    Operator,
    Backward,
    Torch,
    Library,
    Program,
}

/// Ranks a Python source file.
pub(super) fn rank_file(path: &str) -> Rank {
    let has = |names: &[&str]| path.split(['/', '\\']).any(|folder| names.contains(&folder));
    if has(&["torch"]) {
        Rank::Torch
    } else if has(&["site-packages", "dist-packages", "Lib"]) || path.contains("lib/python") {
        Rank::Library
    } else {
        Rank::Program
    }
}

pub(super) fn file_name(path: &str) -> &str {
    path.rsplit(['/', '\\']).next().unwrap_or(path)
}

fn describe(file: &str, line: i128, function: &str) -> Option<(Rank, String)> {
    let word = |text: &str| text.split([':', '(', '<']).next().unwrap_or("").to_owned();
    if file == LABEL_FILE {
        Some((Rank::Program, function.to_owned()))
    } else if file.ends_with(".py") || file.starts_with('<') && line > 0 {
        let rank = if file.starts_with("<frozen") { Rank::Torch } else { rank_file(file) };
        Some((rank, format!("{}:{line} {function}", file_name(file))))
    } else if let Some(node) = function.strip_prefix("torch::autograd::generated::") {
        // The backward pass runs on a thread that has no Python frames.
        node.contains("::apply(").then(|| (Rank::Backward, word(node)))
    } else {
        let operator = function.strip_prefix("at::_ops::")?;
        (!operator.starts_with("empty"))
            .then(|| (Rank::Operator, format!("aten::{}", word(operator))))
    }
}

type Choice = Option<(Rank, Rc<str>)>;

/// Labels a snapshot's stacks, looking at each shared stack and frame only once.
pub(super) struct Stacks<'a> {
    budget: &'a Budget,
    labels: Labels,
    stacks: HashMap<Value, Option<Rc<str>>>,
    frames: HashMap<Value, Choice>,
}

impl<'a> Stacks<'a> {
    pub(super) fn new(budget: &'a Budget) -> Self {
        Self { budget, labels: Labels::default(), stacks: HashMap::new(), frames: HashMap::new() }
    }

    pub(super) fn label(
        &mut self,
        pickle: &Pickle,
        stack: Option<Value>,
    ) -> Result<Option<Rc<str>>, Fault> {
        let Some(stack) = stack else { return Ok(None) };
        if let Some(known) = self.stacks.get(&stack) {
            return Ok(known.clone());
        }
        let mut best: Choice = None;
        for &frame in pickle.list(stack).unwrap_or_default() {
            let choice = self.frame(pickle, frame)?;
            if choice.as_ref().map(|(rank, _)| rank) > best.as_ref().map(|(rank, _)| rank) {
                best = choice;
            }
        }
        let label = best.map(|(_, label)| label);
        self.stacks.make_room(1)?;
        self.stacks.insert(stack, label.clone());
        Ok(label)
    }

    fn frame(&mut self, pickle: &Pickle, frame: Value) -> Result<Choice, Fault> {
        if let Some(known) = self.frames.get(&frame) {
            return Ok(known.clone());
        }
        let record = pickle.record(frame, "a stack frame")?;
        let line = record.get("line").and_then(|line| pickle.number(line)).unwrap_or(0);
        let choice = match describe(clip(record.text("filename")), line, clip(record.text("name")))
        {
            Some((rank, label)) => Some((rank, self.labels.share(&label, self.budget)?)),
            None => None,
        };
        self.frames.make_room(1)?;
        self.frames.insert(frame, choice.clone());
        Ok(choice)
    }
}
