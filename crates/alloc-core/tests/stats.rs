//! Stats survive serialisation.

use millpond_alloc_core::{AllocGuard, Allocator, Direct, NullDevice, Request, Stats};

#[test]
fn stats_round_trip_through_json() -> Result<(), Box<dyn std::error::Error>> {
    let allocator = Direct::new(NullDevice::builder().build()?);
    let _block = AllocGuard::new(&allocator, &Request::new(1000))?;
    let json = serde_json::to_value(allocator.stats())?;
    assert_eq!((&json["live"], &json["reserved"]), (&1000.into(), &1024.into()));
    assert_eq!(serde_json::from_value::<Stats>(json)?, allocator.stats());
    Ok(())
}
