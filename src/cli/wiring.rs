//! Builds the engine's context from the arguments and the environment.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use etcetera::BaseStrategy;
use tokio::time::Instant;

use super::{
    StorePlace, World,
    args::{Global, Select},
    console::Console,
    exit::{Error, Exit},
    follow::{self, Follower},
    listener::Listener,
    neighbours,
    signals::Signals,
};
use crate::{
    engine::{Context, Steering, namesakes},
    events::EventSink,
    inventory::{Discovered, Inventory, discover},
    journal::{Catalog, Store},
    latest::{Latest, lock},
    model::{Control, NodeFilter, text},
    node::Fleet,
    transport::{
        Network,
        pool::{Borrower, PoolSocket},
    },
    view::Board,
};

/// What every command starts from.
#[derive(Clone)]
pub struct Shell {
    pub global: Global,
    pub console: Arc<Console>,
    pub signals: Signals,
    pub world: Arc<dyn World>,
}

/// How much a command depends on `[discovery]`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Nodes {
    /// It selects from the inventory, so it cannot go on without an answer.
    Selected { dry_run: bool },
    /// The journal has the nodes.
    Recorded,
}

fn folders() -> Result<etcetera::base_strategy::Xdg, Error> {
    etcetera::base_strategy::Xdg::new().map_err(|error| Exit::Usage.because(format!("{error}; set HOME")))
}

impl Shell {
    pub fn state_folder(&self) -> Result<PathBuf, Error> {
        match &self.global.state_dir {
            Some(folder) => Ok(folder.clone()),
            None => folders().map(|xdg| xdg.state_dir().unwrap_or(xdg.data_dir()).join("hafleet")),
        }
    }

    /// The file alone, without discovery, and its text.
    pub fn load(&self) -> Result<(Inventory, String), Error> {
        let missing = || {
            Exit::Usage.because(
                "no inventory: give -i NAME or -i PATH, or set HAFLEET_INVENTORY; `hafleet init` makes one",
            )
        };
        Ok(follow::load(&*self.world, &locate(self.global.inventory.as_ref().ok_or_else(missing)?)?)?)
    }

    fn discovery_cache(&self, inventory: &Inventory) -> Result<PathBuf, Error> {
        Ok(self.state_folder()?.join("discovery").join(format!("{}.json", inventory.name)))
    }

    pub async fn inventory(&self, nodes: Nodes) -> Result<Inventory, Error> {
        self.discover(self.load()?.0, nodes).await
    }

    async fn discover(&self, listed: Inventory, nodes: Nodes) -> Result<Inventory, Error> {
        if listed.discovery.is_none() {
            return Ok(listed);
        }
        let cache = self.discovery_cache(&listed)?;
        let asked = discover(listed.clone(), &cache, nodes != Nodes::Selected { dry_run: true });
        let Discovered { inventory, trouble, omissions } = match self
            .signals
            .stop
            .run_until_cancelled(asked)
            .await
            .ok_or(Exit::Interrupted.because("interrupted"))?
        {
            Ok(found) => found,
            Err(failure) if nodes == Nodes::Recorded => Discovered::without_answer(listed, Some(failure.0)),
            Err(failure) => return Err(Exit::Refused.because(failure)),
        };
        trouble
            .iter()
            .chain(&omissions)
            .for_each(|warning| self.console.remark(&format!("warning: {warning}")));
        Ok(inventory)
    }

    pub fn store(&self, inventory: Option<&Inventory>) -> Result<Arc<dyn Store>, Error> {
        let place = match inventory.and_then(|inventory| inventory.store.as_ref()) {
            Some(settings) if !self.global.local_store => StorePlace::Etcd(settings),
            _ => StorePlace::Files(self.state_folder()?),
        };
        self.world.store(place).map_err(|error| Exit::Usage.because(error))
    }

    /// Changes that were begun in files are invisible to everybody who uses etcd.
    pub async fn warn_of_local_changes(&self, inventory: &Inventory) -> Result<(), Error> {
        if inventory.store.is_some() && !self.global.local_store {
            let local = Catalog::new(self.store(None)?)
                .current(|key| key.fleet == inventory.name)
                .await
                .unwrap_or_default();
            for known in
                local.iter().filter(|known| known.change.as_ref().is_ok_and(|change| change.is_open()))
            {
                self.console.remark(&format!(
                    "warning: {0} is open in the state folder, not in etcd; `hafleet migrate {0}` moves it",
                    known.key.id
                ));
            }
        }
        Ok(())
    }

