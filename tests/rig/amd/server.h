/* The FUSE server. */
#pragma once
#include "state.h"

/* Answers on `device`, an open /dev/fuse, until its last mount is gone. `log` is a file or -1. */
int serve(int device, const char *state_path, int log);

/* When the state file was created. Appending to the file does not change that. */
micros time_of_state_file(void);
