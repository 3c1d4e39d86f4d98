//! The little of XDR (RFC 4506) that our calls need.

use crate::{Error, Result};

#[derive(Default)]
pub struct Encoder(pub Vec<u8>);

impl Encoder {
    pub fn word(self, word: u32) -> Self {
        self.fixed(&word.to_be_bytes())
    }

    pub fn fixed(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    pub fn bytes(self, bytes: impl AsRef<[u8]>) -> Self {
        self.word(bytes.as_ref().len() as u32).fixed(bytes.as_ref())
    }

    /// libvirt's typed parameters, all of them strings.
    pub fn parameters(self, all: &[(&str, &str)]) -> Self {
        const STRING: u32 = 7;
        let add = |out: Self, (key, value): &(&str, &str)| out.bytes(key).word(STRING).bytes(value);
        all.iter().fold(self.word(all.len() as u32), add)
    }
}

pub struct Decoder {
    bytes: Vec<u8>,
    at: usize,
}

impl Decoder {
    pub fn new(bytes: Vec<u8>) -> Self {
        Self { bytes, at: 0 }
    }

    fn take(&mut self, len: usize) -> Result<&[u8]> {
        let taken = self.bytes.get(self.at..self.at + len).ok_or(Error::MalformedReply)?;
        self.at += len.next_multiple_of(4);
        Ok(taken)
    }

    pub fn fixed<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.take(N)?.try_into().map_err(|_| Error::MalformedReply)
    }

    pub fn word(&mut self) -> Result<u32> {
        self.fixed().map(u32::from_be_bytes)
    }

    pub fn bytes(&mut self) -> Result<Vec<u8>> {
        let len = self.word()?;
        self.take(len as usize).map(Into::into)
    }

    pub fn text(&mut self) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.bytes()?).into())
    }

    /// An optional string, which is returned as empty if absent.
    pub fn optional_text(&mut self) -> Result<String> {
        if self.word()? == 0 { Ok(String::new()) } else { self.text() }
    }
}
