//! Everything outside the process. The simulation runs the same commands in a world of its own.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;

use super::console::Console;
use crate::{
    engine::Asked,
    inventory::{Inventory, StoreSettings, read_text},
    journal::{Etcd, Files, Store, StoreError},
    model::{Clock, FleetName},
    transport::{
        Network, Operator, Settings, Transports,
        pool::{PoolSocket, UnixPoolSocket},
    },
};

/// Where a command keeps its changes.
pub enum StorePlace<'a> {
    Files(PathBuf),
    Etcd(&'a StoreSettings),
}

pub trait World: Asked {
    fn clock(&self) -> Clock;
    fn network(
        &self,
        inventory: &Inventory,
        timeout: Duration,
        operator: Arc<dyn Operator>,
    ) -> Arc<dyn Network>;
    fn pool_socket(&self, state_folder: &Path, fleet: &FleetName) -> Arc<dyn PoolSocket>;
    fn store(&self, place: StorePlace) -> Result<Arc<dyn Store>, StoreError>;
    /// An inventory, a runbook or a plan, of at most `limit` bytes.
    fn read(&self, path: &Path, limit: u64) -> io::Result<String>;
    /// The name that is recorded.
    fn operator(&self) -> String;
    fn pid(&self) -> u32;
    fn host(&self) -> String;
}

pub struct RealWorld(pub Arc<Console>);

fn local_user() -> String {
    let user = ["USER", "LOGNAME"].iter().find_map(|name| std::env::var(name).ok());
    user.unwrap_or_else(|| format!("uid{}", rustix::process::getuid().as_raw()))
}

impl World for RealWorld {
    fn clock(&self) -> Clock {
        Clock::new(jiff::Timestamp::now)
    }

    fn network(
        &self,
        inventory: &Inventory,
        timeout: Duration,
        operator: Arc<dyn Operator>,
    ) -> Arc<dyn Network> {
        Arc::new(Transports::new(Settings {
            ssh_config: inventory.ssh.config.clone(),
            session_certificate: inventory
                .ssh
                .session_certificate
                .then_some(inventory.ssh.certificate_lifetime.0),
            agent_socket: std::env::var_os("SSH_AUTH_SOCK").filter(|path| !path.is_empty()).map(Into::into),
            home: std::env::home_dir().unwrap_or_default(),
            seed: fastrand::u64(..),
            local_user: local_user(),
            timeout,
            operator,
        }))
    }

    fn pool_socket(&self, state_folder: &Path, fleet: &FleetName) -> Arc<dyn PoolSocket> {
        Arc::new(UnixPoolSocket::new(state_folder, fleet))
    }

    fn store(&self, place: StorePlace) -> Result<Arc<dyn Store>, StoreError> {
        Ok(match place {
            StorePlace::Files(folder) => Arc::new(Files::new(&folder)),
            StorePlace::Etcd(settings) => {
                Arc::new(Etcd::new(settings, std::env::var("HAFLEET_ETCD_PASSWORD").ok())?)
            }
        })
    }

    fn read(&self, path: &Path, limit: u64) -> io::Result<String> {
        read_text(std::fs::File::open(path)?, limit)
    }

    fn operator(&self) -> String {
        std::env::var("HAFLEET_OPERATOR").unwrap_or_else(|_| format!("{}@{}", local_user(), self.host()))
    }

    fn host(&self) -> String {
        rustix::system::uname().nodename().to_string_lossy().into()
    }

    fn pid(&self) -> u32 {
        std::process::id()
    }
}

#[async_trait]
impl Asked for RealWorld {
    async fn answer(&self, question: String, answers: &[&str]) -> Option<String> {
        self.0.prompt(question, answers).await
    }

    fn forget_typing(&self) {
        // It fails where there is no terminal.
        let _ = rustix::termios::tcflush(std::io::stdin(), rustix::termios::QueueSelector::IFlush);
    }
}
