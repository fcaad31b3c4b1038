//! The plan file, whole and damaged.

use millpond_alloc_plan::{Place, Plan};

/// Files of this version must load for good.
const VERSION_1: &[u8] = include_bytes!("version-1.plan");
const VERSION_AT: usize = 8;
const ENTRY_COUNT_AT: usize = 28;
const SECOND_OFFSET_AT: usize = 48 + 32 + 24;

/// The fixture with some bytes replaced, under a checksum that matches.
fn forged(at: usize, patch: &[u8]) -> Result<Plan, String> {
    let mut bytes = VERSION_1[..VERSION_1.len() - 4].to_vec();
    bytes[at..at + patch.len()].copy_from_slice(patch);
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    Plan::read(&*bytes).map_err(|error| error.to_string())
}

#[test]
fn version_1_loads_and_is_written_the_same() {
    let plan = Plan::read(VERSION_1).unwrap();
    assert_eq!((plan.alignment(), plan.regions(), plan.step(1)), (256, &[1792][..], 1..4));
    assert_eq!(plan.entries()[2].place, Some(Place { region: 0, offset: 1536 }));
    assert_eq!(plan.to_bytes(), VERSION_1);
}

#[test]
fn every_cut_flipped_bit_and_extra_byte_is_refused() {
    for at in 0..VERSION_1.len() {
        let error = Plan::read(&VERSION_1[..at]).unwrap_err().to_string();
        assert!(error.contains(if at < VERSION_AT { "not a plan" } else { "cut off" }), "{error}");
        for bit in 0..8 {
            let mut bytes = VERSION_1.to_vec();
            bytes[at] ^= 1 << bit;
            assert!(Plan::read(&*bytes).is_err(), "byte {at}, bit {bit}");
        }
    }
    assert!(Plan::read(&*[VERSION_1, &[0]].concat()).is_err());
}

#[test]
fn a_matching_checksum_earns_no_trust() {
    for (at, patch, words) in [
        (VERSION_AT, 2u32, "version 2"),
        (ENTRY_COUNT_AT, u32::MAX, "impossible"),
        (ENTRY_COUNT_AT, 1 << 26, "cut off"),
        (SECOND_OFFSET_AT, 256, "overlap"),
        (SECOND_OFFSET_AT, 1 << 20, "outside its region"),
    ] {
        let error = forged(at, &patch.to_le_bytes()).unwrap_err();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn extreme_values_anywhere_give_an_error_or_a_usable_plan() {
    for at in (0..VERSION_1.len() - 11).step_by(4) {
        for value in [0, 1, 1 << 63, u64::MAX - 255, u64::MAX] {
            if let Ok(plan) = forged(at, &u64::to_le_bytes(value)) {
                assert!(plan.step(usize::MAX).end <= plan.entries().len());
                assert!(plan.entries().iter().all(|entry| (1..=1 << 60).contains(&entry.size)));
            }
        }
    }
}
