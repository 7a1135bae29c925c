//! Macros for types that users and the journal spell as text.

/// Serializes through `Display` and deserializes through `FromStr`, so stored values are
/// validated exactly like typed ones.
macro_rules! serde_as_text {
    ($type:ty) => {
        $crate::model::serde_as_text!($type, {"type": "string"});
    };
    ($type:ty, $schema:tt) => {
        impl schemars::JsonSchema for $type {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }
            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                out.collect_str(self)
            }
        }
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                let text = String::deserialize(input)?;
                text.trim().parse().map_err(serde::de::Error::custom)
            }
        }
    };
}

/// An enum of fixed words, read in any letter case.
macro_rules! keyword {
    ($(#[$meta:meta])* $name:ident { $($(#[$inner:meta])* $variant:ident = $word:literal),+ $(,)? }) => {
        $(#[$meta])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display, strum::EnumString, strum::IntoStaticStr)]
        #[strum(ascii_case_insensitive, parse_err_ty = $crate::model::Invalid, parse_err_fn = $name::unknown)]
        pub enum $name { $($(#[$inner])* #[strum(serialize = $word)] $variant),+ }

        impl $name {
            fn unknown(text: &str) -> $crate::model::Invalid {
                let words = [$($word),+];
                let hint = $crate::model::text::did_you_mean(text, words);
                $crate::model::Invalid(format!("{text:?} is not one of {}{hint}", words.join(", ")))
            }
        }
        $crate::model::serde_as_text!($name, {"type": "string", "enum": [$($word),+]});
    };
}

pub(crate) use {keyword, serde_as_text};
