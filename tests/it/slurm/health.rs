//! Problems of GPUs, from the fault to the drain and the repair.
