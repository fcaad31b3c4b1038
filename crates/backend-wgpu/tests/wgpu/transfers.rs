//! Bytes arrive exactly, with little staging.

use crate::api::{Wgpu, WgpuStorage, wgpu};
use millpond::{DType, Pool, Storage};

use crate::harness::{note_skip, on_gpu};
use crate::{instance, own_device};

#[test]
fn odd_sizes_and_offsets_are_exact() {
    on_gpu(|gpu| {
        let pool = Pool::builder(gpu).build()?;
        for len in [0, 1, 2, 3, 5, 25] {
            let bytes: Vec<u8> = (1..=len).collect();
            let x = Storage::from_slice(&pool, &bytes)?;
            assert_eq!((x.to_bytes()?, x.read_back()?.wait()?), (bytes.clone(), bytes));
        }
        let mut model = [0xAAu8; 64];
        let mut x = Storage::from_slice(&pool, &model)?;
        x.view_mut(33..36)?.write(&[1u8, 2, 3])?;
        model[33..36].copy_from_slice(&[1, 2, 3]);
        assert_eq!(x.to_bytes()?, model);
        Ok(())
    });
}

#[test]
fn random_transfers_of_many_pieces_match_a_model() {
    const HALF: usize = 3001;
    on_gpu(|gpu| {
        // A small limit makes small pieces.
        let limits = wgpu::Limits { max_storage_buffer_binding_size: 1024, ..Default::default() };
        let (device, queue) = own_device(&gpu, instance(), limits)?;
        let pool = Pool::builder(Wgpu::adopt(device, queue)?).build()?;
        let mut random = fastrand::Rng::with_seed(5);
        let mut model: Vec<u8> = (0..2 * HALF).map(|_| random.u8(..)).collect();
        let (original, mut x) = (model.clone(), Storage::from_slice(&pool, &model)?);
        let other = x.deep_copy()?;
        for step in 0..200 {
            let len = if random.bool() { random.usize(1..9) } else { random.usize(1..HALF) };
            let (from, to) = (random.usize(..=HALF - len), random.usize(..=HALF - len));
            let (mut low, high) = x.split_at_mut(HALF)?;
            let (mut target, range) = (low.view_mut(to..to + len)?, from..from + len);
            let mut bytes = original[range.clone()].to_vec();
            match step % 5 {
                0 => target.write(&bytes)?,
                1 => target.copy_from(&other.view(range)?)?,
                2 => {
                    bytes = original[HALF..][range.clone()].to_vec();
                    target.copy_from(&high.view(range)?)?;
                }
                kind => {
                    bytes.fill(if kind == 3 { 0 } else { random.u8(1..) });
                    target.fill(bytes[0])?;
                }
            }
            model[to..to + len].copy_from_slice(&bytes);
            assert!(target.to_bytes()? == bytes && x.to_bytes()? == model, "step {step}");
        }
        Ok(())
    });
}

#[test]
fn threads_write_neighbouring_bytes_of_one_word() {
    on_gpu(|gpu| {
        let mut x = Storage::zeros(Pool::builder(gpu).build()?, &[11], DType::U8)?;
        let (left, right) = x.split_at_mut(5)?;
        std::thread::scope(|scope| {
            for mut part in [left, right] {
                scope.spawn(move || {
                    for round in 1..=100u8 {
                        let bytes = vec![round; part.len()];
                        part.write(&bytes).expect("a write");
                        assert_eq!(part.to_bytes().expect("a read"), bytes);
                    }
                });
            }
        });
        assert_eq!(x.to_bytes()?, [100; 11]);
        Ok(())
    });
}

#[test]
fn a_thousand_uploads_stage_under_64_mib() {
    on_gpu(|gpu| {
        let taken = || gpu.device().generate_allocator_report().map(|r| r.total_allocated_bytes);
        let mut bytes = vec![0u8; 4 << 20];
        let mut x = Storage::zeros(Pool::builder(&gpu).build()?, &[bytes.len()], DType::U8)?;
        let Some(before) = taken() else {
            note_skip("wgpu does not report its memory on this driver");
            return Ok(());
        };
        for round in 0..1000 {
            bytes[round] = 1;
            x.write(&bytes)?;
            assert!(taken() < Some(before + (64 << 20)), "{:?} in round {round}", taken());
        }
        assert!(x.to_bytes()? == bytes);
        Ok(())
    });
}

#[test]
fn a_read_back_outlives_its_storage_and_may_be_dropped() {
    on_gpu(|gpu| {
        let mut x = Storage::from_slice(Pool::builder(gpu).build()?, &[1u8, 2, 3, 4, 5, 6])?;
        drop(x.read_back()?);
        let bytes = x.view(1..)?.read_back()?;
        x.fill(0u8)?;
        drop(x);
        let bytes = std::thread::spawn(|| pollster::block_on(bytes)).join().expect("no panic")?;
        assert_eq!(bytes, [2, 3, 4, 5, 6]);
        Ok(())
    });
}
