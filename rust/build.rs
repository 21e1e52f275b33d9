//! Finds libheadrace.so: in `HEADRACE_LIB_DIR`, in the checkout's build, by pkg-config, or by the
//! command `headrace`.

use std::path::{Path, PathBuf};
use std::process::{exit, Command};
use std::{env, fs, io};

const LIBRARY: &str = "libheadrace.so";

fn line_from(program: &str, arguments: [&str; 2]) -> Option<String> {
    let output = Command::new(program).args(arguments).output().ok()?;
    let text = String::from_utf8(output.stdout).ok()?;
    output.status.success().then(|| text.trim_end_matches('\n').to_owned())
}

fn from_pkg_config() -> Option<PathBuf> {
    let folder = line_from("pkg-config", ["--variable=libdir", "headrace"])?;
    Some(folder.replace("\\ ", " ").into()) // It quotes spaces for a shell.
}

fn from_command() -> Option<PathBuf> {
    // Activating another Python environment changes which command is found.
    println!("cargo:rerun-if-env-changed=PATH");
    line_from("headrace", ["config", "--libdir"]).map(PathBuf::from)
}

fn find() -> Result<PathBuf, String> {
    let has_library = |folder: &PathBuf| folder.join(LIBRARY).exists();
    if let Some(folder) = env::var_os("HEADRACE_LIB_DIR").map(PathBuf::from) {
        let complaint = format!("HEADRACE_LIB_DIR is {folder:?}, which has no {LIBRARY}.");
        return Some(folder).filter(has_library).ok_or(complaint);
    }
    let built = Path::new(env!("CARGO_MANIFEST_DIR")).join("../build/lib");
    let found = Some(built).filter(has_library);
    found
        .or_else(|| from_pkg_config().filter(has_library))
        .or_else(|| from_command().filter(has_library))
        .ok_or(format!("{LIBRARY} was not found."))
}

/// `cargo run` and `cargo test` search a folder at run time only if it lies in their own.
fn link_into(destination: &Path, folder: &Path) -> io::Result<()> {
    if destination.exists() {
        fs::remove_dir_all(destination)?;
    }
    fs::create_dir(destination)?;
    for entry in fs::read_dir(folder.canonicalize()?)? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().starts_with(LIBRARY) {
            std::os::unix::fs::symlink(entry.path(), destination.join(entry.file_name()))?;
        }
    }
    Ok(())
}

fn main() -> io::Result<()> {
    println!("cargo:rerun-if-env-changed=HEADRACE_LIB_DIR");
    println!("cargo:rerun-if-env-changed=PKG_CONFIG_PATH");
    let folder = find().unwrap_or_else(|complaint| {
        eprintln!("{complaint} Install Headrace with pip, so that `headrace` is on the PATH,");
        eprintln!("or set HEADRACE_LIB_DIR to the library's folder.");
        exit(1)
    });
    let links = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it")).join("lib");
    link_into(&links, &folder)?;
    println!("cargo:rerun-if-changed={}", folder.join(LIBRARY).display());
    println!("cargo:rustc-link-search=native={}", links.display());
    println!("cargo:rustc-link-lib=dylib=headrace");
    Ok(())
}
