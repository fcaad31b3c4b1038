//! A C library over the default pools and tags of CUDA devices, their pinned memory and the host's.
//! `include/millpond.h` declares and explains every function.

mod api;
mod gpu;
mod groups;
mod growable;
mod host;
mod inspect;
mod recording;
mod sharing;
mod status;
mod streams;
mod tags;
