//! An sshd a node and one as the bastion, with throwaway keys and an ssh config that names no
//! file of the user's.

use std::{fs, io, path::Path, process::Command};

use super::{Lab, Relay, Shape, eventually, in_parallel, program, run};

pub fn start(lab: &Lab, shape: &Shape) -> io::Result<Relay> {
    let (sshd, folder) = (program("sshd")?, lab.folder.display());
    for key in ["host_key", "user_key"] {
        run(Command::new(program("ssh-keygen")?)
            .args(["-q", "-t", "ed25519", "-N", "", "-C", key, "-f"])
            .arg(lab.folder.join(key)))?;
    }
    fs::copy(lab.folder.join("user_key.pub"), lab.folder.join("authorized_keys"))?;
    fs::write(
        lab.folder.join("known_hosts"),
        format!("[127.0.0.1]:* {}", fs::read_to_string(lab.folder.join("host_key.pub"))?),
    )?;
    if rustix::process::getuid().is_root() {
        fs::create_dir_all("/run/sshd")?; // as root, sshd does not start without its privilege separation folder
    }
    let mut common = format!(
        "HostKey {folder}/host_key\nAuthorizedKeysFile {folder}/authorized_keys\nStrictModes no\nUsePAM no\n\
         PasswordAuthentication no\nKbdInteractiveAuthentication no\nPermitUserRC no\nSetEnv HOME={folder}\n"
    );
    // Every connection comes from one address here. OpenSSH before 9.8 lacks the option.
    let penalties = ["-t", "-f", "/dev/null", "-o", "PerSourcePenalties=no", "-h"];
    if run(Command::new(&sshd).args(penalties).arg(lab.folder.join("host_key"))).is_ok() {
        common += "PerSourcePenalties no\n";
    }
    let launch = |home: &Path, port: u16, first: &str, wrapper: &[String]| {
        let config = home.join("sshd_config");
        let own = format!("ListenAddress 127.0.0.1:{port}\nPidFile {}/sshd.pid\n", home.display());
        fs::write(&config, format!("{}\n{own}{common}", first.replace("{lab}", &folder.to_string())))?;
        run(Command::new("env")
            .args(wrapper)
            .arg(&sshd)
            .arg("-f")
            .arg(config)
            .arg("-E")
            .arg(home.join("sshd.log")))?;
        eventually(|| fs::metadata(home.join("sshd.pid"))).map(drop)
    };
    in_parallel(&lab.nodes, |node| launch(&node.folder, node.ssh_port, &shape.sshd, &shape.sshd_wrapper))?;
    let (bastion, port) = (lab.folder.join("bastion"), lab.ports.take()?);
    fs::create_dir(&bastion)?;
    launch(&bastion, port, "", &[])?;
    let relay = Relay::start(lab.runtime(), port, shape.delay)?;

    let hosts: String =
        lab.nodes.iter().map(|node| format!("Host {}\n  Port {}\n", node.name, node.ssh_port)).collect();
    let config = format!(
        "Host bastion\n  Port {}\n{hosts}Host haproxy-*\n  ProxyJump bastion\nHost *\n  HostName 127.0.0.1\n  \
         IdentityFile {folder}/user_key\n  IdentitiesOnly yes\n  IdentityAgent none\n  \
         UserKnownHostsFile {folder}/known_hosts\n  GlobalKnownHostsFile /dev/null\n",
        relay.port
    );
    fs::write(lab.folder.join("ssh_config"), config)?;
    Ok(relay)
}
