//! What storage must do on every device that holds real memory.

use std::sync::Arc;

use millpond_alloc_core::conformance::{Report, Stop};
use millpond_alloc_core::{Allocator, DType, Error, ToAllocator};

use crate::{AnyBuffer, GrowableBuffer, Growth, Storage};

type Pool = Arc<dyn Allocator>;
type Checked = Result<(), Box<dyn std::error::Error>>;
type Check = fn(&Pool) -> Checked;

macro_rules! ensure {
    ($holds:expr) => {
        if !$holds {
            return Err(concat!("not true: ", stringify!($holds)).into());
        }
    };
}

macro_rules! refused {
    ($call:expr, $error:pat) => {
        ensure!(matches!($call, Err($error)))
    };
}

const HUGE: &str = "4 GiB";

const CHECKS: [(&str, Check); 10] = [
    ("overflow", overflow),
    ("small shapes", small_shapes),
    ("dtypes and lengths", dtypes_and_lengths),
    ("zeroing", zeroing),
    ("sharing", sharing),
    ("partial writes", partial_writes),
    ("copies", copies),
    ("growth", growth),
    ("iterators", iterators),
    (HUGE, four_gib),
];

/// Checks storage on an allocator that nothing else is using, whose device holds real memory.
///
/// It needs under 64 MiB. If `huge`, it also takes blocks of about 4 GiB, one at a time, which
/// must be exact or "too large". The report comes back as an error if any check failed.
pub fn check_storage(allocator: impl ToAllocator, huge: bool) -> Result<Report, Report> {
    let pool = &allocator.to_allocator();
    let run = move |name, check: Check| {
        if name == HUGE && !huge {
            return Err(Stop::Skipped("it was not asked for".into()));
        }
        let live = pool.stats().live;
        check(pool).map_err(|why| match why.downcast_ref() {
            Some(Error::OutOfMemory(_)) if name == HUGE => Stop::Skipped(why.to_string()),
            _ => Stop::Failed(why.to_string()),
        })?;
        if pool.stats().live == live { Ok(()) } else { Err(Stop::Failed("it leaked".into())) }
    };
    Report::of(CHECKS.map(|(name, check)| (name, move || run(name, check))))
}

fn overflow(pool: &Pool) -> Checked {
    let root = 1 << (usize::BITS / 2);
    for shape in [[root, root], [usize::MAX / 4 + 2, 4]] {
        refused!(Storage::zeros(pool, &shape, DType::U8), Error::Length(_));
    }
    for shape in [[usize::MAX, 2, 0], [0, usize::MAX, 2]] {
        ensure!(Storage::zeros(pool, &shape, DType::F32)?.is_empty());
    }
    let storage = Storage::zeros(pool, &[4], DType::F32)?;
    refused!(storage.view(usize::MAX..usize::MAX.wrapping_add(2)), Error::Invalid(_));
    refused!(storage.view(usize::MAX..), Error::OutOfBounds { .. });
    refused!(storage.view(2..=usize::MAX), Error::OutOfBounds { .. });
    refused!(storage.view(1..3)?.view(..3), Error::OutOfBounds { .. });
    Ok(())
}

fn small_shapes(pool: &Pool) -> Checked {
    for (shape, len) in [(&[][..], 1), (&[0], 0), (&[5, 0, 5], 0), (&[1025], 1025)] {
        let mut storage = Storage::zeros(pool, shape, DType::F32)?;
        let values = vec![2.5f32; len];
        storage.write(&values)?;
        ensure!(storage.len() == len && storage.span()?.len() == 4 * len as u64);
        ensure!(storage.view(..)?.to_vec::<f32>()? == values);
        ensure!(Storage::from_slice(pool, &values)?.to_vec::<f32>()? == values);
        storage.span()?.read_on(storage.stream())?;
    }
    Ok(())
}

fn dtypes_and_lengths(pool: &Pool) -> Checked {
    let bytes = Storage::from_slice(pool, &[2u8; 8])?;
    refused!(bytes.to_vec::<f64>(), Error::WrongDType { .. });
    refused!(bytes.view(1..5)?.reinterpret(DType::F32), Error::Invalid(_));
    refused!(bytes.reinterpret(DType::Bool)?.to_vec::<bool>(), Error::Invalid(_));
    let one = Storage::from_slice(pool, &[1.0f32])?;
    refused!(one.to_vec::<i32>(), Error::WrongDType { .. });
    ensure!(one.reinterpret(DType::I32)?.to_vec::<i32>()? == [0x3F80_0000]);
    refused!(Storage::from_bytes(pool, &[0; 7], DType::F32), Error::Length(_));
    refused!(Storage::zeros(pool, &[33], DType::Q4_0), Error::Length(_));
    let blocks = Storage::zeros(pool, &[64], DType::Q4_0)?;
    refused!(blocks.view(16..48), Error::Length(_));
    ensure!(blocks.view(32..)?.to_bytes()? == [0; 18]);
    Ok(())
}

