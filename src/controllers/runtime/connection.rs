//! A client of the API server whose connection pool is replaced after a timeout.

use tokio::time::error::Elapsed;
use tracing::warn;

#[derive(Clone)]
pub struct Connection {
    config: kube::Config,
    client: kube::Client,
}

impl Connection {
    /// Shares the pool of `client`, which was built from `config`, until the first timeout.
    pub fn new(config: kube::Config, client: kube::Client) -> Self {
        let mut connection = Self { config, client };
        connection.config.default_retry = false;
        connection
    }

    pub fn client(&self) -> kube::Client {
        self.client.clone()
    }

    /// Whatever dropped one connection has usually dropped the pool's idle ones too, and each would cost a timeout.
    pub fn reset_on_timeout(&mut self, error: &anyhow::Error) {
        if error.is::<Elapsed>() {
            match kube::Client::try_from(self.config.clone()) {
                Ok(client) => self.client = client,
                Err(error) => warn!("could not build a new client of the API server: {error}"),
            }
        }
    }
}
