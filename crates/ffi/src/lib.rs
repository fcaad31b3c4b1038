//! A C library over the default pools of CUDA devices, and the hooks of PyTorch's
//! `CUDAPluggableAllocator`. `include/millpond.h` declares and explains every function.

mod api;
mod gpu;
mod groups;
mod pytorch;
mod status;
mod streams;
