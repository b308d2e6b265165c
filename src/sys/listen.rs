//! Turns a `listen` setting into the address to bind.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Result, ensure};
use tokio::net::lookup_host;

/// The addresses that installers and cloud-init give to a machine's own name in /etc/hosts. If a
/// name has any other loopback address, an admin has chosen that on purpose.
const INSTALLERS_ADDRESSES: [IpAddr; 4] = [
    IpAddr::V4(Ipv4Addr::LOCALHOST),
    IpAddr::V4(Ipv4Addr::new(127, 0, 1, 1)),
    IpAddr::V4(Ipv4Addr::new(127, 0, 0, 2)),
    IpAddr::V6(Ipv6Addr::LOCALHOST),
];

/// Checks only the syntax, so that a typing mistake is not confused with a name server that is not
/// up yet.
pub fn check_form(setting: &str) -> Result<()> {
    let is_host_and_port = setting.rsplit_once(':').is_some_and(|(host, port)| {
        !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok()
    });
    ensure!(
        is_host_and_port,
        "cannot read `listen = {setting:?}`: write an address and a port, such as \"0.0.0.0:9410\""
    );
    Ok(())
}

/// Looks up the address to bind. It prefers an address that other hosts can reach.
pub async fn resolve(setting: &str) -> Result<SocketAddr> {
    most_reachable(lookup_host(setting).await?).context("the name has no address")
}

fn most_reachable(addresses: impl Iterator<Item = SocketAddr>) -> Option<SocketAddr> {
    addresses.min_by_key(|address| address.ip().is_loopback())
}

/// Fails if the setting is the machine's name, but resolves to an address to which only the machine
/// itself can connect. sgpu does not fall back to listening on every address, because one of them
/// may face the internet.
pub fn check_reachable(setting: &str, address: SocketAddr) -> Result<()> {
    let host = setting.rsplit_once(':').map_or(setting, |(host, _)| host);
    let asks_for_loopback = setting.parse::<SocketAddr>().is_ok() || host.contains("localhost");
    let port = address.port();
    ensure!(
        asks_for_loopback || !INSTALLERS_ADDRESSES.contains(&address.ip()),
        "no other host can connect to {setting}, because {host} is the loopback address {} here \
         (see /etc/hosts). Set `listen` to this host's network address, or to \
         \"0.0.0.0:{port}\" for all its addresses. If loopback is meant, write \"{address}\"",
        address.ip()
    );
    Ok(())
}

/// Logs the error of [`check_reachable`]. The service keeps the configured address, because its own
/// host can still use it.
pub fn warn_if_unreachable(setting: &str, address: SocketAddr) {
    if let Err(error) = check_reachable(setting, address) {
        tracing::warn!("{error}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_only_this_host_can_reach_is_reported() {
        for (setting, address, is_fine) in [
            ("head:9410", "127.0.1.1:9410", false),
            ("head:9410", "[::1]:9410", false),
            ("head:9410", "10.0.0.1:9410", true),
            ("head:9410", "127.0.0.10:9410", true),
            ("localhost:9410", "127.0.0.1:9410", true),
            ("127.0.1.1:9410", "127.0.1.1:9410", true),
            ("[::1]:9410", "[::1]:9410", true),
        ] {
            let outcome = check_reachable(setting, address.parse().unwrap());
            assert_eq!(outcome.is_ok(), is_fine, "{setting} at {address}");
        }
    }

    #[test]
    fn a_network_address_is_preferred_to_loopback() {
        let addresses =
            ["127.0.1.1:1", "10.0.0.1:1", "10.0.0.2:1"].map(|text| text.parse().unwrap());
        assert_eq!(most_reachable(addresses.into_iter()), Some(addresses[1]));
    }

    #[test]
    fn a_setting_needs_a_host_and_a_port() {
        for wrong in ["", "9410", ":9410", "head", "head:", "head:99999", "http://head:9410"] {
            assert!(check_form(wrong).is_err(), "{wrong}");
        }
        for right in ["head:9410", "0.0.0.0:0", "[::]:9410"] {
            assert!(check_form(right).is_ok(), "{right}");
        }
    }
}
