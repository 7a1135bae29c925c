//! An emulated hardware key: a proxy in front of a real ssh-agent that counts, delays and
//! refuses signatures, and can present an ed25519 key as a FIDO (sk) key.

use std::{
    fs,
    io::{self, Read, Write},
    os::unix::net::{UnixListener, UnixStream},
    path::Path,
    process::Command,
    sync::{Arc, Mutex},
    time::Duration,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use sha2::{Digest, Sha256};

use super::{Rig, Running, edit, sh, until};

const SK: &[u8] = b"sk-ssh-ed25519@openssh.com";

#[derive(Default)]
pub struct Token {
    pub signed: usize,
    pub refuse_next: usize,
    /// Refusals begin after this many signatures.
    pub refuse_after: usize,
    pub delay: Duration,
    /// The real key's blob, if it is to pass as an sk key.
    sk: Option<Vec<u8>>,
}

pub struct Agent {
    pub token: Arc<Mutex<Token>>,
    /// The authorized_keys line.
    pub public: String,
    _agent: Running,
}

fn string(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

fn take(input: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    input.read_exact(&mut length)?;
    let mut bytes = vec![0; u32::from_be_bytes(length) as usize];
    input.read_exact(&mut bytes).map(|()| bytes)
}

fn as_sk(blob: &[u8]) -> Vec<u8> {
    [string(SK), string(&blob[blob.len() - 32..]), string(b"ssh:")].concat()
}

impl Agent {
    /// Makes a key of that `ssh-keygen` type (or `sk`) the lab's only way in.
    pub fn install(rig: &Rig, kind: &str) -> Self {
        let (real, proxy) = (rig.folder.join("agent.sock"), rig.folder.join("token.sock"));
        let agent = Running::start(Command::new("ssh-agent").args(["-D", "-a"]).arg(&real));
        until("the agent listens", || UnixStream::connect(&real).is_ok());
        let made = if kind == "sk" { "ed25519" } else { kind };
        sh(
            &rig.folder,
            &format!(
                "ssh-keygen -q -t {made} -N '' -f token; SSH_AUTH_SOCK=agent.sock ssh-add -q token; rm token"
            ),
        );
        let (mut public, mut token) =
            (fs::read_to_string(rig.folder.join("token.pub")).unwrap(), Token::default());
        if kind == "sk" {
            let blob = token.sk.insert(STANDARD.decode(public.split(' ').nth(1).unwrap()).unwrap());
            public = format!("{} {}\n", String::from_utf8_lossy(SK), STANDARD.encode(as_sk(blob)));
            fs::write(rig.folder.join("token.pub"), &public).unwrap();
        }
        fs::write(rig.folder.join("authorized_keys"), &public).unwrap();
        edit(&rig.folder.join("ssh_config"), |text| {
            text.replace("user_key", "token.pub")
                .replace("IdentityAgent none", &format!("IdentityAgent {}", proxy.display()))
        });
        let (token, listener) = (Arc::new(Mutex::new(token)), UnixListener::bind(proxy).unwrap());
        let shared = token.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (token, real) = (shared.clone(), real.clone());
                std::thread::spawn(move || serve(client, &real, &token));
            }
        });
        Self { token, public, _agent: agent }
    }

    pub fn signed(&self) -> usize {
        self.token.lock().unwrap().signed
    }

    /// Lets the key certify others, and turns the session certificate on.
    pub fn certify(&self, rig: &Rig, settings: &str) {
        fs::write(rig.folder.join("authorized_keys"), format!("cert-authority {0}{0}", self.public)).unwrap();
        rig.edit_inventory(|text| {
            text.replace("[ssh]\n", &format!("[ssh]\nsession_certificate = true\n{settings}\n"))
        });
    }
}

fn serve(mut client: UnixStream, real: &Path, token: &Mutex<Token>) -> io::Result<()> {
    let mut real = UnixStream::connect(real)?;
    let mut ask = |request: &[u8]| real.write_all(&string(request)).and_then(|()| take(&mut real));
    loop {
        let request = take(&mut client)?;
        let mut token = token.lock().unwrap();
        let signing = request[0] == 13;
        let refused = signing && token.refuse_next > 0 && token.signed >= token.refuse_after;
        if signing {
            std::thread::sleep(token.delay);
            token.refuse_next -= usize::from(refused);
            token.signed += usize::from(!refused);
        }
        let reply = match (&token.sk, request[0]) {
            _ if refused => vec![5],
            (Some(blob), 11) => [vec![12, 0, 0, 0, 1], string(&as_sk(blob)), string(b"token")].concat(),
            (Some(blob), 13) => {
                let mut fields = &request[1..];
                let data = take(&mut fields).and_then(|_key| take(&mut fields))?;
                let touched = [1, 0, 0, 0, 7]; // user present, and a counter
                let signed = [&Sha256::digest(b"ssh:")[..], &touched, &Sha256::digest(data)].concat();
                let reply = ask(&[vec![13], string(blob), string(&signed), vec![0; 4]].concat())?;
                [vec![14], string(&[string(SK), string(&reply[reply.len() - 64..]), touched.into()].concat())]
                    .concat()
            }
            _ => ask(&request)?,
        };
        client.write_all(&string(&reply))?;
    }
}
