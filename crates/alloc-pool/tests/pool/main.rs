//! What every pool must do, seen from outside. A new policy joins through `Policy::all`.

mod captures;
mod conformance;
mod limits;
mod misuse;
mod model;
mod random;
mod streams;
mod support;
mod threads;
