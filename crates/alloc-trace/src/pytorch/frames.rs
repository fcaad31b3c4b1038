//! Spells a stack's frames, and chooses the one that tells a user most about a block.

use std::collections::HashMap;
use std::io;
use std::rc::Rc;

use super::pickle::{Pickle, Value};
use super::{FRAME_FILE, LABEL_FILE};
use crate::Trace;
use crate::error::Fault;
use crate::history::{Labels, Site, clip};
use crate::input::budget::{Budget, Room};

/// How much a frame tells. Of the best frames in a stack, the innermost becomes the label.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Rank {
    /// Part of a stack, and never its label.
    Note,
    Operator,
    Backward,
    Torch,
    Library,
    Program,
    /// A label that we wrote, which is no part of the stack.
    Label,
}

/// What allocates in PyTorch's folder and in its `utils`, beside names that start with `_`.
const IN_TORCH: [&str; 11] = [
    "amp",
    "autograd",
    "checkpoint.py",
    "cuda",
    "distributed",
    "distributions",
    "functional.py",
    "fx",
    "nn",
    "optim",
    "serialization.py",
];

/// Ranks a Python file, and cuts from its path only what differs between machines: an environment's
/// folders, or a user's name. So files of one name stay apart, and two runs give the same.
pub(super) fn python_file(path: &str) -> (Rank, String) {
    let all: Vec<_> = path.split(['/', '\\']).filter(|part| !matches!(*part, "" | ".")).collect();
    let is_absolute =
        path.starts_with(['/', '\\']) || all.first().is_some_and(|a| a.ends_with(':'));
    let has_drive = all.first().is_some_and(|drive| drive.ends_with(':'));
    let all = &all[usize::from(has_drive)..];
    let library = (0..all.len().saturating_sub(1)).rfind(|&at| {
        matches!(all[at], "site-packages" | "dist-packages")
            || has_drive && all[at] == "Lib"
            || at > 0 && all[at - 1].starts_with("lib") && all[at].starts_with("python3")
    });
    // PyTorch may be installed anywhere, and a user's own folder may have its name.
    let is_torch = |at: &usize| match all[*at..] {
        ["torch", "utils", inner, ..] | ["torch", inner, ..] => {
            inner.starts_with('_') || IN_TORCH.contains(&inner)
        }
        _ => false,
    };
    match (library.map(|at| &all[at + 1..]), all) {
        (Some(rest @ ["torch", ..]), _) => (Rank::Torch, rest.join("/")),
        (Some(rest), _) => (Rank::Library, rest.join("/")),
        // A profile's paths start at the package.
        (None, ["torch", _, ..]) if !is_absolute => (Rank::Torch, all.join("/")),
        (None, _) if let Some(at) = (0..all.len()).rfind(is_torch) => {
            (Rank::Torch, all[at..].join("/"))
        }
        (None, ["home" | "Users", _, rest @ ..]) if is_absolute && !rest.is_empty() => {
            (Rank::Program, format!("~/{}", rest.join("/")))
        }
        (None, _) => (Rank::Program, all.join("/")),
    }
}

/// A frame as one line of text, unless it is only the allocator's or the interpreter's own C++.
pub(super) fn describe(file: &str, line: i128, function: &str) -> Option<(Rank, String)> {
    let word = |text: &str| text.split([':', '(', '<']).next().unwrap_or("").to_owned();
    if file == LABEL_FILE {
        Some((Rank::Label, function.to_owned()))
    } else if file == FRAME_FILE {
        Some((Rank::Note, function.to_owned()))
    } else if file.ends_with(".py") || line > 0 && (file.starts_with('<') || is_script(file)) {
        let (rank, path) = python_file(file);
        let rank = if file.starts_with("<frozen") { Rank::Torch } else { rank };
        Some((rank, format!("{path}:{line} {function}")))
    } else if let Some(node) = function.strip_prefix("torch::autograd::") {
        // The backward pass runs on a thread that has no Python frames.
        let node =
            node.strip_prefix("generated::").or(node.starts_with("Accum").then_some(node))?;
        node.contains("::apply(").then(|| (Rank::Backward, word(node)))
    } else {
        let operator = function.strip_prefix("at::_ops::")?;
        (!operator.starts_with("empty"))
            .then(|| (Rank::Operator, format!("aten::{}", word(operator))))
    }
}

/// C++ headers with no extension lie in a folder of that name.
fn is_script(path: &str) -> bool {
    std::path::Path::new(path).extension().is_none()
        && !path.contains("include/")
        && path.contains('/')
}

