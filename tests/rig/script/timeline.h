/* How the records are stored and written. Only the loading of the state file may change them. */
#pragma once
#include "state.h"

struct thing { int gpu, id; struct record *records; size_t count; }; /* oldest record first */

extern struct timeline {
    struct { struct thing *all; size_t count; } things[KINDS];
    micros at; /* the time of the lines now being read */
    bool rewritten; /* it holds the history of an earlier text of the file */
} timeline;

/* Starts a thing's next record. Its settings carry over if it still exists, its counters always. */
struct record *timeline_begin(const struct record *defaults);

/* Returns false if there is no such thing to end. */
bool timeline_end(enum kind kind, int gpu, int id);

/* Copies what `old` says of the time since `from`, and ends all of it at `timeline.at`. */
void timeline_inherit(const struct timeline *old, micros from);

void timeline_free(struct timeline *old);

/* Adds a line of the state file, which it cuts up in place. Returns the word at fault, or NULL. */
const char *parse_line(char *line);
