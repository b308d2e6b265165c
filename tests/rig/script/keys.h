/* What the parser needs from each stand-in: the words and keys of its state file. */
#pragma once
#include "timeline.h"

struct word { const char *text; int value; };

/* A NUMBER may also be one of the key's words. A WORD must be. */
enum format { TEXT, WORD, NUMBER, REAL, SIGNED, WAVE, FORCED, IGNORED };

struct key {
    const char *name;
    int kinds;
    enum format format;
    size_t offset, size;
    const struct word *words;
};
#define ON(kind) (1 << (kind))
#define AT(member) offsetof(struct record, member), sizeof(((struct record *)0)->member)

/* Each list ends with an empty entry. */
extern const struct word kinds[];
extern const struct key keys[];

struct record record_defaults(enum kind kind, int gpu, int id);
bool record_is_usable(const struct record *r);

/* These two work out whatever follows from a line, for each GPU that it names. */
void after_line(struct record *r, char **pairs);
void after_end(enum kind kind, int gpu);

/* The parser provides this one. */
bool line_has_key(char **pairs, const char *name);
