//! A distant Redis. Threads do the waiting, since tokio's timers are only good to a millisecond.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

/// The URL of a proxy that delays each reply, without holding up those behind it.
pub fn delayed(port: u16, delay: Duration) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("redis://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let server = TcpStream::connect(("127.0.0.1", port)).unwrap();
            client.set_nodelay(true).and(server.set_nodelay(true)).unwrap();
            let (mut from_client, mut to_server) =
                (client.try_clone().unwrap(), server.try_clone().unwrap());
            thread::spawn(move || std::io::copy(&mut from_client, &mut to_server));
            delay_line(server, client, delay);
        }
    });
    url
}

fn delay_line(mut from: TcpStream, mut to: TcpStream, delay: Duration) {
    let (line, due) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; 65_536];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let _ = line.send((Instant::now() + delay, buffer[..length].to_vec()));
        }
    });
    thread::spawn(move || {
        due.into_iter().try_for_each(|(time, bytes): (Instant, Vec<u8>)| {
            thread::sleep(time.saturating_duration_since(Instant::now()));
            to.write_all(&bytes)
        })
    });
}
