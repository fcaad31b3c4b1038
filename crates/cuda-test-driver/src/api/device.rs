//! Starting up, errors' names, devices and contexts.

use std::ffi::c_char;

use super::{Out, ordinal};
use crate::driver::{DEVICES, Handle};
use crate::memory::write_host;
use crate::status::{self, require, violation};

fn error_text(code: u32, which: usize, out: Out<*const c_char>) -> u32 {
    let text = status::describe(code).map(|texts| texts[which].as_ptr());
    let set = out.set(text.unwrap_or(std::ptr::null()));
    if set.is_ok() && text.is_some() { 0 } else { status::INVALID_VALUE }
}

// These two work in every state, and are not counted.
#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(code: u32, out: Out<*const c_char>) -> u32 {
    error_text(code, 0, out)
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(code: u32, out: Out<*const c_char>) -> u32 {
    error_text(code, 1, out)
}

export! {
    fn cuInit(driver, flags: u32) {
        require!(flags == 0, INVALID_VALUE, "the flags must be zero");
        driver.initialized = true;
        Ok(())
    }

    fn cuDriverGetVersion(_, out: Out<i32>) {
        out.set(13000)
    }

    fn cuDeviceGetCount(_, out: Out<i32>) {
        out.set(DEVICES as i32)
    }

    fn cuDeviceGet(_, out: Out<i32>, device: i32) {
        ordinal(device).and_then(|_| out.set(device))
    }

    fn cuDeviceGetName(_, out: u64, length: i32, device: i32) {
        require!(out != 0 && length > 0, INVALID_VALUE, "there is no room for the name");
        let mut name = format!("millpond test driver {}", ordinal(device)?).into_bytes();
        name.truncate(length as usize - 1);
        name.push(0);
        // SAFETY: the caller gave room for `length` bytes.
        unsafe { write_host(out, &name) };
        Ok(())
    }

    fn cuDeviceGetUuid_v2(_, out: Out<[u8; 16]>, device: i32) {
        out.set([ordinal(device)? as u8 + 1; 16])
    }

    fn cuDeviceTotalMem_v2(driver, out: Out<u64>, device: i32) {
        out.set(driver.devices[ordinal(device)?].capacity)
    }

    fn cuDeviceGetAttribute(driver, out: Out<i32>, attribute: u32, device: i32) {
        let device = &driver.devices[ordinal(device)?];
        out.set(match attribute {
            102 => device.virtual_memory.into(),
            // File descriptors and RDMA, which a driver may claim and then refuse.
            103 | 110 => device.virtual_memory.into(),
            _ => super::properties::attribute(attribute),
        })
    }

    fn cuDeviceCanAccessPeer(_, out: Out<i32>, device: i32, peer: i32) {
        out.set((ordinal(device)? != ordinal(peer)?).into())
    }

    fn cuDevicePrimaryCtxRetain(driver, out: Out<Handle>, device: i32) {
        out.set(driver.retain_primary(ordinal(device)?))
    }

    fn cuDevicePrimaryCtxGetState(driver, device: i32, flags: Out<u32>, active: Out<i32>) {
        flags.set(0).and(active.set((driver.devices[ordinal(device)?].retains > 0).into()))
    }

    fn cuDevicePrimaryCtxRelease_v2(driver, device: i32) {
        driver.release_primary(ordinal(device)?)
    }

    fn cuCtxGetCurrent(driver, out: Out<Handle>) {
        out.set(driver.thread().contexts.last().copied().unwrap_or(0))
    }

    fn cuCtxSetCurrent(driver, context: Handle) {
        // A released primary context keeps its handle, so putting one back is legal. Using it is not.
        let known = context == 0 || driver.primaries.contains(&context);
        require!(known, INVALID_CONTEXT, "{context:#x} is not a context");
        let stack = &mut driver.thread().contexts;
        stack.pop();
        stack.extend((context != 0).then_some(context));
        Ok(())
    }

    fn cuCtxPushCurrent_v2(driver, context: Handle) {
        let alive = driver.contexts.contains_key(&context);
        require!(alive, INVALID_CONTEXT, "{context:#x} is not a live context");
        driver.thread().contexts.push(context);
        Ok(())
    }

    fn cuCtxPopCurrent_v2(driver, out: Out<Handle>) {
        let Some(context) = driver.thread().contexts.pop() else {
            return Err(violation(status::INVALID_CONTEXT, "this thread has no context to pop"));
        };
        if out.0.is_some() { out.set(context) } else { Ok(()) }
    }

    fn cuCtxGetDevice(driver, out: Out<i32>) {
        let context = driver.current()?;
        out.set(driver.device_of(context)? as i32)
    }

    fn cuCtxSynchronize(driver) {
        let context = driver.current()?;
        let captures = driver.captures.iter().filter(|(_, capture)| capture.context == context);
        let captures: Vec<_> = captures.map(|(&id, _)| id).collect();
        let rule = "a stream of the context is capturing";
        driver.spoil(captures, status::STREAM_CAPTURE_UNSUPPORTED, rule)?;
        driver.drain(context);
        driver.current().map(drop)
    }

    fn cuCtxEnablePeerAccess(driver, peer: Handle, flags: u32) {
        let (context, peer) = (driver.current()?, driver.device_of(peer)?);
        let valid = flags == 0 && peer != driver.device_of(context)?;
        require!(valid, INVALID_VALUE, "the peer must be another device, and the flags zero");
        if driver.contexts[&context].peers.contains(&peer) {
            return Err(status::refusal(status::PEER_ACCESS_ALREADY_ENABLED));
        }
        driver.contexts.entry(context).and_modify(|context| context.peers.push(peer));
        Ok(())
    }
}
