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

-- A device's make. The first format had only NVIDIA's.
ALTER TABLE device ADD COLUMN vendor TEXT DEFAULT 'nvidia';
UPDATE device SET vendor = NULL WHERE uuid IS NULL;
-- Whether its power sensor also covers another GPU or a CPU.
ALTER TABLE device ADD COLUMN shared_power BIGINT NOT NULL DEFAULT 0;
