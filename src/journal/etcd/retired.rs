//! A retired change's keys leave `index/`, which every command lists, for one value under `retired/`.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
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

    /// It is written just before the first retirement of that hour, so its revision tells the time.
    fn hour(&self, time: Timestamp) -> String {
        format!("{}/hours/{:08}", self.prefix, time.as_second().max(0) / 3600)
    }

    /// With those of up to an hour before, and a margin for the operators' clocks.
    pub(super) async fn retired_since(&self, time: Timestamp) -> Result<Vec<Pair>, StoreError> {
        let from = self.hour(time.checked_sub(SignedDuration::from_mins(10)).unwrap_or(time));
        let hours =
            json!({"key": api::b64(from), "range_end": api::end_of(&format!("{}/hours/", self.prefix))});
        match api::pairs(&self.api.call("kv/range", hours).await?).iter().map(|it| it.revision).min() {
            Some(revision) => self.api.written_under(&format!("{}/retired/", self.prefix), revision).await,
            None => Ok(Vec::new()),
        }
    }

    pub(super) async fn move_to_retired(&self, key: &Key, listing: &Listing) -> Result<(), StoreError> {
        let (folder, place) = (self.index(key, ""), self.retired(key));
        let hour = self.hour(Timestamp::now());
        let reads = [api::get(&place), api::get_under(&folder), api::get(&hour)];
        let [retired, index, this_hour] = self.api.read(reads).await?.map(|it| api::pairs(&it));
        if this_hour.is_empty() {
            // Whoever comes second finds it there.
            let _ = self.api.transact(&[api::unchanged(&hour, 0)], &[api::put(&hour, "", 0)], &[]).await?;
        }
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
