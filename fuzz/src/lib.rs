//! What must hold for any bytes that are read as a trace.

use millpond::trace::Trace;

/// Reading never panics, and what is read keeps its peak in both of the formats that we write.
pub fn check_trace(bytes: &[u8]) {
    let Ok(trace) = Trace::read(bytes, "input") else { return };
    assert!(trace.floor() >= trace.peak_live());
    let mut csv = Vec::new();
    trace.write_csv(&mut csv).expect("writing to memory");
    let again = Trace::read(&csv[..], "csv").expect("our own CSV");
    let totals = |trace: &Trace| (trace.peak_live(), trace.event_count(), trace.step_count());
    assert_eq!(totals(&again), totals(&trace));
    assert_eq!(again.recorded().earlier, trace.recorded().earlier);
    // Only the warning of a `lost` row is kept.
    let lost: Vec<_> =
        trace.warnings().iter().filter(|w| w.contains("INCOMPLETE")).cloned().collect();
    assert_eq!(again.warnings(), lost);

    let mut snapshot = Vec::new();
    if trace.write_snapshot(&mut snapshot).is_ok() {
        let again = Trace::read(&snapshot[..], "snapshot").expect("our own snapshot");
        assert_eq!(again.peak_live(), trace.peak_live());
        assert_eq!(again.step_count(), trace.step_count());
        assert_eq!(again.warnings(), lost);
    }
}
