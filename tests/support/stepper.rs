//! A proxy that stops at each script call, so that a test can decide its fate.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU16, Ordering::SeqCst},
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::{mpsc, oneshot},
    task::JoinSet,
};

/// One script call and the plain commands around it, on their way to Redis.
///
/// Its connection is closed if it is dropped before [`Self::deliver`].
pub struct Exchange {
    client: Peer,
    server: Peer,
    commands: Vec<Vec<u8>>,
    replies: Vec<u8>,
    is_broken: bool,
    resume: oneshot::Sender<(Peer, Peer)>,
}

impl Exchange {
    /// Lets Redis run it.
    pub async fn execute(&mut self) {
        self.is_broken = self.server.socket.write_all(&self.commands.concat()).await.is_err();
        for _ in 0..self.commands.len() {
            match self.server.frame().await {
                Some(reply) => self.replies.extend(reply),
                None => return self.is_broken = true,
            }
        }
    }

    /// Gives the client the replies, and lets its connection go on.
    pub async fn deliver(mut self) {
        if self.client.socket.write_all(&self.replies).await.is_ok() && !self.is_broken {
            let _ = self.resume.send((self.client, self.server));
        }
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.commands.iter().any(|command| String::from_utf8_lossy(command).contains(text))
    }

    pub async fn pass(mut self) {
        self.execute().await;
        self.deliver().await;
    }

    /// Returns once the client has given up on the connection. What else it sent joins the exchange.
    pub async fn until_abandoned(&mut self) {
        while let Some(command) = self.client.frame().await {
            self.commands.push(command);
        }
    }
}

struct Controls {
    upstream: AtomicU16,
    is_stepping: AtomicBool,
    allows_subscribing: AtomicBool,
}

/// Passes everything on until [`Self::step`] is called.
pub struct Stepper {
    port: u16,
    controls: Arc<Controls>,
    exchanges: mpsc::UnboundedReceiver<Exchange>,
    _task: JoinSet<()>,
}

impl Stepper {
    pub async fn to(upstream: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let controls = Arc::new(Controls {
            upstream: upstream.into(),
            is_stepping: false.into(),
            allows_subscribing: true.into(),
        });
        let (sender, exchanges) = mpsc::unbounded_channel();
        let (shared, mut task) = (Arc::clone(&controls), JoinSet::new());
        task.spawn(async move {
            let mut relays = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                relays.spawn(relay(client, Arc::clone(&shared), sender.clone()));
            }
        });
        Self { port, controls, exchanges, _task: task }
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Whether exchanges stop until they are taken with [`Self::next`].
    pub fn step(&self, is_stepping: bool) {
        self.controls.is_stepping.store(is_stepping, SeqCst);
    }

    pub async fn next(&mut self) -> Exchange {
        self.exchanges.recv().await.unwrap()
    }

    pub fn forbid_subscribing(&self) {
        self.controls.allows_subscribing.store(false, SeqCst);
    }

    /// A function that sends new connections to another port.
    pub fn mover(&self) -> impl Fn(u16) + Send + use<> {
        let controls = Arc::clone(&self.controls);
        move |port| controls.upstream.store(port, SeqCst)
    }
}

async fn relay(
    client: TcpStream,
    controls: Arc<Controls>,
    exchanges: mpsc::UnboundedSender<Exchange>,
) -> Option<()> {
    let server = TcpStream::connect(("127.0.0.1", controls.upstream.load(SeqCst))).await.ok()?;
    let (mut client, mut server) = (Peer::new(client), Peer::new(server));
    loop {
        let commands = client.step().await?;
        if is_any(&commands[0], &["SUBSCRIBE"]) {
            controls.allows_subscribing.load(SeqCst).then_some(())?;
            server.socket.write_all(&commands.concat()).await.ok()?;
            let _ = tokio::io::copy_bidirectional(&mut client.socket, &mut server.socket).await;
            return None;
        }
        let has_script = commands.iter().any(|command| is_any(command, &["EVALSHA"]));
        let (resume, resumed) = oneshot::channel();
        let exchange =
            Exchange { client, server, commands, replies: Vec::new(), is_broken: false, resume };
        match has_script && controls.is_stepping.load(SeqCst) {
            true => exchanges.send(exchange).ok()?,
            false => exchange.pass().await,
        }
        (client, server) = resumed.await.ok()?;
    }
}

fn is_any(command: &[u8], names: &[&str]) -> bool {
    let name = command.split(|byte| *byte == b'\n').nth(2).unwrap_or_default().trim_ascii();
    names.iter().any(|wanted| wanted.as_bytes() == name)
}

/// One end of a relay, read as RESP2.
struct Peer {
    socket: TcpStream,
    buffer: Vec<u8>,
}

impl Peer {
    fn new(socket: TcpStream) -> Self {
        let _ = socket.set_nodelay(true);
        Self { socket, buffer: Vec::new() }
    }

    async fn frame(&mut self) -> Option<Vec<u8>> {
        loop {
            if let Some(length) = frame_length(&self.buffer) {
                let rest = self.buffer.split_off(length);
                return Some(std::mem::replace(&mut self.buffer, rest));
            }
            self.buffer.reserve(16 * 1024);
            self.socket.read_buf(&mut self.buffer).await.ok().filter(|read| *read > 0)?;
        }
    }

    /// The commands that lead up to a script, the script, and those that came behind it.
    async fn step(&mut self) -> Option<Vec<Vec<u8>>> {
        let mut commands = vec![self.frame().await?];
        while is_any(commands.last()?, &["PSETEX", "SCRIPT"]) {
            commands.push(self.frame().await?);
        }
        while is_any(&self.buffer, &["GET", "GETRANGE", "MGET", "WAIT", "INFO"]) {
            commands.push(self.frame().await?);
        }
        Some(commands)
    }
}

/// `None` until a whole value is there.
fn frame_length(bytes: &[u8]) -> Option<usize> {
    let line = bytes.iter().position(|byte| *byte == b'\n')? + 1;
    let count = || str::from_utf8(bytes[1..line].trim_ascii()).ok()?.parse::<usize>().ok();
    match (bytes[0], count()) {
        (b'$', Some(length)) => Some(line + length + 2).filter(|end| *end <= bytes.len()),
        (b'*', Some(items)) => {
            (0..items).try_fold(line, |at, _| Some(at + frame_length(&bytes[at..])?))
        }
        _ => Some(line),
    }
}
