//! A change on one node, `lb`, told as a list of what happened.

use jiff::Timestamp;

use super::{node, row, snapshot};
use crate::{
    change::{Change, Member},
    decide::intents,
    model::{
        self, Admin, AdminBits, Ask, Closure, Event, Field, HoldId, NodeFilter, Options, Record, RowFilter,
        Snapshot, Stage, StepKind,
    },
    plan,
};

#[derive(Debug, Clone, Copy)]
pub enum Happened {
    Step(StepKind, &'static str),
    Restore,
    /// The latest step, or the next one to undo, records its intents.
    Intends,
    /// They take effect, and are read back.
    Settles,
    /// Both of those, and the node is done.
    Rolls,
    Fails,
    Closes,
    /// Sets a row by hand, adding it if need be.
    Colleague(&'static str, Admin),
}

pub struct Story {
    pub change: Change,
    /// The node now. It begins with w/a and w/b, both READY.
    pub snapshot: Snapshot,
}

impl Story {
    pub fn told(id: &str, story: &[Happened]) -> Self {
        let change = Change::new(id.parse().unwrap(), "f".parse().unwrap());
        let mut told = Self { change, snapshot: snapshot([("w/a", row(1)), ("w/b", row(1))]) };
        story.iter().for_each(|happened| told.tell(*happened));
        told
    }

    pub fn member(&self) -> &Member {
        self.change.members.values().next().unwrap()
    }

    pub fn record(&mut self, event: Event) {
        self.change.apply(&Record { at: Timestamp::UNIX_EPOCH, event });
    }

    fn set(&mut self, id: model::RowId, state: Admin) {
        self.snapshot.rows.entry(id).or_insert(row(1)).bits = AdminBits([0, 8, 1][state as usize]);
    }

    fn tell(&mut self, happened: Happened) {
        let lb = node("lb", "z", "r");
        let (node, operator) = (lb.name.clone(), String::new());
        let undoing =
            plan::stages(&self.change).first().copied().filter(|_| self.change.restore_options().is_some());
        let stage = undoing.unwrap_or(Stage::Do(self.change.last_step()));
        let event = match happened {
            Happened::Step(kind, pattern) => {
                let rows = RowFilter(pattern.split_whitespace().map(|word| word.parse().unwrap()).collect());
                let ask = Ask::new(kind, NodeFilter::default(), rows, Options::default(), String::new());
                Event::Step {
                    step: Box::new(model::Step {
                        number: self.change.next_step(),
                        operator,
                        nodes: vec![lb],
                        ask,
                    }),
                }
            }
            Happened::Restore => {
                Event::Restore { operator, reason: String::new(), options: Options::default(), part: None }
            }
            Happened::Intends => {
                let rows = intents::intents(&self.change, stage, &node, &self.snapshot);
                Event::Intent { stage, node, worker: self.snapshot.worker, rows, load: Default::default() }
            }
            Happened::Settles => {
                let moving: Vec<_> = self
                    .member()
                    .holds
                    .states()
                    .clone()
                    .into_iter()
                    .filter(|(_, hold)| hold.from.is_some())
                    .collect();
                moving.iter().for_each(|(id, hold)| self.set(id.clone(), hold.want.admin()));
                Event::Settled {
                    node,
                    holds: moving.iter().map(|(id, _)| HoldId::new(id, Field::State)).collect(),
                }
            }
            Happened::Rolls => {
                self.tell(Happened::Intends);
                self.tell(Happened::Settles);
                Event::Done { stage, node, changed: 0, sessions: 0 }
            }
            Happened::Fails => Event::Failed { stage, node, error: String::new() },
            Happened::Closes => Event::Closed { how: Closure::Restored, operator },
            Happened::Colleague(id, state) => return self.set(id.parse().unwrap(), state),
        };
        self.record(event);
    }
}
