//! Reads PTX text. Whatever the interpreter cannot run is refused here, by name.

use std::collections::BTreeMap;

use super::{Instruction, Kernel, Operand, Operation, SPECIAL_REGISTERS, Type};

/// The modifiers that are understood, or that change nothing here.
const MODIFIERS: [&str; 14] = [
    "param", "global", "to", "nc", "uni", "lo", "wide", "rn", "rzi", "ftz", "approx", "full", "ca",
    "volatile",
];

pub(crate) fn parse(text: &str) -> Result<Vec<Kernel>, String> {
    let lines = text.lines().map(|line| line.split("//").next().unwrap_or_default());
    let text = lines.collect::<Vec<_>>().join(" ");
    if !text.trim_start().starts_with(".version") || !text.contains(".target") {
        return Err("PTX must start with .version and .target".into());
    }
    text.split(".entry").skip(1).map(kernel).collect()
}

fn kernel(text: &str) -> Result<Kernel, String> {
    let parts = text.split_once('(').and_then(|(name, rest)| {
        let (parameters, rest) = rest.split_once(')')?;
        Some((name, parameters, rest.split_once('{')?.1.split_once('}')?.0))
    });
    let (name, parameters, body) = parts.ok_or("an .entry lacks its parameters or body")?;
    let unreadable = |what: &str| format!("the test driver cannot run `{}`", what.trim());

    let mut names = Names::default();
    for register in SPECIAL_REGISTERS {
        ["x", "y", "z"].iter().for_each(|axis| names.declare(format!("{register}.{axis}")));
    }
    let mut parameter_sizes = Vec::new();
    for parameter in parameters.split(',').filter(|text| !text.trim().is_empty()) {
        let words = || parameter.split_whitespace();
        let kind = words().find_map(|word| kind(word.strip_prefix('.')?));
        let kind = kind.filter(|_| !parameter.contains('['));
        parameter_sizes.push((kind.ok_or_else(|| unreadable(parameter))?.bits() / 8).into());
        names.declare(words().last().unwrap_or_default().into());
    }

    let mut statements = Vec::new();
    for mut statement in body.split(';').map(str::trim) {
        while let Some((label, rest)) = statement.split_once(':') {
            let target = Operand { register: None, constant: statements.len() as u64 };
            names.operands.insert(label.trim().into(), target);
            statement = rest.trim();
        }
        if let Some(declaration) = statement.strip_prefix(".reg") {
            names.declare_all(declaration).ok_or_else(|| unreadable(statement))?;
        } else if !statement.is_empty() && !statement.starts_with(".pragma") {
            statements.push(statement);
        }
    }
    let code =
        statements.iter().map(|text| names.instruction(text).ok_or_else(|| unreadable(text)));
    let code = code.collect::<Result<_, _>>()?;
    Ok(Kernel { name: name.trim().into(), parameter_sizes, registers: names.registers, code })
}

fn kind(word: &str) -> Option<Type> {
    if word == "pred" {
        return Some(Type::Unsigned(1));
    }
    let (letter, bits) = word.split_at_checked(1)?;
    match (letter, bits.parse().ok()?) {
        ("u" | "b", bits @ (8 | 16 | 32 | 64)) => Some(Type::Unsigned(bits)),
        ("s", bits @ (8 | 16 | 32 | 64)) => Some(Type::Signed(bits)),
        ("f", bits @ (32 | 64)) => Some(Type::Float(bits)),
        _ => None,
    }
}

fn comparison(word: &str) -> Option<[bool; 3]> {
    Some(match word {
        "eq" => [false, true, false],
        "ne" => [true, false, true],
        "lt" | "lo" => [true, false, false],
        "le" | "ls" => [true, true, false],
        "gt" | "hi" => [false, false, true],
        "ge" | "hs" => [false, true, true],
        _ => return None,
    })
}

