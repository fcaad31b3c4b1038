//! Reads a pickle as plain data: nothing in it is ever looked up or called.
//!
//! Containers lie in one flat table and refer to each other by index. So a memo reference copies
//! nothing, a cycle is harmless, and neither reading nor dropping recurses.
//!
//! That is why this is not `serde-pickle`, which clones a value for each reference to it and
//! recurses. A snapshot's stacks share their frames, and a hostile file could double at each level.

use std::collections::HashSet;
use std::io::{self, BufRead, ErrorKind};
use std::rc::Rc;

use crate::error::Fault;
use crate::input::budget::{Budget, Room, refused};

const MAX_TEXT_BYTES: u64 = 1 << 20;
const MAX_OPEN_MARKS: usize = 128;
const MAX_STACK: usize = 1 << 24;
/// About what the heap adds to a small allocation.
const HEAP_OVERHEAD: usize = 32;
/// Picklers number the memo densely, so an index may pass the count of bytes read by only this.
const MAX_MEMO_GAP: usize = 1 << 16;

/// The opcodes that we both read and write.
pub(super) mod op {
    pub(crate) const PROTO: u8 = 0x80;
    pub(crate) const STOP: u8 = b'.';
    pub(crate) const MARK: u8 = b'(';
    pub(crate) const EMPTY_LIST: u8 = b']';
    pub(crate) const EMPTY_DICT: u8 = b'}';
    pub(crate) const APPENDS: u8 = b'e';
    pub(crate) const SETITEMS: u8 = b'u';
    pub(crate) const BININT: u8 = b'J';
    pub(crate) const LONG1: u8 = 0x8a;
    pub(crate) const TUPLE2: u8 = 0x86;
    pub(crate) const BINUNICODE: u8 = b'X';
    pub(crate) const BINGET: u8 = b'h';
    pub(crate) const LONG_BINGET: u8 = b'j';
    pub(crate) const LONG_BINPUT: u8 = b'r';
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Value {
    None,
    /// A float, a flag, bytes or a huge number: nothing that a snapshot's reader needs.
    Other,
    Small(i32),
    Number(u32),
    Text(u32),
    /// A list, a tuple or a set.
    List(u32),
    /// Its items are keys and values in turn.
    Dict(u32),
}

#[derive(Debug, Default)]
pub(super) struct Pickle {
    numbers: Vec<i128>,
    texts: Vec<Box<str>>,
    containers: Vec<Rc<Vec<Value>>>,
    /// The items of empty containers and of lists of dicts. Most of a snapshot is equal lists of frames.
    shared: HashSet<Rc<Vec<Value>>>,
}

impl Pickle {
    pub(super) fn add_number(&mut self, number: i128, budget: &Budget) -> io::Result<Value> {
        if let Ok(small) = number.try_into() {
            return Ok(Value::Small(small));
        }
        budget.push(&mut self.numbers, number)?;
        Ok(Value::Number(self.numbers.len() as u32 - 1))
    }

    pub(super) fn add_text(&mut self, text: &str, budget: &Budget) -> io::Result<Value> {
        budget.keep(HEAP_OVERHEAD + text.len())?;
        budget.push(&mut self.texts, text.into())?;
        Ok(Value::Text(self.texts.len() as u32 - 1))
    }

    pub(super) fn add_container(&mut self, items: &[Value], budget: &Budget) -> io::Result<u32> {
        let items = self.items(items, budget)?;
        // Charged like one with items of its own, since any later opcode may give it those.
        budget.keep(2 * HEAP_OVERHEAD)?;
        budget.push(&mut self.containers, items)?;
        Ok(self.containers.len() as u32 - 1)
    }

    fn items(&mut self, values: &[Value], budget: &Budget) -> io::Result<Rc<Vec<Value>>> {
        let mut items = Vec::new();
        items.try_reserve_exact(values.len()).map_err(refused)?;
        items.extend_from_slice(values);
        let may_repeat = values.len() < 1000 && values.iter().all(|v| matches!(v, Value::Dict(_)));
        if let Some(known) = may_repeat.then(|| self.shared.get(&items)).flatten() {
            return Ok(Rc::clone(known));
        }
        budget.keep(size_of_val(values))?;
        let items = Rc::new(items);
        self.shared.make_room(1)?;
        self.shared.extend(may_repeat.then(|| Rc::clone(&items)));
        Ok(items)
    }

