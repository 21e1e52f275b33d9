//! Rust's contender in `main.cpp`.

use std::ffi::{CStr, OsStr};
use std::os::raw::{c_char, c_void};
use std::os::unix::ffi::OsStrExt;

use headrace::{Buffer, File, TransferOptions};

fn read(path: &OsStr, memory: &mut Buffer<u8, ()>, piece: usize) -> headrace::Result<u64> {
    let file = File::open(path)?;
    let mut bytes = 0;
    for at in (0..memory.len()).step_by(piece) {
        let mut part = memory.slice_mut(at..at + piece);
        bytes += file.read(&mut part, at as u64, TransferOptions::new())?.bytes();
    }
    Ok(bytes)
}

/// # Safety
///
/// `path` is a C string, and the memory is this call's alone.
#[no_mangle]
pub unsafe extern "C" fn read_from_rust(
    path: *const c_char,
    memory: *mut c_void,
    size: usize,
    piece: usize,
) -> u64 {
    let path = OsStr::from_bytes(CStr::from_ptr(path).to_bytes());
    read(path, &mut Buffer::from_raw_parts(memory as u64, size, ()), piece).unwrap_or(0)
}
