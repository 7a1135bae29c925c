//! Builds the engine's context from the arguments and the environment.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use etcetera::BaseStrategy;
use tokio::{sync::watch, time::Instant};

use super::{
    args::{Global, Select},
    console::Console,
    exit::{Error, Exit},
    signals::Signals,
};
use crate::{
    engine::{Context, Steering},
    inventory::{Inventory, discover},
    journal::{Catalog, Etcd, Files, Store},
    model::{Control, NodeFilter, text},
    node::Fleet,
    transport::{Settings, Transports},
    view::Board,
    view::EventSink,
};

/// What every command starts from.
pub struct Shell {
    pub global: Global,
    pub console: Arc<Console>,
    pub signals: Signals,
}

/// How much a command depends on `[discovery]`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Nodes {
    /// It selects from the inventory, so it cannot go on without an answer.
    Selected { dry_run: bool },
    /// The journal has the nodes.
    Recorded,
}

pub struct Wired {
    pub cx: Arc<Context>,
    inventory: watch::Sender<Arc<Inventory>>,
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

    /// The file alone, without discovery.
    pub fn load(&self) -> Result<Inventory, Error> {
        let missing = || {
            Exit::Usage.because(
                "no inventory: give -i NAME or -i PATH, or set HAFLEET_INVENTORY; `hafleet import` makes one",
            )
        };
        Ok(Inventory::load(&locate(self.global.inventory.as_ref().ok_or_else(missing)?)?)?)
    }

    fn discovery_cache(&self, inventory: &Inventory) -> Result<PathBuf, Error> {
        Ok(self.state_folder()?.join("discovery").join(format!("{}.json", inventory.name)))
    }

    pub async fn inventory(&self, nodes: Nodes) -> Result<Inventory, Error> {
        let listed = self.load()?;
        if listed.discovery.is_none() {
            return Ok(listed);
        }
        let cache = self.discovery_cache(&listed)?;
        let asked = discover(listed.clone(), &cache, nodes != Nodes::Selected { dry_run: true });
        let (inventory, warning) = match self
            .signals
            .stop
            .run_until_cancelled(asked)
            .await
            .ok_or(Exit::Interrupted.because("interrupted"))?
        {
            Ok(found) => found,
            Err(failure) if nodes == Nodes::Recorded => (listed, Some(failure.0)),
            Err(failure) => return Err(Exit::Refused.because(failure)),
        };
        warning.into_iter().for_each(|warning| self.console.remark(&format!("warning: {warning}")));
        Ok(inventory)
    }

    pub fn store(&self, inventory: Option<&Inventory>) -> Result<Arc<dyn Store>, Error> {
        Ok(
            match inventory
                .and_then(|inventory| inventory.store.as_ref())
                .filter(|_| !self.global.local_store)
            {
                Some(settings) => Arc::new(
                    Etcd::new(settings, std::env::var("HAFLEET_ETCD_PASSWORD").ok())
                        .map_err(|error| Exit::Usage.because(error))?,
                ),
                None => Arc::new(Files::new(&self.state_folder()?)),
            },
        )
    }

