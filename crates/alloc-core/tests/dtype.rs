//! Sizes and alignments of dtypes.

use millpond_alloc_core::{DType, Error, Request};

#[test]
fn a_request_has_the_shapes_bytes_and_the_dtypes_alignment() {
    for (shape, dtype, size, align) in [
        (&[][..], DType::F64, 8, 8),
        (&[3, 5], DType::BF16, 30, 2),
        (&[3], DType::C128, 48, 8),
        (&[2, 32], DType::Q4_0, 36, 2),
        (&[512], DType::Q8_K, 584, 4),
        (&[6], DType::quantized("int4", 2, 1).unwrap(), 3, 1),
        (&[usize::MAX, 2, 0], DType::F32, 0, 4),
    ] {
        let request = Request::for_shape(shape, dtype).unwrap();
        assert_eq!((request.size, request.align), (size, align), "{shape:?} of {dtype}");
    }
}

#[test]
fn overflow_and_partial_blocks_are_errors() {
    assert!(matches!(DType::U8.bytes_for_shape(&[usize::MAX, 2]), Err(Error::Length(_))));
    assert!(matches!(DType::Q8_0.bytes_for(33), Err(Error::Length(_))));
    assert!(matches!(DType::F32.len_for(7), Err(Error::Length(_))));
    assert!(DType::quantized("none", 0, 1).is_err());
    assert_ne!(DType::Q4_0, DType::IQ4_NL);
}
