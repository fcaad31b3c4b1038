//! Tells from a stack what a PyTorch job uses its blocks for.

use super::history::History;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Kind {
    Parameters,
    Gradients,
    OptimizerState,
    Activations,
    Other,
}

impl Kind {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Parameters => "parameters",
            Self::Gradients => "gradients",
            Self::OptimizerState => "optimizer state",
            Self::Activations => "activations",
            Self::Other => "the rest",
        }
    }

    pub(super) fn of_sites(history: &History<'_>) -> Vec<Self> {
        let mut lasts = vec![false; history.sites.len()];
        for life in &history.lives {
            let next_end = history.steps.get(history.steps.partition_point(|&end| end < life.born));
            lasts[history.same_stack[life.site]] |=
                life.is_live_at(*next_end.unwrap_or(&history.events));
        }
        // On a GPU the backward pass runs on a thread with no Python frames, and little else does.
        let has_forward = history.stacks().any(|stack| stack.contains(" _call_impl"));
        let mut kinds = Vec::new();
        for (index, &first) in history.same_stack.iter().enumerate() {
            kinds.push(match history.sites[index].stack {
                _ if first < index => kinds[first],
                "" if has_forward => Self::Gradients,
                stack => Self::of(stack, lasts[index]),
            });
        }
        kinds
    }

    /// The innermost frame that tells decides: a recomputed forward pass lies inside a backward one.
    fn of(stack: &str, lasts: bool) -> Self {
        let of_frame = |frame: &str| {
            let (place, function) = frame.rsplit_once(' ').unwrap_or(("", frame));
            let is_in = |folder| place.starts_with(folder);
            match function {
                _ if place.is_empty() => (frame.contains("Backward")
                    || frame.contains("AccumulateGrad"))
                .then_some(Self::Gradients),
                "backward" | "_engine_run_backward" => Some(Self::Gradients),
                "forward" | "_call_impl" => Some(Self::Activations),
                // What an optimizer does not keep is its scratch.
                _ if is_in("torch/optim/") => {
                    Some(if lasts { Self::OptimizerState } else { Self::Other })
                }
                "__init__" | "_apply" if is_in("torch/nn/") => Some(Self::Parameters),
                "from_pretrained" | "load_state_dict" => Some(Self::Parameters),
                _ => None,
            }
        };
        stack.lines().find_map(of_frame).unwrap_or(Self::Other)
    }
}
