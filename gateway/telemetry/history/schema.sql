-- Format 2. Times are seconds since the epoch.

CREATE TABLE IF NOT EXISTS requests (
    time REAL NOT NULL,
    id TEXT NOT NULL,
    reply_id TEXT,
    client_id TEXT,
    key TEXT,
    route TEXT,
    lane TEXT,
    model TEXT,
    status INTEGER NOT NULL,
    floor_kept INTEGER,
    start_kept INTEGER,
    good INTEGER,
    record TEXT NOT NULL,  -- as JSON
    user TEXT,
    tag TEXT
);
CREATE INDEX IF NOT EXISTS by_id ON requests (id);
CREATE INDEX IF NOT EXISTS by_reply_id ON requests (reply_id) WHERE reply_id IS NOT NULL;
CREATE INDEX IF NOT EXISTS by_client_id ON requests (client_id) WHERE client_id IS NOT NULL;
CREATE INDEX IF NOT EXISTS by_user ON requests (user, time) WHERE user IS NOT NULL;
CREATE INDEX IF NOT EXISTS by_tag ON requests (tag, time) WHERE tag IS NOT NULL;
-- It has every other column that a search filters on, so that even one that finds nothing never reads the records.
CREATE INDEX IF NOT EXISTS by_time ON requests (time, key, route, lane, model, status, floor_kept, start_kept, good);

CREATE TABLE IF NOT EXISTS usage (
    origin TEXT NOT NULL,
    hour INTEGER NOT NULL,
    key TEXT NOT NULL,
    route TEXT NOT NULL,
    lane TEXT NOT NULL,
    requests INTEGER NOT NULL,
    errors INTEGER NOT NULL,
    prompt_tokens INTEGER NOT NULL,
    completion_tokens INTEGER NOT NULL,
    floors INTEGER NOT NULL,
    floors_kept INTEGER NOT NULL,
    starts INTEGER NOT NULL,
    starts_kept INTEGER NOT NULL,
    judged INTEGER NOT NULL,
    good INTEGER NOT NULL,
    wait REAL NOT NULL,
    cache_miss_tokens INTEGER NOT NULL DEFAULT 0,
    cache_miss_seconds REAL NOT NULL DEFAULT 0,
    PRIMARY KEY (hour, key, route, lane, origin)
) WITHOUT ROWID;

-- The part of `usage` that had a user or a tag, counted again.
CREATE TABLE IF NOT EXISTS named_usage (
    origin TEXT NOT NULL,
    hour INTEGER NOT NULL,
    key TEXT NOT NULL,
    route TEXT NOT NULL,
    lane TEXT NOT NULL,
    requests INTEGER NOT NULL,
    errors INTEGER NOT NULL,
    prompt_tokens INTEGER NOT NULL,
    completion_tokens INTEGER NOT NULL,
    floors INTEGER NOT NULL,
    floors_kept INTEGER NOT NULL,
    starts INTEGER NOT NULL,
    starts_kept INTEGER NOT NULL,
    judged INTEGER NOT NULL,
    good INTEGER NOT NULL,
    wait REAL NOT NULL,
    cache_miss_tokens INTEGER NOT NULL,
    cache_miss_seconds REAL NOT NULL,
    user TEXT NOT NULL,
    tag TEXT NOT NULL,
    PRIMARY KEY (hour, key, route, lane, origin, user, tag)
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS outages (
    origin TEXT NOT NULL,
    lane TEXT NOT NULL,
    began REAL NOT NULL,
    state TEXT NOT NULL,
    detail TEXT NOT NULL,
    seen REAL NOT NULL,
    over INTEGER NOT NULL,
    PRIMARY KEY (began, lane, origin)
) WITHOUT ROWID;

PRAGMA user_version = 2;
