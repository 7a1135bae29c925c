//! Origin machines that are really stopped and started: a small haproxy each, on an address of its own.

use std::{fs, path::PathBuf};

use super::{lab, sh};

pub struct Machines {
    folder: tempfile::TempDir,
    port: u16,
    count: usize,
    _ports: lab::Ports,
}

impl Machines {
    pub fn start(count: usize) -> Self {
        Self::failing(count, 0)
    }

    /// Each fails `percent` of its requests, whatever its release.
    pub fn failing(count: usize, percent: u32) -> Self {
        let (folder, ports) = (tempfile::tempdir().unwrap(), lab::Ports::default());
        let port = ports.take().unwrap();
        for at in 1..=count {
            let config = format!(
                "global\n nbthread 1\n maxconn 200\ndefaults\n mode http\n timeout client 10s\nfrontend f\n bind 127.0.2.{at}:{port}\n monitor-uri /health\n http-request deny deny_status 500 if {{ rand(100) lt {percent} }}\n http-request return status 200\n"
            );
            fs::write(folder.path().join(format!("m{at:02}.cfg")), config).unwrap();
        }
        let haproxy = lab::program("haproxy").unwrap();
        let script = format!(
            "cd {}\nif [ -e $1.pid ]; then p=$(cat $1.pid); kill $p; while ps -o stat= -p $p | grep -qv Z; do sleep 0.01; done; echo $1 >> restarted; fi\n\
             {} -D -f $1.cfg -p $1.pid >/dev/null 2>&1\n",
            folder.path().display(),
            haproxy.display()
        );
        fs::write(folder.path().join("restart"), script).unwrap();
        let deploy = "cd ${0%/*}; sed -i \"s/return status .*/return status $1/\" $HAFLEET_SERVER.cfg; sh restart $HAFLEET_SERVER\n";
        fs::write(folder.path().join("deploy"), deploy).unwrap();
        sh(folder.path(), "for config in *.cfg; do sh restart ${config%.cfg}; done");
        Self { folder, port, count, _ports: ports }
    }

    /// Two backends that have every machine. With no retries, a request to one that is stopped fails.
    pub fn backends(&self) -> String {
        let servers: String = (1..=self.count)
            .map(|at| {
                format!(
                    " server m{at:02} 127.0.2.{at}:{} check inter 5s downinter 200ms fastinter 200ms\n",
                    self.port
                )
            })
            .collect();
        format!("backend web\n retries 0\n{servers}backend api\n retries 0\n{servers}")
    }

    pub fn address(&self, machine: usize) -> String {
        format!("127.0.2.{machine}:{}", self.port)
    }

    /// A script that stops the machine that it is given, and starts it again.
    pub fn restart(&self) -> PathBuf {
        self.folder.path().join("restart")
    }

    /// A roll's command that leaves its machine answering every request with `status`.
    pub fn deploy(&self, status: u16) -> String {
        format!("'sh {}/deploy {status}'", self.folder.path().display())
    }

    pub fn restarted(&self) -> Vec<String> {
        fs::read_to_string(self.folder.path().join("restarted"))
            .unwrap_or_default()
            .lines()
            .map(String::from)
            .collect()
    }
}

impl Drop for Machines {
    fn drop(&mut self) {
        sh(self.folder.path(), "kill $(cat *.pid) || true");
    }
}
