//! Takes one measurement of mimalloc, which reads its tuning from the environment.

use millpond_benches::{Job, Malloc};

fn main() -> anyhow::Result<()> {
    let job = Job::from_arguments(0)?;
    job.run(&Malloc::new(mimalloc::MiMalloc, job.alignment()))
}
