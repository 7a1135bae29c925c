//! What a pin does to a new worker besides its hold, since the format cannot leave every field alone.

use std::net::SocketAddr;

use super::{NodeReconciler, state::ReconcileState};
use crate::{
    decide::{pins, sharing},
    engine::{evidence, failure::Failure},
    model::{Admin, Command, Field, Snapshot},
};

impl NodeReconciler {
    /// The commands that put that right. `None` if rows have to return through their checks, which is now recorded.
    pub(super) async fn side_effects_of_pins(
        &self,
        state: &mut ReconcileState,
        snapshot: &Snapshot,
    ) -> Result<Option<Vec<Command>>, Failure> {
        let is_new = state.is_new(snapshot.worker);
        if !self.member(|member| member.may_have_pins() && (is_new || member.reloads > 0)) {
            return Ok(Some(Vec::new()));
        }
        if state.masked_ports.is_none() {
            let holds = self.member(|member| member.holds.clone());
            let found = evidence::masked_ports(&self.remote, &holds, snapshot).await?;
            if found.is_none() && is_new {
                let text = "a pin keeps a server's port, and the config that HAProxy has read cannot be seen: if it has new ports, reload once more after the restore";
                self.session.note(self.name(), text);
            }
            state.masked_ports = Some(found.unwrap_or_default());
        }
        let mut commands = Vec::new();
        for ports in &mut state.masked_ports.iter_mut() {
            ports.retain(|id, port| snapshot.rows.get(id).is_some_and(|row| row.port != *port));
            let addresses = ports.iter().filter_map(|(id, port)| {
                Some((id, SocketAddr::new(snapshot.rows[id].address()?.ip(), *port)))
            });
            commands.extend(addresses.map(|(id, address)| Command::SetAddress(id.clone(), address)));
        }
        let unweighed = self.member(|member| {
            let rows = member
                .holds
                .of(Field::Weight)
                .keys()
                .filter(|id| is_new && pins::looks_unweighed(id, &member.holds, snapshot));
            Vec::from_iter(rows.cloned())
        });
        if !unweighed.is_empty() {
            let (saved, others) = (self.remote.saved().await?, self.session.others().await?);
            let is_anothers = |id| others.iter().any(|other| sharing::is_out_in(other, self.name(), id));
            let ours = unweighed.iter().filter(|id| saved.get(id) < Some(&Admin::Drain) && !is_anothers(id));
            let returns = self.member(|member| {
                Vec::from_iter(
                    ours.clone().filter_map(|id| pins::checked_return(id, &member.holds, snapshot)),
                )
            });
            if !returns.is_empty() {
                returns.into_iter().for_each(|(stage, intent)| self.intend(stage, snapshot, vec![intent]));
                return Ok(None);
            }
            for id in ours {
                // A static hash goes by the weight only once a command has set it.
                let weight = (snapshot.rows[id].weight == 0).then(|| Command::SetWeight(id.clone(), 0));
                commands.extend(weight.into_iter().chain([Command::SetState(id.clone(), Admin::Ready)]));
            }
        }
        Ok(Some(commands))
    }
}
