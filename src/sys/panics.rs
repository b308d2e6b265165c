//! Takes a service down when one of its threads dies, so that systemd starts it again. Otherwise
//! it would stay up and look healthy, while it no longer records, replicates or reports.

/// The names of tokio's pool threads begin with this. Each of them serves one request at a time.
const POOL_THREAD_PREFIX: &str = "tokio-";

/// Makes the process exit when a worker thread panics. A panic while a request is served fails only
/// that request, so that no user's query can stop the recording. Requests are served by tokio's
/// pool and by the thread that calls this function.
pub fn exit_when_a_thread_dies() {
    let serving_thread = std::thread::current().id();
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print(panic);
        let thread = std::thread::current();
        let is_of_pool = thread.name().is_some_and(|name| name.starts_with(POOL_THREAD_PREFIX));
        if thread.id() == serving_thread || is_of_pool {
            return;
        }
        tracing::error!(
            "a thread has stopped because of a bug in sgpu, so the service exits and must be \
             started again. What it had stored is safe"
        );
        // The exit code of any Rust program that panics.
        std::process::exit(101);
    }));
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    const THREAD_NAME: &str = "SGPU_TEST_PANICKING_THREAD";

    /// The hook belongs to the whole process, so the test runs itself again as a child.
    #[test]
    fn a_dead_worker_ends_the_process_and_a_failed_request_does_not() {
        if let Ok(name) = std::env::var(THREAD_NAME) {
            super::exit_when_a_thread_dies();
            if name == "worker" {
                let _ = std::thread::spawn(|| panic!("a fault")).join();
            } else {
                let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
                assert!(runtime.block_on(runtime.spawn_blocking(|| panic!("a fault"))).is_err());
            }
            return;
        }
        for (name, expected) in [("worker", 101), ("request", 0)] {
            let child = Command::new(std::env::current_exe().unwrap())
                .arg("a_dead_worker_ends_the_process")
                .env(THREAD_NAME, name)
                .output()
                .unwrap();
            assert_eq!(child.status.code(), Some(expected), "{name}");
        }
    }
}
