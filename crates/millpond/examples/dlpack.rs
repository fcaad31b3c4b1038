//! Passes a tensor to another library, here dlpark, and takes it back. Nothing is copied.

use std::ptr::NonNull;

use dlpark::versioned::Dlpack;
use millpond::dlpack::Tensor;
use millpond::{Device, Storage, Stream};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::open("cpu")?;
    let storage = Storage::from_slice(device.default_pool()?, &[1f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
    let address = storage.address();
    let raw = storage.into_dlpack(&[2, 3], Stream::DEFAULT)?.into_raw();

    // SAFETY: the tensor is ours to give, and nothing else reaches its elements.
    let raw = unsafe {
        let mut theirs = Dlpack::from_raw(raw.as_ptr().cast())?;
        theirs.validate_mut()?.cpu_slice_mut::<f32>()?.reverse();
        NonNull::new(theirs.into_raw()).ok_or("no tensor")?
    };

    // SAFETY: the other library has given the tensor up.
    let tensor = unsafe { Tensor::from_raw(raw.cast()) };
    let (shape, device) = (tensor.shape()?, Device::open(&tensor.device_name()?)?);
    let storage = Storage::from_dlpack(tensor, device, Stream::DEFAULT)?;
    assert_eq!(storage.address(), address);
    assert_eq!(storage.as_slice::<f32>()?, [6.0, 5.0, 4.0, 3.0, 2.0, 1.0]);
    println!("{shape:?}: {:?}", storage.as_slice::<f32>()?);
    Ok(())
}

#[test]
fn runs() -> Result<(), Box<dyn std::error::Error>> {
    main()
}
