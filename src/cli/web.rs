//! `sgpu web`.

use std::io::{self, Write};
use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use tokio::net::TcpListener;

use super::flags::{self, Database};
use crate::api::server;
use crate::config::Config;
use crate::sys::{exec, signals};
use crate::web::{self, WebApp};

#[derive(clap::Args)]
pub struct Args {
    /// The port on loopback [default: any that is free]
    #[arg(short, long)]
    port: Option<u16>,
    #[command(flatten)]
    database: Database,
}

pub fn run(args: &Args, config: Config) -> Result<()> {
    exec::block_on(async {
        let stop = signals::stop_signal()?;
        let wanted = args.port.unwrap_or_default();
        let listener =
            TcpListener::bind((Ipv4Addr::LOCALHOST, wanted)).await.with_context(|| {
                format!("cannot listen on port {wanted}: give another --port, or none")
            })?;
        let port = listener.local_addr()?.port();
        let token = uuid::Uuid::new_v4().simple().to_string();
        let me = flags::me();
        let host = nix::unistd::gethostname()?;
        writeln!(
            io::stdout(),
            "Open this link, and keep it to yourself:\n\n    \
             http://localhost:{port}/?token={token}\n\n\
             From another machine, first run there:\n\n    \
             ssh -N -L {port}:127.0.0.1:{port} {me}@{}\n\nCtrl-C stops it.",
            host.display()
        )?;
        let site = WebApp { config, db: args.database.db.clone(), token, port };
        tokio::select! {
            () = server::serve_anyone(listener, web::routes(site)) => {}
            () = stop => {}
        }
        Ok(())
    })
}
