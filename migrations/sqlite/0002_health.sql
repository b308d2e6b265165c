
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
