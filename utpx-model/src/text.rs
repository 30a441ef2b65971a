//! Escapes bytes from a traced process for printing. They may hold terminal control sequences, and
//! the terminal may be root's.

use std::fmt;

pub use crate::recorded::Raw;

impl fmt::Display for Raw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&plain(self))
    }
}

/// Truncates the text to `chars` characters, with an ellipsis if it had more.
pub fn cut(text: &str, chars: usize) -> String {
    match text.char_indices().nth(chars) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

/// Escapes the bytes as one line of printable text. Distinct inputs stay distinct.
pub fn plain(bytes: &[u8]) -> String {
    escape(bytes, &['\\'])
}

/// Escapes a message's control characters. Backslashes stay, so that nothing is escaped twice.
pub fn one_line(message: &str) -> String {
    escape(message.as_bytes(), &[])
}

/// Quotes the bytes as one word of a shell command.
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
    #[allow(clippy::disallowed_types)]
    fn a_shell_reads_each_quoted_word_back() {
        for word in [&b"./a.out"[..], b"", b"two words", b"it's $HOME", b"a\n'\\\xffb"] {
            let script = format!("printf %s {}", quote(word));
            let output = std::process::Command::new("bash").args(["-c", &script]).output().unwrap();
            assert_eq!(output.stdout, word, "{script}");
        }
    }
}
