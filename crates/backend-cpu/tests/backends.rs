//! What every host back end must do.

use std::sync::Arc;

use millpond_alloc_core::conformance::{check_allocator, check_backend};
use millpond_alloc_core::{Backend, Direct, Error, Result};
use millpond_backend_cpu::{Heap, open};

const CAPACITY: u64 = 64 << 20;

fn backends() -> Vec<Arc<dyn Backend>> {
    vec![
        Arc::new(Heap::natural().with_capacity(CAPACITY)),
        Arc::new(Heap::aligned().with_capacity(CAPACITY)),
        #[cfg(all(target_os = "linux", target_pointer_width = "64"))]
        Arc::new(millpond_backend_cpu::Mapped::new().with_capacity(CAPACITY)),
    ]
}

#[test]
fn each_conforms_and_gets_all_its_bytes_back() -> Result<(), Box<dyn std::error::Error>> {
    for backend in backends() {
        println!("{}", check_backend(&backend)?);
        println!("{}", check_allocator(|| Ok(Direct::new(&backend)))?);
        assert_eq!(backend.free_bytes()?, Some(CAPACITY));
    }
    Ok(())
}

#[test]
fn a_full_back_end_refuses_until_something_is_released() -> Result<()> {
    for backend in backends() {
        let all = backend.acquire(CAPACITY, 64)?;
        assert!(matches!(backend.acquire(64, 64), Err(Error::DeviceFull(64))));
        // SAFETY: both regions are unused.
        unsafe {
            backend.release(all);
            backend.release(backend.acquire(64, 64)?);
        }
    }
    Ok(())
}

#[test]
fn senseless_requests_are_errors() {
    for backend in backends() {
        for (size, align) in [(0, 64), (64, 0), (64, 3), (64, 1 << 63)] {
            assert!(matches!(backend.acquire(size, align), Err(Error::Invalid(_))));
        }
    }
}

#[test]
fn the_default_is_named_cpu_and_knows_the_machine() -> Result<()> {
    let backend = open()?;
    let facts = backend.facts();
    assert_eq!((facts.name.as_str(), facts.alignment), ("cpu", 64));
    assert!((CAPACITY..1 << 50).contains(&facts.total), "{facts:?}");
    Ok(())
}
