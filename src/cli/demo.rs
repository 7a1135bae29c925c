//! `hafleet demo`: the real commands, run against a local fleet under traffic. Each claim is
//! checked at the origin servers, and the demo fails if one does not hold.

use std::{process::Stdio, time::Duration};

use tokio::process::Command;

use super::{
    exit::{Ending, Error, Exit},
    wiring::Shell,
};
use crate::{
    lab::{self, Lab, Origin, Shape},
    model::text,
    transport::quote,
};

const ZONE: &str = "*-us-east1-b*";
const RUNBOOK: &str = r#"name = "rebuild-zone"
params = ["zone"]
steps = [
    { name = "out", do = "maint @canary '*-us-east1-{zone}*' -z {zone} --wave 50% --interval 0" },
    { name = "idle", do = "verify --holding --no-traffic '*-us-east1-{zone}*'" },
    { name = "rebuild", run = 'echo "rebuilding zone $HAFLEET_PARAM_ZONE"' },
    { name = "look", confirm = "Is the new cluster healthy?" },
    { name = "back", do = "restore --wave 1,100% --interval 0" },
]
"#;

struct Demo<'a> {
    shell: &'a Shell,
    lab: Lab,
}

pub async fn run(shell: &Shell) -> Ending {
    shell.console.out(
        "Starting 24 real HAProxy nodes in three zones, each with an sshd behind a bastion, on loopback...\n"
            .into(),
    );
    let demo = Demo {
        shell,
        lab: super::lab::start(Shape { nodes: 24, ssh: true, quick_checks: true, ..Shape::default() })
            .await?,
    };
    let traffic = demo.lab.traffic(demo.lab.zone("b").map(|node| node.port).collect(), 400);
    demo.play().await?;
    let (served, failed) = traffic.stop();
    shell.console.out(format!("\n{served} requests were served during the demo, and {failed} failed.\nTry it yourself: hafleet lab --ssh\n"));
    Ok(Exit::done_if(failed == 0))
}

