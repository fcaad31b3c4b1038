//! Green contexts. One shares all of its primary context, and only its streams tell them apart.

use super::{Out, ordinal};
use crate::driver::{Handle, unknown};
use crate::queue::Stream;
use crate::status::require;

export! {
    // The resource is left untouched: there are no multiprocessors to share out.
    fn cuDeviceGetDevResource(_, device: i32, _resource: u64, _kind: u32) {
        ordinal(device).map(drop)
    }

    fn cuDevResourceGenerateDesc(driver, out: Out<Handle>, _resources: u64, _count: u32) {
        out.set(driver.new_handle())
    }

    fn cuGreenCtxCreate(driver, out: Out<Handle>, _description: Handle, device: i32, _flags: u32) {
        let (device, green) = (ordinal(device)?, driver.new_handle());
        driver.retain_primary(device);
        driver.greens.insert(green, device);
        out.set(green)
    }

    fn cuGreenCtxDestroy(driver, green: Handle) {
        let device = driver.greens.remove(&green).ok_or_else(|| unknown("green context", green))?;
        driver.release_primary(device)
    }

    fn cuGreenCtxStreamCreate(driver, out: Out<Handle>, green: Handle, flags: u32, _priority: i32) {
        require!(flags == 1, INVALID_VALUE, "a green context's stream must be non-blocking");
        let device = *driver.greens.get(&green).ok_or_else(|| unknown("green context", green))?;
        let mut stream = Stream::new(driver.devices[device].primary, false);
        stream.green = Some(green);
        out.set(driver.add_stream(stream))
    }
}
