//! PostgreSQL as sites have it: behind PgBouncer, or with a certificate that the system trusts.

use std::process::Command;

use super::*;

/// Debian's PgBouncer in transaction mode. It hands its sessions out in turn, so that no client
/// keeps one by luck. Gives its URL.
fn pgbouncer(server: &Postgres, folder: &Node) -> (Service, String) {
    let server_url = server.url();
    let server_folder = server_url.split_once("host=").unwrap().1;
    let sockets = folder.path("pool");
    succeed(Command::new("install").args(["-d", "-o", "postgres"]).arg(&sockets));
    fs::write(folder.path("users"), "\"sgpu\" \"\"\n").unwrap();
    let settings = format!(
        "[databases]\npostgres = host={server_folder}\n\
         [pgbouncer]\nuser = postgres\nunix_socket_dir = {}\nlisten_port = 5432\n\
         auth_type = trust\nauth_file = {}\n\
         pool_mode = transaction\ndefault_pool_size = 3\nmin_pool_size = 3\nserver_round_robin = 1\n",
        sockets.display(),
        folder.path("users").display()
    );
    fs::write(folder.path("pgbouncer.ini"), settings).unwrap();
    let mut command = Command::new("/usr/sbin/pgbouncer");
    let service = Service::start(command.arg(folder.path("pgbouncer.ini")), folder.path("log"));
    wait_until("PgBouncer", || service.log().contains("process up"));
    (service, format!("postgres://sgpu@/postgres?host={}", sockets.display()))
}

#[test]
fn behind_pgbouncer_a_collector_records_restarts_and_is_backed_up() {
    let server = Postgres::up(&[]);
    let pooler_host = Node::new("", "");
    let (_pooler, url) = pgbouncer(&server, &pooler_host);
    let (mut head, collector) = Head::start(&format!("database = {url:?}"));
    let node = head.node("n1");
    let _daemon = node.start();
    node.hold(1, "0", 1.0);
    head.agrees_with(&[&node], 1);

    collector.stop(Signal::SIGKILL);
    let collector = head.restart();
    node.hold(2, "0,1", 1.0);
    head.agrees_with(&[&node], 2);
    for words in [&["job", "2"][..], &["gpus", "-a"], &["idle"], &["history", "-u", "alice"]] {
        head.host.sgpu(words).ok();
    }
    let dump = head.host.path("dump");
    fs::write(
        &dump,
        "JobID|JobName|User|Account|Partition|State|Start|End|NodeList|AllocTRES\n\
         90|old|alice||main|FAILED|2026-03-02T10:00:00|2026-03-03T11:00:00|n1|gres/gpu=3\n",
    )
    .unwrap();
    head.host.sgpu(&["import", "sacct", "--cluster", "lab", dump.to_str().unwrap()]).ok();
    let backup = head.host.path("backup");
    head.host.sgpu(&["admin", "backup", backup.to_str().unwrap()]).ok();
    head.host.sgpu(&["admin", "check", "--db", backup.to_str().unwrap()]).ok();
    assert!(!collector.log().contains("PostgreSQL says"), "{}", collector.log());
}

#[test]
fn sslrootcert_system_stands_for_the_systems_authorities() {
    let (files, stranger) = (open_folder(), open_folder());
    [&files, &stranger].iter().for_each(|folder| with_services::certify(folder.path()));
    let [cert, key, password] =
        ["cert", "cert-key", "password"].map(|name| files.path().join(name));
    succeed(Command::new("chown").arg("postgres").arg(&key));
    write_secret(&password, "secret\n");
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let _server = Postgres::up(&[&format!(
        "-p {port} -h 127.0.0.1 -c ssl=on -c ssl_cert_file={} -c ssl_key_file={}",
        cert.display(),
        key.display()
    )]);
    let url = format!("postgres://sgpu@127.0.0.1:{port}/postgres?sslrootcert=system");
    let host =
        Node::new("", &format!("[collector]\ndatabase = {url:?}\npassword_file = {password:?}"));
    // The variable names the system's authorities, as it does for OpenSSL.
    let check_trusting =
        |authority| run(host.command(&["admin", "check"]).env("SSL_CERT_FILE", authority));
    // Only a client that was let in can find the database empty.
    check_trusting(cert).fails(1, &["start `sgpu collector` first"]);
    check_trusting(stranger.path().join("cert")).fails(1, &["invalid peer certificate"]);
}
