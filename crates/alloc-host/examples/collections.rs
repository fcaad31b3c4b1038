//! A vector, a box and a map that share one pool and its limit.

use allocator_api2::boxed::Box;
use allocator_api2::vec::Vec;
use hashbrown::HashMap;
use millpond_alloc_core::{Bytes, Result};
use millpond_alloc_host::InPool;
use millpond_alloc_pool::Pool;

fn main() -> Result<()> {
    let pool = Pool::builder(millpond_backend_cpu::open()?).limit(16 << 20).build()?;
    let in_pool = InPool::new(&pool)?;

    let mut tokens = Vec::new_in(in_pool.clone());
    tokens.extend(0..100_000u32);
    let bias = Box::new_in([0.5f32; 384], in_pool.clone());
    let mut lengths = HashMap::new_in(in_pool);
    lengths.extend([("tokens", tokens.len()), ("bias", bias.len())]);
    println!("{lengths:?} in {}", Bytes(pool.stats().live));

    assert!(tokens.try_reserve(16 << 20).is_err(), "that would pass the limit");
    drop((tokens, bias, lengths));
    assert_eq!(pool.stats().live, 0);
    Ok(())
}

#[test]
fn runs() -> Result<()> {
    main()
}
