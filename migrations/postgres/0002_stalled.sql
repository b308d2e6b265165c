
-- Two more sums: the time for which the rule for stalled jobs has its readings, and the part of it
-- in which the GPU was at full utilization with almost no memory activity.
ALTER TABLE run ADD COLUMN spin_known_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE run ADD COLUMN spin_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE hold ADD COLUMN spin_known_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE hold ADD COLUMN spin_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE usage ADD COLUMN spin_known_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE usage ADD COLUMN spin_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE outside ADD COLUMN spin_known_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE outside ADD COLUMN spin_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE owner_day ADD COLUMN spin_known_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE owner_day ADD COLUMN spin_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE import_day ADD COLUMN spin_known_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE import_day ADD COLUMN spin_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE node_day ADD COLUMN spin_known_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE node_day ADD COLUMN spin_ms BIGINT NOT NULL DEFAULT 0;

-- The quarter-hours of a record in which a stall is yet to be looked for.
CREATE TABLE stall_due (
    stream    BIGINT NOT NULL,
    record    BIGINT NOT NULL,
    start_ms  BIGINT NOT NULL,
    -- The record's run was last judged up to here.
    judged_ms BIGINT NOT NULL,
    PRIMARY KEY (stream, record, start_ms)
);

-- A time in which a run was stalled.
CREATE TABLE stall (
    run                 BIGINT NOT NULL,
    start_ms            BIGINT NOT NULL,
    end_ms              BIGINT NOT NULL,
    -- Without newer readings, it counts as going on until then. It is 0 once it has ended.
    ongoing_until_ms    BIGINT NOT NULL,
    -- A cache of its rows in stalled_usage.
    stalled_ms          BIGINT NOT NULL,
    watts               BIGINT NOT NULL,
    earlier_watts       BIGINT NOT NULL,
    suspect_node        TEXT,
    suspect_gpu_index   BIGINT,
    suspect_utilization BIGINT,
    suspect_watts       BIGINT,
    PRIMARY KEY (run, start_ms)
);

-- The busy time of one hold in one stall, within one quarter-hour. It is kept for good.
CREATE TABLE stalled_usage (
    run        BIGINT NOT NULL,
    start_ms   BIGINT NOT NULL,
    end_ms     BIGINT NOT NULL,
    stream     BIGINT NOT NULL,
    record     BIGINT NOT NULL,
    slot       BIGINT NOT NULL,
    model      TEXT NOT NULL,
    stalled_ms BIGINT NOT NULL,
    PRIMARY KEY (run, start_ms, stream, record, slot)
);
CREATE INDEX stalled_usage_by_start ON stalled_usage (start_ms);
