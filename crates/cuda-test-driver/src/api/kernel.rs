//! Modules and kernel launches.

use std::ffi::{CStr, c_char};
use std::rc::Rc;

use super::Out;
use crate::driver::{Handle, unknown};
use crate::memory::read_host;
use crate::ptx::{self, Launch};
use crate::queue::Work;
use crate::status::{self, refusal, require, violation};

/// A module with a kernel of this name has one of every name, which takes its turn and does nothing.
const ANY: &str = "any_kernel";

export! {
    fn cuModuleLoadData(driver, out: Out<Handle>, image: *const c_char) {
        let context = driver.current()?;
        require!(!image.is_null(), INVALID_VALUE, "the image is null");
        // SAFETY: PTX is a C string, and a binary image has a zero byte in its header.
        let text = unsafe { CStr::from_ptr(image) }.to_string_lossy();
        let kernels = ptx::parse(&text).map_err(|why| violation(status::INVALID_PTX, why))?;
        let module = driver.new_handle();
        driver.modules.insert(module, context);
        for kernel in kernels {
            let function = driver.new_handle();
            driver.functions.insert(function, (module, Rc::new(kernel)));
        }
        out.set(module)
    }

    fn cuModuleUnload(driver, module: Handle) {
        driver.current()?;
        driver.modules.remove(&module).ok_or_else(|| unknown("module", module))?;
        driver.functions.retain(|_, (owner, _)| *owner != module);
        Ok(())
    }

    fn cuModuleGetFunction(driver, out: Out<Handle>, module: Handle, name: *const c_char) {
        driver.modules.get(&module).ok_or_else(|| unknown("module", module))?;
        require!(!name.is_null(), INVALID_VALUE, "the name is null");
        // SAFETY: the caller gave a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        if driver.functions.values().any(|(owner, kernel)| *owner == module && kernel.name == ANY) {
            let (function, kernel) = (driver.new_handle(), ptx::Kernel::empty(&name));
            driver.functions.insert(function, (module, Rc::new(kernel)));
            return out.set(function);
        }
        let mut functions = driver.functions.iter();
        let found = functions.find(|(_, (owner, kernel))| *owner == module && kernel.name == name);
        out.set(*found.ok_or(refusal(status::NOT_FOUND))?.0)
    }

    fn cuLaunchKernel(
        driver, function: Handle,
        grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        _shared_bytes: u32, stream: Handle, parameters: *const u64, extra: u64,
    ) {
        let (context, stream) = (driver.current()?, driver.stream(stream)?);
        let found = driver.functions.get(&function).cloned();
        let (module, kernel) = found.ok_or_else(|| unknown("function", function))?;
        let ours = driver.modules.get(&module) == Some(&context)
            && driver.streams[&stream].context == context;
        require!(ours, INVALID_HANDLE, "the function and stream must be the current context's");
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        let threads = block.iter().fold(1_u32, |all, &side| all.saturating_mul(side));
        let valid = !grid.contains(&0) && (1..=1024).contains(&threads);
        require!(valid, INVALID_VALUE, "cannot launch {grid:?} blocks of {block:?} threads");
        require!(extra == 0, NOT_SUPPORTED, "the test driver takes no packed arguments");
        let given = !parameters.is_null() || kernel.parameter_sizes.is_empty();
        require!(given, INVALID_VALUE, "the kernel's arguments are missing");
        let arguments = kernel.parameter_sizes.iter().enumerate().map(|(index, &size)| {
            // SAFETY: the caller gave a pointer to each of the kernel's parameters.
            ptx::from_bytes(&unsafe { read_host(*parameters.add(index), size) })
        });
        let arguments = arguments.collect();
        let grid = if kernel.is_empty() { [0; 3] } else { grid };
        let launch = Launch { kernel, grid, block, arguments };
        driver.submit(stream, Work::Kernel(Rc::new(launch)), None)
    }
}
