//! The inventory's file and its discovery command, followed while a run lasts.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use tokio::{sync::Mutex, time::Instant};

use super::World;
use crate::{
    engine::InventorySource,
    inventory::{Inventory, LARGEST_INPUT, LoadError, discover},
};

/// The inventory at `path`, and its text.
pub fn load(world: &dyn World, path: &Path) -> Result<(Inventory, String), LoadError> {
    let text =
        world.read(path, LARGEST_INPUT).map_err(|source| LoadError::Read { path: path.into(), source })?;
    Ok((Inventory::parse(path, &text)?, text))
}

pub struct Follower {
    pub world: Arc<dyn World>,
    /// Where discovery keeps its last good answer.
    pub cache: PathBuf,
    /// The file's text as last seen, and when discovery last ran.
    pub last: Mutex<(Option<String>, Instant)>,
}

#[async_trait::async_trait]
impl InventorySource for Follower {
    async fn newer(&self, current: &Inventory, at_once: bool) -> (Option<Inventory>, Option<String>) {
        let (text, discovered) = &mut *self.last.lock().await;
        let due = current
            .discovery
            .as_ref()
            .is_some_and(|discovery| at_once || discovered.elapsed() >= discovery.every.0);
        if std::mem::replace(text, self.world.read(&current.path, LARGEST_INPUT).ok()) == *text && !due {
            return (None, None);
        }
        let reload = async {
            let (listed, _) = load(&*self.world, &current.path).map_err(|error| error.to_string())?;
            if listed.name != current.name {
                return Err(format!("the inventory now names the fleet {}", listed.name));
            }
            discover(listed, &self.cache, true).await.map_err(|error| error.0)
        };
        let reloaded = reload.await;
        *discovered = Instant::now();
        match reloaded {
            Ok(found) => (Some(found.inventory), found.trouble),
            Err(why) => (None, Some(format!("going on with the last good inventory: {why}"))),
        }
    }
}
