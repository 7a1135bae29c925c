//! A connection to one worker. It stays on that worker through a reload, so every exchange ends
//! by asking whether the worker is still the current one.

use std::sync::Arc;
use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
    time::Duration,
};

use jiff::Timestamp;

use super::reread::LastReplies;
use super::{ProtocolError, Reader, Writer, frame::Framed, parse, tables, through_master::ThroughMaster};
use crate::model::{Admin, CLI_TIMEOUT, Command, EntryId, Oddity, Reply, RowId, Snapshot, Tables};

const READ: &str = "show servers state\nshow stat\nshow info float\n";

pub struct Client {
    framed: Framed,
    /// Known once the handshake, which rides along with the first exchange, is answered.
    admin_level: Option<bool>,
    master: Option<ThroughMaster>,
    last: Option<LastReplies>,
}

pub struct Exchange {
    pub snapshot: Arc<Snapshot>,
    pub replies: Vec<Reply>,
    /// Each row's own state just before the commands, if that was asked for.
    pub found: BTreeMap<RowId, Admin>,
}

impl Client {
    pub fn new(reader: Reader, writer: Writer, timeout: Duration) -> Self {
        Self { framed: Framed::new(reader, writer, timeout), admin_level: None, master: None, last: None }
    }

    /// On a master socket. The master hangs up when it reloads.
    pub fn through_master(reader: Reader, writer: Writer, timeout: Duration) -> Self {
        Self { master: Some(ThroughMaster::default()), ..Self::new(reader, writer, timeout) }
    }

    /// For a stream that comes through an sshd which holds small replies back.
    pub fn nudge(&mut self) {
        self.framed.nudge();
    }

    /// Whether a master has said that its worker came from a reload, and not from a start.
    pub fn came_from_a_reload(&self) -> bool {
        self.master.as_ref().is_some_and(|master| master.reloads > 0)
    }

    async fn ask(&mut self, lines: &str) -> Result<Vec<String>, ProtocolError> {
        if let Some(master) = &mut self.master {
            if self.admin_level.is_none() {
                self.admin_level = Some(master.greet(&mut self.framed).await?);
            }
            return master.ask(&mut self.framed, lines).await;
        }
        let count = lines.lines().count();
        if self.admin_level.is_some() {
            return self.framed.exchange(lines, count).await;
        }
        let handshake = format!("prompt\nset timeout cli {}\nshow cli level\n", CLI_TIMEOUT.as_secs());
        let mut replies = self.framed.exchange(&(handshake + lines), 3 + count).await?;
        self.admin_level = Some(replies[2].trim().ends_with("admin"));
        Ok(replies.split_off(3))
    }

    /// The replies to `lines`, which only look, and then what the worker says of itself.
    pub async fn info_after(&mut self, lines: &str) -> Result<(Vec<String>, parse::Info), ProtocolError> {
        let mut replies = self.ask(&format!("{lines}show info float\n")).await?;
        let info = parse::info(&replies.pop().unwrap_or_default())?;
        Ok((replies, info))
    }

    /// Whether a stopping worker still accepts clients, which it does only during `grace`.
    pub async fn still_listening(&mut self) -> Result<bool, ProtocolError> {
        let stat = parse::stat(&self.ask("show stat -1 1 -1\n").await?[0])?;
        Ok(stat.frontends.values().any(|frontend| frontend.open))
    }

    /// Connections to the worker's admin sockets, this one included.
    pub async fn admin_connections(&mut self) -> Result<usize, ProtocolError> {
        Ok(parse::admin_connections(&self.ask("show sess\n").await?[0]))
    }

