//! The public suite, on every policy and every kind of back end.

use std::sync::Arc;

use millpond_alloc_core::conformance::check_allocator;
use millpond_alloc_core::{Backend, Result, Reuse};
use millpond_alloc_pool::{Policy, Pool};
use millpond_backend_cpu::Heap;

use crate::support::null;

fn check(backend: &Arc<dyn Backend>) {
    for policy in Policy::all() {
        let facts = backend.facts();
        match check_allocator(|| Pool::builder(backend).policy(policy).build()) {
            Ok(report) => println!("{policy} on {}: {report}", facts.name),
            Err(report) => panic!("{policy} on {facts:?}: {report}"),
        }
    }
}

#[test]
fn pools_conform_on_the_null_devices() -> Result<()> {
    for reuse in [Reuse::Immediate, Reuse::SameStream, Reuse::AfterFence] {
        let mut builders = vec![null(), null().fixed()];
        if reuse != Reuse::Immediate {
            builders.extend([null().manual_fences(), null().fixed().manual_fences()]);
        }
        for builder in builders {
            let device = builder.reuse(reuse).build()?;
            check(&(device.clone() as _));
            assert_eq!((device.counts().reserved, device.counts().regions), (0, 0));
        }
    }
    Ok(())
}

#[test]
fn pools_conform_on_host_memory() -> Result<()> {
    check(&millpond_backend_cpu::open()?);
    check(&(Arc::new(Heap::natural()) as _));
    check(&(Arc::new(Heap::aligned()) as _));
    Ok(())
}
