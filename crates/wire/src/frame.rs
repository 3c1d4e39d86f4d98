//! Frames on a byte stream: a little-endian `u32` length, then one protobuf message.

use std::io::{self, Read, Write};

use prost::Message;

use crate::session::Response;

/// The size of the length prefix.
pub const HEADER: usize = 4;
/// The most memory that one forwarded call may carry, each way.
pub const MAX_PAYLOAD: usize = 64 << 20;
/// The longest frame of a session.
pub const MAX_FRAME: usize = MAX_PAYLOAD + (16 << 20);
/// The longest frame anywhere else.
pub const MAX_SMALL_FRAME: usize = 1 << 20;

/// Why a frame could not be read.
#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    #[error("the connection was closed")]
    Closed,
    #[error("received invalid data: a message of {len} bytes exceeds the limit of {limit}")]
    TooLong { len: usize, limit: usize },
    #[error("received invalid data: {0}")]
    Malformed(#[from] prost::DecodeError),
    #[error("received invalid data: a message is malformed or has too many fields")]
    TooManyFields,
    #[error(transparent)]
    Io(io::Error),
}

impl From<io::Error> for FrameError {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        match error.kind() {
            UnexpectedEof | ConnectionReset | BrokenPipe => Self::Closed,
            _ => Self::Io(error),
        }
    }
}

/// A message with its length prefix.
pub fn encode(message: &impl Message) -> Vec<u8> {
    let len = message.encoded_len();
    let mut bytes = Vec::with_capacity(HEADER + len);
    bytes.extend((len as u32).to_le_bytes());
    message.encode(&mut bytes).expect("a Vec grows as needed");
    bytes
}

/// The length that a prefix announces, if it is within `limit`.
pub fn body_len(header: [u8; HEADER], limit: usize) -> Result<usize, FrameError> {
    match u32::from_le_bytes(header) as usize {
        len if len > limit => Err(FrameError::TooLong { len, limit }),
        len => Ok(len),
    }
}

/// Writes one frame.
pub fn write(mut stream: impl Write, message: &impl Message) -> io::Result<()> {
    stream.write_all(&encode(message))
}

/// Reads one frame, and nothing beyond it.
pub fn read<M: Message + Default>(mut stream: impl Read, limit: usize) -> Result<M, FrameError> {
    let mut header = [0; HEADER];
    stream.read_exact(&mut header)?;
    read_body(stream, header, limit)
}

/// Reads the rest of a frame whose prefix has been read.
pub fn read_body<M: Message + Default>(
    mut stream: impl Read,
    header: [u8; HEADER],
    limit: usize,
) -> Result<M, FrameError> {
    Ok(M::decode(body(&mut stream, header, limit)?.as_slice())?)
}

fn body(mut stream: impl Read, header: [u8; HEADER], limit: usize) -> Result<Vec<u8>, FrameError> {
    let mut body = vec![0; body_len(header, limit)?];
    stream.read_exact(&mut body)?;
    Ok(body)
}

impl Response {
    /// The frame in two parts, so that the data of a long last patch is not copied.
    pub fn into_frame(mut self) -> [Vec<u8>; 2] {
        const DATA_OF_PATCH: u32 = 3;
        const PATCHES: u32 = 3;
        let Some(mut patch) = self.patches.pop_if(|patch| patch.data.len() >= 4096) else {
            return [encode(&self), Vec::new()];
        };
        let data = std::mem::take(&mut patch.data);
        let append_field_start = |bytes: &mut Vec<u8>, tag, len: usize| {
            prost::encoding::encode_key(tag, prost::encoding::WireType::LengthDelimited, bytes);
            prost::encoding::encode_varint(len as u64, bytes);
        };
        let (mut start, mut patch) = (encode(&self), patch.encode_to_vec());
        append_field_start(&mut patch, DATA_OF_PATCH, data.len());
        append_field_start(&mut start, PATCHES, patch.len() + data.len());
        start.extend(patch);
        let len = (start.len() - HEADER + data.len()) as u32;
        start[..HEADER].copy_from_slice(&len.to_le_bytes());
        [start, data]
    }

    /// Like [`read`], but counts the fields first, because an empty submessage takes two bytes
    /// on the wire and about a hundred once decoded.
    pub fn read_untrusted(mut stream: impl Read, limit: usize) -> Result<Self, FrameError> {
        const PULLED: u64 = 7;
        let mut header = [0; HEADER];
        stream.read_exact(&mut header)?;
        let (body, mut budget) = (body(stream, header, limit)?, 250_000);
        count_fields(&body, Some(PULLED), &mut budget).ok_or(FrameError::TooManyFields)?;
        Ok(Self::decode(body.as_slice())?)
    }
}

/// Subtracts one from `budget` for each field of a message, and of its submessage number `nested`.
fn count_fields(mut bytes: &[u8], nested: Option<u64>, budget: &mut u32) -> Option<()> {
    let varint = |bytes: &mut &[u8]| prost::decode_length_delimiter(bytes).ok();
    while !bytes.is_empty() {
        *budget = budget.checked_sub(1)?;
        let key = varint(&mut bytes)? as u64;
        let len = match key & 7 {
            0 => varint(&mut bytes).and(Some(0))?,
            1 => 8,
            2 => varint(&mut bytes)?,
            5 => 4,
            _ => return None,
        };
        let field = bytes.split_off(..len)?;
        if nested == Some(key >> 3) {
            count_fields(field, None, budget)?;
        }
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::{Changes, Ready, Span};

    #[test]
    fn a_frame_in_two_parts_is_the_same_response() {
        for len in [1, 70_000] {
            let patch = |block| crate::session::Patch { block, offset: 9, data: vec![7; len] };
            let patches = vec![patch(0), patch(1)];
            let response = Response { result: -3, more: true, patches, ..Response::default() };
            let bytes = response.clone().into_frame().concat();
            assert_eq!(Response::read_untrusted(&bytes[..], MAX_FRAME).unwrap(), response);
        }
    }

    #[test]
    fn frames_are_read_one_at_a_time() {
        let (a, b) = (Ready { tokens: vec![1, 2], check_clock: true }, Ready::default());
        let bytes = [encode(&a), encode(&b)].concat();
        let mut stream = bytes.as_slice();
        assert_eq!(read::<Ready>(&mut stream, 99).unwrap(), a);
        assert_eq!(read::<Ready>(&mut stream, 99).unwrap(), b);
        assert!(matches!(read::<Ready>(&mut stream, 99), Err(FrameError::Closed)));
    }

    #[test]
    fn a_response_with_too_many_fields_is_rejected() {
        let with_spans = |count| {
            let changes =
                Changes { spans: vec![Span::default(); count], ..Changes::for_mapping(1) };
            encode(&Response { result: -2, pulled: vec![changes], ..Response::default() })
        };
        assert_eq!(Response::read_untrusted(&*with_spans(9), MAX_FRAME).unwrap().result, -2);
        let refused = Response::read_untrusted(&*with_spans(300_000), MAX_FRAME);
        assert!(matches!(refused, Err(FrameError::TooManyFields)));
    }

    #[test]
    fn an_oversized_frame_is_refused_before_it_is_read() {
        let error = read::<Ready>([0xff; 4].as_slice(), 99).unwrap_err();
        assert!(matches!(error, FrameError::TooLong { limit: 99, .. }));
    }
}
