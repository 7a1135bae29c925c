//! The program on a node that joins a command's input and output to a socket: socat, or else nc, or else perl.

use std::time::Duration;

use super::quote;
use crate::model::{Node, Socket};

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Relay {
    Socat,
    /// OpenBSD's netcat.
    Nc,
    /// Nmap's, which is `nc` on Red Hat.
    #[strum(serialize = "nc (Ncat)")]
    Ncat,
    /// Every Debian has it, and a stock one has none of the others.
    Perl,
}

/// Takes the idle limit, and a path or a host and port. Each direction has a process, so that neither can block the other.
const PERL: &str = "($limit, $to, $port) = @ARGV; \
    $s = ($port ? IO::Socket::IP->new(PeerHost => $to, PeerPort => $port) : IO::Socket::UNIX->new(Peer => $to)) or die qq(perl-relay: $!\\n); \
    $| = 1; $parent = $$; $SIG{PIPE} = q(IGNORE); $SIG{TERM} = $SIG{ALRM} = sub { kill 9, $child if $child; exit }; \
    defined($child = fork) or die; \
    if ($child) { alarm $limit; while (sysread $s, $_, 65536) { alarm $limit; print or last } } \
    else { print $s $_ or last while sysread STDIN, $_, 65536 } \
    kill 15, $parent if $child or getppid == $parent";
const PERL_MODULES: &str = "-MIO::Socket::UNIX -MIO::Socket::IP";

/// A script that does `then` with the relay that the node has, and needs no other program. With
/// none it tries socat, which sudo may yet find, and whose absence is then the error.
fn choosing(then: impl Fn(Relay) -> String) -> String {
    let [socat, nc, ncat, perl] = [Relay::Socat, Relay::Nc, Relay::Ncat, Relay::Perl].map(then);
    format!(
        "case $(command -v socat || nc -h 2>&1) in *--unixsock*) {ncat};; *-N*Shutdown*-U*) {nc};; \
         *) if command -v socat >/dev/null || ! perl {PERL_MODULES} -e1 2>/dev/null; then {socat}; else {perl}; fi;; esac"
    )
}

impl Relay {
    /// A script that prints the choice, for [`Self::named`].
    pub fn question() -> String {
        choosing(|relay| format!("echo {}", quote(&relay.to_string())))
    }

    /// A script that succeeds if the node's relay can connect to its socket.
    pub fn trial(node: &Node) -> String {
        format!("exec </dev/null; {}", script(&node.socket, node.sudo_prefix(), None))
    }

    pub fn named(printed: &str) -> Option<Self> {
        printed.trim().parse().ok()
    }

    /// Each closes the socket when its input ends, so that no connection outlives hafleet.
    fn command(self, socket: &Socket, idle_limit: Option<Duration>) -> String {
        let limit = |flag: &str| idle_limit.map(|it| format!(" {flag}{}", it.as_secs())).unwrap_or_default();
        let target = match (self, socket) {
            // With a bare path socat would create a file there and report success.
            (Self::Socat, Socket::Unix(path)) => quote(&format!("UNIX-CONNECT:{}", socat_literal(path))),
            (Self::Socat, tcp) => quote(&format!("TCP:{tcp}")),
            (Self::Perl, Socket::Unix(path)) => quote(path),
            (Self::Perl, Socket::Tcp { host, port }) => format!("{} {port}", quote(host.as_ref())),
            (_, Socket::Unix(path)) if path.starts_with('-') => format!("-U ./{}", quote(path)),
            (_, Socket::Unix(path)) => format!("-U {}", quote(path)),
            // Only with -v does nc say why it could not connect.
            (_, Socket::Tcp { host, port }) => format!("-v {} {port}", quote(host.as_ref())),
        };
        match self {
            Self::Socat => format!("socat -t0{} STDIO {target}", limit("-T")),
            Self::Nc => format!("nc -N{} {target}", limit("-w")),
            Self::Ncat => format!("nc{} {target}", limit("-i")),
            Self::Perl => {
                let seconds = idle_limit.unwrap_or_default().as_secs();
                format!("perl {PERL_MODULES} -e {} {seconds} {target}", quote(PERL))
            }
        }
    }
}

/// A script that becomes the relay to `socket`. It hangs up after `idle_limit` of silence.
pub fn script(socket: &Socket, sudo: &str, idle_limit: Option<Duration>) -> String {
    choosing(|relay| format!("exec {sudo}{}", relay.command(socket, idle_limit)))
}

/// Whether a relay says in `stderr` that it could not connect, for one of these `causes`.
pub fn could_not_connect(stderr: &str, causes: &[&str]) -> bool {
    fn complaint(line: &str) -> Option<&str> {
        let Some((_, said)) = line.split_once("socat[") else {
            return ["nc: ", "Ncat: ", "perl-relay: "].iter().find_map(|name| line.strip_prefix(name));
        };
        let (_pid, error) = said.split_once("] E ")?;
        ["connect(", "UNIX-CONNECT:", "TCP:"].iter().any(|call| error.starts_with(call)).then_some(error)
    }
    let mut errors = stderr.lines().filter_map(complaint).map(|error| error.trim_end().trim_end_matches('.'));
    errors.any(|error| causes.iter().any(|cause| error.ends_with(cause)))
}

/// socat reads `,` `:` `!!`, quotes and brackets in an address as syntax.
fn socat_literal(path: &str) -> String {
    path.chars().flat_map(|c| ",:!\\'\"()[]{}".contains(c).then_some('\\').into_iter().chain([c])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_relays_own_word_counts_as_a_refusal() {
        for (said, refused) in [
            ("nc: /run/a.sock: No such file or directory", true),
            ("nc: connect to 127.0.0.1 port 1 (tcp) failed: Connection refused", true),
            ("Ncat: Connection refused.", true),
            ("perl-relay: Connection refused", true),
            ("nc: /run/a.sock: Permission denied", false),
            ("sh: 1: exec: nc: No such file or directory", false),
            ("ssh: connect to host lb-1 port 22: Connection refused", false),
        ] {
            let causes = ["Connection refused", "No such file or directory"];
            assert_eq!(could_not_connect(said, &causes), refused, "{said}");
        }
    }
}
