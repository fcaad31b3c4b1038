//! A loop with large temporaries, which takes memory from the system only in its first step.

use millpond_alloc_core::{Bytes, Result};
use millpond_alloc_host::GlobalPool;

#[global_allocator]
static HEAP: GlobalPool = GlobalPool::new();

fn step(input: &[f32]) -> f32 {
    let squares: Vec<f32> = input.iter().map(|x| x * x).collect();
    let shifted: Vec<f32> = squares.iter().map(|x| x + 1.0).collect();
    shifted.iter().sum()
}

fn main() -> Result<()> {
    let input = vec![1.0; 1 << 20];
    println!("sum: {}", step(&input));
    let misses = HEAP.stats()?.misses;
    for _ in 0..5 {
        step(&input);
    }
    assert_eq!(HEAP.stats()?.misses, misses);
    println!("gave back {}", Bytes(HEAP.trim()?));
    Ok(())
}

#[test]
fn runs() -> Result<()> {
    main()
}
