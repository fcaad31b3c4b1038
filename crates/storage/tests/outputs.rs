//! Results written once, in the pool of their inputs.

use std::panic::{AssertUnwindSafe, catch_unwind};

use millpond_alloc_core::{DType, Error, NullDevice, Result};
use millpond_alloc_pool::Pool;
use millpond_backend_cpu::open;
use millpond_storage::Storage;

/// Values, and the length that they claim.
struct Liar(std::ops::Range<u32>, usize);

impl Iterator for Liar {
    type Item = u32;

    fn next(&mut self) -> Option<u32> {
        self.0.next()
    }
}

impl ExactSizeIterator for Liar {
    fn len(&self) -> usize {
        self.1
    }
}

#[test]
fn a_result_goes_to_the_pool_of_its_input() -> Result<()> {
    let pool = Pool::builder(open()?).build()?;
    let input = Storage::from_slice(&pool, &[[1.0f32, 2.0], [3.0, 4.0]])?;
    let conjugates = input.as_slice::<[f32; 2]>()?.iter().map(|&[re, im]| [re, -im]);
    let output = Storage::from_iter(input.view(1..)?.allocator(), conjugates)?;
    assert_eq!((output.len(), output.dtype(), pool.stats().live), (2, DType::C64, 32));
    assert_eq!(output.to_vec::<[f32; 2]>()?, [[1.0, -2.0], [3.0, -4.0]]);
    Ok(())
}

#[test]
fn an_iterator_is_held_to_the_length_that_it_claims() -> Result<()> {
    for pool in [Pool::builder(open()?), Pool::builder(NullDevice::builder().build()?)] {
        let pool = pool.build()?;
        assert!(matches!(Storage::from_iter(&pool, Liar(0..3, 4)), Err(Error::Length(_))));
        assert!(Storage::from_iter(&pool, Liar(0..3, usize::MAX)).is_err());
        assert_eq!(Storage::from_iter(&pool, Liar(0..1000, 2))?.len(), 2);
        assert!(Storage::from_iter(&pool, Liar(0..3, 0))?.is_empty());
        assert_eq!(pool.stats().live, 0);
    }
    Ok(())
}

#[test]
fn a_panicking_iterator_leaks_nothing() -> Result<()> {
    let pool = Pool::builder(open()?).build()?;
    let values = (0..8u32).inspect(|&at| assert!(at < 4));
    assert!(catch_unwind(AssertUnwindSafe(|| Storage::from_iter(&pool, values))).is_err());
    assert_eq!(pool.stats().live, 0);
    Ok(())
}