impl Demo<'_> {
    async fn play(&self) -> Result<(), Error> {
        self.chapter("1/6  Zone b's cluster is to be rebuilt. Its nodes send their requests here:").await?;
        self.measure(|zone, _| zone > 0).await?;

        self.chapter(
            "2/6  The obvious command would hand everything to a weight-5 canary, so it is refused.",
        )
        .await?;
        self.hafleet(&["maint", ZONE, "-z", "b", "--role", "main", "--yes"], Exit::Refused).await?;
        self.pause(4).await?;

        self.chapter("3/6  Canary and zone together, in waves. Once they are out, Chef reloads two nodes.")
            .await?;
        let reason = "rebuild the zonal cluster";
        let maint = [
            "maint",
            "@canary",
            ZONE,
            "-z",
            "b",
            "--change",
            "CR-1",
            "--reason",
            reason,
            "--interval",
            "4s",
            "--watch",
            "--for",
            "9s",
            "--yes",
        ];
        let chef = async {
            while !self
                .lab
                .zone("b")
                .all(|node| node.states().is_ok_and(|states| states.values().any(|bits| *bits == 1)))
            {
                self.pause(1).await?;
            }
            for node in self.lab.zone("b").take(2) {
                self.pause(2).await?;
                node.signal("USR2").map_err(|error| Exit::Internal.because(error))?;
            }
            std::future::pending().await
        };
        tokio::select! { ran = self.hafleet(&maint, Exit::Done) => ran?, failed = chef => return failed }
        self.hafleet(&["verify", "CR-1", "--holding"], Exit::Done).await?;
        self.measure(|zone, canary| zone + canary == 0).await?;

        self.chapter("4/6  The restore: one node first, and no server before it has passed a fresh check.")
            .await?;
        self.hafleet(&["restore", "CR-1", "--wave", "1,50%", "--interval", "3s", "--yes"], Exit::Done)
            .await?;
        self.measure(|zone, canary| zone > canary * 5).await?;

        self.runbook().await?;

        self.chapter("6/6  It is all on record; `report CR-1` would print the evidence for the ticket.")
            .await?;
        self.hafleet(&["changes"], Exit::Done).await
    }

    async fn runbook(&self) -> Result<(), Error> {
        self.chapter(
            "5/6  The same night as one runbook: planned, signed, and applied as far as its question.",
        )
        .await?;
        let [runbook, plan, key] =
            ["rebuild.toml", "CR-2.plan", "key"].map(|name| self.lab.folder.join(name).display().to_string());
        let prepare = || {
            std::fs::write(&runbook, RUNBOOK)?;
            lab::run(
                std::process::Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f", &key]),
            )?;
            let signers = format!("you {}", std::fs::read_to_string(format!("{key}.pub"))?);
            std::fs::write(self.lab.folder.join("allowed_signers"), signers)?;
            let inventory = std::fs::read_to_string(self.lab.inventory())?;
            std::fs::write(self.lab.inventory(), inventory + "\n[approvals]\nsigners = \"allowed_signers\"\n")
        };
        prepare().map_err(|error| Exit::Internal.because(error))?;
        self.shell.console.out(format!("\n{RUNBOOK}"));
        self.pause(4).await?;
        self.hafleet(&["plan", &runbook, "--change", "CR-2", "--set", "zone=b", "--out", &plan], Exit::Done)
            .await?;
        self.pause(4).await?;
        self.hafleet(&["approve", &plan, "--key", &key, "--yes"], Exit::Done).await?;
        self.unattended(&["apply", &plan, "--yes"], Exit::Incomplete).await?;
        self.measure(|zone, canary| zone + canary == 0).await?;
        self.hafleet(&["resume", "CR-2", "--confirm", "look", "--yes"], Exit::Done).await?;
        self.measure(|zone, canary| zone > canary * 5).await
    }

    async fn pause(&self, seconds: u64) -> Result<(), Error> {
        let slept = self
            .shell
            .signals
            .stop
            .run_until_cancelled(tokio::time::sleep(Duration::from_secs(seconds)))
            .await;
        slept.ok_or(Exit::Interrupted.because("interrupted"))
    }

    async fn chapter(&self, title: &str) -> Result<(), Error> {
        self.shell.console.out(format!("\n==== {title}\n"));
        self.pause(2).await
    }

    /// Counts two seconds of requests at the origins; `expected` judges zone b's and the canary's.
    async fn measure(&self, expected: fn(u64, u64) -> bool) -> Result<(), Error> {
        let before = Origin::ALL.map(|origin| self.lab.origins.hits(origin));
        self.pause(2).await?;
        let hits: [u64; 4] = std::array::from_fn(|at| self.lab.origins.hits(Origin::ALL[at]) - before[at]);
        let total = hits.iter().sum::<u64>().max(1);
        let bar = |(origin, hits): (&Origin, u64)| {
            format!(
                "  {:<11} {:>3}% {}\n",
                origin.name(),
                hits * 100 / total,
                "█".repeat((hits * 50).div_ceil(total) as usize)
            )
        };
        self.shell.console.out(format!("\n{}", Origin::ALL.iter().zip(hits).map(bar).collect::<String>()));
        expected(hits[0], hits[3])
            .then_some(())
            .ok_or(Exit::Incomplete.because("the requests did not go where they should"))
    }

    async fn hafleet(&self, arguments: &[&str], expected: Exit) -> Result<(), Error> {
        self.with_input(arguments, Stdio::inherit(), expected).await
    }

    /// As a pipeline runs it, where nobody can answer a question.
    async fn unattended(&self, arguments: &[&str], expected: Exit) -> Result<(), Error> {
        self.with_input(arguments, Stdio::null(), expected).await
    }

    async fn with_input(&self, arguments: &[&str], input: Stdio, expected: Exit) -> Result<(), Error> {
        let console = &self.shell.console;
        console.out(format!("\n$ hafleet {}\n", text::join(arguments.iter().map(|word| quote(word)), " ")));
        console.flush().await;
        let run = async {
            let mut command = Command::new(std::env::current_exe()?);
            command.args(arguments).args((!console.has_screen()).then_some("--plain")).kill_on_drop(true);
            let mut child = command
                .stdin(input)
                .env("HAFLEET_INVENTORY", self.lab.inventory())
                .env("HAFLEET_STATE_DIR", self.lab.state_folder())
                .spawn()?;
            child.wait().await
        };
        match run.await.map_err(|error: std::io::Error| Exit::Internal.because(error))?.code() {
            Some(code) if code == expected as i32 => Ok(()),
            Some(130 | 143) => Err(Exit::Interrupted.because("interrupted")),
            other => Err(Exit::Incomplete
                .because(format!("the command should have exited {}, not {other:?}", expected as i32))),
        }
    }
}
