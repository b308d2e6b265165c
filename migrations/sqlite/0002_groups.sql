
-- Slurm's type for a device. It is null until the node has told it, and empty if Slurm has none.
ALTER TABLE device ADD COLUMN gpu_type TEXT;

-- The ledger's time is also booked to a QOS and to a type of GPU. Older rows have neither, and a
-- query looks them up. SQLite cannot change a UNIQUE constraint, so the table is made again.
CREATE TABLE new_owner (
    id             INTEGER PRIMARY KEY,
    cluster        TEXT NOT NULL,
    uid            INTEGER NOT NULL,
    user_name      TEXT NOT NULL,
    account        TEXT NOT NULL,
    partition_name TEXT NOT NULL,
    qos            TEXT NOT NULL DEFAULT '',
    gpu_type       TEXT NOT NULL DEFAULT '',
    UNIQUE (uid, user_name, account, partition_name, cluster, qos, gpu_type)
);
INSERT INTO new_owner (id, cluster, uid, user_name, account, partition_name) SELECT * FROM owner;
DROP TABLE owner;
ALTER TABLE new_owner RENAME TO owner;
