//! The subset of PTX that elementwise kernels use: scalar arithmetic, branches and global memory.

mod parse;
mod run;

pub(crate) use parse::parse;
pub(crate) use run::Launch;

/// The registers that a launch sets, which come first. Each has `.x`, `.y` and `.z`.
const SPECIAL_REGISTERS: [&str; 4] = ["%tid", "%ntid", "%ctaid", "%nctaid"];

pub(crate) struct Kernel {
    pub(crate) name: String,
    pub(crate) parameter_sizes: Vec<u64>,
    registers: usize,
    code: Vec<Instruction>,
}

impl Kernel {
    pub(crate) fn empty(name: &str) -> Self {
        Self { name: name.into(), parameter_sizes: Vec::new(), registers: 0, code: Vec::new() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.code.is_empty()
    }
}

struct Instruction {
    /// The predicate's register, and the value at which the instruction runs.
    guard: Option<(usize, bool)>,
    operation: Operation,
    /// The type of the result, and of the sources.
    types: [Type; 2],
    operands: [Operand; 4],
}

#[derive(Clone, Copy)]
enum Operation {
    Return,
    Branch,
    Load,
    Store,
    Convert,
    /// Whether it holds for less, equal and greater.
    Compare([bool; 3]),
    Select,
    Integer(fn(i128, i128, i128) -> i128),
    Float(fn(f64, f64, f64) -> f64),
}

/// A register's value plus a constant. Parameters are registers, and labels are constants.
#[derive(Clone, Copy, Default)]
struct Operand {
    register: Option<usize>,
    constant: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Type {
    Unsigned(u32),
    Signed(u32),
    Float(u32),
}

impl Type {
    fn bits(self) -> u32 {
        let (Self::Unsigned(bits) | Self::Signed(bits) | Self::Float(bits)) = self;
        bits
    }

    fn integer(self, raw: u64) -> i128 {
        let unused = 64 - self.bits();
        match self {
            Self::Signed(_) => ((raw << unused) as i64 >> unused).into(),
            _ => (raw << unused >> unused).into(),
        }
    }

    fn float(self, raw: u64) -> f64 {
        match self {
            Self::Float(32) => f32::from_bits(raw as u32).into(),
            Self::Float(_) => f64::from_bits(raw),
            _ => self.integer(raw) as f64,
        }
    }

    fn encode(self, value: f64) -> u64 {
        match self {
            Self::Float(32) => (value as f32).to_bits().into(),
            Self::Float(_) => value.to_bits(),
            _ => value as i128 as u64,
        }
    }
}

/// A little-endian number of up to eight bytes.
pub(crate) fn from_bytes(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}