    /// Changes that were begun in files are invisible to everybody who uses etcd.
    pub async fn warn_of_local_changes(&self, inventory: &Inventory) -> Result<(), Error> {
        if inventory.store.is_some() && !self.global.local_store {
            let local = Catalog::new(self.store(None)?).of_fleet(&inventory.name).await.unwrap_or_default();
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

    pub async fn wire(&self, nodes: Nodes) -> Result<Wired, Error> {
        let inventory = self.inventory(nodes).await?;
        let mut board = Board::new(inventory.name.clone(), jiff::Timestamp::now());
        board.stale_after += self.global.poll;
        let board = self.console.board.get_or_init(|| Arc::new(Mutex::new(board))).clone();
        let console = self.console.clone();
        let sink = Arc::new(EventSink::new(board, move |notice| console.event(&notice)));
        let user = ["USER", "LOGNAME"].iter().find_map(|name| std::env::var(name).ok());
        let user = user.unwrap_or_else(|| format!("uid{}", rustix::process::getuid().as_raw()));
        let transports = Transports::new(Settings {
            ssh_config: inventory.ssh.config.clone(),
            session_certificate: inventory
                .ssh
                .session_certificate
                .then_some(inventory.ssh.certificate_lifetime.0),
            agent_socket: std::env::var_os("SSH_AUTH_SOCK").filter(|path| !path.is_empty()).map(Into::into),
            home: std::env::home_dir().unwrap_or_default(),
            local_user: user.clone(),
            timeout: self.global.timeout,
            operator: self.console.clone(),
        });
        let catalog = Catalog::new(self.store(Some(&inventory))?);
        let (inventory, receiver) = watch::channel(Arc::new(inventory));
        let cx = Context {
            inventory: receiver,
            catalog,
            fleet: Fleet::new(Arc::new(transports), sink.clone(), self.global.timeout),
            sink,
            steering: Steering::default(),
            stop: self.signals.stop.child_token(),
            operator: std::env::var("HAFLEET_OPERATOR").unwrap_or_else(|_| {
                format!("{user}@{}", rustix::system::uname().nodename().to_string_lossy())
            }),
            poll: self.global.poll,
            prometheus_token: std::env::var("HAFLEET_PROMETHEUS_TOKEN").ok(),
        };
        Ok(Wired { cx: Arc::new(cx), inventory })
    }

    pub async fn open_screen(&self, cx: &Arc<Context>, read_only: bool) {
        let (steered, signals) = (cx.clone(), self.signals.clone());
        let steer = move |control| match control {
            Control::Interrupt => signals.receive(Exit::Interrupted),
            Control::Quit => steered.stop.cancel(),
            _ => steered.steering.steer(control, &steered.sink),
        };
        cx.sink.board(|board| board.started = jiff::Timestamp::now());
        let shown = self.console.open_screen(read_only, steer).await;
        cx.steering.attended.store(shown, std::sync::atomic::Ordering::Relaxed);
    }

    /// Asks the operator to type `expected`. With no terminal there is no guess.
    pub async fn confirm(&self, what: &str, expected: &str) -> Result<(), Error> {
        if self.global.yes {
            return Ok(());
        }
        let asked = self.console.prompt(format!("\nType {what} ({expected}) to go ahead: "));
        match self.signals.stop.run_until_cancelled(asked).await {
            Some(Some(typed)) if typed.trim() == expected => Ok(()),
            Some(Some(_)) => Err(Exit::Refused.because("not confirmed; nothing was changed")),
            Some(None) => {
                Err(Exit::Refused
                    .because("there is no terminal to confirm on; give --yes. Nothing was changed"))
            }
            None => Err(Exit::Interrupted.because("interrupted; nothing was changed")),
        }
    }

    /// The start of a command line that reaches the same fleet and store.
    pub fn invocation(&self) -> String {
        let flags = [("-i", &self.global.inventory), ("--state-dir", &self.global.state_dir)];
        let flags = flags.iter().filter_map(|(flag, path)| {
            Some(format!(" {flag} {}", crate::transport::quote(&path.as_ref()?.to_string_lossy())))
        });
        format!(
            "hafleet{}{}",
            flags.collect::<String>(),
            if self.global.local_store { " --local-store" } else { "" }
        )
    }

    /// Keeps the context's inventory current. One that breaks leaves the last good one in use.
    pub async fn follow_inventory(&self, wired: &Wired) -> std::convert::Infallible {
        let first = wired.cx.inventory();
        let (mut text, mut discovered) = (None, Instant::now());
        loop {
            tokio::time::sleep(Duration::from_millis(500)).await;
            let now = Some(std::fs::read(&first.path).ok());
            let due = wired
                .cx
                .inventory()
                .discovery
                .as_ref()
                .is_some_and(|discovery| discovered.elapsed() >= discovery.every.0);
            if std::mem::replace(&mut text, now) == text && !due {
                continue;
            }
            let reload = async {
                let listed = Inventory::load(&first.path)?;
                if listed.name != first.name {
                    return Err(
                        Exit::Usage.because(format!("the inventory now names the fleet {}", listed.name))
                    );
                }
                Ok::<_, Error>(discover(listed, &self.discovery_cache(&first)?, true).await?)
            };
            match reload.await {
                Ok((inventory, warning)) => {
                    warning.into_iter().for_each(|warning| wired.cx.sink.alarm(None, warning));
                    wired.inventory.send_replace(Arc::new(inventory));
                }
                Err(error) => wired
                    .cx
                    .sink
                    .alarm(None, format!("going on with the last good inventory: {}", error.message)),
            }
            discovered = Instant::now();
        }
    }
}

impl Select {
    pub fn filter(&self, inventory: &Inventory) -> Result<NodeFilter, Error> {
        Ok(inventory.node_filter(&self.zones, &self.roles, &self.names)?)
    }
}

fn locate(named: &Path) -> Result<PathBuf, Error> {
    if named.is_file() || named.components().count() > 1 || named.extension().is_some_and(|it| it == "toml") {
        return Ok(named.into());
    }
    let config = folders()?.config_dir().join("hafleet");
    let places = [PathBuf::from("inventory"), config.clone(), config.join("inventory")];
    let file = format!("{}.toml", named.display());
    places.iter().map(|place| place.join(&file)).find(|path| path.is_file()).ok_or_else(|| {
        let present = places.iter().filter_map(|place| place.read_dir().ok()).flatten().flatten();
        let names =
            present.filter_map(|entry| entry.file_name().to_str()?.strip_suffix(".toml").map(String::from));
        let hint = text::did_you_mean(&named.to_string_lossy(), names);
        Exit::Usage.because(format!("there is no {file} in inventory/ or {}{hint}", config.display()))
    })
}
