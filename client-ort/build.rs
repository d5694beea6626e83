fn main() {
    // ONNX Runtime's values call back into the library, also after `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // Preloading the system's libgcc_s would hide a newer one that the program brings.
    println!("cargo::rustc-link-lib=static:-bundle,+whole-archive=gcc_eh");
}
