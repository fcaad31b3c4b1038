//! The solver, the checker, plans and their file.
#![cfg(test)]

mod file;
mod runs;
mod solver;
