//! Storage through the facade.

use millpond::{DType, Device, Pool, Result, Storage};

#[test]
fn a_first_program_needs_only_four_names() -> Result<()> {
    let pool = Pool::builder(Device::open("cpu")?).limit(20 << 30).build()?;
    let weights = Storage::from_slice(&pool, &[1.0f32, 2.0, 3.0, 4.0])?;
    let tail = weights.view(2..)?;
    let out = Storage::zeros(&pool, &[8, 512], DType::F16)?;
    assert_eq!(tail.to_vec::<f32>()?, [3.0, 4.0]);
    assert_eq!(pool.stats().live, 16 + out.size_bytes());
    Ok(())
}
