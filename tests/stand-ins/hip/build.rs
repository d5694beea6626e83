fn main() {
    // The streams' threads run this library's code for as long as the process lives.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