    pub async fn wire(&self, nodes: Nodes) -> Result<Arc<Context>, Error> {
        let (listed, text) = self.load()?;
        let inventory = self.discover(listed, nodes).await?;
        let (world, clock) = (&self.world, self.world.clock());
        let mut board = Board::new(inventory.name.clone(), clock.now());
        board.stale_after += self.global.poll;
        let store = self.store(Some(&inventory))?;
        let (sink, updates) = EventSink::new(clock.clone());
        let sink = Arc::new(sink);
        Listener::start(&self.console, updates, board, neighbours::start(self, &inventory, store.clone()));
        let network = self.network(&inventory);
        let cx = Arc::new(Context {
            catalog: Catalog::new(store),
            inventory_source: Box::new(Follower {
                world: world.clone(),
                cache: self.discovery_cache(&inventory).unwrap_or_default(),
                last: (Some(text), Instant::now()).into(),
            }),
            inventory: Latest::new(Arc::new(inventory)),
            fleet: Arc::new(Fleet::new(network, sink.clone(), self.global.timeout)),
            clock,
            sink,
            steering: Steering::default(),
            stop: self.signals.stop.child_token(),
            wind_down: self.signals.wind_down.clone(),
            operator: world.operator(),
            asked: world.clone(),
            setting: Latest::default(),
            takes_over: Latest::default(),
            pid: world.pid(),
            host: world.host(),
            poll: self.global.poll,
            prometheus_token: std::env::var("HAFLEET_PROMETHEUS_TOKEN").ok(),
        });
        for warning in namesakes::check(&cx).await? {
            self.console.remark(&format!("warning: {warning}"));
        }
        Ok(cx)
    }

    pub fn pool_socket(&self, inventory: &Inventory) -> Result<Arc<dyn PoolSocket>, Error> {
        Ok(self.world.pool_socket(&self.state_folder()?, &inventory.name))
    }

    /// It borrows from the pool, if one is running.
    pub fn network(&self, inventory: &Inventory) -> Arc<dyn Network> {
        let (timeout, console) = (self.global.timeout, self.console.clone());
        let own = self.world.network(inventory, timeout, console.clone());
        match self.pool_socket(inventory) {
            Ok(socket) => Arc::new(Borrower::new(own, socket, ssh_config(inventory), timeout, console)),
            Err(_) => own,
        }
    }

    pub async fn open_screen(&self, cx: &Arc<Context>, read_only: bool) {
        let (steered, signals) = (cx.clone(), self.signals.clone());
        let steer = move |control| match control {
            Control::Interrupt => signals.receive(Exit::Interrupted),
            Control::Quit => steered.stop.cancel(),
            // Nobody could ever end the pause, so the run lets the change go.
            Control::TerminalLost if steered.steering.is_paused() => steered.stop.cancel(),
            _ => steered.steering.steer(control, &steered.sink),
        };
        self.console.board().inspect(|board| lock(board).started = cx.clock.now());
        let shown = self.console.open_screen(read_only, steer).await;
        cx.steering.attended.store(shown, std::sync::atomic::Ordering::Relaxed);
    }

    /// The start of a command line that reaches the same fleet and store.
    pub fn invocation(&self) -> String {
        let flags = [("-i", &self.global.inventory), ("--state-dir", &self.global.state_dir)];
        let flags = flags.iter().filter_map(|(flag, path)| {
            Some(format!(" {flag} {}", crate::transport::quote(&path.as_ref()?.to_string_lossy())))
        });
        let is_under_sudo = std::env::var_os("SUDO_UID").is_some() && rustix::process::geteuid().is_root();
        format!(
            "{}hafleet{}{}",
            if is_under_sudo { "sudo " } else { "" },
            flags.collect::<String>(),
            if self.global.local_store { " --local-store" } else { "" }
        )
    }
}

impl Select {
    pub fn filter(&self, inventory: &Inventory) -> Result<NodeFilter, Error> {
        // A comma in a glob's braces is the glob's own.
        let split = |words: &[String]| {
            let parts = words.iter().flat_map(|word| {
                if word.contains('{') { vec![&word[..]] } else { word.split(',').map(str::trim).collect() }
            });
            Vec::from_iter(parts.map(String::from))
        };
        Ok(inventory.node_filter(&split(&self.zones), &split(&self.roles), &self.names)?)
    }

    pub fn is_everything(&self) -> bool {
        self.zones.is_empty() && self.roles.is_empty() && self.names.is_empty()
    }
}

/// The same from every working folder.
pub fn ssh_config(inventory: &Inventory) -> Option<PathBuf> {
    inventory.ssh.config.as_ref().map(|path| path.canonicalize().unwrap_or_else(|_| path.clone()))
}

fn locate(named: &Path) -> Result<PathBuf, Error> {
    if named.is_file() || named.components().count() > 1 || named.extension().is_some_and(|it| it == "toml") {
        return Ok(named.into());
    }
    let config = folders()?.config_dir().join("hafleet");
    let places = [
        PathBuf::from("inventory"),
        config.clone(),
        config.join("inventory"),
        ".".into(),
        "/etc/hafleet".into(),
    ];
    let file = format!("{}.toml", named.display());
    places.iter().map(|place| place.join(&file)).find(|path| path.is_file()).ok_or_else(|| {
        let present = places.iter().filter_map(|place| place.read_dir().ok()).flatten().flatten();
        let names =
            present.filter_map(|entry| entry.file_name().to_str()?.strip_suffix(".toml").map(String::from));
        let hint = text::did_you_mean(&named.to_string_lossy(), names);
        Exit::Usage.because(format!(
            "there is no {file} in inventory/, {}, this folder or /etc/hafleet{hint}",
            config.display()
        ))
    })
}
