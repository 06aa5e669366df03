//! JSON with its numbers as written. Parsed into floats, two large ids could become one.

use std::{borrow::Cow, collections::HashMap, ops::Range};

use serde_json::value::RawValue;

use super::{Problem, sources::Value};

const MAX_DEPTH: usize = 128;
/// A longer object is replaced by its digest, so that nesting does not multiply the copying.
const MAX_INLINE_OBJECT: usize = 1024;

/// Text that `serde_json` has found to be valid.
#[derive(Clone, Copy)]
pub(super) struct Document<'a>(&'a str);

impl<'a> Document<'a> {
    pub(super) fn parse(body: &'a [u8]) -> Result<Self, Problem> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        match serde_json::from_slice::<&RawValue>(body) {
            Ok(value) => Ok(Self(value.get())),
            Err(error) => {
                Err(Problem::Malformed(format!("The body is not valid JSON: {error}.").into()))
            }
        }
    }

    /// A string's content, or any other value's text. `null` counts as absent.
    pub(super) fn find(self, pointer: &str) -> Option<Value<'a>> {
        let text = pointer.split('/').skip(1).try_fold(self.0, |text, step| {
            let step = step.replace("~1", "/").replace("~0", "~");
            let child: &RawValue = if text.starts_with('[') {
                serde_json::from_str::<Vec<&RawValue>>(text)
                    .ok()?
                    .get(step.parse::<usize>().ok()?)?
            } else {
                serde_json::from_str::<HashMap<String, _>>(text).ok()?.remove(&step)?
            };
            Some(child.get())
        })?;
        match serde_json::from_str::<Option<String>>(text) {
            Ok(string) => string.map(|string| string.into_bytes().into()),
            Err(_) => Some(text.as_bytes().into()),
        }
    }

    /// Bytes that are equal for documents that differ only in member order, spacing and escapes.
    pub(super) fn canonical(self) -> Result<Vec<u8>, Problem> {
        let text = self.0.as_bytes();
        let mut writer = Canonical { out: Vec::with_capacity(text.len()), ..Canonical::default() };
        let mut at = 0;
        while let Some(&byte) = text.get(at) {
            match byte {
                b'"' => {
                    let end = string_end(text, at);
                    writer.string(&text[at..end]);
                    at = end;
                    continue;
                }
                b' ' | b'\t' | b'\r' | b'\n' => {}
                b'{' | b'[' if writer.open.len() == MAX_DEPTH => {
                    let cause = format!("The JSON body nests deeper than {MAX_DEPTH} levels.");
                    return Err(Problem::Malformed(cause.into()));
                }
                _ => writer.punctuation_or_literal(byte),
            }
            at += 1;
        }
        Ok(writer.out)
    }
}

/// Just past the quote that closes the string which opens at `start`.
fn string_end(text: &[u8], start: usize) -> usize {
    let mut at = start + 1;
    while let Some(offset) = text.get(at..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
        if text[at + offset] == b'"' {
            return at + offset + 1;
        }
        at += offset + 2;
    }
    text.len()
}

#[derive(Default)]
struct Canonical {
    out: Vec<u8>,
    /// For each open container: if it is an object, where it starts in `out` and in `members`.
    open: Vec<Option<(usize, usize)>>,
    members: Vec<Member>,
    scratch: Vec<u8>,
}

/// A member's place in the output, with its trailing comma.
struct Member {
    whole: Range<usize>,
    key_end: usize,
}

impl Canonical {
    fn string(&mut self, literal: &[u8]) {
        let respell = || serde_json::to_vec(&serde_json::from_slice::<String>(literal).ok()?).ok();
        let respelt = literal.contains(&b'\\').then(respell).flatten();
        let start = self.out.len();
        let is_key = matches!(self.open.last(), Some(Some(_))) && self.out.last() != Some(&b':');
        self.out.extend_from_slice(&respelt.map_or(Cow::from(literal), Cow::from));
        if is_key {
            self.members.push(Member { whole: start..start, key_end: self.out.len() });
        }
    }

    fn punctuation_or_literal(&mut self, byte: u8) {
        match (byte, self.open.last().copied().flatten()) {
            (b',' | b'}', Some((start, first_member))) => {
                self.out.push(b',');
                if let Some(member) = self.members[first_member..].last_mut() {
                    member.whole.end = self.out.len();
                }
                if byte == b'}' {
                    self.close_object(start, first_member);
                }
                return;
            }
            (b'{', _) => self.open.push(Some((self.out.len(), self.members.len()))),
            (b'[', _) => self.open.push(None),
            (b']', _) => drop(self.open.pop()),
            _ => {}
        }
        self.out.push(byte);
    }

    fn close_object(&mut self, start: usize, first_member: usize) {
        let Self { out, members, scratch, open } = self;
        open.pop();
        // A stable sort: among repeated keys the order decides which one an app sees.
        members[first_member..].sort_by_key(|member| &out[member.whole.start..member.key_end]);
        scratch.clear();
        members
            .drain(first_member..)
            .for_each(|member| scratch.extend_from_slice(&out[member.whole]));
        out.truncate(start);
        if scratch.len() > MAX_INLINE_OBJECT {
            out.push(b'#');
            out.extend(blake3::hash(scratch).as_bytes());
        } else {
            out.push(b'{');
            out.extend_from_slice(scratch);
        }
        out.push(b'}');
    }
}
