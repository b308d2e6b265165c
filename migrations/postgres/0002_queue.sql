
CREATE TABLE queue_watch (
    cluster  TEXT NOT NULL,
    start_ms BIGINT NOT NULL,
    end_ms   BIGINT NOT NULL,
    PRIMARY KEY (cluster, start_ms)
);

CREATE TABLE queue_day (
    start_ms       BIGINT NOT NULL,
    cluster        TEXT NOT NULL,
    uid            BIGINT NOT NULL,
    user_name      TEXT NOT NULL,
    account        TEXT NOT NULL,
    partition_name TEXT NOT NULL,
    gpu_type       TEXT NOT NULL,
    reason         TEXT NOT NULL,
    job_ms         BIGINT NOT NULL,
    gpu_ms         BIGINT NOT NULL,
    PRIMARY KEY (start_ms, cluster, uid, user_name, account, partition_name, gpu_type, reason)
);
