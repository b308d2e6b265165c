
-- The spans in which a cluster's queue was listed without a gap. They never overlap.
CREATE TABLE queue_watch (
    cluster  TEXT NOT NULL,
    start_ms INTEGER NOT NULL,
    end_ms   INTEGER NOT NULL,
    PRIMARY KEY (cluster, start_ms)
) WITHOUT ROWID;

-- How long jobs waited in those spans, by local day and by Slurm's reason. An empty name, or a uid
-- of -1, is unknown.
CREATE TABLE queue_day (
    start_ms       INTEGER NOT NULL,
    cluster        TEXT NOT NULL,
    uid            INTEGER NOT NULL,
    user_name      TEXT NOT NULL,
    account        TEXT NOT NULL,
    partition_name TEXT NOT NULL,
    gpu_type       TEXT NOT NULL,
    reason         TEXT NOT NULL,
    job_ms         INTEGER NOT NULL,
    gpu_ms         INTEGER NOT NULL,
    PRIMARY KEY (start_ms, cluster, uid, user_name, account, partition_name, gpu_type, reason)
) WITHOUT ROWID;
