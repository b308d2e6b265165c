-- Times are milliseconds since 1970, UTC; 253402300800000 is the end of what has not ended.
-- docs/storage.md explains the tables.

CREATE TABLE setting (
    name  TEXT PRIMARY KEY,
    value TEXT NOT NULL
) WITHOUT ROWID;

-- One life of one node's database.
CREATE TABLE stream (
    id              INTEGER PRIMARY KEY,
    token           TEXT NOT NULL UNIQUE,
    cluster         TEXT NOT NULL,
    node            TEXT NOT NULL,
    created_ms      INTEGER NOT NULL,
    -- The span that is booked. It begins before created_ms if a running job was adopted.
    start_ms        INTEGER NOT NULL,
    end_ms          INTEGER NOT NULL,
    -- Earlier samples have expired.
    samples_from_ms INTEGER NOT NULL
);
CREATE INDEX stream_by_node ON stream (node, cluster);

CREATE TABLE device (
    stream           INTEGER NOT NULL,
    id               INTEGER NOT NULL,
    uuid             TEXT,
    parent           INTEGER,
    gpu_instance     INTEGER,
    compute_instance INTEGER,
    gpu_index        INTEGER,
    minor            INTEGER,
    model            TEXT,
    memory_mib       INTEGER,
    share_ppm        INTEGER NOT NULL,
    managed          INTEGER NOT NULL,
    start_ms         INTEGER NOT NULL,
    end_ms           INTEGER NOT NULL,
    PRIMARY KEY (stream, id)
) WITHOUT ROWID;

CREATE TABLE uptime (
    stream    INTEGER NOT NULL,
    start_ms  INTEGER NOT NULL,
    end_ms    INTEGER NOT NULL,
    available INTEGER NOT NULL,
    PRIMARY KEY (stream, start_ms)
) WITHOUT ROWID;

-- Whom time is booked to. An empty name, or a uid of -1, is unknown.
CREATE TABLE owner (
    id             INTEGER PRIMARY KEY,
    cluster        TEXT NOT NULL,
    uid            INTEGER NOT NULL,
    user_name      TEXT NOT NULL,
    account        TEXT NOT NULL,
    partition_name TEXT NOT NULL,
    UNIQUE (uid, user_name, account, partition_name, cluster)
);