fn arithmetic(name: &str, kind: Type) -> Option<Operation> {
    if let Type::Float(_) = kind {
        return Some(Operation::Float(match name {
            "add" => |a, b, _| a + b,
            "sub" => |a, b, _| a - b,
            "mul" => |a, b, _| a * b,
            "div" => |a, b, _| a / b,
            "fma" | "mad" => f64::mul_add,
            "min" => |a, b, _| a.min(b),
            "max" => |a, b, _| a.max(b),
            "neg" => |a, _, _| -a,
            "abs" => |a, _, _| a.abs(),
            "sqrt" => |a, _, _| a.sqrt(),
            _ => return None,
        }));
    }
    Some(Operation::Integer(match name {
        "add" => |a, b, _| a + b,
        "sub" => |a, b, _| a - b,
        "mul" => |a, b, _| a.wrapping_mul(b),
        "mad" => |a, b, c| a.wrapping_mul(b).wrapping_add(c),
        "div" => |a, b, _| a.checked_div(b).unwrap_or(-1),
        "rem" => |a, b, _| a.checked_rem(b).unwrap_or(-1),
        "min" => |a, b, _| a.min(b),
        "max" => |a, b, _| a.max(b),
        "neg" => |a, _, _| -a,
        "abs" => |a, _, _| a.abs(),
        "and" => |a, b, _| a & b,
        "or" => |a, b, _| a | b,
        "xor" => |a, b, _| a ^ b,
        "not" => |a, _, _| !a,
        "shl" => |a, b, _| a << (b as u32).min(64),
        "shr" => |a, b, _| a >> (b as u32).min(64),
        _ => return None,
    }))
}

#[derive(Default)]
struct Names {
    operands: BTreeMap<String, Operand>,
    registers: usize,
}

impl Names {
    fn declare(&mut self, name: String) {
        self.operands.insert(name, Operand { register: Some(self.registers), constant: 0 });
        self.registers += 1;
    }

    /// Reads `.b32 %r<4>` or `.f32 a, b`.
    fn declare_all(&mut self, declaration: &str) -> Option<()> {
        let (_, names) = declaration.trim().split_once(char::is_whitespace)?;
        for name in names.split(',').map(str::trim) {
            match name.strip_suffix('>').and_then(|name| name.split_once('<')) {
                Some((stem, count)) => {
                    (0..count.parse::<u16>().ok()?)
                        .for_each(|n| self.declare(format!("{stem}{n}")));
                }
                None => self.declare(name.into()),
            }
        }
        Some(())
    }

    fn operand(&self, text: &str, kind: Type) -> Option<Operand> {
        let text = text.trim();
        if let Some(address) = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')) {
            let (base, offset) = address.split_once('+').unwrap_or((address, "0"));
            let constant = offset.trim().parse::<i64>().ok()? as u64;
            return Some(Operand { constant, ..*self.operands.get(base.trim())? });
        }
        if let Some(&named) = self.operands.get(text) {
            return Some(named);
        }
        let constant = match (text.split_at_checked(2), kind) {
            (Some(("0x" | "0f" | "0F" | "0d" | "0D", hex)), _) => {
                u64::from_str_radix(hex, 16).ok()?
            }
            (_, Type::Float(_)) => kind.encode(text.parse().ok()?),
            _ => text.trim_end_matches('U').parse::<i128>().ok()? as u64,
        };
        Some(Operand { register: None, constant })
    }

    fn instruction(&self, mut text: &str) -> Option<Instruction> {
        let mut guard = None;
        if let Some(guarded) = text.strip_prefix('@') {
            let (predicate, rest) = guarded.split_once(char::is_whitespace)?;
            let register = self.operands.get(predicate.trim_start_matches('!'))?.register?;
            (guard, text) = (Some((register, !predicate.starts_with('!'))), rest.trim());
        }
        let (opcode, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
        let mut words = opcode.split('.');
        let name = words.next()?;
        let compare = if name == "setp" { comparison(words.next()?) } else { None };
        let kinds: Vec<_> =
            words.filter(|w| !MODIFIERS.contains(w)).map(kind).collect::<Option<_>>()?;
        let source = kinds.last().copied().unwrap_or(Type::Unsigned(64));
        let result = match source {
            Type::Signed(bits @ ..=32) if opcode.contains(".wide") => Type::Signed(bits * 2),
            Type::Unsigned(bits @ ..=32) if opcode.contains(".wide") => Type::Unsigned(bits * 2),
            _ => kinds.first().copied().unwrap_or(source),
        };
        let operation = match name {
            "ret" | "exit" => Operation::Return,
            "bra" => Operation::Branch,
            "mov" | "cvta" => Operation::Integer(|a, _, _| a),
            "ld" if opcode.contains(".param") => Operation::Integer(|a, _, _| a),
            "ld" => Operation::Load,
            "st" => Operation::Store,
            "cvt" => Operation::Convert,
            "selp" => Operation::Select,
            "setp" => Operation::Compare(compare?),
            _ => arithmetic(name, source)?,
        };
        let mut operands = [Operand::default(); 4];
        for (index, text) in rest.split(',').filter(|text| !text.trim().is_empty()).enumerate() {
            *operands.get_mut(index)? = self.operand(text, source)?;
        }
        Some(Instruction { guard, operation, types: [result, source], operands })
    }
}
