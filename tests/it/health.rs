//! `sgpu health`, over the stand-in NVML.
