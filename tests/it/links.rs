//! FLOP utilization, and the traffic of links.
