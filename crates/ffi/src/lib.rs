//! A C library over the default pools of CUDA devices, their pinned memory and the host's.
//! `include/millpond.h` declares and explains every function.

mod api;
mod gpu;
mod groups;
mod host;
mod inspect;
mod status;
mod streams;
