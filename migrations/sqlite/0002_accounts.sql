-- Slurm's tree of accounts, from slurmdbd. A deleted account keeps its row.
CREATE TABLE account_parent (
    cluster TEXT NOT NULL,
    account TEXT NOT NULL,
    parent  TEXT NOT NULL,
    PRIMARY KEY (cluster, account)
);

-- The accounts that each of slurmdbd's coordinators may see, sub-accounts included.
CREATE TABLE account_coordinator (
    uid     INTEGER NOT NULL,
    cluster TEXT NOT NULL,
    account TEXT NOT NULL,
    PRIMARY KEY (uid, cluster, account)
);

-- When each cluster's accounts were last read, by the wall clock.
CREATE TABLE account_read (
    cluster TEXT NOT NULL PRIMARY KEY,
    read_ms INTEGER NOT NULL
);

-- The highest threshold of each budget that its owners have been emailed about.
CREATE TABLE budget_notice (
    budget  TEXT NOT NULL PRIMARY KEY,
    percent INTEGER NOT NULL
);
