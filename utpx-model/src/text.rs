//! Makes bytes from a traced process safe to print. They may hold anything, and the terminal may
//! be root's.

use std::fmt;
use std::rc::Rc;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// Bytes from a traced process or a recording. They are shown, and put in JSON, as [`plain`] text.
/// A binary format keeps them as they are.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Raw(Rc<[u8]>);

impl Raw {
    pub fn new(bytes: impl AsRef<[u8]>) -> Self {
        Self(bytes.as_ref().into())
    }
}

impl std::ops::Deref for Raw {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Display for Raw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&plain(self))
    }
}

impl Serialize for Raw {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        if out.is_human_readable() { out.collect_str(self) } else { out.serialize_bytes(self) }
    }
}

impl<'de> Deserialize<'de> for Raw {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Bytes;
        impl de::Visitor<'_> for Bytes {
            type Value = Raw;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("bytes")
            }

            fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Raw, E> {
                Ok(Raw::new(bytes))
            }
        }
        input.deserialize_bytes(Bytes)
    }
}

/// At most `chars` characters of the text, and dots if it had more.
pub fn cut(text: &str, chars: usize) -> String {
    match text.char_indices().nth(chars) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

/// The bytes as one line of visible text. Distinct inputs stay distinct.
pub fn plain(bytes: &[u8]) -> String {
    escape(bytes, &['\\'])
}

/// A message with its control characters escaped, and escapes that it already has left alone.
pub fn one_line(message: &str) -> String {
    escape(message.as_bytes(), &[])
}

/// The bytes as one word of a shell command.
pub fn quote(bytes: &[u8]) -> String {
    let is_bare = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-+=:,./@%".contains(byte);
    match str::from_utf8(bytes) {
        Ok(word) if !word.is_empty() && bytes.iter().all(is_bare) => word.to_owned(),
        Ok(word) if !word.contains(is_hidden) => format!("'{}'", word.replace('\'', r"'\''")),
        _ => format!("$'{}'", escape(bytes, &['\\', '\''])),
    }
}

pub fn command_line(words: &[Raw]) -> String {
    words.iter().map(|word| quote(word)).collect::<Vec<_>>().join(" ")
}

fn escape(bytes: &[u8], also: &[char]) -> String {
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!(r"\x{byte:02x}")).collect::<String>();
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            if is_hidden(c) {
                text += &hex(c.encode_utf8(&mut [0; 4]).as_bytes());
            } else {
                text.extend(also.contains(&c).then_some('\\'));
                text.push(c);
            }
        }
        text += &hex(chunk.invalid());
    }
    text
}

/// Control characters, those that break a line or reorder it, and those that XML forbids.
fn is_hidden(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}')
        || matches!(c, '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn controls_and_invalid_bytes_become_visible() {
        assert_eq!(plain(b"a\n\x1b[2J\xff\\x0a"), r"a\x0a\x1b[2J\xff\\x0a");
        assert_eq!(plain("é\u{9b}\u{202e}\"".as_bytes()), r#"é\xc2\x9b\xe2\x80\xae""#);
    }

    #[test]
    fn a_shell_reads_each_quoted_word_back() {
        for word in [&b"./a.out"[..], b"", b"two words", b"it's $HOME", b"a\n'\\\xffb"] {
            let script = format!("printf %s {}", quote(word));
            let output = std::process::Command::new("bash").args(["-c", &script]).output().unwrap();
            assert_eq!(output.stdout, word, "{script}");
        }
    }
}
