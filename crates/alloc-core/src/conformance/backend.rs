//! Checks of a back end's facts, regions, transfers and streams.

use super::memory::{
    MIB, OpenStream, OwnedRegion, aligned, disjoint, needs_bytes, on_threads, pattern,
};
use super::report::{Checked, skip};
use crate::{Backend, Error, MemoryKind, Reuse, Stream};

type Check = (&'static str, fn(&dyn Backend) -> Checked);

pub(super) const CHECKS: &[Check] = &[
    ("facts", facts),
    ("alignment", alignment),
    ("too large", too_large),
    ("no overlap", no_overlap),
    ("fresh regions are zero", fresh_is_zero),
    ("reads and writes", reads_and_writes),
    ("fills", fills),
    ("copies", copies),
    ("host access", host_access),
    ("fences", fences),
    ("stream order", stream_order),
    ("closed streams", closed_streams),
    ("threads", threads),
];

/// Offsets and lengths that straddle the 4-byte and 256-byte units in which GPUs copy.
const PIECES: [(u64, u64); 9] =
    [(0, 1), (1, 1), (3, 2), (2, 4), (8, 7), (5, 11), (255, 258), (512, 1024), (1021, 3075)];
/// Where the last piece ends.
const FIELD: u64 = 4096;

fn facts(backend: &dyn Backend) -> Checked {
    let facts = backend.facts();
    ensure!(!facts.name.is_empty(), "it has no name");
    ensure!(facts.alignment.is_power_of_two(), "the alignment is {}", facts.alignment);
    let has_room = facts.max_region.min(facts.total) >= facts.alignment && facts.max_regions > 0;
    ensure!(has_room, "no region can exist: {facts:?}");
    ensure!(facts.kind != MemoryKind::Null || !facts.host_access, "null memory has host access");
    let free = backend.free_bytes()?.unwrap_or(0);
    ensure!(free <= facts.total, "{free} bytes are free, of {}", facts.total);
    Ok(())
}

fn alignment(backend: &dyn Backend) -> Checked {
    let least = backend.facts().alignment;
    for align in [1, 64, 512, 4096, 1 << 16].map(|align| least.max(align)) {
        // Kept together, so that they cannot all be the same lucky address.
        let regions =
            [1, 700, 5000, MIB + 1].map(|size| OwnedRegion::acquire(backend, size, align));
        for region in regions {
            aligned(region?.at(0), align)?;
        }
    }
    Ok(())
}

fn too_large(backend: &dyn Backend) -> Checked {
    let facts = backend.facts();
    let past = facts.max_region.checked_add(1);
    let Some(size) = past.and_then(|size| size.checked_next_multiple_of(facts.alignment)) else {
        return skip("the device states no largest region");
    };
    let region = backend.acquire(size, facts.alignment).map(|r| OwnedRegion::new(backend, r));
    ensure_refused!(region, Error::TooLarge { .. } | Error::DeviceFull(_), "{size} bytes");
    OwnedRegion::acquire(backend, 1, facts.alignment).map(drop)
}

fn no_overlap(backend: &dyn Backend) -> Checked {
    let sizes = [1, 1, 300, 4096, 70_000, 3 * MIB + 1];
    let regions = sizes.map(|size| OwnedRegion::acquire(backend, size, backend.facts().alignment));
    let regions = regions.into_iter().collect::<Checked<Vec<_>>>()?;
    disjoint(regions.iter().map(|region| (region.at(0), region.size())))?;
    for (seed, region) in (0..).zip(&regions) {
        // SAFETY: the whole region is ours.
        unsafe { region.write(0, &pattern(seed, region.size())) }?;
    }
    for (seed, region) in (0..).zip(&regions) {
        // SAFETY: it was written above.
        unsafe { region.holds(0, &pattern(seed, region.size()), "a whole region") }?;
    }
    Ok(())
}

fn fresh_is_zero(backend: &dyn Backend) -> Checked {
    needs_bytes(backend)?;
    if !backend.facts().fresh_is_zero {
        return skip("the device does not promise zeros");
    }
    for size in [100, 100, 9000, 9000, 3 * MIB, 3 * MIB] {
        let region = OwnedRegion::acquire(backend, size, backend.facts().alignment)?;
        // SAFETY: the region is ours, and the facts say that it is initialised.
        unsafe {
            region.holds(0, &vec![0; size as usize], "a new region")?;
            region.write(0, &pattern(size, size))?;
        }
    }
    Ok(())
}

/// A region of twice [`FIELD`] bytes, all written, and a copy of them.
fn field(backend: &dyn Backend, seed: u64) -> Checked<(OwnedRegion<'_>, Vec<u8>)> {
    let region = OwnedRegion::acquire(backend, 2 * FIELD, backend.facts().alignment)?;
    let model = pattern(seed, 2 * FIELD);
    // SAFETY: the region is ours, and this long.
    unsafe { region.write(0, &model) }?;
    Ok((region, model))
}

fn piece(offset: u64, len: u64) -> std::ops::Range<usize> {
    offset as usize..(offset + len) as usize
}

fn reads_and_writes(backend: &dyn Backend) -> Checked {
    needs_bytes(backend)?;
    let (region, mut model) = field(backend, 0)?;
    for (offset, len) in PIECES.into_iter().chain([(2 * FIELD - 3, 3)]) {
        let (bytes, what) = (pattern(offset + len, len), format!("{len} bytes at {offset}"));
        model[piece(offset, len)].copy_from_slice(&bytes);
        // SAFETY: the piece lies in the field.
        unsafe {
            region.write(offset, &bytes)?;
            region.holds(0, &model, &format!("after writing {what}"))?;
            region.holds(offset, &bytes, &format!("reading {what}"))?;
        }
    }
    Ok(())
}

fn fills(backend: &dyn Backend) -> Checked {
    needs_bytes(backend)?;
    for byte in [0, 0xA4] {
        for (offset, len) in PIECES {
            let (region, mut model) = field(backend, len)?;
            model[piece(offset, len)].fill(byte);
            // SAFETY: the piece lies in the field.
            unsafe {
                backend.fill(region.at(offset), len, byte, Stream::DEFAULT)?;
                region.holds(0, &model, &format!("after filling {len} bytes at {offset}"))?;
            }
        }
    }
    Ok(())
}

fn copies(backend: &dyn Backend) -> Checked {
    needs_bytes(backend)?;
    let ((source, original), (target, mut model)) = (field(backend, 1)?, field(backend, 2)?);
    for (from, len) in PIECES {
        for to in [from, from + 1, 0] {
            let what = format!("after copying {len} bytes from {from} to {to}");
            // SAFETY: every range lies in its field, and those of one copy are disjoint.
            unsafe {
                model[piece(to, len)].copy_from_slice(&original[piece(from, len)]);
                backend.copy(source.at(from), target.at(to), len, Stream::DEFAULT)?;
                target.holds(0, &model, &what)?;
                model.copy_within(piece(to, len), (to + len) as usize);
                backend.copy(target.at(to), target.at(to + len), len, Stream::DEFAULT)?;
                target.holds(0, &model, &format!("{what}, and on within the region"))?;
            }
        }
    }
    // SAFETY: the field is written.
    unsafe { source.holds(0, &original, "the source of copies") }
}

fn host_access(backend: &dyn Backend) -> Checked {
    if !backend.facts().host_access {
        return skip("the host cannot reach this memory");
    }
    let (region, mut model) = field(backend, 3)?;
    backend.synchronize(Stream::DEFAULT)?;
    let host = region.host().map_or(std::ptr::null_mut(), |host| host.as_ptr());
    ensure!(!host.is_null(), "a region has no host pointer");
    // SAFETY: the field is written, ours, and no work on it is left.
    unsafe {
        let bytes = std::slice::from_raw_parts_mut(host, model.len());
        ensure!(*bytes == *model, "the host pointer does not show what was written");
        bytes.reverse();
        model.reverse();
        region.holds(0, &model, "after writing through the host pointer")
    }
}

fn fences(backend: &dyn Backend) -> Checked {
    let (region, _) = field(backend, 4)?;
    backend.synchronize(Stream::DEFAULT)?;
    let open = OpenStream::new(backend)?;
    for stream in [open.1, Stream::DEFAULT] {
        let mut fences = Vec::new();
        for byte in 0..3 {
            // SAFETY: the field is ours, and the other stream has finished with it.
            unsafe { backend.fill(region.at(0), FIELD, byte, stream) }?;
            fences.extend(backend.record(stream)?);
        }
        let Some(&last) = fences.last() else { continue };
        ensure!(
            backend.facts().reuse != Reuse::Immediate,
            "reuse is immediate, yet work is queued"
        );
        ensure!(fences.iter().all(|f| f.stream() == stream), "{stream} gave {fences:?}");
        ensure!(fences.is_sorted(), "fences go backwards: {fences:?}");
        backend.wait(last)?;
        for fence in fences {
            ensure!(backend.poll(fence)?, "{fence:?} has not passed after a wait for {last:?}");
            backend.wait(fence)?;
        }
    }
    Ok(())
}

fn stream_order(backend: &dyn Backend) -> Checked {
    // Long enough that a stream which did not wait would overtake.
    const LEN: u64 = 8 * MIB;
    needs_bytes(backend)?;
    let region = OwnedRegion::acquire(backend, LEN + FIELD, backend.facts().alignment)?;
    let streams = [OpenStream::new(backend)?, OpenStream::new(backend)?];
    let (first, second) = (streams[0].1, streams[1].1);
    let order =
        |later, earlier| backend.record(earlier)?.map_or(Ok(()), |f| backend.order(later, f));
    let mut wanted = vec![4; FIELD as usize];
    wanted[..9].fill(9);
    // SAFETY: every range lies in the region, and each stream is ordered after the one before.
    unsafe {
        (1..=4).try_for_each(|byte| backend.fill(region.at(0), LEN, byte, first))?;
        let mut bytes = [9; 9];
        backend.write(region.at(LEN - FIELD), &bytes, first)?;
        std::hint::black_box(&mut bytes).fill(0);
        order(second, first)?;
        backend.copy(region.at(LEN - FIELD), region.at(LEN), FIELD, second)?;
        order(Stream::DEFAULT, second)?;
        region.holds(LEN, &wanted, "after fills, a write and a copy on ordered streams")
    }
}

fn closed_streams(backend: &dyn Backend) -> Checked {
    let (region, _) = field(backend, 5)?;
    backend.synchronize(Stream::DEFAULT)?;
    let stream = backend.create_stream()?;
    if stream == Stream::DEFAULT {
        return skip("the device has one stream");
    }
    ensure!(!backend.is_finished(stream), "an open stream counts as finished");
    // SAFETY: the field is ours, and the stream is waited for below.
    unsafe { backend.fill(region.at(0), FIELD, 6, stream) }?;
    let fence = backend.record(stream);
    backend.close_stream(stream);
    backend.synchronize(stream)?;
    ensure!(fence?.map_or(Ok(true), |f| backend.poll(f))?, "a closed stream's fence never passed");
    ensure!(OpenStream::new(backend)?.1 != stream, "the number of {stream} was used again");
    // SAFETY: the field is written.
    unsafe { region.holds(0, &[6; FIELD as usize], "work queued before a close") }
}

fn threads(backend: &dyn Backend) -> Checked {
    on_threads(|thread| {
        (0..16).try_for_each(|round| {
            let (region, model) = field(backend, thread * 100 + round)?;
            // SAFETY: the field is written.
            unsafe { region.holds(0, &model, "a thread's own region") }
        })
    })
}