-- One attempt of a job. From start_ms on, the columns are a cache of its records and holds.
CREATE TABLE run (
    id                 INTEGER PRIMARY KEY,
    cluster            TEXT NOT NULL,
    leader_id          INTEGER NOT NULL,
    raw_id             INTEGER NOT NULL,
    job_id             TEXT,
    restart            INTEGER,
    name               TEXT,
    uid                INTEGER,
    user_name          TEXT,
    account            TEXT,
    partition_name     TEXT,
    qos                TEXT,
    state              TEXT,
    exit_code          TEXT,
    submit_ms          INTEGER,
    eligible_ms        INTEGER,
    slurm_start_ms     INTEGER,
    slurm_end_ms       INTEGER,
    time_limit_ms      INTEGER,
    nodes              TEXT,
    cpus               INTEGER,
    memory_mib         INTEGER,
    gpus               INTEGER,
    start_ms           INTEGER NOT NULL DEFAULT 0,
    start_by           TEXT,
    end_ms             INTEGER NOT NULL DEFAULT 0,
    end_by             TEXT,
    recorded_nodes     TEXT NOT NULL DEFAULT '',
    recorded_gpus      INTEGER NOT NULL DEFAULT 0,
    cpu_ms             INTEGER,
    ram_peak_mib       INTEGER,
    containers         TEXT,
    -- For a run from sacct, which has no record: its GPUs, as JSON.
    imported           TEXT,
    memory_peak_mib    INTEGER,
    temperature_peak_c INTEGER,
    allocated_ms INTEGER NOT NULL DEFAULT 0, zero_ms INTEGER NOT NULL DEFAULT 0,
    gauge_ms INTEGER NOT NULL DEFAULT 0, estimated_ms INTEGER NOT NULL DEFAULT 0,
    imported_ms INTEGER NOT NULL DEFAULT 0,
    measured_ms INTEGER NOT NULL DEFAULT 0, busy_ms INTEGER NOT NULL DEFAULT 0,
    energy_known_ms INTEGER NOT NULL DEFAULT 0, energy_dj INTEGER NOT NULL DEFAULT 0,
    memory_activity_known_ms INTEGER NOT NULL DEFAULT 0, memory_activity_ms INTEGER NOT NULL DEFAULT 0,
    graphics_known_ms INTEGER NOT NULL DEFAULT 0, graphics_ms INTEGER NOT NULL DEFAULT 0,
    sm_known_ms INTEGER NOT NULL DEFAULT 0, sm_ms INTEGER NOT NULL DEFAULT 0,
    tensor_known_ms INTEGER NOT NULL DEFAULT 0, tensor_ms INTEGER NOT NULL DEFAULT 0,
    power_throttle_known_ms INTEGER NOT NULL DEFAULT 0, power_throttle_ms INTEGER NOT NULL DEFAULT 0,
    thermal_throttle_known_ms INTEGER NOT NULL DEFAULT 0, thermal_throttle_ms INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX run_by_raw_id ON run (raw_id);
CREATE INDEX run_by_job_id ON run (job_id);
CREATE INDEX run_by_leader ON run (leader_id);
CREATE INDEX run_by_user ON run (user_name, end_ms);
-- It has all that a report reads of each run.
CREATE INDEX run_by_end ON run (end_ms, start_ms, partition_name, slurm_start_ms, eligible_ms, submit_ms,
    memory_peak_mib, measured_ms, busy_ms);
CREATE INDEX long_run ON run (end_ms, start_ms) WHERE end_ms - start_ms > 86400000;

-- One node's record of one run.
CREATE TABLE record (
    stream       INTEGER NOT NULL,
    id           INTEGER NOT NULL,
    run          INTEGER NOT NULL,
    owner        INTEGER NOT NULL,
    raw_id       INTEGER NOT NULL,
    start_ms     INTEGER NOT NULL,
    start_by     TEXT NOT NULL,
    end_ms       INTEGER NOT NULL,
    end_by       TEXT,
    confirmed_ms INTEGER NOT NULL,
    gpus         INTEGER NOT NULL,
    cpu_ms       INTEGER,
    ram_peak_mib INTEGER,
    containers   TEXT,
    PRIMARY KEY (stream, id)
) WITHOUT ROWID;
CREATE INDEX record_by_run ON record (run);
CREATE INDEX record_by_end ON record (stream, end_ms);

-- The peaks and sums are a cache of the hold's rows in usage.
CREATE TABLE hold (
    stream             INTEGER NOT NULL,
    record             INTEGER NOT NULL,
    slot               INTEGER NOT NULL,
    slurm_index        INTEGER,
    visible_as         TEXT,
    device             INTEGER,
    mapped_by          TEXT,
    share_ppm          INTEGER,
    memory_peak_mib    INTEGER,
    temperature_peak_c INTEGER,
    allocated_ms INTEGER NOT NULL DEFAULT 0, zero_ms INTEGER NOT NULL DEFAULT 0,
    gauge_ms INTEGER NOT NULL DEFAULT 0, estimated_ms INTEGER NOT NULL DEFAULT 0,
    imported_ms INTEGER NOT NULL DEFAULT 0,
    measured_ms INTEGER NOT NULL DEFAULT 0, busy_ms INTEGER NOT NULL DEFAULT 0,
    energy_known_ms INTEGER NOT NULL DEFAULT 0, energy_dj INTEGER NOT NULL DEFAULT 0,
    memory_activity_known_ms INTEGER NOT NULL DEFAULT 0, memory_activity_ms INTEGER NOT NULL DEFAULT 0,
    graphics_known_ms INTEGER NOT NULL DEFAULT 0, graphics_ms INTEGER NOT NULL DEFAULT 0,
    sm_known_ms INTEGER NOT NULL DEFAULT 0, sm_ms INTEGER NOT NULL DEFAULT 0,
    tensor_known_ms INTEGER NOT NULL DEFAULT 0, tensor_ms INTEGER NOT NULL DEFAULT 0,
    power_throttle_known_ms INTEGER NOT NULL DEFAULT 0, power_throttle_ms INTEGER NOT NULL DEFAULT 0,
    thermal_throttle_known_ms INTEGER NOT NULL DEFAULT 0, thermal_throttle_ms INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (stream, record, slot)
) WITHOUT ROWID;

-- On a node: the daemon's evidence for each record, as JSON.
CREATE TABLE track (
    id       INTEGER PRIMARY KEY,
    raw_id   INTEGER NOT NULL,
    -- When it ended, once nothing more is to be learnt of it.
    done_ms  INTEGER NOT NULL,
    evidence TEXT NOT NULL
);
CREATE INDEX track_by_raw_id ON track (raw_id);
CREATE INDEX track_by_done ON track (done_ms);

-- The ledger: usage, capacity and outside, for each node and UTC quarter-hour.
CREATE TABLE usage (
    start_ms           INTEGER NOT NULL,
    stream             INTEGER NOT NULL,
    record             INTEGER NOT NULL,
    slot               INTEGER NOT NULL,
    model              TEXT NOT NULL,
    owner              INTEGER NOT NULL,
    memory_peak_mib    INTEGER,
    temperature_peak_c INTEGER,
    allocated_ms INTEGER NOT NULL DEFAULT 0, zero_ms INTEGER NOT NULL DEFAULT 0,
    gauge_ms INTEGER NOT NULL DEFAULT 0, estimated_ms INTEGER NOT NULL DEFAULT 0,
    imported_ms INTEGER NOT NULL DEFAULT 0,
    measured_ms INTEGER NOT NULL DEFAULT 0, busy_ms INTEGER NOT NULL DEFAULT 0,
    energy_known_ms INTEGER NOT NULL DEFAULT 0, energy_dj INTEGER NOT NULL DEFAULT 0,
    memory_activity_known_ms INTEGER NOT NULL DEFAULT 0, memory_activity_ms INTEGER NOT NULL DEFAULT 0,
    graphics_known_ms INTEGER NOT NULL DEFAULT 0, graphics_ms INTEGER NOT NULL DEFAULT 0,
    sm_known_ms INTEGER NOT NULL DEFAULT 0, sm_ms INTEGER NOT NULL DEFAULT 0,
    tensor_known_ms INTEGER NOT NULL DEFAULT 0, tensor_ms INTEGER NOT NULL DEFAULT 0,
    power_throttle_known_ms INTEGER NOT NULL DEFAULT 0, power_throttle_ms INTEGER NOT NULL DEFAULT 0,
    thermal_throttle_known_ms INTEGER NOT NULL DEFAULT 0, thermal_throttle_ms INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (start_ms, stream, record, slot, model)
) WITHOUT ROWID;

CREATE TABLE capacity (
    start_ms       INTEGER NOT NULL,
    stream         INTEGER NOT NULL,
    model          TEXT NOT NULL,
    capacity_ms    INTEGER NOT NULL,
    unavailable_ms INTEGER NOT NULL,
    outside_ms     INTEGER NOT NULL,
    PRIMARY KEY (start_ms, stream, model)
) WITHOUT ROWID;

CREATE TABLE outside (
    start_ms INTEGER NOT NULL,
    stream   INTEGER NOT NULL,
    model    TEXT NOT NULL,
    owner    INTEGER NOT NULL,
    allocated_ms INTEGER NOT NULL DEFAULT 0, zero_ms INTEGER NOT NULL DEFAULT 0,
    gauge_ms INTEGER NOT NULL DEFAULT 0, estimated_ms INTEGER NOT NULL DEFAULT 0,
    imported_ms INTEGER NOT NULL DEFAULT 0,
    measured_ms INTEGER NOT NULL DEFAULT 0, busy_ms INTEGER NOT NULL DEFAULT 0,
    energy_known_ms INTEGER NOT NULL DEFAULT 0, energy_dj INTEGER NOT NULL DEFAULT 0,
    memory_activity_known_ms INTEGER NOT NULL DEFAULT 0, memory_activity_ms INTEGER NOT NULL DEFAULT 0,
    graphics_known_ms INTEGER NOT NULL DEFAULT 0, graphics_ms INTEGER NOT NULL DEFAULT 0,
    sm_known_ms INTEGER NOT NULL DEFAULT 0, sm_ms INTEGER NOT NULL DEFAULT 0,
    tensor_known_ms INTEGER NOT NULL DEFAULT 0, tensor_ms INTEGER NOT NULL DEFAULT 0,
    power_throttle_known_ms INTEGER NOT NULL DEFAULT 0, power_throttle_ms INTEGER NOT NULL DEFAULT 0,
    thermal_throttle_known_ms INTEGER NOT NULL DEFAULT 0, thermal_throttle_ms INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (start_ms, stream, model, owner)
) WITHOUT ROWID;

-- The ledger summed by local day. A day keeps the bounds that it was given, so a change of
-- time zone rebuilds nothing.
CREATE TABLE day (
    start_ms INTEGER PRIMARY KEY,
    end_ms   INTEGER NOT NULL
);

CREATE TABLE owner_day (
    start_ms INTEGER NOT NULL,
    owner    INTEGER NOT NULL,
    model    TEXT NOT NULL,
    allocated_ms INTEGER NOT NULL DEFAULT 0, zero_ms INTEGER NOT NULL DEFAULT 0,
    gauge_ms INTEGER NOT NULL DEFAULT 0, estimated_ms INTEGER NOT NULL DEFAULT 0,
    imported_ms INTEGER NOT NULL DEFAULT 0,
    measured_ms INTEGER NOT NULL DEFAULT 0, busy_ms INTEGER NOT NULL DEFAULT 0,
    energy_known_ms INTEGER NOT NULL DEFAULT 0, energy_dj INTEGER NOT NULL DEFAULT 0,
    memory_activity_known_ms INTEGER NOT NULL DEFAULT 0, memory_activity_ms INTEGER NOT NULL DEFAULT 0,
    graphics_known_ms INTEGER NOT NULL DEFAULT 0, graphics_ms INTEGER NOT NULL DEFAULT 0,
    sm_known_ms INTEGER NOT NULL DEFAULT 0, sm_ms INTEGER NOT NULL DEFAULT 0,
    tensor_known_ms INTEGER NOT NULL DEFAULT 0, tensor_ms INTEGER NOT NULL DEFAULT 0,
    power_throttle_known_ms INTEGER NOT NULL DEFAULT 0, power_throttle_ms INTEGER NOT NULL DEFAULT 0,
    thermal_throttle_known_ms INTEGER NOT NULL DEFAULT 0, thermal_throttle_ms INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (start_ms, owner, model)
) WITHOUT ROWID;

-- The same for imported runs, which are in no other sum.
CREATE TABLE import_day (
    start_ms INTEGER NOT NULL,
    owner    INTEGER NOT NULL,
    model    TEXT NOT NULL,
    allocated_ms INTEGER NOT NULL DEFAULT 0, zero_ms INTEGER NOT NULL DEFAULT 0,
    gauge_ms INTEGER NOT NULL DEFAULT 0, estimated_ms INTEGER NOT NULL DEFAULT 0,
    imported_ms INTEGER NOT NULL DEFAULT 0,
    measured_ms INTEGER NOT NULL DEFAULT 0, busy_ms INTEGER NOT NULL DEFAULT 0,
    energy_known_ms INTEGER NOT NULL DEFAULT 0, energy_dj INTEGER NOT NULL DEFAULT 0,
    memory_activity_known_ms INTEGER NOT NULL DEFAULT 0, memory_activity_ms INTEGER NOT NULL DEFAULT 0,
    graphics_known_ms INTEGER NOT NULL DEFAULT 0, graphics_ms INTEGER NOT NULL DEFAULT 0,
    sm_known_ms INTEGER NOT NULL DEFAULT 0, sm_ms INTEGER NOT NULL DEFAULT 0,
    tensor_known_ms INTEGER NOT NULL DEFAULT 0, tensor_ms INTEGER NOT NULL DEFAULT 0,
    power_throttle_known_ms INTEGER NOT NULL DEFAULT 0, power_throttle_ms INTEGER NOT NULL DEFAULT 0,
    thermal_throttle_known_ms INTEGER NOT NULL DEFAULT 0, thermal_throttle_ms INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (start_ms, owner, model)
) WITHOUT ROWID;

CREATE TABLE node_day (
    start_ms       INTEGER NOT NULL,
    stream         INTEGER NOT NULL,
    model          TEXT NOT NULL,
    capacity_ms    INTEGER NOT NULL,
    unavailable_ms INTEGER NOT NULL,
    outside_ms     INTEGER NOT NULL,
    allocated_ms INTEGER NOT NULL DEFAULT 0, zero_ms INTEGER NOT NULL DEFAULT 0,
    gauge_ms INTEGER NOT NULL DEFAULT 0, estimated_ms INTEGER NOT NULL DEFAULT 0,
    imported_ms INTEGER NOT NULL DEFAULT 0,
    measured_ms INTEGER NOT NULL DEFAULT 0, busy_ms INTEGER NOT NULL DEFAULT 0,
    energy_known_ms INTEGER NOT NULL DEFAULT 0, energy_dj INTEGER NOT NULL DEFAULT 0,
    memory_activity_known_ms INTEGER NOT NULL DEFAULT 0, memory_activity_ms INTEGER NOT NULL DEFAULT 0,
    graphics_known_ms INTEGER NOT NULL DEFAULT 0, graphics_ms INTEGER NOT NULL DEFAULT 0,
    sm_known_ms INTEGER NOT NULL DEFAULT 0, sm_ms INTEGER NOT NULL DEFAULT 0,
    tensor_known_ms INTEGER NOT NULL DEFAULT 0, tensor_ms INTEGER NOT NULL DEFAULT 0,
    power_throttle_known_ms INTEGER NOT NULL DEFAULT 0, power_throttle_ms INTEGER NOT NULL DEFAULT 0,
    thermal_throttle_known_ms INTEGER NOT NULL DEFAULT 0, thermal_throttle_ms INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (start_ms, stream, model)
) WITHOUT ROWID;

-- On a node: the samples of the open hour. job is 0 for the device's own, else a sharing job's raw id.
CREATE TABLE head (
    start_ms INTEGER NOT NULL,
    device   INTEGER NOT NULL,
    job      INTEGER NOT NULL,
    sample   BLOB NOT NULL,
    PRIMARY KEY (start_ms, device, job)
) WITHOUT ROWID;

-- One series' samples for one UTC hour. On a collector, the open hour is in quarters.
CREATE TABLE chunk (
    id       INTEGER PRIMARY KEY,
    stream   INTEGER NOT NULL,
    start_ms INTEGER NOT NULL,
    device   INTEGER NOT NULL,
    job      INTEGER NOT NULL,
    samples  BLOB NOT NULL,
    UNIQUE (stream, start_ms, device, job)
);

CREATE TABLE process (
    stream          INTEGER NOT NULL,
    device          INTEGER NOT NULL,
    pid             INTEGER NOT NULL,
    start_ms        INTEGER NOT NULL,
    end_ms          INTEGER NOT NULL,
    uid             INTEGER,
    user_name       TEXT,
    name            TEXT,
    job             INTEGER,
    memory_peak_mib INTEGER,
    PRIMARY KEY (stream, start_ms, device, pid)
) WITHOUT ROWID;
CREATE INDEX process_by_end ON process (stream, end_ms);

-- It happened between start_ms and end_ms.
CREATE TABLE event (
    stream   INTEGER NOT NULL,
    device   INTEGER NOT NULL,
    start_ms INTEGER NOT NULL,
    end_ms   INTEGER NOT NULL,
    kind     TEXT NOT NULL,
    value    INTEGER NOT NULL,
    PRIMARY KEY (stream, end_ms, device, kind, value)
) WITHOUT ROWID;

-- On a collector: each stream's last batch.
CREATE TABLE contact (
    stream     INTEGER PRIMARY KEY,
    life       TEXT NOT NULL,
    seq        INTEGER NOT NULL,
    -- Earlier time belongs to an earlier stream of the node.
    floor_ms   INTEGER NOT NULL,
    -- When the node was retired, or began its next stream.
    closed_ms  INTEGER NOT NULL,
    replaced   INTEGER NOT NULL,
    seen_ms    INTEGER NOT NULL,
    -- From then on the node counts as silent.
    overdue_ms INTEGER NOT NULL,
    behind     INTEGER NOT NULL,
    boot_id    TEXT,
    private    INTEGER
);

-- On a collector: each stream's last readings, as JSON.
CREATE TABLE status (
    stream   INTEGER PRIMARY KEY,
    readings TEXT NOT NULL
);

-- On a collector: rows that could not be taken, as they came.
CREATE TABLE rejected (
    id      INTEGER PRIMARY KEY,
    stream  INTEGER NOT NULL,
    seen_ms INTEGER NOT NULL,
    reason  TEXT NOT NULL,
    content TEXT NOT NULL
);

-- On a node: what has changed, by the number of its last change.
CREATE TABLE change (
    seq   INTEGER PRIMARY KEY AUTOINCREMENT,
    kind  TEXT NOT NULL,
    which INTEGER NOT NULL,
    UNIQUE (kind, which)
);

-- On a node: each start of the daemon, and the last change before it.
CREATE TABLE life (
    id    INTEGER PRIMARY KEY,
    token TEXT NOT NULL,
    seq   INTEGER NOT NULL
);

-- Mail that waits, or has gone. A letter that is sent keeps no content.
CREATE TABLE outbox (
    id        INTEGER PRIMARY KEY,
    recipient TEXT NOT NULL,
    content   BLOB NOT NULL,
    posted_ms INTEGER NOT NULL,
    due_ms    INTEGER NOT NULL,
    sent_ms   INTEGER,
    failure   TEXT
);
CREATE INDEX outbox_by_due ON outbox (due_ms);

-- What the idle policy did. The content is the whole act with its evidence, as JSON.
CREATE TABLE act (
    id             INTEGER PRIMARY KEY,
    at_ms          INTEGER NOT NULL,
    kind           TEXT NOT NULL,
    cluster        TEXT NOT NULL,
    raw_id         INTEGER NOT NULL,
    slurm_start_ms INTEGER NOT NULL,
    uid            INTEGER,
    account        TEXT,
    content        TEXT NOT NULL,
    outcome        TEXT,
    letter         INTEGER
);
CREATE INDEX act_by_job ON act (raw_id);
