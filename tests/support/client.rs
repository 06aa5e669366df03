use std::net::SocketAddr;

use axum::{
    body::{Body, Bytes},
    http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response},
};
use hyper_util::rt::TokioIo;
use tokio::{io::AsyncWriteExt, net::TcpStream, task::JoinHandle};
use tower::{Service, ServiceExt};

/// A request that can be sent many times. The `x-` headers steer [`super::Probe`]'s handler.
#[derive(Clone, Debug)]
pub struct Submit {
    method: Method,
    uri: String,
    headers: HeaderMap,
    body: Bytes,
}

/// A POST from the user with this `session` cookie.
pub fn post(uri: &str, user: &str) -> Submit {
    anonymous(uri).header("cookie", format!("session={user}"))
}

pub fn anonymous(uri: &str) -> Submit {
    let submit = Submit {
        method: Method::POST,
        uri: uri.into(),
        headers: HeaderMap::new(),
        body: Bytes::new(),
    };
    submit.header("host", "shop.test")
}

impl Submit {
    pub fn method(self, method: &str) -> Self {
        Self { method: method.parse().unwrap(), ..self }
    }

    /// Adds a header, beside any of the same name.
    pub fn header(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        let value = HeaderValue::from_bytes(value.as_ref()).unwrap();
        self.headers.append(name.parse::<HeaderName>().unwrap(), value);
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        self.headers.remove(name);
        self
    }

    pub fn body(self, body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), ..self }
    }

    pub fn json(self, body: impl Into<Bytes>) -> Self {
        self.header("content-type", "application/json").body(body)
    }

    pub fn form(self, body: impl Into<Bytes>) -> Self {
        self.header("content-type", "application/x-www-form-urlencoded").body(body)
    }

    pub fn upload(self, boundary: &str, file: &str) -> Self {
        self.header("content-type", format!("multipart/form-data; boundary={boundary}")).body(format!(
            "--{boundary}\r\nContent-Disposition: form-data; name=\"item\"\r\n\r\nteapot\r\n\
             --{boundary}\r\nContent-Disposition: form-data; name=\"photo\"; filename=\"a; name=item\"\r\n\r\n\
             {file}\r\n--{boundary}--\r\n"
        ))
    }

    pub fn key(self, key: &str) -> Self {
        self.header("idempotency-key", key)
    }

    /// The handler waits for [`super::Probe::open`].
    pub fn held(self) -> Self {
        self.header("x-hold", "")
    }

    pub fn taking(self, millis: u64) -> Self {
        self.header("x-sleep", millis.to_string())
    }

    pub fn answering(self, what: impl ToString) -> Self {
        self.header("x-answer", what.to_string())
    }

    pub fn request(&self) -> Request<Body> {
        let mut request = Request::new(Body::from(self.body.clone()));
        (*request.method_mut(), *request.uri_mut()) =
            (self.method.clone(), self.uri.parse().unwrap());
        *request.headers_mut() = self.headers.clone();
        request
    }

    pub async fn to(&self, address: SocketAddr) -> Answer {
        Answer::read(send(address, self.request()).await.expect("the server answers")).await
    }

    /// Sends it in the background. Aborting the task hangs up.
    pub fn start(&self, address: SocketAddr) -> JoinHandle<Answer> {
        let submit = self.clone();
        tokio::spawn(async move { submit.to(address).await })
    }

    /// Writes its head and the first `sent` bytes of its body, as a client does that reads nothing
    /// until it has sent all.
    pub async fn open(&self, address: SocketAddr, sent: usize) -> TcpStream {
        let mut head = format!(
            "{} {} HTTP/1.1\r\ncontent-length: {}\r\n",
            self.method,
            self.uri,
            self.body.len()
        );
        for (name, value) in &self.headers {
            head += &format!("{name}: {}\r\n", value.to_str().unwrap());
        }
        let mut socket = TcpStream::connect(address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        socket.write_all(&[head.as_bytes(), b"\r\n", &self.body[..sent]].concat()).await.unwrap();
        socket
    }

    /// Calls a service in this process.
    pub async fn call<S>(&self, service: &S) -> Answer
    where
        S: Service<Request<Body>, Response = Response<Body>, Error: std::fmt::Debug> + Clone,
    {
        Answer::read(service.clone().oneshot(self.request()).await.unwrap()).await
    }
}

/// Sends a request over a new connection, which closes if this future is dropped.
pub async fn send(address: SocketAddr, request: Request<Body>) -> hyper::Result<Response<Body>> {
    let socket = TcpStream::connect(address).await.unwrap();
    socket.set_nodelay(true).unwrap();
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
    tokio::spawn(connection);
    Ok(sender.send_request(request).await?.map(Body::new))
}

#[derive(Clone, Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Answer {
    pub async fn read(response: Response<Body>) -> Self {
        let (head, body) = response.into_parts();
        let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
        Self { status: head.status.as_u16(), headers: head.headers, body }
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    /// A member of the problem document.
    pub fn member(&self, name: &str) -> String {
        serde_json::from_slice::<serde_json::Value>(&self.body).unwrap()[name]
            .as_str()
            .unwrap()
            .into()
    }

    /// The status, then the refusal's code or `replayed`: `200`, `409 in_flight`, `500 replayed`.
    pub fn gist(&self) -> String {
        match (self.header("content-type"), self.header("idempotent-replayed")) {
            (_, Some("true")) => format!("{} replayed", self.status),
            (Some("application/problem+json"), _) => {
                format!("{} {}", self.status, self.member("code"))
            }
            _ => self.status.to_string(),
        }
    }
}

pub async fn all(tasks: impl IntoIterator<Item = JoinHandle<Answer>>) -> Vec<Answer> {
    futures_util::future::try_join_all(tasks).await.unwrap()
}

pub fn count(answers: &[Answer], gist: &str) -> usize {
    answers.iter().filter(|answer| answer.gist() == gist).count()
}