/// The lines of a stack as one text, innermost first.
pub(super) fn join<'a>(frames: impl Iterator<Item = &'a str>) -> String {
    let mut stack = String::new();
    for frame in frames.map(str::trim).filter(|frame| !frame.is_empty()) {
        if stack.len() + frame.len() > Trace::MAX_STACK_BYTES {
            break;
        }
        stack.extend((!stack.is_empty()).then_some('\n'));
        stack += &frame.replace(['\n', '\r'], " ");
    }
    stack
}

/// Reads a snapshot's stacks, looking at each shared stack and frame only once.
pub(super) struct Stacks<'a> {
    budget: &'a Budget,
    labels: Labels,
    /// By where a list's items lie, since equal lists share them, and by the note.
    stacks: HashMap<(*const Value, &'a str), Option<Rc<Site>>>,
    frames: HashMap<Value, Option<(Rank, Rc<str>)>>,
}

impl<'a> Stacks<'a> {
    pub(super) fn new(budget: &'a Budget) -> Self {
        Self { budget, labels: Labels::default(), stacks: HashMap::new(), frames: HashMap::new() }
    }

    /// A `note`, such as a tag, counts as the outermost frame.
    pub(super) fn site(
        &mut self,
        pickle: &Pickle,
        stack: Option<Value>,
        note: &'a str,
    ) -> Result<Option<Rc<Site>>, Fault> {
        let (list, note) = (stack.and_then(|at| pickle.list(at)).unwrap_or_default(), clip(note));
        if let Some(known) = self.stacks.get(&(list.as_ptr(), note)) {
            return Ok(known.clone());
        }
        let mut frames = Vec::new();
        frames.make_room(list.len() + 1)?;
        for &frame in list {
            frames.extend(self.frame(pickle, frame)?);
        }
        frames.extend((!note.is_empty()).then(|| (Rank::Note, format!("[{note}]").into())));
        frames.dedup_by(|a, b| a == b && a.0 == Rank::Operator);
        let telling = frames.iter().rev().filter(|(rank, _)| *rank > Rank::Note);
        let label = telling.max_by_key(|(rank, _)| rank).map(|(_, label)| Rc::clone(label));
        let lines = frames.iter().filter(|(rank, _)| *rank < Rank::Label).map(|(_, line)| &**line);
        let stack = join(lines);
        // The same stack may be spelled again at little cost to the file.
        self.budget.keep(64 + list.len() + stack.len() / 64)?;
        let site = self.labels.site(label, &stack, self.budget)?;
        self.stacks.make_room(1)?;
        self.stacks.insert((list.as_ptr(), note), site.clone());
        Ok(site)
    }

    fn frame(&mut self, pickle: &Pickle, frame: Value) -> Result<Option<(Rank, Rc<str>)>, Fault> {
        if let Some(known) = self.frames.get(&frame) {
            return Ok(known.clone());
        }
        let record = pickle.record(frame, "a stack frame")?;
        let line = record.get("line").and_then(|line| pickle.number(line)).unwrap_or(0);
        let share = |(rank, text): (_, String)| {
            io::Result::Ok((rank, self.labels.share(clip(&text), self.budget)?))
        };
        let spelled = describe(clip(record.text("filename")), line, clip(record.text("name")));
        let spelled = spelled.map(share).transpose()?;
        self.frames.make_room(1)?;
        self.frames.insert(frame, spelled.clone());
        Ok(spelled)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_keeps_what_tells_it_from_others_and_loses_the_users_name() {
        for (path, rank, short) in [
            ("/src/encoder/model.py", Rank::Program, "src/encoder/model.py"),
            ("/home/u/torch/job/fit.py", Rank::Program, "~/torch/job/fit.py"),
            (r"C:\Users\u\job\fit.py", Rank::Program, "~/job/fit.py"),
            (r"C:\env\Lib\site-packages\torch\nn\init.py", Rank::Torch, "torch/nn/init.py"),
            (
                "/home/u/torch/lib/python3.12/site-packages/a/torch/b.py",
                Rank::Library,
                "a/torch/b.py",
            ),
            ("/usr/lib/python3.12/threading.py", Rank::Library, "threading.py"),
            ("/work/pytorch/torch/_tensor.py", Rank::Torch, "torch/_tensor.py"),
            ("/home/u/torch/utils/Lib/data.py", Rank::Program, "~/torch/utils/Lib/data.py"),
            ("/opt/target/torch/nn/functional.py", Rank::Torch, "torch/nn/functional.py"),
            ("torch/overrides.py", Rank::Torch, "torch/overrides.py"),
        ] {
            assert_eq!(python_file(path), (rank, short.to_owned()));
        }
    }
}
