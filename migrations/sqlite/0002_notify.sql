-- The events that have not reached a destination yet, as JSON. A row is deleted once it is sent.
-- An id is never used twice, since a sender remembers the newest one that it has tried.
CREATE TABLE notify_event (
    id          INTEGER PRIMARY KEY AUTOINCREMENT,
    destination TEXT NOT NULL,
    posted_ms   INTEGER NOT NULL,
    content     TEXT NOT NULL
);

-- When each destination may be sent its next message.
CREATE TABLE notify_pace (
    destination     TEXT NOT NULL PRIMARY KEY,
    spent_until_ms  INTEGER NOT NULL,
    leased_until_ms INTEGER NOT NULL
);

-- The problems that are open or have cleared lately, and what has been announced of each.
CREATE TABLE notify_problem (
    subject         INTEGER NOT NULL PRIMARY KEY,
    content         TEXT NOT NULL,
    look            TEXT NOT NULL,
    announced       INTEGER NOT NULL,
    absent_since_ms INTEGER,
    cleared_ms      INTEGER,
    return_count    INTEGER NOT NULL
);
