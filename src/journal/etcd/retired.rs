//! A retired change's keys leave `index/`, which every command lists, for one value under `retired/`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    Etcd,
    api::{self, Pair},
};
use crate::journal::{Key, Listing, StoreError};

/// The values of its keys in `index/`, by the last part of their names.
pub type Leaves = BTreeMap<String, String>;

/// Beside them, the revision of its last record.
pub const RECENCY: &str = "recency";

pub fn leaves(retired: &Pair) -> Leaves {
    serde_json::from_slice(&retired.value).unwrap_or_default()
}

impl Etcd {
    /// By the id first, which is all that a command line has.
    pub(super) fn retired(&self, key: &Key) -> String {
        format!("{}/retired/{}/{}", self.prefix, key.id, key.fleet)
    }

    pub(super) async fn move_to_retired(&self, key: &Key, listing: &Listing) -> Result<(), StoreError> {
        let (folder, place) = (self.index(key, ""), self.retired(key));
        let [retired, index] =
            self.api.read([api::get(&place), api::get_under(&folder)]).await?.map(|it| api::pairs(&it));
        let mut all = retired.first().map(leaves).unwrap_or_default();
        all.extend(
            index.iter().map(|it| (it.key[folder.len()..].into(), String::from_utf8_lossy(&it.value).into())),
        );
        all.entry(RECENCY.into()).or_insert(listing.recency.to_string());
        let compare = [
            api::unchanged(&self.index(key, "head"), listing.stamp),
            api::unchanged(&self.index(key, "owner"), 0),
            api::unchanged(&place, retired.first().map_or(0, |it| it.revision)),
        ];
        let moves = [api::put(&place, json!(all).to_string(), 0), api::delete_under(&folder)];
        self.api.transact(&compare, &moves, &[]).await.map(drop)
    }

    /// The steps that put it back. What an older hafleet has written to `index/` since then stands.
    pub(super) fn revival(&self, key: &Key, retired: &Pair, has_a_head: bool) -> Vec<Value> {
        let leaves = leaves(retired).into_iter().filter(|(leaf, _)| leaf != RECENCY && !has_a_head);
        let puts = leaves.map(|(leaf, value)| api::put(&self.index(key, &leaf), value, 0));
        puts.chain([api::delete(&retired.key)]).collect()
    }
}
