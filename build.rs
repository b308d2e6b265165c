fn main() {
    // Relocating a position-independent binary is a third of the cost of each hook.
    println!("cargo::rustc-link-arg-bins=-no-pie");
    println!("cargo::rerun-if-changed=build.rs");
}
