//! What a file cannot tell, and how to record one that can.

use millpond::Bytes;

use super::findings::Findings;
use crate::table::count;

const RECORD: &str = "call torch.cuda.memory._record_memory_history() before the model is built";

pub(super) fn of(findings: &Findings<'_>) -> Vec<String> {
    let (history, recorded) = (&findings.history, findings.trace.recorded());
    let mut caveats = Vec::new();
    if history.is_one_moment {
        caveats.push(format!(
            "The file shows one moment and no history, so what the job needs is only a lower bound. \
             To record a history, {RECORD}."
        ));
    } else if recorded.earlier > 0 {
        caveats.push(format!(
            "The history starts with {} already live: recording began late, or its oldest entries \
             were dropped. An earlier peak would not show, and may be what the allocator reserved \
             for. Start recording at the program's start; for a snapshot, {RECORD}, with a larger \
             max_entries or none.",
            Bytes(history.at_start)
        ));
    }
    if findings.device() == Some("cpu") {
        caveats.push(
            "A CPU profile shows only the tensors that PyTorch allocated while it ran: none from \
             before, and nothing of Python, NumPy or libraries' buffers. So its figures are a lower \
             bound. It sees the weights only if it started before the model was built."
                .to_owned(),
        );
    }
    let has_code = history.stacks().any(|stack| stack.contains(".py:"));
    if findings.device().is_some()
        && !has_code
        && !history.is_one_moment
        && !history.lives.is_empty()
    {
        caveats.push(
            "The file has no Python stacks, so it cannot name your code. Record a snapshot with \
             stacks=\"python\", or a profile with with_stack=True."
                .to_owned(),
        );
    }
    if let Some(&largest) = findings.retried.iter().max() {
        caveats.push(format!(
            "Requests that failed and then passed on a retry are not counted: {}, of up to {}.",
            count(findings.retried.len() as u64),
            Bytes(largest)
        ));
    }
    caveats
}
