//! How a starting worker reads `server-state-file`.

use std::collections::BTreeMap;

use super::{
    Origin,
    server::{CONFIG_DISABLED, FORCED_DRAIN, FORCED_MAINT, Servers},
};
use crate::model::Admin;

/// The first line that names each server. One bad line discards the whole file.
fn lines(file: &str) -> Option<BTreeMap<(&str, &str), Vec<&str>>> {
    let body = file.strip_prefix("1\n").filter(|_| file.ends_with('\n'))?;
    let mut found = BTreeMap::new();
    for line in body.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let fields: Vec<_> = line.split_whitespace().collect();
        if !(20..=25).contains(&fields.len()) {
            return None;
        }
        found.entry((fields[1], fields[3])).or_insert(fields);
    }
    Some(found)
}

impl Servers {
    pub fn load(&mut self, file: &str) {
        let lines = lines(file).unwrap_or_default();
        for at in 0..self.all.len() {
            let row = self[at].line.row.clone();
            if let Some(fields) = lines.get(&(row.backend.as_ref(), row.server.as_ref()))
                && !self[at].dormant
            {
                self.load_line(at, fields);
            }
        }
    }

    /// A line with a field out of range is skipped whole.
    fn load_line(&mut self, at: usize, fields: &[&str]) -> Option<()> {
        let number = |place: usize| fields[place].parse::<u32>().ok();
        let (running, weight, first_weight) = (number(5)? != 0, number(7)?, number(8)?);
        let (status, check, agent) = (number(10)?, number(13)?, number(14)?);
        let port = fields[18].parse::<u16>().ok().or((fields[18] == "-").then_some(0))?;
        let bits = u8::try_from(number(6)?).ok()? & (FORCED_MAINT | CONFIG_DISABLED | FORCED_DRAIN);
        if bits & FORCED_MAINT != 0 && bits & FORCED_DRAIN != 0 {
            return None;
        }

        let rise = self[at].line.rise_and_fall().0;
        self.all[at].health = match number(5)? {
            0 => 0,
            1 if rise > 1 => rise - 1,
            _ => self[at].full_health(),
        };
        self.set_up(at, running);
        let (disabled, was_disabled) = (self[at].line.disabled, bits & CONFIG_DISABLED != 0);
        match (disabled, was_disabled, bits & FORCED_MAINT != 0) {
            (true, false, _) | (false, false, true) => self.set_admin(at, Admin::Maint),
            (false, true, _) | (true, true, false) => self.set_admin(at, Admin::Ready),
            (true, true, true) | (false, false, false) => {}
        }
        if self[at].bits & FORCED_MAINT == 0
            && bits & FORCED_DRAIN != 0
            && (first_weight > 0 || self[at].line.weight == 0)
        {
            self.set_admin(at, Admin::Drain);
        }

        let server = &mut self.all[at];
        server.loaded_age = number(9)?.into();
        server.last_check = (status > 1).then_some(status == 6);
        let switched_off = |state: u32| state & 0x06 == 0x02;
        server.check_enabled &= !switched_off(check);
        server.agent_enabled &= !switched_off(agent);
        if first_weight == server.line.weight {
            server.weight = weight;
        }
        if server.line.slot {
            server.origin = Origin::at(fields[4]).or(server.origin);
        }
        server.port = port;
        Some(())
    }
}
