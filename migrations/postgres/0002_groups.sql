
-- Slurm's type for a device. It is null until the node has told it, and empty if Slurm has none.
ALTER TABLE device ADD COLUMN gpu_type TEXT;

-- The ledger's time is also booked to a QOS and to a type of GPU. Older rows have neither, and a
-- query looks them up.
ALTER TABLE owner
    ADD COLUMN qos TEXT NOT NULL DEFAULT '',
    ADD COLUMN gpu_type TEXT NOT NULL DEFAULT '',
    DROP CONSTRAINT owner_uid_user_name_account_partition_name_cluster_key,
    ADD UNIQUE (uid, user_name, account, partition_name, cluster, qos, gpu_type);
