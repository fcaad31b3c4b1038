//! What importer and exporter say. Each question gets one answer, with its serial number.
//!
//! Descriptors are asked for a batch at a time, since those in a socket count against their
//! sender's limit.

use millpond_alloc_core::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Question {
    /// For a lease, which this question's serial names. The answer is a kind of memory, the size
    /// of its handles, and the offset and size of the bytes in those.
    Open {
        secret: u128,
    },
    /// For a batch of descriptors. The answer is their sizes.
    Parts {
        lease: u64,
        first: u64,
    },
    Close {
        lease: u64,
    },
}

pub(super) type Answer = Result<Vec<u64>, Error>;

impl Question {
    pub(super) fn encode(self, serial: u64) -> Vec<u8> {
        bytemuck::bytes_of(&match self {
            Self::Open { secret } => [serial, 0, (secret >> 64) as u64, secret as u64],
            Self::Parts { lease, first } => [serial, 1, lease, first],
            Self::Close { lease } => [serial, 2, lease, 0],
        })
        .into()
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<(u64, Self)> {
        let [serial, verb, a, b]: [u64; 4] = bytemuck::try_pod_read_unaligned(bytes).ok()?;
        let question = match verb {
            0 => Self::Open { secret: u128::from(a) << 64 | u128::from(b) },
            1 => Self::Parts { lease: a, first: b },
            2 => Self::Close { lease: a },
            _ => return None,
        };
        Some((serial, question))
    }
}

pub(super) fn encode(serial: u64, answer: &Answer) -> Vec<u8> {
    let (status, body) = match answer {
        Ok(words) => (0, bytemuck::cast_slice(words).to_vec()),
        Err(Error::Invalid(why)) => (1, why.clone().into_bytes()),
        Err(Error::Paused) => (2, "the block's pool is paused in the exporter".into()),
        Err(error) => (2, format!("the exporter failed: {error}").into_bytes()),
    };
    [bytemuck::bytes_of(&[serial, status]), &body].concat()
}

pub(super) fn decode(bytes: &[u8]) -> Option<(u64, Answer)> {
    let (head, body) = bytes.split_at_checked(size_of::<[u64; 2]>())?;
    let [serial, status]: [u64; 2] = bytemuck::pod_read_unaligned(head);
    let answer = match status {
        0 => Ok(body.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word)).collect()),
        1 => Err(Error::Invalid(String::from_utf8_lossy(body).into())),
        _ => Err(Error::Unavailable(String::from_utf8_lossy(body).into())),
    };
    Some((serial, answer))
}
