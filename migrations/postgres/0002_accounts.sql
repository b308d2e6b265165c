CREATE TABLE account_parent (
    cluster TEXT NOT NULL,
    account TEXT NOT NULL,
    parent  TEXT NOT NULL,
    PRIMARY KEY (cluster, account)
);

CREATE TABLE account_coordinator (
    uid     BIGINT NOT NULL,
    cluster TEXT NOT NULL,
    account TEXT NOT NULL,
    PRIMARY KEY (uid, cluster, account)
);

CREATE TABLE account_read (
    cluster TEXT NOT NULL PRIMARY KEY,
    read_ms BIGINT NOT NULL
);

CREATE TABLE budget_notice (
    budget  TEXT NOT NULL PRIMARY KEY,
    percent BIGINT NOT NULL
);
