
-- Why Slurm kept jobs off the node, as sinfo gives it.
ALTER TABLE uptime ADD COLUMN reason TEXT;

-- A fault of the hardware, from its first sign until it cleared. The content is all of it, as JSON.
CREATE TABLE fault (
    stream   INTEGER NOT NULL,
    id       INTEGER NOT NULL,
    start_ms INTEGER NOT NULL,
    end_ms   INTEGER NOT NULL,
    xid      INTEGER,
    content  TEXT NOT NULL,
    PRIMARY KEY (stream, id)
);
CREATE INDEX fault_by_end ON fault (end_ms, stream);
CREATE INDEX fault_by_id ON fault (id);

-- An admin knows of a problem, up to this many occurrences.
CREATE TABLE acknowledgement (
    problem     INTEGER PRIMARY KEY,
    occurrences INTEGER NOT NULL,
    at_ms       INTEGER NOT NULL,
    note        TEXT
);

-- It has all that the comparison of nodes reads of each run. PostgreSQL has no such index, because
-- the names of a large job's nodes do not fit in one of its entries.
CREATE INDEX ended_run ON run (end_ms, start_ms, cluster, user_name, uid, partition_name, name,
    recorded_nodes, state, allocated_ms, measured_ms, busy_ms, imported_ms, recorded_gpus)
    WHERE end_by IS NOT NULL AND state IS NOT NULL;