    fn append(&mut self, index: usize, values: &[Value], budget: &Budget) -> io::Result<()> {
        if self.containers[index].is_empty() {
            self.containers[index] = self.items(values, budget)?;
        } else if !values.is_empty() {
            let items = &mut self.containers[index];
            let copied = if Rc::strong_count(items) > 1 { size_of_val(&items[..]) } else { 0 };
            budget.keep(copied + size_of_val(values))?;
            let items = Rc::make_mut(items);
            items.make_room(values.len())?;
            items.extend_from_slice(values);
        }
        Ok(())
    }

    /// Returns the tables and the outermost value.
    pub(super) fn read(input: impl BufRead, budget: &Budget) -> Result<(Self, Value), Fault> {
        let mut machine = Machine {
            input,
            pickle: Self::default(),
            stack: Vec::new(),
            marks: Vec::new(),
            memo: Vec::new(),
            budget,
            offset: 0,
        };
        let root = machine.run().map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => Fault::anywhere("the pickle is cut off"),
            _ => Fault::anywhere(format!("byte {}: {error}", machine.offset)),
        })?;
        // A gzip's checksum comes last.
        io::copy(&mut machine.input, &mut io::sink())?;
        Ok((machine.pickle, root))
    }

    pub(super) fn number(&self, value: Value) -> Option<i128> {
        match value {
            Value::Small(number) => Some(number.into()),
            Value::Number(index) => Some(self.numbers[index as usize]),
            // Some tools quote every number.
            Value::Text(_) => self.text(value).filter(|text| text.len() < 40)?.parse().ok(),
            _ => None,
        }
    }

    pub(super) fn text(&self, value: Value) -> Option<&str> {
        match value {
            Value::Text(index) => Some(&self.texts[index as usize]),
            _ => None,
        }
    }

    pub(super) fn list(&self, value: Value) -> Option<&[Value]> {
        match value {
            Value::List(index) => Some(&self.containers[index as usize]),
            _ => None,
        }
    }

    /// The dict at `value`. Its size is bounded, since each reference to it searches it anew.
    pub(super) fn record(&self, value: Value, what: &'static str) -> Result<Record<'_>, Fault> {
        const MAX_KEYS: usize = 128;
        let Value::Dict(index) = value else {
            return Err(Fault::anywhere(format!("not a memory snapshot: {what} is not a dict")));
        };
        let items = &self.containers[index as usize];
        if items.len() > 2 * MAX_KEYS {
            return Err(Fault::anywhere(format!("{what} passes the limit of {MAX_KEYS} keys")));
        }
        Ok(Record { pickle: self, items, what })
    }
}

/// A dict with text keys.
#[derive(Clone, Copy)]
pub(super) struct Record<'a> {
    pickle: &'a Pickle,
    items: &'a [Value],
    what: &'static str,
}

impl<'a> Record<'a> {
    pub(super) fn get(self, key: &str) -> Option<Value> {
        let pair = self.items.chunks_exact(2).rfind(|pair| self.pickle.text(pair[0]) == Some(key));
        pair.map(|pair| pair[1]).filter(|&value| value != Value::None)
    }

    pub(super) fn text(self, key: &str) -> &'a str {
        self.get(key).and_then(|value| self.pickle.text(value)).unwrap_or("")
    }

    pub(super) fn optional(self, key: &str) -> Result<Option<u64>, Fault> {
        let whole = |value| {
            let number = self.pickle.number(value).and_then(|number| number.try_into().ok());
            number.ok_or_else(|| {
                Fault::anywhere(format!(
                    "`{key}` of {} is not a whole number of 64 bits",
                    self.what
                ))
            })
        };
        self.get(key).map(whole).transpose()
    }

    pub(super) fn required(self, key: &str) -> Result<u64, Fault> {
        self.optional(key)?.ok_or_else(|| Fault::anywhere(format!("{} has no `{key}`", self.what)))
    }
}

