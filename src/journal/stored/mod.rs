//! The journal's own types. Each is written out here field by field, so a change to the model does
//! not compile until somebody has decided what it means for stored bytes. A field that the model
//! renames keeps its stored name with `#[serde(rename)]`.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    num::NonZeroU32,
    sync::Arc,
};

use jiff::Timestamp;
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    change::Lifecycle,
    model::{
        Admin, Agent, Argv, Cause, ChangeId, Closure, Field, FleetName, Footprint, Glob, Guard, HolderRole,
        Hook, Host, Identity, JobKind, NodeName, Outcome, Period, ProxyName, Release, Role, RollKind,
        RowFilter, RowId, RunEnd, ServerName, Socket, StepKind, StepNo, StepState, TableKind, Title,
        TrafficShare, Via, WaveSizes, Weight, Zone,
    },
};

pub trait Stored {
    type Form: Serialize + DeserializeOwned;
    fn store(self) -> Self::Form;
    fn load(form: Self::Form) -> Self;
}

pub type Form<T> = <T as Stored>::Form;

/// Numbers, and values that are stored as users type them.
macro_rules! as_they_are {
    ($($type:ty),+) => {$(
        impl Stored for $type {
            type Form = Self;
            fn store(self) -> Self { self }
            fn load(form: Self) -> Self { form }
        }
    )+};
}

as_they_are!(bool, u8, u16, u32, u64, i32, usize, NonZeroU32, String, IpAddr, SocketAddr, Timestamp, StepNo);
as_they_are!(ChangeId, FleetName, Host, NodeName, ProxyName, Role, RowId, ServerName, Zone, Socket, Argv);
as_they_are!(Period, WaveSizes, Weight, Glob, RowFilter, Admin, Agent, Field, Lifecycle, StepKind, Guard);
as_they_are!(Title, StepState, Identity, Footprint, TrafficShare, TableKind);
as_they_are!(Cause, Closure, Outcome, HolderRole, Hook, Via, JobKind, RollKind, RunEnd, Release);

macro_rules! stored_struct {
    ($($name:ident { $($(#[$meta:meta])* $field:ident: $type:ty),+ $(,)? })+) => {$(
        const _: () = {
            #[derive(serde::Serialize, serde::Deserialize)]
            pub struct Fields { $($(#[$meta])* $field: super::Form<$type>),+ }

            impl super::Stored for $name {
                type Form = Fields;
                fn store(self) -> Fields { Fields { $($field: super::Stored::store(self.$field)),+ } }
                fn load(form: Fields) -> Self { Self { $($field: super::Stored::load(form.$field)),+ } }
            }
        };
    )+};
}

macro_rules! stored_enum {
    ($($(#[$tag:meta])* $name:ident {
        $($variant:ident $(($inner:ident: $of:ty))? $({ $($(#[$meta:meta])* $field:ident: $type:ty),+ $(,)? })?),+ $(,)?
    })+) => {$(
        const _: () = {
            #[derive(serde::Serialize, serde::Deserialize)]
            #[serde(rename_all = "snake_case")]
            $(#[$tag])*
            pub enum Variants { $($variant $((super::Form<$of>))? $({ $($(#[$meta])* $field: super::Form<$type>),+ })?),+ }

            impl super::Stored for $name {
                type Form = Variants;
                fn store(self) -> Variants {
                    match self {$(
                        Self::$variant $(($inner))? $({ $($field),+ })? =>
                            Variants::$variant $((super::Stored::store($inner)))? $({ $($field: super::Stored::store($field)),+ })?
                    ),+}
                }
                fn load(form: Variants) -> Self {
                    match form {$(
                        Variants::$variant $(($inner))? $({ $($field),+ })? =>
                            Self::$variant $((super::Stored::load($inner)))? $({ $($field: super::Stored::load($field)),+ })?
                    ),+}
                }
            }
        };
    )+};
}

mod change;
mod records;

/// Implements the trait for a type that only contains others.
macro_rules! container {
    (<$($generics:ident $(: $bound:path)?),+> $type:ty => $form:ty, |$it:ident, $convert:ident| $body:expr) => {
        impl<$($generics: Stored $(+ $bound)?),+> Stored for $type {
            type Form = $form;
            fn store(self) -> $form { let ($it, $convert) = (self, Stored::store); $body }
            fn load($it: $form) -> Self { let $convert = Stored::load; $body }
        }
    };
}

container!(<T> Option<T> => Option<Form<T>>, |it, convert| it.map(convert));
container!(<T> Vec<T> => Vec<Form<T>>, |it, convert| it.into_iter().map(convert).collect());
container!(<T: Ord> BTreeSet<T> => Vec<Form<T>>, |it, convert| it.into_iter().map(convert).collect());
container!(<T> Box<T> => Box<Form<T>>, |it, convert| Box::new(convert(*it)));

impl<T: Stored + Clone> Stored for Arc<T> {
    type Form = Form<T>;
    fn store(self) -> Form<T> {
        Arc::unwrap_or_clone(self).store()
    }
    fn load(form: Form<T>) -> Self {
        Arc::new(T::load(form))
    }
}

impl<A: Stored, B: Stored> Stored for (A, B) {
    type Form = (Form<A>, Form<B>);
    fn store(self) -> Self::Form {
        (self.0.store(), self.1.store())
    }
    fn load((a, b): Self::Form) -> Self {
        (A::load(a), B::load(b))
    }
}

impl<K: Ord + Serialize + DeserializeOwned, V: Stored> Stored for BTreeMap<K, V> {
    type Form = BTreeMap<K, Form<V>>;
    fn store(self) -> Self::Form {
        self.into_iter().map(|(key, value)| (key, value.store())).collect()
    }
    fn load(form: Self::Form) -> Self {
        form.into_iter().map(|(key, value)| (key, V::load(value))).collect()
    }
}
