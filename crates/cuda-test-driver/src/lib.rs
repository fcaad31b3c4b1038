//! A strict `libcuda.so` over host memory, for tests on machines with no GPU. Linux only.
//!
//! A Rust test starts with [`harness::start`]. Any other program finds the driver through
//! `LD_LIBRARY_PATH`, in a folder where the built library is named `libcuda.so`.
//!
//! It has the runtime and the libraries that PyTorch needs too; `python/tests/stand_in.py` puts it
//! in their place.
//!
//! The driver runs queued work as late as it may: when a synchronisation or a dependency forces it,
//! or at the third poll. A call that breaks a rule of `cuda.h` fails, and is recorded and printed as
//! a *violation*. Fresh memory holds `0xA5`, and the host cannot read through a device address.
//!
//! `MILLPOND_CUDA_TEST_SETUP` holds commands, separated by `;`, to run when the driver starts:
//! `capacity DEVICE BYTES`, `virtual-memory DEVICE 0|1`, `fail CALL|* NTH CODE`, `lose DEVICE`,
//! `refuse DEVICE export|rdma`,
//! `fresh BYTE`, and `longest-copy BYTES`, past which a copy or fill is checked and moves nothing.
//! Any program sends the same commands, and `violations`, `leaks`, `used DEVICE` and
//! `open-to ADDRESS`, to
//! `const char *millpond_test_driver_control(const char *command)`.
#![cfg(all(target_os = "linux", target_pointer_width = "64"))]

mod api;
mod capture;
mod control;
mod driver;
pub mod harness;
mod memory;
mod ptx;
mod queue;
mod sharing;
mod status;
