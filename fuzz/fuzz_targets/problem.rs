//! Packing problems.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    use millpond::trace::PackingProblem;

    let Ok(problem) = PackingProblem::read(bytes, "input") else { return };
    let mut csv = Vec::new();
    problem.write(&vec![0; problem.lifetimes().len()], &mut csv).expect("writing to memory");
    let again = PackingProblem::read(&csv[..], "output").expect("our own CSV");
    assert_eq!(again.lifetimes(), problem.lifetimes());
});
