//! The paths of the routes. Each takes a POST with a JSON body.

pub const RUNS: &str = "/v1/runs";
pub const SUB_ACCOUNTS: &str = "/v1/sub-accounts";
pub const BUDGETS: &str = "/v1/budgets";
pub const JOB: &str = "/v1/job";
pub const TOTALS: &str = "/v1/books";
pub const REPORT: &str = "/v1/review";
pub const BREAKDOWN: &str = "/v1/breakdown";
pub const NAMES: &str = "/v1/names";
pub const LIVE: &str = "/v1/live";
pub const GPUS: &str = "/v1/gpus";
pub const CONTAINERS: &str = "/v1/containers";
pub const TIMELINES: &str = "/v1/timelines";
pub const ACTIONS: &str = "/v1/acts";
pub const REPLAY: &str = "/v1/replay";
pub const BILL: &str = "/v1/bill";
pub const HEALTH: &str = "/v1/health";
pub const DEMAND: &str = "/v1/demand";

/// Takes a node's batch of changes.
pub const PUSH: &str = "/v1/push";
/// Takes a list of runs from `sacct`.
pub const IMPORT: &str = "/v1/import";
/// Takes true to make the daemon release the GPUs, and false to make it read them again.
pub const RELEASE: &str = "/v1/release";
/// Takes a node that should no longer count as capacity.
pub const RETIRE: &str = "/v1/retire";
/// Takes an address to which the service is to send a test mail.
pub const TEST_MAIL: &str = "/v1/test-mail";
/// Takes null, and makes the service send a test notification.
pub const TEST_NOTIFY: &str = "/v1/test-notify";
/// Takes nothing, and gives the reason to drain the daemon's node, or null.
pub const CHECK: &str = "/v1/check";
/// Takes the problems that an admin knows of.
pub const ACKNOWLEDGE: &str = "/v1/acknowledge";
