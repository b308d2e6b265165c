/* Turns the lines of the state file into records. ../nvml/README.md gives the format. */
#include "keys.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* ---- Values ---- */

static bool parse_word(const struct word *words, const char *text, int *out)
{
    for (; words && words->text && text; words++)
        if (!strcmp(words->text, text)) return *out = words->value, true;
    return false;
}

static bool parse_int(const char *text, int *out)
{
    int end = 0;
    return text && sscanf(text, "%9d%n", out, &end) == 1 && !text[end] && *out >= 0;
}

static bool parse_signed(const char *text, double *out)
{
    int end = 0;
    return text && sscanf(text, "%lf%n", out, &end) == 1 && !text[end] && *out > -1e12 && *out < 1e12;
}

static bool parse_real(const char *text, double *out) { return parse_signed(text, out) && *out >= 0; }

/* A negative number wraps, so -1 sets every bit. A number that starts with 0x is hexadecimal. */
static bool parse_forced(const char *text, struct forced *out)
{
    char *end;
    errno = 0;
    *out = (struct forced){true, strtoull(text, &end, strncmp(text, "0x", 2) ? 10 : 16)};
    return end != text && !*end && !errno;
}

static micros to_micros(double seconds) { return seconds * SECOND + 0.5; }

static bool parse_wave(const char *text, struct wave *w)
{
    double high_s, low_s;
    int end = 0;
    *w = (struct wave){0};
    if (parse_real(text, &w->high)) return true;
    if (sscanf(text, "%lf:%lf,%lf:%lf%n", &w->high, &high_s, &w->low, &low_s, &end) != 4 || text[end]) return false;
    if (!(w->high >= 0 && w->low >= 0 && high_s >= 1e-6 && low_s >= 1e-6 && high_s + low_s < 1e9)) return false;
    w->high_for = to_micros(high_s);
    w->period = w->high_for + to_micros(low_s);
    return true;
}

/* "3", or "0-7" for several. */
static bool parse_gpus(const char *text, int *first, int *last)
{
    int end = 0;
    if (parse_int(text, first)) *last = *first;
    else if (!text || sscanf(text, "%2d-%2d%n", first, last, &end) != 2 || text[end]) return false;
    return 0 <= *first && *first <= *last && *last < MAX_GPUS;
}

/* ---- Keys ---- */

static bool set_key(struct record *r, const char *pair)
{
    size_t length = strcspn(pair, "=");
    if (!pair[length]) return false;
    const char *value = pair + length + 1;
    for (const struct key *k = keys; k->name; k++) {
        if (!(k->kinds & ON(r->kind)) || strlen(k->name) != length || strncmp(k->name, pair, length)) continue;
        void *member = (char *)r + k->offset;
        switch (k->format) {
        case TEXT: return (size_t)snprintf(member, k->size, "%s", value) < k->size;
        case WORD: return parse_word(k->words, value, member);
        case NUMBER: return parse_word(k->words, value, member) || parse_int(value, member);
        case WAVE: return parse_wave(value, member);
        case REAL: return parse_real(value, member);
        case SIGNED: return parse_signed(value, member);
        case FORCED: return parse_forced(value, member);
        case IGNORED: return true;
        }
    }
    return false;
}

bool line_has_key(char **pairs, const char *name)
{
    for (size_t length = strlen(name); *pairs; pairs++)
        if (!strncmp(*pairs, name, length) && (*pairs)[length] == '=') return true;
    return false;
}

/* ---- Lines ---- */

/* Splits a line in place at blanks outside double quotes, and drops a comment. */
static void split(char *line, char **words, size_t room)
{
    for (; room > 1 && *(line += strspn(line, " \t\r")) && *line != '#'; room--) {
        char *out = *words++ = line;
        for (bool quoted = false; *line && (quoted || !strchr(" \t\r", *line)); line++)
            if (*line == '"') quoted = !quoted;
            else *out++ = *line;
        if (*line) line++;
        *out = 0;
    }
    *words = NULL;
}

const char *parse_line(char *line)
{
    char *words[64], **word = words;
    split(line, words, COUNT(words));
    const char *head = *word;
    if (!head) return NULL;
    if (!strcmp(head, "at")) {
        double seconds;
        if (!parse_real(word[1], &seconds) || word[2]) return head;
        micros next = to_micros(seconds) + (word[1][0] == '+' ? timeline.at : 0);
        if (next < timeline.at) return word[1];
        timeline.at = next;
        return NULL;
    }

    bool ending = !strcmp(head, "end");
    int kind, first = ALL_GPUS, last = ALL_GPUS, id = 0;
    word += ending;
    if (!parse_word(kinds, *word++, &kind)) return head;
    if (kind == FAULT && *word && !strcmp(*word, "all")) word++;
    else if (kind != DRIVER && !parse_gpus(*word++, &first, &last)) return word[-1] ?: head;
    if (kind == MIG || kind == PROC || kind == XID)
        if (!parse_int(*word++, &id) || (kind == MIG && id >= MAX_SLOTS)) return word[-1] ?: head;

    for (int gpu = first; gpu <= last; gpu++) {
        if (ending) {
            if (*word || kind == DRIVER || !timeline_end(kind, gpu, id)) return *word ?: head;
            after_end(kind, gpu);
            continue;
        }
        struct record fresh = record_defaults(kind, gpu, id), *r = timeline_begin(&fresh);
        for (char **pair = word; *pair; pair++)
            if (!set_key(r, *pair) || !record_is_usable(r)) return *pair;
        after_line(r, word);
    }
    return NULL;
}