    /// Sends the commands, if any, and reads the whole worker back, in one round trip. `None` if the
    /// worker has been told to stop, so that nothing that it says or does counts.
    async fn exchange(
        &mut self,
        look_first: bool,
        commands: &[Command],
        at: Timestamp,
    ) -> Result<Option<Exchange>, ProtocolError> {
        let mut lines = String::from(if look_first { "show servers state\n" } else { "" });
        for command in commands {
            let _ = writeln!(lines, "{command}");
        }
        let mut replies = self.ask(&(lines + READ)).await?;
        let read = replies.split_off(usize::from(look_first) + commands.len());
        let (first, said) = replies.split_at(look_first.into());
        let Some(mut snapshot) = self.snapshot(read, at)? else { return Ok(None) };
        // A server that is added or deleted between the two listings is in only one of them.
        if snapshot.odd_rows.iter().any(|odd| odd.why == Oddity::Disputed) {
            let again = self.ask(READ).await?;
            let Some(settled) = self.snapshot(again, at)? else { return Ok(None) };
            snapshot = settled;
        }
        let replies = commands.iter().zip(said).filter(|(_, reply)| !reply.is_empty());
        let replies = replies.map(|(command, reply)| Reply {
            command: command.clone(),
            message: parse::message(reply).into(),
        });
        let found = first.first().map(|reply| parse::own_states(reply)).transpose()?.unwrap_or_default();
        Ok(Some(Exchange { snapshot, replies: replies.collect(), found }))
    }

    /// What the worker has of these entries. `None` if it has been told to stop.
    async fn tables(&mut self, asked: Arc<BTreeSet<EntryId>>) -> Result<Option<Tables>, ProtocolError> {
        let mut all =
            Tables { listed: tables::listed(&self.ask(tables::LIST).await?)?, asked, ..Tables::default() };
        let ids = BTreeSet::from_iter(all.asked.iter().filter_map(|id| all.resolve(id).ok()));
        let (replies, mut info) = self.info_after(&String::from_iter(ids.iter().map(tables::get))).await?;
        let mut to_list = BTreeSet::new();
        for (id, reply) in ids.into_iter().zip(replies) {
            let (found, tells) = tables::looked_up(&id, &reply);
            to_list.extend(all.listed.iter().position(|it| it.file == id.table && (it.is_short() || !tells)));
            all.found.insert(id, found);
        }
        for table in to_list.into_iter().map(|at| &all.listed[at]) {
            let replies;
            (replies, info) = self.info_after(&tables::show(table)).await?;
            for (id, found) in all.found.iter_mut().filter(|(id, _)| id.table == table.file) {
                found.complete(
                    id,
                    tables::lines(table.kind, &replies[0])?.map(|[_, key, value]| [key, value]),
                );
            }
            if table.is_short() {
                all.lines.insert(
                    table.file.clone(),
                    tables::lines(table.kind, &replies[0])?.map(tables::line).collect(),
                );
            }
        }
        Ok((!info.stopping).then_some(all))
    }

    /// As `exchange`, with these entries in the snapshot.
    pub async fn exchange_with(
        &mut self,
        entries: Arc<BTreeSet<EntryId>>,
        look_first: bool,
        commands: &[Command],
        at: Timestamp,
    ) -> Result<Option<Exchange>, ProtocolError> {
        let Some(mut exchange) = self.exchange(look_first, commands, at).await? else { return Ok(None) };
        if !entries.is_empty() {
            let Some(tables) = Box::pin(self.tables(entries)).await? else { return Ok(None) };
            Arc::make_mut(&mut exchange.snapshot).tables = Some(tables.into());
        }
        Ok(Some(exchange))
    }

    fn snapshot(&mut self, read: Vec<String>, at: Timestamp) -> Result<Option<Arc<Snapshot>>, ProtocolError> {
        let [state, stat, info] = read.try_into().unwrap_or_default();
        let info = parse::info(&info)?;
        if info.stopping {
            return Ok(None);
        }
        let snapshot =
            Arc::new(match self.last.take().and_then(|last| last.followed_by(at, &info, &state, &stat)) {
                Some(snapshot) => snapshot,
                None => parse::snapshot(at, info, self.admin_level == Some(true), &state, &stat)?,
            });
        self.last = LastReplies::keep(state, stat, &snapshot);
        Ok(Some(snapshot))
    }
}
