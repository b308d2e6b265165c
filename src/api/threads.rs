//! Shares out the few threads that may block. A request waits for its turn without a thread, and
//! each kind of work has a fixed number of threads, so no caller can use them all up.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::{Mutex, Semaphore};

use super::blocking;
use super::server::UserSemaphores;
use crate::model::Uid;

/// Runs one kind of blocking work on a limited number of threads.
pub struct ThreadLimit(Arc<Semaphore>);

impl ThreadLimit {
    pub fn new(threads: usize) -> Self {
        Self(Arc::new(Semaphore::new(threads)))
    }

    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = Arc::clone(&self.0).acquire_owned().await?;
        // The permit goes with the work, which runs on even if its caller has given up.
        blocking(move || {
            let _permit = permit;
            work()
        })
        .await
    }
}

/// A [`ThreadLimit`] of which one user can take only a part.
pub struct FairThreadLimit {
    everyone: ThreadLimit,
    users: UserSemaphores,
    threads_per_user: usize,
}

impl FairThreadLimit {
    pub fn new(threads: usize, threads_per_user: usize) -> Self {
        Self {
            everyone: ThreadLimit::new(threads),
            users: UserSemaphores::default(),
            threads_per_user,
        }
    }

    pub async fn run<T: Send + 'static>(
        &self,
        user: Uid,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = self.users.for_user(user, self.threads_per_user).acquire_owned().await?;
        self.everyone
            .run(move || {
                let _permit = permit;
                work()
            })
            .await
    }
}

/// A refresh that serves every request that is waiting when it starts. It takes one thread, however
/// many requests there are.
#[derive(Default)]
pub struct SharedRefresh {
    /// The start of the latest refresh. The mutex is locked while a refresh runs.
    last_start: Arc<Mutex<Option<Instant>>>,
}

impl SharedRefresh {
    /// Returns when a refresh that started after this call has ended, or after `max_wait`.
    pub async fn wait(&self, max_wait: Duration, refresh: impl FnOnce() + Send + 'static) {
        let arrived = Instant::now();
        let refreshed = async {
            let mut last_start = Arc::clone(&self.last_start).lock_owned().await;
            if *last_start > Some(arrived) {
                return Ok(());
            }
            *last_start = Some(Instant::now());
            blocking(move || {
                let _running = last_start;
                refresh();
                Ok(())
            })
            .await
        };
        // An answer from slightly older data is better than none.
        match tokio::time::timeout(max_wait, refreshed).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => tracing::debug!("the refresh before a query failed: {error:#}"),
            Err(_) => tracing::debug!("the refresh before a query took more than {max_wait:?}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};
    use std::sync::mpsc;

    use futures_util::future::join_all;

    use super::*;
    use crate::sys::exec;

    #[test]
    fn requests_that_wait_together_share_one_refresh() {
        let shared = SharedRefresh::default();
        let count = Arc::new(AtomicUsize::new(0));
        let (release, released) = mpsc::channel::<()>();
        let max_wait = Duration::from_secs(600);
        let first = shared.wait(max_wait, move || released.recv().unwrap());
        let others = (0..30).map(|_| {
            let count = Arc::clone(&count);
            shared.wait(max_wait, move || {
                count.fetch_add(1, Ordering::Relaxed);
            })
        });
        exec::block_on(async {
            tokio::join!(biased; first, join_all(others), async { release.send(()).unwrap() });
            Ok(())
        })
        .unwrap();
        assert_eq!(count.load(Ordering::Relaxed), 1);
    }

    #[test]
    fn one_users_stuck_work_leaves_a_thread_for_another_user() {
        let limit = FairThreadLimit::new(2, 1);
        let gate = Arc::new(Mutex::new(()));
        let closed = gate.try_lock().unwrap();
        let stuck = (0..10).map(|_| {
            let gate = Arc::clone(&gate);
            limit.run(Uid(1), move || {
                drop(gate.blocking_lock());
                Ok(())
            })
        });
        let outcome = exec::block_on(async {
            let other = tokio::time::timeout(Duration::from_secs(60), limit.run(Uid(2), || Ok(7)));
            tokio::select! {
                biased;
                _ = join_all(stuck) => anyhow::bail!("the gate did not hold"),
                answer = other => answer?,
            }
        });
        drop(closed);
        assert_eq!(outcome.unwrap(), 7);
    }
}
