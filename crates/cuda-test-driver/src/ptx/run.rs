//! Runs a kernel, one thread after another.

use std::rc::Rc;

use super::{Instruction, Kernel, Operation, Type, from_bytes};
use crate::driver::Driver;
use crate::memory::User;
use crate::status::{Result, require};

pub(crate) struct Launch {
    pub(crate) kernel: Rc<Kernel>,
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    pub(crate) arguments: Vec<u64>,
}

fn indices([x, y, z]: [u32; 3]) -> impl Iterator<Item = [u32; 3]> {
    (0..z).flat_map(move |k| (0..y).flat_map(move |j| (0..x).map(move |i| [i, j, k])))
}

impl Launch {
    pub(crate) fn run(&self, driver: &mut Driver, user: User) -> Result {
        let mut registers = Vec::new();
        for block in indices(self.grid) {
            for thread in indices(self.block) {
                let special = [thread, self.block, block, self.grid];
                registers.clear();
                registers.extend(special.as_flattened().iter().map(|&value| u64::from(value)));
                registers.extend(&self.arguments);
                registers.resize(self.kernel.registers, 0);
                self.run_thread(driver, user, &mut registers)?;
            }
        }
        Ok(())
    }

    fn run_thread(&self, driver: &mut Driver, user: User, registers: &mut [u64]) -> Result {
        let mut next = 0;
        while let Some(instruction) = self.kernel.code.get(next) {
            let &Instruction { guard, operation, types: [result, source], operands } = instruction;
            next += 1;
            if guard.is_some_and(|(register, wanted)| (registers[register] != 0) != wanted) {
                continue;
            }
            let [first, a, b, c] = operands.map(|operand| {
                operand.register.map_or(0, |at| registers[at]).wrapping_add(operand.constant)
            });
            let size = u64::from(source.bits() / 8);
            let is_float = |kind| matches!(kind, Type::Float(_));
            let value = match operation {
                Operation::Return => break,
                Operation::Branch => {
                    next = first as usize;
                    continue;
                }
                Operation::Store => {
                    driver.write(user, aligned(first, size)?, &a.to_le_bytes()[..size as usize])?;
                    continue;
                }
                Operation::Load => from_bytes(&driver.read(user, aligned(a, size)?, size)?),
                Operation::Convert if is_float(result) || is_float(source) => {
                    result.encode(source.float(a))
                }
                Operation::Convert => source.integer(a) as u64,
                Operation::Compare(holds) => {
                    let order = if is_float(source) {
                        source.float(a).partial_cmp(&source.float(b))
                    } else {
                        Some(source.integer(a).cmp(&source.integer(b)))
                    };
                    order.is_some_and(|order| holds[(order as i8 + 1) as usize]).into()
                }
                Operation::Select => [b, a][usize::from(c != 0)],
                Operation::Integer(apply) => {
                    apply(source.integer(a), source.integer(b), result.integer(c)) as u64
                }
                Operation::Float(apply) => {
                    result.encode(apply(source.float(a), source.float(b), source.float(c)))
                }
            };
            if let Some(target) = operands[0].register {
                registers[target] = result.integer(value) as u64;
            }
        }
        Ok(())
    }
}

fn aligned(address: u64, size: u64) -> Result<u64> {
    require!(address.is_multiple_of(size), INVALID_VALUE, "{address:#x} is not {size}-aligned");
    Ok(address)
}
