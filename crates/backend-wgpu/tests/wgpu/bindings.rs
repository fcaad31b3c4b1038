//! What kernels are given.

use crate::api::{Wgpu, WgpuStorage, wgpu};
use millpond::{Backend, DType, Error, Pool, Storage};

use crate::harness::on_gpu;
use crate::kernel::add_one;
use crate::{instance, own_device};

#[test]
fn two_pooled_tensors_bind_read_only_and_read_write_in_one_dispatch() {
    on_gpu(|gpu| {
        let pool = Pool::builder(&gpu).build()?;
        for values in [&[][..], &[7u32], &[1, 2, 3]] {
            let x = Storage::from_slice(&pool, values)?;
            let mut y = Storage::zeros(&pool, &[values.len()], DType::U32)?;
            let mut encoder = gpu.guard(gpu.device().create_command_encoder(&Default::default()));
            let (from, to) = (x.bind(&encoder)?, y.bind_mut(&encoder)?);
            add_one(&gpu, &mut encoder, (&from, &to), 1)?;
            encoder.submit()?;
            assert_eq!(y.to_vec::<u32>()?, values.iter().map(|v| v + 1).collect::<Vec<_>>());
        }
        Ok(())
    });
}

#[test]
fn a_view_at_byte_260_states_its_element_offset() {
    on_gpu(|gpu| {
        let pool = Pool::builder(&gpu).build()?;
        let x = Storage::from_slice(&pool, &(0..100).collect::<Vec<u32>>())?;
        let mut y = Storage::zeros(&pool, &[5], DType::U32)?;
        let mut encoder = gpu.encoder()?;
        let (from, to) = (x.view(65..68)?.bind(&encoder)?, y.view_mut(1..4)?.bind_mut(&encoder)?);
        // SAFETY: the handle is not used.
        assert_eq!(unsafe { from.range() }?.offset + 4 * from.element_offset()?, 260);
        assert_eq!((to.element_offset()?, to.len()), (1, 3));
        add_one(&gpu, &mut encoder, (&from, &to), 1)?;
        encoder.submit()?;
        assert_eq!(y.to_vec::<u32>()?, [0, 66, 67, 68, 0]);
        Ok(())
    });
}

#[test]
fn a_tensor_past_the_binding_limit_is_bound_in_aligned_chunks() {
    const LEN: usize = 257 << 18;
    on_gpu(|gpu| {
        let limit = gpu.device().limits().max_storage_buffer_binding_size.min(256 << 20);
        let limits =
            wgpu::Limits { max_storage_buffer_binding_size: limit, ..gpu.device().limits() };
        let (device, queue) = own_device(&gpu, instance(), limits)?;
        let gpu = Wgpu::adopt(device, queue)?;
        let pool = Pool::builder(&gpu).build()?;
        let zeros = || Storage::zeros(&pool, &[LEN], DType::U32);
        let (mut x, mut y) = (zeros()?, zeros()?);
        let marks = [0, (limit / 4 - 1) as usize, (limit / 4) as usize, LEN - 1];
        marks.iter().try_for_each(|&at| x.view_mut(at..=at)?.write(&[at as u32]))?;

        let mut encoder = gpu.encoder()?;
        let (from, to) = (x.bind(&encoder)?, y.bind_mut(&encoder)?);
        // SAFETY: the handle is not used.
        assert!(matches!(unsafe { from.range() }, Err(Error::Length(_))));
        assert_eq!(from.chunks().map(|chunk| chunk.len()).sum::<u64>(), LEN as u64);
        for (from, to) in from.chunks().zip(to.chunks()) {
            assert_eq!(from.byte_offset(), 0);
            add_one(&gpu, &mut encoder, (&from, &to), 1)?;
        }
        encoder.submit()?;
        for at in marks {
            assert_eq!(y.view(at..=at)?.to_vec::<u32>()?, [at as u32 + 1]);
        }
        Ok(())
    });
}

#[test]
fn chunks_hold_whole_quantised_blocks() {
    on_gpu(|gpu| {
        let limits = wgpu::Limits { max_storage_buffer_binding_size: 8192, ..Default::default() };
        let (device, queue) = own_device(&gpu, instance(), limits)?;
        let gpu = Wgpu::adopt(device, queue)?;
        let dtype = DType::quantized("eighteen", 32, 18)?;
        let x = Storage::zeros(Pool::builder(&gpu).build()?, &[32_000], dtype)?;
        let encoder = gpu.encoder()?;
        assert!(x.bind(&encoder)?.chunks().all(|chunk| chunk.byte_offset() == 0));
        let view = x.view(32 * 15..)?.bind(&encoder)?;
        assert!(matches!(view.element_offset(), Err(Error::Length(_))));
        let mut next = 18 * 15;
        for chunk in view.chunks() {
            // SAFETY: the handle is not used.
            assert_eq!(unsafe { chunk.range() }?.offset % gpu.facts().alignment, 0);
            // SAFETY: the handle is not used.
            assert_eq!(unsafe { chunk.range() }?.offset + chunk.byte_offset(), next);
            next += chunk.len() / 32 * 18;
        }
        assert_eq!(next, x.size_bytes());
        Ok(())
    });
}

#[test]
fn storage_of_another_device_is_refused() {
    on_gpu(|gpu| {
        for device in [millpond::Device::open("cpu")?, millpond::Device::new(Wgpu::open(0)?)] {
            let x = Storage::from_slice(device.default_pool()?, &[1u32])?;
            assert!(matches!(x.bind(&gpu.encoder()?), Err(Error::Invalid(_))));
        }
        Ok(())
    });
}
