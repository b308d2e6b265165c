/* The binary `gpu_metrics` file. */
#pragma once
#include "state.h"

enum { TABLE_ROOM = 4096 };

/* Writes the card's table as it is at `t`, and returns its size. */
size_t table_write(unsigned char out[TABLE_ROOM], const struct record *gpu, micros t);
