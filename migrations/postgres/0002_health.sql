
-- Why Slurm kept jobs off the node, as sinfo gives it.
ALTER TABLE uptime ADD COLUMN reason TEXT;

-- A fault of the hardware, from its first sign until it cleared. The content is all of it, as JSON.
CREATE TABLE fault (
    stream   BIGINT NOT NULL,
    id       BIGINT NOT NULL,
    start_ms BIGINT NOT NULL,
    end_ms   BIGINT NOT NULL,
    xid      BIGINT,
    content  TEXT NOT NULL,
    PRIMARY KEY (stream, id)
);
CREATE INDEX fault_by_end ON fault (end_ms, stream);
CREATE INDEX fault_by_id ON fault (id);

-- An admin knows of a problem, up to this many occurrences.
CREATE TABLE acknowledgement (
    problem     BIGINT PRIMARY KEY,
    occurrences BIGINT NOT NULL,
    at_ms       BIGINT NOT NULL,
    note        TEXT
);
