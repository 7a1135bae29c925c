//! A program and its arguments, which no shell reads.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, de};

/// Never empty.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, schemars::JsonSchema)]
pub struct Argv(#[schemars(length(min = 1))] Vec<String>);

impl Argv {
    pub fn program(&self) -> &str {
        &self.0[0]
    }

    pub fn arguments(&self) -> &[String] {
        &self.0[1..]
    }

    pub fn words(&self) -> &[String] {
        &self.0
    }

    pub fn map(&self, word: impl FnMut(&String) -> String) -> Self {
        Self(self.0.iter().map(word).collect())
    }

    /// With `words` before the first `--`, or else at the end.
    pub fn with_options(mut self, words: Vec<String>) -> Self {
        let at = self.0.iter().skip(1).position(|word| word == "--").map_or(self.0.len(), |at| at + 1);
        self.0.splice(at..at, words);
        self
    }

    /// With the program at the place that `place` gives, if it is named by a path.
    pub fn placed(mut self, place: impl FnOnce(&str) -> String) -> Self {
        if self.program().contains('/') {
            self.0[0] = place(self.program());
        }
        self
    }
}

impl<'de> Deserialize<'de> for Argv {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_seq(Words)
    }
}

struct Words;

impl<'de> de::Visitor<'de> for Words {
    type Value = Argv;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"a list of words, as in ["program", "argument"]"#)
    }

    /// The line is not repeated, since it may hold a secret.
    fn visit_str<E: de::Error>(self, _: &str) -> Result<Argv, E> {
        Err(E::invalid_type(de::Unexpected::Other("a shell line"), &self))
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, words: A) -> Result<Argv, A::Error> {
        let mut words = Vec::<String>::deserialize(de::value::SeqAccessDeserializer::new(words))?;
        match words.first_mut().filter(|program| !program.trim().is_empty()) {
            Some(program) => *program = program.trim().into(),
            None => return Err(de::Error::custom("the command names no program")),
        }
        Ok(Argv(words))
    }
}