struct Machine<'a, R> {
    input: R,
    pickle: Pickle,
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: Vec<Option<Value>>,
    budget: &'a Budget,
    offset: u64,
}

fn damaged(cause: &str) -> io::Error {
    io::Error::other(format!("the pickle is damaged: {cause}"))
}

fn beyond(limit: &str) -> io::Error {
    io::Error::other(format!("the pickle passes the limit of {limit}"))
}

impl<R: BufRead> Machine<'_, R> {
    fn run(&mut self) -> io::Result<Value> {
        loop {
            let opcode = self.unsigned(1)? as u8;
            self.budget.work(4);
            if opcode == op::STOP {
                return self.top();
            }
            if let Some(value) = self.execute(opcode)? {
                if self.stack.len() == MAX_STACK {
                    return Err(beyond("16 million pending values"));
                }
                self.stack.make_room(1)?;
                self.stack.push(value);
            }
        }
    }

    /// Carries out one opcode, and returns the value that it pushes.
    fn execute(&mut self, opcode: u8) -> io::Result<Option<Value>> {
        Ok(Some(match opcode {
            b'N' => Value::None,
            // NEWTRUE, NEWFALSE
            0x88 | 0x89 => Value::Other,
            // BINFLOAT
            b'G' => self.unsigned(8).map(|_| Value::Other)?,
            // BININT1, BININT2
            b'K' => Value::Small(self.unsigned(1)? as i32),
            b'M' => Value::Small(self.unsigned(2)? as i32),
            op::BININT => Value::Small(self.unsigned(4)? as i32),
            op::LONG1 => self.long(1)?,
            // LONG4
            0x8b => self.long(4)?,
            // SHORT_BINUNICODE, SHORT_BINSTRING; BINSTRING; BINUNICODE8
            0x8c | b'U' => self.text(1)?,
            op::BINUNICODE | b'T' => self.text(4)?,
            0x8d => self.text(8)?,
            // SHORT_BINBYTES; BINBYTES; BINBYTES8, BYTEARRAY8
            b'C' => self.bytes(1).map(|_| Value::Other)?,
            b'B' => self.bytes(4).map(|_| Value::Other)?,
            0x8e | 0x96 => self.bytes(8).map(|_| Value::Other)?,
            op::EMPTY_DICT => Value::Dict(self.container(self.stack.len())?),
            // EMPTY_TUPLE, EMPTY_SET
            op::EMPTY_LIST | b')' | 0x8f => Value::List(self.container(self.stack.len())?),
            // TUPLE1 to TUPLE3
            0x85..=0x87 => Value::List(self.container(self.last(usize::from(opcode - 0x84))?)?),
            // TUPLE, LIST, FROZENSET
            b't' | b'l' | 0x91 => {
                let from = self.mark()?;
                Value::List(self.container(from)?)
            }
            op::BINGET => self.memo_entry(1)?,
            op::LONG_BINGET => self.memo_entry(4)?,
            // DUP
            b'2' => self.top()?,
            _ => return self.rearrange(opcode).map(|()| None),
        }))
    }

    /// The opcodes that push nothing.
    fn rearrange(&mut self, opcode: u8) -> io::Result<()> {
        match opcode {
            op::PROTO => self.unsigned(1).map(drop),
            // FRAME
            0x95 => self.unsigned(8).map(drop),
            op::MARK if self.marks.len() == MAX_OPEN_MARKS => Err(beyond("128 levels of nesting")),
            op::MARK => {
                self.marks.push(self.stack.len());
                Ok(())
            }
            // APPEND, SETITEM
            b'a' => self.extend(self.last(1)?, false),
            b's' => self.extend(self.last(2)?, true),
            // ADDITEMS
            op::APPENDS | 0x90 | op::SETITEMS => {
                self.mark().and_then(|from| self.extend(from, opcode == op::SETITEMS))
            }
            // POP, POP_MARK
            b'0' => self.last(1).map(|from| self.stack.truncate(from)),
            b'1' => self.mark().map(|from| self.stack.truncate(from)),
            // BINPUT, MEMOIZE
            b'q' => self.unsigned(1).and_then(|index| self.remember(index as usize)),
            op::LONG_BINPUT => self.unsigned(4).and_then(|index| self.remember(index as usize)),
            0x94 => self.remember(self.memo.len()),
            // GLOBAL, STACK_GLOBAL, INST, OBJ, REDUCE, BUILD, NEWOBJ(_EX), EXT1 to 4, (BIN)PERSID
            b'c' | 0x93 | b'i' | b'o' | b'R' | b'b' | 0x81..=0x84 | 0x92 | b'P' | b'Q' => {
                Err(io::Error::other(
                    "refused: the pickle names a class or function, and a snapshot is plain data",
                ))
            }
            _ => Err(damaged(&format!("unknown opcode {opcode:#04x}"))),
        }
    }

    fn unsigned(&mut self, width: usize) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.input.read_exact(&mut bytes[..width])?;
        self.offset += width as u64;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Bytes that follow their length, which is `width` bytes wide.
    fn bytes(&mut self, width: usize) -> io::Result<Vec<u8>> {
        let length = self.unsigned(width)?;
        if length > MAX_TEXT_BYTES {
            return Err(beyond("1 MiB for one string"));
        }
        let mut bytes = vec![0; length as usize];
        self.input.read_exact(&mut bytes)?;
        self.offset += length;
        Ok(bytes)
    }

    fn long(&mut self, width: usize) -> io::Result<Value> {
        let bytes = self.bytes(width)?;
        let negative = bytes.last().is_some_and(|high| high & 0x80 != 0);
        let mut wide = [if negative { 0xff } else { 0 }; 16];
        let Some(low) = wide.get_mut(..bytes.len()) else { return Ok(Value::Other) };
        low.copy_from_slice(&bytes);
        self.pickle.add_number(i128::from_le_bytes(wide), self.budget)
    }

    fn text(&mut self, width: usize) -> io::Result<Value> {
        let bytes = self.bytes(width)?;
        self.pickle.add_text(&String::from_utf8_lossy(&bytes), self.budget)
    }

    /// Where the last `count` values start. They may not reach below an open mark.
    fn last(&self, count: usize) -> io::Result<usize> {
        let floor = self.marks.last().copied().unwrap_or(0);
        let from = self.stack.len().checked_sub(count).filter(|&from| from >= floor);
        from.ok_or_else(|| damaged("a value is missing"))
    }

    fn top(&self) -> io::Result<Value> {
        Ok(self.stack[self.last(1)?])
    }

    fn mark(&mut self) -> io::Result<usize> {
        self.marks.pop().ok_or_else(|| damaged("a mark is missing"))
    }

    /// Moves the stack's values from `from` on into a new container.
    fn container(&mut self, from: usize) -> io::Result<u32> {
        self.pickle.add_container(self.stack.drain(from..).as_slice(), self.budget)
    }

    /// Moves the stack's values from `from` on into the container beneath them.
    fn extend(&mut self, from: usize, pairs: bool) -> io::Result<()> {
        let count = self.stack.len() - from;
        let index = match self.stack[self.last(count + 1)?] {
            Value::List(index) if !pairs => index,
            Value::Dict(index) if pairs && count.is_multiple_of(2) => index,
            _ => return Err(damaged("items are added to a value that cannot hold them")),
        };
        self.pickle.append(index as usize, self.stack.drain(from..).as_slice(), self.budget)
    }

    fn remember(&mut self, index: usize) -> io::Result<()> {
        if let Some(gap) = index.checked_sub(self.memo.len()) {
            if index as u64 > self.offset + MAX_MEMO_GAP as u64 {
                return Err(damaged("a memo index is out of sequence"));
            }
            self.budget.keep((gap + 1) * size_of::<Value>())?;
            self.memo.make_room(gap + 1)?;
            self.memo.resize(index + 1, None);
        }
        self.memo[index] = Some(self.top()?);
        Ok(())
    }

    fn memo_entry(&mut self, width: usize) -> io::Result<Value> {
        let index = self.unsigned(width)? as usize;
        self.memo.get(index).copied().flatten().ok_or_else(|| damaged("a memo entry is missing"))
    }
}
