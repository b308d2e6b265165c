//! No mutation of saved nvidia-smi output may make the reader panic.

use crate::fuzz::{cases, mutate_text};
use crate::gpu;

#[test]
fn saved_nvidia_smi_output() {
    mutate_text(&cases("smi/*.[tx][xm][tl]"), |text| drop(gpu::nvidia::smi::read(text)));
}
