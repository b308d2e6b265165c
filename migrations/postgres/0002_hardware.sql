-- How often an XID came.
ALTER TABLE event ADD COLUMN count BIGINT NOT NULL DEFAULT 1;

-- Three more sums in every table that has sums: the time whose energy comes from power readings,
-- and hardware slowdown.
ALTER TABLE run ADD COLUMN energy_gauge_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE run ADD COLUMN hardware_slowdown_known_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE run ADD COLUMN hardware_slowdown_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE hold ADD COLUMN energy_gauge_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE hold ADD COLUMN hardware_slowdown_known_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE hold ADD COLUMN hardware_slowdown_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE usage ADD COLUMN energy_gauge_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE usage ADD COLUMN hardware_slowdown_known_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE usage ADD COLUMN hardware_slowdown_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE outside ADD COLUMN energy_gauge_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE outside ADD COLUMN hardware_slowdown_known_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE outside ADD COLUMN hardware_slowdown_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE owner_day ADD COLUMN energy_gauge_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE owner_day ADD COLUMN hardware_slowdown_known_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE owner_day ADD COLUMN hardware_slowdown_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE import_day ADD COLUMN energy_gauge_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE import_day ADD COLUMN hardware_slowdown_known_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE import_day ADD COLUMN hardware_slowdown_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE node_day ADD COLUMN energy_gauge_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE node_day ADD COLUMN hardware_slowdown_known_ms BIGINT NOT NULL DEFAULT 0;
ALTER TABLE node_day ADD COLUMN hardware_slowdown_ms BIGINT NOT NULL DEFAULT 0;