fn zeroing(pool: &Pool) -> Checked {
    Storage::zeros(pool, &[4099], DType::U8)?.fill(0xABu8)?;
    ensure!(Storage::zeros(pool, &[4099], DType::U8)?.to_bytes()? == [0; 4099]);
    Ok(())
}

fn sharing(pool: &Pool) -> Checked {
    let mut original = Storage::from_slice(pool, &[1u32, 2, 3])?;
    let (mut clone, mut view) = (original.clone(), original.view(1..)?);
    refused!(original.fill(0u32), Error::Shared);
    refused!(view.view_mut(..), Error::Shared);
    clone.make_mut()?.fill(7u32)?;
    drop(original);
    let _next = Storage::from_slice(pool, &[9u32; 3])?;
    ensure!(view.to_vec::<u32>()? == [2, 3] && clone.to_vec::<u32>()? == [7; 3]);
    Ok(view.fill(0u32)?)
}

fn partial_writes(pool: &Pool) -> Checked {
    let mut storage = Storage::zeros(pool, &[7], DType::U8)?;
    let (mut head, mut tail) = storage.split_at_mut(3)?;
    head.view_mut(1..)?.write(&[1u8, 2])?;
    tail.fill(9u8)?;
    tail.view_mut(2..)?.copy_from(&head.view(1..)?)?;
    ensure!(storage.to_bytes()? == [0, 1, 2, 9, 9, 1, 2]);
    let mut long = Storage::zeros(pool, &[300_003], DType::U16)?;
    long.view_mut(1..300_002)?.fill(0x0102u16)?;
    ensure!(long.to_vec::<u16>()? == [&[0][..], &vec![0x0102; 300_001], &[0]].concat());
    Ok(())
}

fn copies(pool: &Pool) -> Checked {
    let there = Storage::from_vec(vec![1i64, -2, 3])?.copy_to(pool)?;
    let mut back = Storage::from_vec(vec![0i64; 2])?;
    back.copy_from(&there.view(1..)?.deep_copy()?)?;
    ensure!(back.as_slice::<i64>()? == [-2, 3]);
    Ok(())
}

fn iterators(pool: &Pool) -> Checked {
    // Enough for a device that the host cannot reach to take them in several parts.
    let values = 0..600_001u32;
    ensure!(Storage::from_iter(pool, values.clone())?.to_vec::<u32>()?.into_iter().eq(values));
    Ok(())
}

fn growth(pool: &Pool) -> Checked {
    const LEN: usize = 3 << 20;
    Storage::zeros(pool, &[LEN], DType::U8)?.fill(0xABu8)?;
    let mut cache = GrowableBuffer::new(pool, 2 * LEN, DType::U8)?;
    cache.extend_from_slice(&[1u8, 2, 3])?;
    cache.truncate(2)?;
    let before = cache.as_view().address();
    let stayed = cache.grow_to(LEN)? == Growth::InPlace;
    ensure!(stayed == cache.grows_in_place());
    ensure!(!stayed || cache.as_view().address() == before);
    refused!(cache.grow_to(2 * LEN + 1), Error::OutOfBounds { .. });
    ensure!(cache.as_view().to_bytes()? == [&[1, 2][..], &vec![0; LEN - 2]].concat());
    Ok(())
}

fn four_gib(pool: &Pool) -> Checked {
    for size in [(1u64 << 32) - 4, 1 << 32, (1 << 32) + 4] {
        let len = (size / 4) as usize;
        // SAFETY: only the marks are read, after they are written.
        let mut storage = match unsafe { Storage::uninit(pool, &[len], DType::U32) } {
            Err(Error::TooLarge { size: asked, .. }) if asked >= size => continue,
            made => made?,
        };
        ensure!(storage.len() == len && storage.size_bytes() == size);
        let marks = [0, 1 << 29, len - 1];
        for at in marks {
            storage.view_mut(at..=at)?.write(&[!(at as u32)])?;
        }
        for at in marks {
            ensure!(storage.view(at..=at)?.to_vec::<u32>()? == [!(at as u32)]);
        }
    }
    Ok(())
}
